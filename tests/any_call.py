"""Every attention call behind one interface, for the tests that treat them all alike."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import flash_mla_rocm as mla

from .cases import Call
from .paged_cases import from_base_2, make_paged, per_head
from .quantized_cases import ENCODING_NAMES, make_quantized, make_ragged
from .sparse_cases import Decode, Prefill, Selection, make_sparse
from .storage import BYTES, PACKED

# What the calls name each kind of argument.
QUERIES = {"q", "q_nope", "q_pe", "query", "Q"}
CACHES = {"k_cache", "extra_k_cache", "kv_buffer", "kv", "kv_cache", "key_cache", "value_cache"}
CACHES |= {"K", "V", "k", "v"}
RESULTS = {"out", "o", "out_"}
QUERY_OFFSETS = {"qo_indptr", "cu_seqlens_qo"}


@dataclass(repr=False, eq=False)
class AnyCall(Call):
    function: Callable  # takes the arguments by name, and returns what `compare` takes
    arguments: dict
    compare: Callable
    may_be_invariant: bool = False  # whether it takes `enable_batch_invariant`

    @property
    def q(self):
        return next(value for name, value in self.arguments.items() if name in QUERIES)

    def plan(self):
        return None

    def given(self, **changes):
        return self.but(arguments=self.arguments | changes)

    def tensors(self):
        return {name: x for name, x in self.arguments.items() if isinstance(x, torch.Tensor)}

    def lists(self):
        """The tables, lengths, offsets, indices and plans."""
        return {name: x for name, x in self.tensors().items() if x.dtype is torch.int32}

    def new_results(self):
        """The result argument, if the call has one, filled with NaN."""
        return {name: x.clone() for name, x in self.tensors().items() if name in RESULTS}

    def call(self, plan=None, **overrides):
        return self.function(**self.arguments | self.new_results() | overrides)

    def check(self, result=None, *, normal=False):
        self.compare(result or self.decode(), normal=normal)


def dense_call(device, lengths, kind=("bf16", "bf16"), *, two_parts=False, **shape):
    case = make_quantized(device, kind, lengths, **shape)
    arguments = case.arguments(mla.get_mla_metadata()) | {"out": case.nan_out()}
    functions = mla.flash_mla_with_kvcache, mla.flash_mla_with_kvcache_q_nope_pe
    if case.format in PACKED:
        arguments["kv_format"], two_parts = case.format, False
    elif case.format == "int8":
        arguments |= {"k_scale": case.k_scale, "kv_cache_dtype": ENCODING_NAMES[case.format]}
        functions = (
            mla.flash_mla_with_kvcache_quantization,
            mla.flash_mla_with_kvcache_quantization_q_nope_pe,
        )
    elif case.format in BYTES:
        arguments |= {"descale_q": case.q_scale, "descale_k": case.k_scale}
        functions = mla.flash_mla_with_kvcache, mla.flash_mla_with_kvcache_fp8_with_cat
    if two_parts:
        q = arguments.pop("q")
        arguments |= {"q_nope": q[..., : case.d_v].clone(), "q_pe": q[..., case.d_v :].clone()}
    function = functions[two_parts]
    return AnyCall(function, arguments, case.check, function is mla.flash_mla_with_kvcache)


def aiter_call(device, lengths, kind=("bf16", "bf16"), *, s_q=1, **shape):
    """`s_q` is one number, or one for each request."""
    queries = [s_q] * len(lengths) if isinstance(s_q, int) else s_q
    case = make_ragged(device, kind, lengths, queries, **shape)

    def function(**arguments):
        out, lse = mla.mla_decode_fwd(**arguments)
        return out[:, None], lse[:, :, None]

    return AnyCall(function, case.arguments(), case.check)


def _sparse_case(call, device, lengths, format, holes=False, sink=False, extra=None, **shape):
    topk = max(*lengths, 1)
    case = make_sparse(device, format, call=call, b=len(lengths), topk=topk, **shape)
    if extra:
        case = case.with_extra(**extra)
    if holes:
        case = case.with_each(Selection.with_holes)
    if set(lengths) != {topk}:
        case = case.but(main=case.main.with_lengths(lengths))
    return case.with_sink() if sink else case


def sparse_call(device, lengths, format="bf16", **options):
    """`lengths` are those of the lists, and `extra` holds the arguments of `with_extra`."""
    case = _sparse_case(Decode, device, lengths, format, **options)
    arguments = case.arguments() | {"out": case.nan_out()}
    return AnyCall(mla.flash_mla_with_kvcache, arguments, case.check, True)


def prefill_call(device, lengths, format="bf16", **options):
    case = _sparse_case(Prefill, device, lengths, format, **options)

    def function(**arguments):
        out, max_logits, lse = mla.flash_mla_sparse_fwd(**arguments)
        return out[:, None], lse[:, :, None], max_logits[:, :, None]

    return AnyCall(function, case.arguments() | {"out": case.nan_out()[:, 0]}, case.check)


def _paged_case(device, lengths, s_q=1, h_q=16, h_kv=1, sink=False, alibi=False, **options):
    options = {"widths": (128, 128), "heads": (h_q, h_kv)} | options
    if sink:
        options["sinks"] = per_head(device, -1, 5, h_q)
    if alibi:
        options["slopes"] = per_head(device, 0, 0.05, h_q)
    return make_paged(device, lengths, s_q, **options)


def batch_call(device, lengths, *, layout="NHD", runs=1, **options):
    """`BatchAttention`'s `plan` and `run` as one call, which therefore synchronises."""
    case = _paged_case(device, lengths, **options)
    planned, given = case.plan_arguments(), case.run_arguments(layout) | {"out": case.new_out()}
    if case.keys.data.shape == case.values.data.shape:
        given["kv_cache"] = torch.stack(given["kv_cache"], 1)

    def function(**arguments):
        attention = mla.BatchAttention(layout, getattr(arguments["q"], "device", device))
        attention.plan(**{name: x for name, x in arguments.items() if name not in given})
        for _ in range(runs):
            result = attention.run(**{name: arguments[name] for name in given})
        return from_base_2(*result)

    return AnyCall(function, planned | given, case.check, True)


