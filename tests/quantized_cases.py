"""Dense decode calls over 8-bit caches, and AITER's ragged call over any cache."""

from dataclasses import dataclass

import pytest
import torch

import flash_mla_rocm

from . import oracle
from .accuracy import assert_matches, bounds_for
from .cases import UNUSED_PAGE, Call, Case, int32, make_case
from .storage import BYTES, HALVES, Stored, store

ENCODING_NAMES = {
    "e4m3fn": "fp8_e4m3",
    "e4m3fnuz": "fp8_e4m3fnuz",
    "e5m2": "fp8_e5m2",
    "int8": "int8",
}
# What a stored 1 stands for: neither 1 nor a power of two, and normal noise fills the range.
K_SCALES = {"e4m3fn": 0.0137, "e4m3fnuz": 0.0291, "e5m2": 1.3e-4, "int8": 0.0413}
Q_SCALE = 0.0319

# (cache, query)
NATIVE_KINDS = [
    ("e4m3fn", "bf16"),
    ("e4m3fn", "e4m3fn"),
    ("e5m2", "bf16"),
    ("int8", "bf16"),
    ("v32", "bf16"),
]
FP16_KINDS = [(cache, "fp16") for cache, query in NATIVE_KINDS if query == "bf16"]
FNUZ_KINDS = [("e4m3fnuz", "bf16"), ("e4m3fnuz", "e4m3fnuz")]


def each_kind(kinds=NATIVE_KINDS):
    return pytest.mark.parametrize("kind", kinds, ids="-".join)


@dataclass(repr=False, eq=False)
class QuantizedCase(Case):
    """Goes through `flash_mla_with_kvcache`, or for int8 through the call that names encodings."""

    format: str = "e4m3fn"
    q_scale: torch.Tensor | None = None
    k_scale: torch.Tensor | None = None
    logit_cap: float = 0.0

    def values(self):
        return Stored(self.cache, self.format).values()

    def with_values(self, values, **options):
        return self.but(cache=store(values, self.format, **options).data)

    def requests(self, index):
        def some(scale):
            return scale if scale is None or len(scale) == 1 else scale[index]

        case = super(QuantizedCase, self.but(q=self.q.view(torch.uint8))).requests(index)
        scales = {"q_scale": some(self.q_scale), "k_scale": some(self.k_scale)}
        return case.but(q=case.q.view(self.q.dtype), **scales)

    def averaging(self, value_at):
        plain = Case.averaging(self.but(cache=self.values()), value_at)
        return self.with_values(plain.cache, exact=True).but(q_scale=None, k_scale=None)

    def call(self, plan=None, **overrides):
        arguments = self.arguments(plan)
        if self.format == "int8":
            arguments |= {"k_scale": self.k_scale, "kv_cache_dtype": "int8"}
            return flash_mla_rocm.flash_mla_with_kvcache_quantization(**arguments | overrides)
        arguments |= {"is_fp8_kvcache": True, "descale_q": self.q_scale, "descale_k": self.k_scale}
        return flash_mla_rocm.flash_mla_with_kvcache(**arguments | overrides)

    def exact(self):
        q_scale, k_scale = (
            1 if scale is None else scale.double().view(-1, 1, 1, 1)
            for scale in (self.q_scale, self.k_scale)
        )
        q = Stored(self.q, _name_of(self.q.dtype)).values() * q_scale * k_scale
        options = self.d_v, self.scale, self.causal, self.logit_cap
        out, lse = oracle.dense_decode(q, self.values(), self.table, self.lengths, *options)
        return out * k_scale, lse

    def bounds(self):
        return bounds_for(self.q.dtype, self.format)


def _name_of(dtype):
    return next(name for name, known in (HALVES | BYTES).items() if known is dtype)


def make_quantized(device, kind, lengths, **shape):
    """`make_case`, stored as `kind` with one scale for each plain 8-bit tensor."""
    cache_format, q_format = kind
    plain = make_case(device, lengths, dtype=torch.float32, **shape)
    q_scale, k_scale = Q_SCALE if q_format in BYTES else None, K_SCALES.get(cache_format)
    q = store(plain.q / (q_scale or 1), q_format).data
    cache = store(plain.cache.div_(k_scale or 1), cache_format).data
    scales = [x and torch.tensor([x], device=device) for x in (q_scale, k_scale)]
    fields = vars(plain) | {"q": q, "cache": cache}
    return QuantizedCase(**fields, format=cache_format, q_scale=scales[0], k_scale=scales[1])


def starts(counts):
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()


class RaggedCall(Call):
    """`mla_decode_fwd` for the last `queries[r]` query tokens of each request of a dense case.

    Results come as `[T, 1, h_q, d_v]` and `[T, h_q, 1]`.
    """

    def __init__(self, dense, queries):
        self.dense, self.d_v = dense, dense.d_v
        device, s_q = dense.q.device, dense.q.shape[1]
        queries = int32(queries, device)
        self.kept = torch.arange(s_q, device=device) >= s_q - queries[:, None]
        self.q = dense.q.view(torch.uint8)[self.kept].view(dense.q.dtype)[:, None]
        page_size = dense.cache.shape[1]
        pages = (dense.lengths + page_size - 1) // page_size
        live = torch.arange(dense.table.shape[1], device=device) < pages[:, None]
        self.lists = {
            "qo_indptr": starts(queries),
            "kv_indptr": starts(pages),
            "kv_indices": torch.cat([dense.table[live], int32([UNUSED_PAGE] * 3, device)]),
            "kv_last_page_lens": (dense.lengths - 1) % page_size + 1,
        }

    def plan(self):
        return None

    def arguments(self):
        dense = self.dense
        return {
            "q": self.q[:, 0],
            "kv_buffer": dense.cache,
            "o": self.nan_out()[:, 0],
            **self.lists,
            "max_seqlen_q": dense.q.shape[1],
            "page_size": dense.cache.shape[1],
            "nhead_kv": dense.cache.shape[2],
            "sm_scale": dense.scale,
            "logit_cap": dense.logit_cap,
            "q_scale": dense.q_scale,
            "kv_scale": dense.k_scale,
            "return_lse": True,
            "causal": dense.causal,
        }

    def call(self, plan=None, **overrides):
        arguments = self.arguments() | overrides
        _, lse = flash_mla_rocm.mla_decode_fwd(**arguments)
        return arguments["o"][:, None], lse[:, :, None]

    def check(self, result=None, *, normal=True, tokens=slice(None)):
        result, (out, lse) = result or self.decode(), self.dense.exact()
        exact = out[self.kept][tokens, None], lse.transpose(1, 2)[self.kept][tokens, :, None]
        result = [part[tokens] for part in result]
        assert_matches(result, exact, normal=normal, bounds=self.dense.bounds())


def make_ragged(device, kind, lengths, queries, *, logit_cap=0.0, causal=True, **shape):
    dense = make_quantized(device, kind, lengths, s_q=max(queries), causal=causal, **shape)
    return RaggedCall(dense.but(logit_cap=logit_cap), queries)
