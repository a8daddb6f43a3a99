"""One paged-attention problem, as each public call takes it. What must not be read is NaN.

Every call's result is `(out [1, tokens, h_q, d_v], natural lse [1, h_q, tokens] or None)`.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from einops import rearrange

import flash_mla_rocm as mla
from flash_mla_rocm.device import hardware

from . import oracle
from .accuracy import assert_matches, assert_means, assert_same_bits, bounds_for
from .cases import UNUSED_PAGE, int32
from .poison import poisoned_allocations
from .storage import BYTES, HALVES, Stored, store

WORDS = {"e4m3fn": "fp8_e4m3", "e4m3fnuz": "fp8_e4m3fnuz", "e5m2": "fp8_e5m2", "int8": "int8"}
LAYOUTS = {
    "NHD": "n p h d -> n p h d",
    "HND": "n p h d -> n h p d",
    "transposed": "n p h d -> n h d p",
    "x_packed": "n p h (d x) -> n h d p x",
    "shuffled": "n (p x) h d -> n h p d x",
}
each_native_widths = pytest.mark.parametrize(
    "widths", [(64, 64), (128, 128), (192, 128), (192, 192), (256, 256)], ids=str
)


def laid_out(data, layout):
    """A contiguous copy of an NHD cache in another layout."""
    pattern = LAYOUTS[layout]
    x = {"x": 16 // data.element_size()} if "x" in pattern else {}
    return rearrange(data, pattern, **x).clone(memory_format=torch.contiguous_format)


def offsets(counts, device="cpu"):
    return int32([0, *accumulate(counts)], device)


def each_call(*calls):
    return pytest.mark.parametrize("call", calls)


def on_the_line():
    """A block in which plans do not say how long their requests are, so no items are dealt."""
    return mock.patch("flash_mla_rocm.paged.batch._longest", return_value=0)


class Options(NamedTuple):
    scale: float
    causal: bool = True
    window_left: int = -1
    window_right: int = -1
    cap: float = 0.0
    slopes: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    # A variant, and for the oracle its mask `(s_q, length)` and scores `(scores, behind)`.
    variant: mla.Variant | None = None
    shown: Callable | None = None
    rescored: Callable | None = None


@dataclass(repr=False, eq=False)
class PagedCase:
    q: torch.Tensor  # [tokens, h_q, d]
    queries: list[int]
    lengths: list[int]
    keys: Stored  # NHD
    values: Stored
    table: torch.Tensor
    options: Options
    k_scale: torch.Tensor | None = None  # [1], [h_kv] or [pages, page_size, h_kv]
    v_scale: torch.Tensor | None = None

    def but(self, **changes):
        options = {name: changes.pop(name) for name in Options._fields if name in changes}
        return replace(self, options=self.options._replace(**options), **changes)

    def averaging(self, value):
        """A zero query, and `value(position)` in every channel of every value."""
        values = torch.full_like(self.values.values(), torch.nan)
        for request, length in enumerate(self.lengths):
            positions = torch.arange(length, device=self.q.device)
            filling = (value(positions) + 0 * positions).double()
            values[self.places(request)] = filling[:, None, None]
        values = store(values, self.values.format)
        return self.but(q=torch.zeros_like(self.q), values=values, v_scale=None)

    def places(self, request):
        page_size = self.keys.data.shape[1]
        positions = torch.arange(self.lengths[request], device=self.q.device)
        return self.table[request, positions // page_size].long(), positions % page_size

    def requests(self, numbers):
        q = self.q.split(self.queries)
        return self.but(
            q=torch.cat([q[number] for number in numbers]),
            queries=[self.queries[number] for number in numbers],
            lengths=[self.lengths[number] for number in numbers],
            table=self.table[numbers],
        )

    def tokens(self):
        """Yields each request's q, its float64 keys and values, and which of them exist."""
        caches = [
            stored.values() * (1 if scale is None else scale.double()[..., None])
            for stored, scale in ((self.keys, self.k_scale), (self.values, self.v_scale))
        ]
        for request, q in enumerate(self.q.split(self.queries)):
            pages, places = self.places(request)
            yield q, *(cache[pages.clamp(min=0), places] for cache in caches), pages >= 0

    def exact(self):
        results = [oracle.paged_request(*request, self.options) for request in self.tokens()]
        outs, lses = zip(*results, strict=True)
        return torch.cat(outs)[None], torch.cat(lses, 1)[None]

    def check(self, result="batch", exact=None, **options):
        """Compares a result, or that of the call so named, with the oracle's."""
        exact = exact or self.exact()
        if result in ("batch", "batch_hnd") and hardware(self.q.device).arch == "sm90":
            layout = "NHD" if result == "batch" else "HND"
            for sharing in (on_the_line, nullcontext):
                with sharing():
                    self.check(self.run("batch_twice", layout=layout), exact, **options)
            return
        out, lse = self.run(result) if isinstance(result, str) else result
        bounds = bounds_for(self.q.dtype, self.keys.format)
        lse = exact[1].float() if lse is None else lse
        assert_matches((out, lse), exact, bounds=bounds, **options)

    def check_means(self, call, means, counts):
        """`accuracy.assert_means`, with a mean and a count for each query token."""
        out, lse = self.run(call)
        if lse is None:
            logs = torch.tensor(counts, device=out.device).log().nan_to_num(neginf=torch.inf)
            lse = logs.expand(1, out.shape[2], -1)
        assert_means((out, lse), [means], [counts])

    def run(self, call, **overrides):
        with poisoned_allocations(self.q.device):
            return getattr(self, call)(**overrides)

    def recorded_items(self):
        """Of the last call of a check."""
        buffer = torch.empty(2**15, dtype=torch.int64, device=self.q.device)
        with mla.record_timeline(buffer):
            self.check()
        return mla.read_timeline(buffer)

    def new_out(self):
        return self.q.new_full((*self.q.shape[:2], self.values.data.shape[3]), torch.nan)

    def plan_arguments(self):
        _, page_size, h_kv, d = self.keys.data.shape
        pages = [math.ceil(length / page_size) for length in self.lengths]
        rows = [row[:count] for row, count in zip(self.table, pages, strict=True)]
        return {
            "qo_indptr": offsets(self.queries),
            "kv_indptr": offsets(pages),
            "kv_indices": torch.cat([self.table.new_empty(0), *rows]),
            "kv_len_arr": int32(self.lengths, "cpu"),
            "num_qo_heads": self.q.shape[1],
            "num_kv_heads": h_kv,
            "head_dim_qk": d,
            "head_dim_vo": self.values.data.shape[3],
            "page_size": page_size,
            "causal": self.options.causal,
            "sm_scale": self.options.scale,
            "logits_soft_cap": self.options.cap,
            "q_data_type": self.q.dtype,
            "kv_data_type": self.keys.data.dtype,
            "window_left": self.options.window_left,
            "alibi_slopes": self.options.slopes,
            "variant": self.options.variant,
        }

    def planned(self, layout="NHD", **overrides):
        attention = mla.BatchAttention(layout, self.q.device)
        attention.plan(**self.plan_arguments() | overrides)
        return attention

    def run_arguments(self, layout="NHD"):
        return {
            "q": self.q,
            "kv_cache": tuple(laid_out(each.data, layout) for each in (self.keys, self.values)),
            "k_scale": self.k_scale,
            "v_scale": self.v_scale,
            "sinks": self.options.sinks,
        }

    def batch(self, layout="NHD", attention=None, **overrides):
        attention = attention or self.planned(layout)
        return from_base_2(*attention.run(**self.run_arguments(layout) | overrides))

    def batch_twice(self, layout="NHD"):
        """On Hopper, the second run follows the memo of the first."""
        attention = self.planned(layout)
        first, second = (self.batch(layout, attention) for _ in range(2))
        assert_same_bits(*([x.nan_to_num(1e4) for x in result] for result in (first, second)))
        return second

    def batch_hnd(self):
        return self.batch("HND")

    def hygon_arguments(self):
        (s_q,) = set(self.queries)
        return {
            "out": self.new_out().unflatten(0, (-1, s_q)),
            "query": self.q.unflatten(0, (-1, s_q)),
            "key_cache": laid_out(self.keys.data, "HND"),
            "value_cache": laid_out(self.values.data, "transposed"),
            "scale": self.options.scale,
            "block_tables": self.table,
            "seq_lens": int32(self.lengths, self.q.device),
            "alibi_slopes": self.options.slopes,
            "kv_cache_dtype": WORDS.get(self.keys.format, ""),
            "q_scale": None,
            "k_scale": self.k_scale,
            "v_scale": self.v_scale,
            "max_seq_len": 0,
            "s_aux": self.options.sinks,
            "layout": 0,
            "window_left": self.options.window_left,
            "window_right": self.options.window_right,
            "causal": self.options.causal,
        }

    def hygon(self, **overrides):
        arguments = self.hygon_arguments() | overrides
        assert mla.paged_attention(*arguments.values()) is None
        return arguments["out"].flatten(0, 1)[None], None

    def _aiter_scales(self, pattern):
        return [
            scale if scale is None or scale.ndim == 1 else rearrange(scale, pattern).contiguous()
            for scale in (self.k_scale, self.v_scale)
        ]

    def asm_arguments(self):
        k_scale, v_scale = self._aiter_scales("n p h -> n h p 1")
        ragged = set(self.queries) != {1}
        return {
            "Q": self.q,
            "K": laid_out(self.keys.data, "x_packed"),
            "V": laid_out(self.values.data, "shuffled"),
            "block_tables": self.table,
            "context_lens": int32(self.lengths, self.q.device),
            "block_tables_stride0": self.table.stride(0),
            "max_qlen": max(self.queries),
            "K_QScale": k_scale,
            "V_QScale": v_scale,
            "out_": self.new_out(),
            "qo_indptr": offsets(self.queries, self.q.device) if ragged else None,
        }

    def asm(self, **overrides):
        return mla.pa_fwd_asm(*(self.asm_arguments() | overrides).values())[None], None

    def early(self):
        arguments = self.asm_arguments()
        del arguments["max_qlen"], arguments["qo_indptr"]
        return mla.pa_fwd(*(arguments | {"out_": None}).values(), 2)[None], None

    def naive_arguments(self):
        k_scale, v_scale = self._aiter_scales("n p h -> h (n p)")
        empty = self.q.new_empty(0, dtype=torch.float32)
        return {
            "query": self.q,
            "key_cache": laid_out(self.keys.data, "x_packed"),
            "value_cache": laid_out(self.values.data, "transposed"),
            "block_tables": self.table,
            "context_lens": int32(self.lengths, self.q.device),
            "k_dequant_scales": empty if k_scale is None else k_scale,
            "v_dequant_scales": empty if v_scale is None else v_scale,
            "max_seq_len": max(self.lengths),
            "num_kv_heads": self.keys.data.shape[2],
            "scale_s": self.options.scale,
            "scale_k": 1.0,
            "scale_v": 1.0,
            "block_size": self.keys.data.shape[1],
            "quant_algo": 0 if k_scale is None else min(k_scale.ndim, 2),
            "out": self.new_out(),
        }

    def naive(self, **overrides):
        return mla.pa_fwd_naive(*(self.naive_arguments() | overrides).values())[None], None

    def varlen_arguments(self):
        k, v = (
            torch.cat([each.data[self.places(request)] for request in range(len(self.lengths))])
            for each in (self.keys, self.values)
        )
        return {
            "q": self.q,
            "k": k,
            "v": v,
            "cu_seqlens_qo": offsets(self.queries, self.q.device),
            "cu_seqlens_kv": offsets(self.lengths, self.q.device),
            "max_seqlen_qo": max(self.queries),
            "max_seqlen_kv": max(self.lengths),
            "dropout_p": 0.0,
            "softmax_scale": self.options.scale,
            "causal": self.options.causal,
        }

    def varlen(self, **overrides):
        out, lse = mla.flash_attn_varlen_func(*(self.varlen_arguments() | overrides).values())
        return out[None], lse.T[None]


