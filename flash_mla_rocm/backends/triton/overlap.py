"""From sm90 on, a kernel may be launched before the one ahead of it has quite ended."""

import triton
import triton.language as tl

from .rows import Shape


@triton.jit
def wait_for_previous_kernel(shape: Shape) -> None:
    """Comes before any access to memory.

    No kernel lets the next start before its own programs end: those would crowd the first free SMs.
    """
    if shape.overlaps:
        tl.inline_asm_elementwise("griddepcontrol.wait;", "=r", [], tl.int32, False, 1)
