"""Sparse prefill over a bf16 cache: its shapes, its inputs, and each contender's call."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import labels
from .gathered import GatheredWorkload, Picks, random_positions
from .peers import FLASH_MLA, Peers
from .pools import PlainPool
from .workload import D_V, DTYPE, SCALE, Calls, Cost, D, Lengths, Rival, Unsupported, require_hopper

_LAYERS = 2  # a call reads each token many times, so it warms L2 itself


@dataclass(frozen=True)
class PrefillCase:
    heads: int
    s_q: int
    s_kv: int
    topk: int
    d: int = D

    @classmethod
    def parse(cls, text: str) -> "PrefillCase":
        """Reads a label, such as `h 64, s_q 4096, s_kv 32768, top-k 512, d 512`."""
        keys = {"h": None, "s_q": None, "s_kv": None, "top-k": None, "d": str(D)}
        case = cls(*labels.counts(labels.read(text, keys)[0], *keys))
        if case.d not in (D, D_V):
            raise ValueError(f"d must be {D} or {D_V}, got {case.d}")
        return case

    def __str__(self) -> str:
        d = "" if self.d == D else f", d {self.d}"
        return f"h {self.heads}, s_q {self.s_q}, s_kv {self.s_kv}, top-k {self.topk}{d}"

    @property
    def batch(self) -> int:
        return self.s_q

    @property
    def lengths(self) -> Lengths:
        return Lengths(self.s_kv)

    def resized(self, batch: int, length: int) -> "PrefillCase":
        return replace(self, s_q=batch, s_kv=length)

    def cost(self) -> Cost:
        elements = self.s_q * self.heads * (self.d + D_V)  # q and out
        picked = min(self.s_q * self.topk, self.s_kv) * self.d
        return Cost((picked + elements) * DTYPE.itemsize, 2 * elements * self.topk, "bf16")

    def build(self, device: torch.device, layers: int | None = None) -> "PrefillWorkload":
        return PrefillWorkload(self, device, layers)


class PrefillWorkload(GatheredWorkload):
    """`q [s_q, h, d]`; every query token counts as a request."""

    def __init__(self, case: PrefillCase, device: torch.device, layers: int | None = None) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def picks() -> Picks:
            slots = random_positions(case.s_q, case.topk, case.s_kv, generator)
            return Picks(PlainPool(case.s_kv, case.d, generator), slots.int().unsqueeze(1))

        shape = case.s_q, case.heads, case.d
        super().__init__(
            torch.randn(shape, dtype=DTYPE, device=device, generator=generator),
            [[picks()] for _ in range(layers or _LAYERS)],
        )
        self.case = case

    def _calls(self, library: Any, q: Tensor) -> Calls:
        def attend(picks: Picks) -> Tensor:
            results = library.flash_mla_sparse_fwd(q, picks.pool.cache, picks.slots, SCALE, D_V)
            return self._own_heads(results[0])

        return [partial(attend, picks) for (picks,) in self.layers]

    def rivals(self, peers: Peers) -> list[Rival]:
        """vLLM's FlashMLA has kernels for 8, 16 and 32 heads, but padding to 64 can be faster."""
        library, heads = peers.libraries.get(FLASH_MLA), self.case.heads
        if not library:
            return []
        padded = -(-heads // 64) * 64
        settings = {"": padded}
        if few := [count for count in (8, 16, 32) if count >= heads]:
            settings[f"for {few[0]} heads"] = few[0]
        return [
            Rival(FLASH_MLA, setting, partial(self._flash_mla, library, count))
            for setting, count in settings.items()
        ]

    def _flash_mla(self, library: Any, heads: int) -> Calls:
        require_hopper(self.q.device)
        if heads > 128:
            raise Unsupported("takes at most 128 heads")
        if self.case.topk % 128:
            raise Unsupported("needs a top-k that is a multiple of 128")
        if self.case.s_q * heads * self.case.d >= 2**31:
            raise Unsupported("addresses q with 32 bits")
        return self._calls(library, self._padded_q(heads))
