"""Where the tokens of one forward pass go: worked out once, and shared by all layers."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache

from ...schedule import FlashMLASchedMeta
from .cache import PAGE_SIZE, PagedLayer


class Step:
    """`s` new columns for each of `b` requests, of which the first may be padding."""

    def __init__(self, cache: Cache, b: int, s: int, attention_mask: object) -> None:
        first: PagedLayer = cache.layers[0]
        self.cache, self.b, self.s = cache, b, s
        self.storage = first.storage
        self.past = first.get_seq_length()
        self.capacity = first.capacity_for(self.past + s)
        self.real = _real_columns(first.real, b, s, attention_mask)
        self.plan = FlashMLASchedMeta()  # filled by the first layer

        new = self.real[:, self.past :]
        lengths = np.array([np.count_nonzero(row) for row in self.real])  # quicker than by axis
        # The real tokens come last, so the step's columns end at each request's length.
        slots = np.where(new, self._first_slots() + lengths[:, None] + np.arange(-s, 0), -1)
        self.lengths = self._to_device(lengths)  # [b], with the new tokens
        self.slots = self._to_device(slots.flatten())  # [b * s], -1 for padding

    @cached_property
    def block_table(self) -> Tensor:
        pages = self.b * self.capacity // PAGE_SIZE
        return torch.arange(pages, dtype=torch.int32, device=self.storage.device).view(self.b, -1)

    @cached_property
    def run_starts(self) -> Tensor:
        """`[2 b + 1]` offsets among the step's tokens: each request's padding, then the rest."""
        ends = np.arange(1, self.b + 1) * self.s
        firsts = ends - self.real[:, self.past :].sum(1)
        return self._to_device(np.append(0, np.stack([firsts, ends], axis=1)))

    @cached_property
    def real_counts(self) -> Tensor:
        """`[b, columns + 1]`, the real tokens before each column."""
        return torch.nn.functional.pad(self._to_device(self.real).cumsum(1), (1, 0))

    @cached_property
    def column_slots(self) -> Tensor:
        """`[b, columns]`, the slot of each column, or -1 for padding."""
        slots = self._to_device(self._first_slots()) + self.real_counts[:, :-1]
        return slots.int().where(self.real_counts.diff() != 0, -1)

    @cached_property
    def visible(self) -> Tensor:
        """`[b, s, columns]`, whether a query may see a column."""
        columns = torch.arange(self.past + self.s, device=self.storage.device)
        return (columns <= columns[self.past :, None]) & (self.column_slots >= 0)[:, None]

    def pages(self, layer: int, name: str, token: tuple[int, int], dtype: torch.dtype) -> Tensor:
        """A layer's `[pages, PAGE_SIZE, heads, width]`, with room for this step."""
        return self.cache.layers[layer].pages(name, (self.b, self.capacity, *token), dtype)

    def commit(self) -> None:
        for layer in self.cache.layers:
            layer.commit(self.real, self.capacity)

    def _first_slots(self) -> np.ndarray:
        return np.arange(self.b)[:, None] * self.capacity

    def _to_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype(np.int32)).to(self.storage.device, non_blocking=True)


def _real_columns(cached: np.ndarray, b: int, s: int, mask: object) -> np.ndarray:
    """The boolean `[b, past + s]` on the host, from the cache's record and the caller's mask."""
    past = cached.shape[1]
    if past and len(cached) != b:
        raise ValueError(f"past_key_values holds {len(cached)} requests, but the input has {b}")
    if mask is None:
        return np.concatenate([cached.reshape(b, past), np.ones((b, s), dtype=bool)], axis=1)
    if not isinstance(mask, Tensor) or mask.shape != (b, past + s):
        got = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"attention_mask must be a padding mask of shape {[b, past + s]}, got {got}"
        )
    real = (mask != 0).cpu().numpy()
    if past and not np.array_equal(real[:, :past], cached):
        raise ValueError("attention_mask must not change for the tokens in past_key_values")
    if (real[:, past:-1] & ~real[:, past + 1 :]).any():
        raise ValueError(
            "attention_mask has padding after a new token: pad on the left (padding_side='left')"
        )
    return real
