"""From sm90 on, a kernel may be launched while the one before it still runs."""

import triton
import triton.language as tl

from .rows import Shape


@triton.jit
def wait_for_previous_kernel(next_may_start: tl.tensor, shape: Shape) -> None:
    """Comes before any access to memory. A kernel that starts early must call it too."""
    if shape.overlaps:
        tl.inline_asm_elementwise("griddepcontrol.wait;", "=r", [], tl.int32, False, 1)
        if next_may_start:
            tl.inline_asm_elementwise(
                "griddepcontrol.launch_dependents;", "=r", [], tl.int32, False, 1
            )