def from_base_2(out, lse):
    assert not (lse == torch.inf).any()
    return out[None], (lse * math.log(2)).masked_fill(lse == -torch.inf, torch.inf).T[None]


def make_paged(
    where,
    lengths,
    queries=1,
    *,
    heads=(8, 2),
    widths=None,
    page_size=16,
    dtype=torch.bfloat16,
    format=None,
    scales="tensor",
    **options,
):
    """Normal random data on shuffled pages. `scales`, of an 8-bit `format`: tensor, head, token.

    `where` is a device or a backend. The native one has every layout and format at a width of 128.
    """
    device = getattr(where, "device", where)
    widths = widths or ((128, 128) if getattr(where, "name", None) == "native" else (64, 64))
    generator = torch.Generator().manual_seed(0)
    queries = [queries] * len(lengths) if isinstance(queries, int) else queries
    counts = [math.ceil(length / page_size) for length in lengths]
    ids = 1 + torch.randperm(sum(counts) + 1, generator=generator)  # page 0 is never used
    table = torch.full((len(lengths), max(counts) + 1), UNUSED_PAGE, dtype=torch.int32)
    live = torch.zeros(len(ids) + 1, page_size, dtype=torch.bool)
    for request, pages in enumerate(ids[:-1].split(counts)):
        table[request, : len(pages)] = pages
        live[pages] = torch.arange(len(pages) * page_size).view(-1, page_size) < lengths[request]

    format = format or next(name for name, each in HALVES.items() if each is dtype)
    caches = []
    for width, typical in zip(widths, (0.037, 0.029), strict=True):
        values = torch.randn(*live.shape, heads[1], width, generator=generator)
        values[~live] = torch.nan
        scale = None
        if format in BYTES:
            shape = {"tensor": (1,), "head": (heads[1],), "token": values.shape[:3]}[scales]
            scale = typical * (1 + torch.rand(shape, generator=generator))
            values /= scale[..., None]
            scale = scale.masked_fill(~live[..., None], torch.nan) if scale.ndim > 1 else scale
            scale = scale.to(device)
        caches.append((store(values.to(device), format), scale))

    (keys, k_scale), (values, v_scale) = caches
    q = torch.randn(sum(queries), heads[0], widths[0], generator=generator).to(device, dtype)
    options = Options(**{"scale": widths[0] ** -0.5} | options)
    table = table.to(device)
    return PagedCase(q, queries, lengths, keys, values, table, options, k_scale, v_scale)


def per_head(device, low, high, heads=8):
    """A different sink or slope for each head."""
    return torch.linspace(low, high, heads, device=device)
