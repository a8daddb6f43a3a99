"""A kernel that does nothing but read, to find the memory's ceiling."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 8192  # float32 values: eight 16-byte loads in flight for each of 256 threads


@triton.jit
def _block_sums(values: tl.tensor, sums: tl.tensor, block: tl.constexpr) -> None:
    index = tl.program_id(0)
    tl.store(sums + index, tl.sum(tl.load(values + index * block + tl.arange(0, block)), 0))


def block_sums(values: Tensor) -> Tensor:
    """`values` is contiguous float32: a multiple of BLOCK, and fewer than 2**31."""
    sums = values.new_empty(values.numel() // BLOCK)
    _block_sums[(sums.numel(),)](values, sums, BLOCK, num_warps=8)
    return sums
