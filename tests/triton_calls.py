"""Calls with uninitialised tensors, for looking at what the Triton backend would launch."""

from typing import NamedTuple

import torch

from flash_mla_rocm.formats import FORMATS, Cache, Packed
from flash_mla_rocm.params import (
    PLAN_COLUMNS,
    Cutting,
    MergeParams,
    MlaDecodeParams,
    Ragged,
    ReadCacheParams,
    ScheduleParams,
    Selection,
    SparseDecodeParams,
    SparsePrefillParams,
    States,
    TopkToSlotsParams,
    WriteCacheParams,
    sharing,
)

from .triton_paged_calls import resized_paged_calls, varied_paged_calls

PROCESSORS = 132


class Case(NamedTuple):
    heads: int = 16
    d: int = 576
    d_v: int = 512
    page_size: int = 64
    dtype: torch.dtype = torch.bfloat16  # of q
    form: str = "bf16"


def ints(*shape):
    return torch.empty(*shape, dtype=torch.int32)


def floats(*shape):
    return torch.empty(*shape, dtype=torch.float32)


def cache_of(case, pages=7):
    form = FORMATS[case.form]
    width = form.token_bytes if isinstance(form, Packed) else case.d
    dtype = form.number.dtype if case.form in ("bf16", "fp16") else torch.uint8
    return Cache(torch.empty(pages, case.page_size, 1, width, dtype=dtype), form)


def decode_params(case, b=3, columns=5, pages=7, s_q=1, processors=PROCESSORS):
    cut = sharing(s_q * case.heads, 1, processors)
    out_dtype = case.dtype if case.dtype.itemsize == 2 else torch.bfloat16
    return MlaDecodeParams(
        q=torch.empty(b, s_q, case.heads, case.d, dtype=case.dtype),
        q_pe=None,
        cache=cache_of(case, pages),
        block_table=ints(b, columns),
        lengths=ints(b),
        scale=0.1,
        causal=True,
        sharing=cut,
        plan=ints(cut.parts, PLAN_COLUMNS),
        split=True,
        out=torch.empty(b, s_q, case.heads, case.d_v, dtype=out_dtype),
        lse=floats(b, case.heads, s_q),
    )


def ragged_params(case):
    call = decode_params(case, b=1)
    return call._replace(plan=None, logit_cap=30.0, ragged=Ragged(ints(2), 1, ints(2)))


def sparse_params(case, extra=None, b=3, s_q=1, topk=100, pages=7, optional=True):
    call = decode_params(case, b=b, s_q=s_q)
    selections = tuple(
        Selection(
            cache_of(case._replace(form=form), pages),
            ints(b, s_q, topk),
            ints(b) if optional else None,
        )
        for form in (case.form, extra)
        if form
    )
    sink = floats(case.heads) if optional else None
    cut = sharing(case.heads, 1, PROCESSORS)
    return SparseDecodeParams(call.q, selections, sink, 0.1, cut, None, True, call.out, call.lse)


def prefill_params(case, **sizes):
    call = sparse_params(case, **sizes)
    statistics = (call.lse[..., 0], call.lse[..., 0])
    q, out = call.q[:, 0], call.out[:, 0]
    return SparsePrefillParams(q, call.selections[0], call.sink, 0.1, out, *statistics)


def write_params(case, tokens=3, pages=7):
    source = torch.empty(1, tokens, case.d, dtype=case.dtype)
    slots = torch.empty(tokens, dtype=torch.int64)
    return WriteCacheParams(
        source[..., :512], source[..., 512:], slots, None, cache_of(case, pages)
    )


def read_params(case, pages=7):
    out = torch.empty(pages, case.page_size, 1, case.d, dtype=torch.bfloat16)
    return ReadCacheParams(cache_of(case, pages), out)


def merge_params(tokens=3, n=2, heads=16, d=512, dtype=torch.bfloat16, optional=True):
    """With the transposed `lse` of vLLM's call, whose strides follow the tokens."""
    first, second = (
        States(
            torch.empty(tokens, count, heads, d, dtype=dtype),
            floats(heads, count, tokens).permute(2, 1, 0),
        )
        for count in (n, 1)
    )
    call = MergeParams(first, second, second.out[:, 0], second.lse[:, 0])
    if not optional:
        return call
    return call._replace(
        base_2=True, sink=floats(heads), mask=torch.empty(tokens, dtype=torch.bool)
    )


def resized_calls():
    """Calls that differ only in what must compile nothing.

    The sizes lie around the values on which Triton specialises: 1, multiples of 16, and aligned
    pointers.
    """
    yield from resized_paged_calls()
    for size in (0, 1, 16, 37):
        some = max(size, 1)
        call = decode_params(Case(page_size=64 * some), b=some, columns=size, pages=size)
        yield call._replace(
            lengths=ints(some + size)[size:],
            plan=None if size == 1 else call.plan,
            split=size != 16,
            causal=size != 37,
            scale=float(size),
            k_scale=floats(size) if size else None,
        )
        yield ScheduleParams(ints(size), call.sharing, call.plan, ints(size + 1))

        packed = Case(page_size=some, form="v32")
        sizes = {"b": some, "topk": size, "pages": size, "optional": size != 16}
        yield sparse_params(packed, s_q=some, **sizes)
        yield prefill_params(packed, **sizes)
        yield write_params(packed, tokens=some, pages=some)
        yield read_params(packed, pages=some)
        yield merge_params(tokens=some, n=some, heads=some, optional=size != 16)
        yield TopkToSlotsParams(
            ints(some, some, some), ints(some, size), some, ints(some, some, some)
        )


def varied_calls(arch):
    """Between them: the target's tiles, each way to find tokens, masked widths and every code."""
    fnuz = Case(heads=128, page_size=1, dtype=torch.float8_e4m3fnuz, form="fp8_e4m3fnuz")
    calls = {
        "wide": decode_params(Case(heads=128, page_size=1, dtype=torch.float16, form="fp16")),
        "odd": decode_params(Case(heads=20, d=100, d_v=72, page_size=48)),
        "ragged": ragged_params(fnuz),
        "two caches": sparse_params(Case(heads=64, d=512, form="v4_fnuz"), extra="v41_fp4"),
        "write v4": write_params(Case(d=512, form="v4_fnuz")),
        "write nvfp4": write_params(Case(form="nvfp4")),
        "write e5m2": write_params(Case(form="fp8_e5m2")),
        "write int8": write_params(Case(form="int8")),
        "merge odd": merge_params(d=100, dtype=torch.float32),
        "read nvfp4": read_params(Case(form="nvfp4")),
    }
    if arch in ("sm90", "gfx942"):
        calls["all value"] = decode_params(Case(heads=4, d=576, d_v=576))
        calls["int8"] = decode_params(Case(form="int8"))
        calls["packed"] = decode_params(Case(heads=128, form="v32"))
        invariant = {"plan": None, "split": False, "cutting": Cutting(6, 12, 4, 5)}
        calls["invariant"] = decode_params(Case())._replace(**invariant)
    if arch == "sm90":
        calls["32 rows"] = decode_params(Case(heads=32, d=512))
        calls["64 rows"] = decode_params(Case(heads=128))
        calls["prefill"] = prefill_params(Case(heads=128))
    return calls | varied_paged_calls(arch)