def _without_lse(out):
    return out[None], out.new_empty((1, 0, 0), dtype=torch.float32)


def _check_out(case, result, normal):
    case.check((result[0], None), normal=normal)


def hygon_call(device, lengths, **options):
    case = _paged_case(device, lengths, **options)

    def function(**arguments):
        mla.paged_attention(**arguments)
        return _without_lse(arguments["out"].flatten(0, 1))

    return AnyCall(function, case.hygon_arguments(), partial(_check_out, case), True)


def asm_call(device, lengths, **options):
    case = _paged_case(device, lengths, **options)

    def function(**arguments):
        return _without_lse(mla.pa_fwd_asm(**arguments))

    return AnyCall(function, case.asm_arguments(), partial(_check_out, case), True)


def varlen_call(device, lengths, **options):
    case = _paged_case(device, lengths, **options)

    def function(**arguments):
        out, lse = mla.flash_attn_varlen_func(**arguments)
        return out[None], lse.T[None]

    return AnyCall(function, case.varlen_arguments(), case.check)


CALLS = {
    "dense": dense_call,
    "fp8": partial(dense_call, kind=("e4m3fn", "e4m3fn")),
    "packed": partial(dense_call, kind=("v32", "bf16")),
    "aiter": aiter_call,
    "sparse": sparse_call,
    "prefill": prefill_call,
    "batch": batch_call,
    "hygon": hygon_call,
    "asm": asm_call,
    "varlen": varlen_call,
}


def each_maker(*names):
    """Parametrises a test by `make(device, lengths, **shape)`, for these calls or for all."""
    return pytest.mark.parametrize(
        "make", [CALLS[name] for name in names or CALLS], ids=names or CALLS
    )
