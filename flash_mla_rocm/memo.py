"""What one call of a planned batch leaves for the next: where each block's work lies.

The first call in a stream or a graph finds that out and fills the memo. Later ones only read it.
"""

from collections.abc import Hashable
from typing import Any

import torch

BYTES = 72 * 1024  # `Memo::kBytes` of csrc/params.h


class Memo:
    """It serves only calls with the same offsets, lengths and mask."""

    def __init__(self, device: torch.device) -> None:
        self.room = torch.empty(BYTES, dtype=torch.uint8, device=device)
        self.filled_in: Hashable = None  # the stream and graph of the last call that used it
        self._first: dict[str, bytes] = {}  # so that one of two threads wins

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return Memo, (self.room.device,)

    def suits(self, tiling: bytes) -> bool:
        """It keeps to its first tiling, so calls that fill it at once write the same numbers."""
        return self._first.setdefault("tiling", tiling) == tiling
