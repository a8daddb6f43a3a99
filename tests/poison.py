"""NaN in the memory that a call allocates, so that reading before writing shows."""

from contextlib import contextmanager

import torch


def poison_free_blocks(device):
    """Leaves NaN in the GPU allocator's free blocks of every size that scratch may have."""
    if device.type == "cuda":
        sizes = [2**power for power in range(27, 9, -2)]
        held = [torch.full((size,), 0xFF, dtype=torch.uint8, device=device) for size in sizes]
        del held


@contextmanager
def poisoned_allocations(device):
    """Inside the block, results and scratch start as NaN, or as the largest integer."""
    poison_free_blocks(device)
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")  # in which torch.empty fills what it returns
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
