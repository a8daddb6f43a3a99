"""Sparse decode over packed FP8 caches: its shapes, its inputs, and each contender's call."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import flash_mla_rocm
from flash_mla_rocm.formats import PACKED, Packed

from . import labels
from .gathered import GatheredWorkload, Layer, Picks, random_positions
from .peers import FLASH_MLA, Peers
from .pools import PAGE_SIZE, PackedPool
from .workload import (
    D_V,
    DTYPE,
    FLASH_MLA_BATCH,
    SCALE,
    Calls,
    Cost,
    Lengths,
    Rival,
    Unsupported,
    cold_layers,
    require_hopper,
    require_plannable,
    shuffled_pages,
)

USUAL_LENGTH = 8192


@dataclass(frozen=True)
class SparseCase:
    heads: int
    s_q: int
    batch: int
    topks: tuple[int, ...]  # from the main cache, and then from the extra one
    v4: bool = False
    length: int = USUAL_LENGTH  # the tokens of a request in each cache

    @classmethod
    def parse(cls, text: str) -> "SparseCase":
        """Reads a label, such as `h 16, s_q 1, b 8, top-k 128 + 512 extra, len 4096, V4`."""
        keys = {"h": None, "s_q": "1", "b": None, "top-k": None, "len": str(USUAL_LENGTH)}
        given, variant = labels.read(text, keys, ["V4"])
        match = re.fullmatch(r"([1-9]\d*)(?:\s*\+\s*([1-9]\d*)(?: extra)?)?", given["top-k"])
        if not match:
            raise ValueError(f"top-k must look like 64 or 64 + 512 extra, got {given['top-k']!r}")
        heads, s_q, batch, length = labels.counts(given, "h", "s_q", "b", "len")
        topks = tuple(int(topk) for topk in match.groups() if topk)
        return cls(heads, s_q, batch, topks, bool(variant), length)

    def __str__(self) -> str:
        label = f"h {self.heads}, s_q {self.s_q}, b {self.batch}, top-k {self.topks[0]}"
        label += "".join(f" + {topk} extra" for topk in self.topks[1:])
        label += "" if self.length == USUAL_LENGTH else f", len {self.length}"
        return label + (", V4" if self.v4 else "")

    @property
    def layout(self) -> Packed:
        return PACKED["v4" if self.v4 else "v32"]

    @property
    def lengths(self) -> Lengths:
        return Lengths(self.length)

    @property
    def picked_bytes(self) -> int:
        tokens = sum(min(self.s_q * topk, self.length) for topk in self.topks)
        return self.batch * tokens * self.layout.token_bytes

    def resized(self, batch: int, length: int) -> "SparseCase":
        return replace(self, batch=batch, length=length)

    def cost(self) -> Cost:
        elements = self.batch * self.s_q * self.heads * (self.layout.channels + D_V)  # q and out
        operations = 2 * elements * sum(self.topks)
        return Cost(self.picked_bytes + elements * DTYPE.itemsize, operations, "bf16")

    def build(self, device: torch.device, layers: int | None = None) -> "SparseWorkload":
        return SparseWorkload(self, device, layers)


class SparseWorkload(GatheredWorkload):
    """`q [b, s_q, h, d]`. A layer reads little of its caches, so layers take turns with them."""

    def __init__(self, case: SparseCase, device: torch.device, layers: int | None = None) -> None:
        generator = torch.Generator(device).manual_seed(0)
        lengths = torch.full((case.batch,), case.length, device=device)
        table, pages = shuffled_pages(lengths, PAGE_SIZE, generator)

        def picks(pool: PackedPool, topk: int) -> Picks:
            positions = random_positions(case.batch * case.s_q, topk, case.length, generator)
            positions = positions.view(case.batch, -1)
            slots = table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
            return Picks(pool, slots.int().view(case.batch, case.s_q, topk))

        layers = layers or cold_layers(case.picked_bytes)
        pool_bytes = len(case.topks) * pages * PAGE_SIZE * case.layout.token_bytes
        pools = [
            [PackedPool(pages, case.layout, generator) for _ in case.topks]
            for _ in range(min(cold_layers(pool_bytes), layers))
        ]
        shape = case.batch, case.s_q, case.heads, case.layout.channels
        super().__init__(
            torch.randn(shape, dtype=DTYPE, device=device, generator=generator),
            [list(map(picks, pools[n % len(pools)], case.topks)) for n in range(layers)],
        )
        self.case = case

    def _planned(self, library: Any, q: Tensor) -> Callable[[Layer], tuple[Tensor, Tensor]]:
        """The call for a layer. Both libraries plan during the first, which is made here."""
        plan = library.get_mla_metadata()
        named = {}
        if library is flash_mla_rocm:  # on gfx942 the shape does not say which FP8 it is
            keywords = ("kv_format", "extra_kv_format")[: len(self.case.topks)]
            named = dict.fromkeys(keywords, self.case.layout.name)

        def decode(layer: Layer) -> tuple[Tensor, Tensor]:
            main, *extra = layer
            return library.flash_mla_with_kvcache(
                q,
                main.pool.cache,
                None,
                None,
                D_V,
                *plan,
                softmax_scale=SCALE,
                causal=False,
                is_fp8_kvcache=True,
                indices=main.slots,
                extra_k_cache=extra[0].pool.cache if extra else None,
                extra_indices_in_kvcache=extra[0].slots if extra else None,
                **named,
            )

        decode(self.layers[0])
        return decode

    def _calls(self, library: Any, q: Tensor) -> Calls:
        decode = self._planned(library, q)

        def attend(layer: Layer) -> Tensor:
            return self._own_heads(decode(layer)[0])

        return [partial(attend, layer) for layer in self.layers]

    def ready(self, library: Any) -> Callable[[], object]:
        """The first layer's call, planned, with all its results."""
        q = self.q if library is flash_mla_rocm else self._flash_mla_q()
        return partial(self._planned(library, q), self.layers[0])

    def rivals(self, peers: Peers) -> list[Rival]:
        if library := peers.libraries.get(FLASH_MLA):
            return [Rival(FLASH_MLA, "", lambda: self._calls(library, self._flash_mla_q()))]
        return []

    def _flash_mla_q(self) -> Tensor:
        """q with the 64 or 128 heads that FlashMLA needs, if it can run the case."""
        case = self.case
        heads = 64 if case.heads <= 64 else 128
        require_hopper(self.q.device)
        require_plannable(case.batch, FLASH_MLA_BATCH)
        if case.heads > heads:
            raise Unsupported("takes at most 128 heads")
        if any(topk % 64 for topk in case.topks):
            raise Unsupported("needs a top-k that is a multiple of 64")
        if len(case.topks) > 1 and not case.v4:
            raise Unsupported("takes an extra cache only in the V4 format")
        if case.batch * case.s_q * heads * case.layout.channels >= 2**31:
            raise Unsupported("addresses q with 32 bits")
        return self._padded_q(heads)
