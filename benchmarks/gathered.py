"""What sparse decode and sparse prefill share: each query token attends to slots of its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import flash_mla_rocm

from .pools import Pool
from .workload import D_V, DTYPE, PLAIN_TOKENS, SCALE, Calls

_DRAWN_AT_ONCE = 2**26  # random numbers: 270 MB


class Picks(NamedTuple):
    pool: Pool
    slots: Tensor  # int32 [requests, s_q or 1, topk]


Layer = Sequence[Picks]  # from the main cache, and then from the extra one


def random_positions(queries: int, topk: int, length: int, generator: torch.Generator) -> Tensor:
    """`[queries, topk]` positions in random order, which repeat only if `topk > length`."""
    choices = max(length, topk)
    step = max(_DRAWN_AT_ONCE // choices, 1)
    uniform = partial(torch.rand, device=generator.device, generator=generator)
    sizes = [min(step, queries - first) for first in range(0, queries, step)]
    return torch.cat([uniform(size, choices).topk(topk).indices % length for size in sizes])


class GatheredWorkload(ABC):
    """`q [requests, ..., h, d]`, and for each layer what its query tokens pick."""

    error_bar = 2.5e-3
    flash_mla_error_ratio: float | None = None
    agreement = 3e-2

    def __init__(self, q: Tensor, layers: Sequence[Layer]) -> None:
        self.q = q
        self.layers = layers

    @abstractmethod
    def _calls(self, library: Any, q: Tensor) -> Calls: ...

    def ours(self) -> Calls:
        return self._calls(flash_mla_rocm, self.q)

    def _padded_q(self, heads: int) -> Tensor:
        spare = heads - self.q.shape[-2]
        return torch.nn.functional.pad(self.q, (0, 0, 0, spare)) if spare else self.q

    def _own_heads(self, out: Tensor) -> Tensor:
        return out[..., : self.q.shape[-2], :]

    def plain(self) -> Calls:
        return [partial(self._attend, layer, slice(None), DTYPE) for layer in self.layers]

    def exact(self) -> tuple[list[int], Tensor]:
        requests = sorted({0, len(self.q) // 2, len(self.q) - 1})
        outputs = [self._attend(self.layers[-1], slice(r, r + 1), torch.float64) for r in requests]
        return requests, torch.cat(outputs)

    def _attend(self, layer: Layer, requests: slice, dtype: torch.dtype) -> Tensor:
        q = self.q[requests]
        queries = q.flatten(0, -3)
        step = max(PLAIN_TOKENS // sum(slots.shape[-1] for _, slots in layer), 1)
        outputs = []
        for first in range(0, len(queries), step):
            some = slice(first, first + step)
            parts = [
                pool.tokens(slots[requests].flatten(0, 1)[some], dtype) for pool, slots in layer
            ]
            keys = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]  # [queries, topk, d]
            weights = (queries[some].to(dtype) @ keys.mT * SCALE).softmax(-1)
            outputs.append(weights @ keys[..., :D_V])
        return torch.cat(outputs).unflatten(0, q.shape[:-2])
