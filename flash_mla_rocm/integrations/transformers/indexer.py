"""Runs DeepSeek-V3.2's own indexer, and keeps its keys beside the layer's pages.

Before transformers 5.26 it takes a mask and keeps a key for each column. From then on it takes
running counts of the real tokens, and keeps the keys of those alone.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .step import Step


class _Keys(NamedTuple):
    """Is the indexer's cache. Each method stores a step's `[b, s, d]` keys, and returns all."""

    step: Step

    def update_indexer(self, keys: Tensor, layer: int) -> Tensor:
        stored = self._stored(keys, layer)
        stored[:, self.step.past :] = keys
        return stored

    def update_compressed_states(self, keys: Tensor, layer: int, counts: Tensor, s: int) -> Tensor:
        ranks = counts[:, self.step.past, None] + torch.arange(s, device=keys.device)
        return self._stored(keys, layer).scatter_(1, ranks[..., None].expand_as(keys), keys)

    def _stored(self, keys: Tensor, layer: int) -> Tensor:
        step = self.step
        shape = step.b, step.capacity, keys.shape[2]
        buffer = step.cache.layers[layer].reserve("indexer", shape, keys.dtype)
        return buffer[:, : step.past + step.s]


def selected_slots(indexer: Any, step: Step, inputs: tuple[Any, ...]) -> Tensor:
    """`[b, s, topk]`, or -1. `inputs` are the hidden states, the query's latent and the angles."""
    if hasattr(sys.modules[type(indexer).__module__], "select_indexer_tokens"):
        columns = indexer(*inputs, step.real_counts, _Keys(step)).long()
        columns, chosen = columns.clamp(min=0), columns >= 0
    else:
        columns = indexer(*inputs, step.visible, None, _Keys(step)).long()
        chosen = step.visible.gather(2, columns)  # it pads its choice with hidden columns
    return step.column_slots[:, None].expand(-1, step.s, -1).gather(2, columns).where(chosen, -1)
