"""An emulator of the assembly that compilers emit for gfx90a, gfx942 and gfx950.

It computes values and checks accesses. It has no notion of time: see docs/rocm.md.
"""
