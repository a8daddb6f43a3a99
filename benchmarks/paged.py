"""Paged attention for GQA models: its shapes, its inputs, and each contender's call."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import flash_mla_rocm

from . import labels
from .peers import AITER, FA3, OUR_NHD, Peers
from .workload import (
    DTYPE,
    Calls,
    Cost,
    Lengths,
    Rival,
    Unsupported,
    as_on,
    cold_layers,
    require_hopper,
    require_mi300,
    shuffled_pages,
)

FP8 = torch.float8_e4m3fn
_VARIANTS = ("FP8", "Hygon", "Hygon FP8", "AITER", "AITER FP8")


def _pair(given: dict[str, str], key: str) -> list[int]:
    """`32/8` is two counts, and `32` the same one twice."""
    first, slash, second = given[key].partition("/")
    return [labels.counts({key: part}, key)[0] for part in (first, second if slash else first)]


@dataclass(frozen=True)
class PagedCase:
    heads: int
    cache_heads: int
    d: int
    d_v: int
    s_q: int
    batch: int
    lengths: Lengths
    page_size: int
    prefill: int  # the queries of the first request
    variant: str  # "" for a bf16 NHD cache, or one of _VARIANTS

    @classmethod
    def parse(cls, text: str) -> "PagedCase":
        """Reads a label, such as `h 32/8, d 192/128, s_q 1, b 8, len ~4096, page 16, FP8`."""
        keys = {"h": None, "d": "128", "s_q": "1", "b": None, "len": None, "page": "16"}
        given, variant = labels.read(text, keys | {"prefill": ""}, _VARIANTS)
        given["prefill"] = given["prefill"] or given["s_q"]
        s_q, batch, page_size, prefill = labels.counts(given, "s_q", "b", "page", "prefill")
        (heads, cache_heads), (d, d_v) = _pair(given, "h"), _pair(given, "d")
        if heads % cache_heads:
            raise ValueError(
                f"h must be query heads/cache heads that divide them, got {given['h']!r}"
            )
        if prefill != s_q and variant.startswith("Hygon"):
            raise ValueError("Hygon's call has one s_q for all requests, so it takes no prefill")
        lengths = Lengths.parse(given["len"])
        return cls(heads, cache_heads, d, d_v, s_q, batch, lengths, page_size, prefill, variant)

    def __str__(self) -> str:
        widths = f"{self.d}" if self.d == self.d_v else f"{self.d}/{self.d_v}"
        label = f"h {self.heads}/{self.cache_heads}, d {widths}, s_q {self.s_q}, b {self.batch}"
        label += f", len {self.lengths}, page {self.page_size}"
        label += "" if self.prefill == self.s_q else f", prefill {self.prefill}"
        return label + (f", {self.variant}" if self.variant else "")

    @property
    def cache_dtype(self) -> torch.dtype:
        return FP8 if self.variant.endswith("FP8") else DTYPE

    def requests(self) -> tuple[list[int], list[int]]:
        """The queries and the length of each. None is shorter than its queries."""
        queries = [self.prefill, *[self.s_q] * (self.batch - 1)]
        return queries, list(map(max, queries, self.lengths.draw(self.batch)))

    def cache_bytes(self) -> int:
        token = self.cache_heads * (self.d + self.d_v) * self.cache_dtype.itemsize
        return sum(self.requests()[1]) * token

    def resized(self, batch: int, length: int) -> "PagedCase":
        return replace(self, batch=batch, lengths=replace(self.lengths, mean=length))

    def cost(self) -> Cost:
        queries, lengths = self.requests()
        channels = self.heads * (self.d + self.d_v)
        visible = sum(q * n - q * (q - 1) // 2 for q, n in zip(queries, lengths, strict=True))
        row_bytes = sum(queries) * channels * DTYPE.itemsize  # of q and out
        return Cost(self.cache_bytes() + row_bytes, 2 * visible * channels, "bf16")

    def build(self, device: torch.device, layers: int | None = None) -> "PagedWorkload":
        return PagedWorkload(self, device, layers)


class PagedWorkload:
    """`q [tokens, h, d]`, and for each layer NHD keys and values. Outputs go by query token."""

    error_bar = 2.5e-3
    flash_mla_error_ratio: float | None = None

    def __init__(self, case: PagedCase, device: torch.device, layers: int | None = None) -> None:
        generator = torch.Generator(device).manual_seed(0)
        normal = partial(torch.randn, dtype=DTYPE, device=device, generator=generator)
        ints = partial(torch.tensor, dtype=torch.int32, device=device)
        self.case, self.scale = case, case.d**-0.5
        self.stored = as_on(device, case.cache_dtype)
        # FlashAttention-3 rounds its probabilities to the cache's type.
        self.agreement = 1e-1 if case.cache_dtype == FP8 else 3e-2
        queries, self.host_lengths = case.requests()
        self.host_starts = [0, *accumulate(queries)]
        self.starts, self.lengths = ints(self.host_starts), ints(self.host_lengths)
        self.table, pages = shuffled_pages(self.lengths, case.page_size, generator)
        # It also needs q in that type, so q has only numbers that the type holds.
        self.q = normal((sum(queries), case.heads, case.d)).to(self.stored).to(DTYPE)
        sizes = pages, case.page_size, case.cache_heads
        self.layers = [
            [normal((*sizes, width)).to(self.stored) for width in (case.d, case.d_v)]
            for _ in range(layers or cold_layers(case.cache_bytes()))
        ]

    def _new_out(self) -> Tensor:
        return self.q.new_empty((*self.q.shape[:2], self.case.d_v))

    def ours(self) -> Calls:
        layout = self.case.variant.removesuffix("FP8").strip()
        return {"": self._nhd, "Hygon": self._hygon, "AITER": self._aiter}[layout]()

    def _nhd(self) -> Calls:
        case = self.case
        counts = (self.lengths + case.page_size - 1) // case.page_size
        live = torch.arange(self.table.shape[1], device=counts.device) < counts[:, None]
        page_starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        attention = flash_mla_rocm.BatchAttention("NHD", self.q.device)
        attention.plan(
            *(self.starts, page_starts, self.table[live], self.lengths),
            *(case.heads, case.cache_heads, case.d, case.d_v, case.page_size),
            causal=True,
            kv_data_type=self.stored,
        )
        lse = self.q.new_empty(self.q.shape[:2], dtype=torch.float32)

        def attend(keys: Tensor, values: Tensor) -> Tensor:
            return attention.run(self.q, (keys, values), self._new_out(), lse)[0]

        return [partial(attend, *layer) for layer in self.layers]

    def _hygon(self) -> Calls:
        def attend(keys: Tensor, values: Tensor) -> Tensor:
            out, q = (
                each.unflatten(0, (self.case.batch, -1)) for each in (self._new_out(), self.q)
            )
            flash_mla_rocm.paged_attention(
                out, q, keys, values, self.scale, self.table, self.lengths
            )
            return out.flatten(0, 1)

        return [
            partial(attend, k.transpose(1, 2).contiguous(), v.permute(0, 2, 3, 1).contiguous())
            for k, v in self.layers
        ]

    def _aiter(self, library: Any = flash_mla_rocm) -> Calls:
        x, most = 16 // self.case.cache_dtype.itemsize, max(self.case.s_q, self.case.prefill)
        return [
            partial(
                library.pa_fwd_asm,
                self.q,
                keys.unflatten(3, (-1, x)).permute(0, 2, 3, 1, 4).contiguous(),
                values.unflatten(1, (-1, x)).permute(0, 3, 1, 4, 2).contiguous(),
                *(self.table, self.lengths, self.table.stride(0), most),
                out_=self._new_out(),
                qo_indptr=self.starts if most > 1 else None,
            )
            for keys, values in self.layers
        ]

    def rivals(self, peers: Peers) -> list[Rival]:
        """Where no peer reads a layout, it races our call on the same values in NHD."""
        aiter = peers.libraries.get(AITER)
        if aiter and self.case.variant in ("", "AITER"):
            return [Rival(AITER, "", partial(self._their_aiter, aiter))]
        if self.case.variant not in ("", "FP8"):
            return [Rival(OUR_NHD, "", self._nhd)]
        fa3 = peers.libraries.get(FA3)
        return [Rival(FA3, f"splits {n}", partial(self._fa3, fa3, n)) for n in (0, 32) if fa3]

    def _their_aiter(self, library: Any) -> Calls:
        """It gets the same values in its own layout."""
        require_mi300(self.q.device)
        case = self.case
        if (case.d, case.d_v, case.page_size, case.s_q, case.prefill) != (128, 128, 16, 1, 1):
            raise Unsupported("is called only for one query, widths of 128 and pages of 16")
        if case.heads > 16 * case.cache_heads:
            raise Unsupported("is called only for up to 16 heads to a cache head")
        return self._aiter(library)

    def _fa3(self, library: Any, splits: int) -> Calls:
        require_hopper(self.q.device)
        case, q = self.case, self.q.to(self.case.cache_dtype)
        common = {
            "cache_seqlens": self.lengths,
            "cu_seqlens_q": self.starts,
            "max_seqlen_q": max(case.s_q, case.prefill),
            "causal": True,
            "num_splits": splits,
        }
        plan = library.get_scheduler_metadata(
            batch_size=case.batch,
            max_seqlen_k=self.table.shape[1] * case.page_size,
            num_heads_q=case.heads,
            num_heads_kv=case.cache_heads,
            headdim=case.d,
            headdim_v=case.d_v,
            qkv_dtype=case.cache_dtype,
            page_size=case.page_size,
            **common,
        )
        common |= {"page_table": self.table, "softmax_scale": self.scale}
        attend = partial(library.flash_attn_with_kvcache, q, scheduler_metadata=plan, **common)
        return [partial(attend, *layer) for layer in self.layers]

    def plain(self) -> Calls:
        def attend(keys: Tensor, values: Tensor) -> Tensor:
            spans = enumerate(map(range, self.host_starts, self.host_starts[1:]))
            return torch.cat([self._attend(keys, values, *span, DTYPE) for span in spans])

        return [partial(attend, *layer) for layer in self.layers]

    def exact(self) -> tuple[list[int], Tensor]:
        """Up to 32 queries each of the first, the shortest, a middling and the longest request."""
        by_length = sorted(range(self.case.batch), key=self.host_lengths.__getitem__)
        keys, values = self.layers[-1]
        tokens, outputs = [], []
        for request in sorted({0, by_length[0], by_length[len(by_length) // 2], by_length[-1]}):
            first, end = self.host_starts[request : request + 2]
            chosen = range(first, end, -(-(end - first) // 32))
            tokens += list(chosen)
            outputs.append(self._attend(keys, values, request, chosen, torch.float64))
        return tokens, torch.cat(outputs)

    def _attend(
        self, keys: Tensor, values: Tensor, request: int, tokens: range, dtype: torch.dtype
    ) -> Tensor:
        """Gathers the request's pages, and attends to them in `dtype` for some of its queries."""
        length = self.host_lengths[request]
        pages = self.table[request, : -(-length // self.case.page_size)]
        k, v = (
            each.view(torch.uint8)[pages].view(each.dtype).flatten(0, 1)[:length].to(dtype)
            for each in (keys, values)
        )
        chosen = torch.arange(tokens.start, tokens.stop, tokens.step, device=k.device)
        q = self.q[chosen].to(dtype).unflatten(1, (self.case.cache_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", q, k) * self.scale
        last = chosen[:, None] + length - self.host_starts[request + 1]
        scores.masked_fill_(torch.arange(length, device=k.device) > last, -torch.inf)
        return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v).flatten(1, 2)
