"""Paged calls with uninitialised tensors, for looking at what the Triton backend would launch."""

from typing import NamedTuple

import torch

from flash_mla_rocm.formats import FORMATS, Pages
from flash_mla_rocm.params import PagedAttentionParams, PageTable, Scoring, WritePagesParams
from flash_mla_rocm.variant import Variant

# The order in memory of a page's axes: 1 and 2 are tokens, 3 is heads, 4 and 5 are channels.
ORDERS = {
    "nhd": (1, 2, 3, 4, 5),
    "hnd": (3, 1, 2, 4, 5),
    "transposed": (3, 4, 5, 1, 2),
    "x-packed": (3, 4, 1, 2, 5),
    "shuffled": (3, 1, 4, 5, 2),
}


class PagedCase(NamedTuple):
    group: int = 4
    h_kv: int = 2
    d: int = 128
    d_v: int = 128
    page_size: int = 16
    dtype: torch.dtype = torch.bfloat16  # of q
    form: str = "bf16"
    layouts: tuple[str, str] = ("nhd", "nhd")
    token_scales: bool = False


def _ints(*shape):
    return torch.empty(*shape, dtype=torch.int32)


def _floats(*shape):
    return torch.empty(*shape, dtype=torch.float32)


def pages_of(case, pages):
    """The keys and the values."""
    form = FORMATS[case.form]
    dtype = form.number.dtype if form.number.bits == 16 else torch.uint8
    for layout, d in zip(case.layouts, (case.d, case.d_v), strict=True):
        t, c = (16 // dtype.itemsize if layout == name else 1 for name in ("shuffled", "x-packed"))
        shape = (pages, case.page_size // t, t, case.h_kv, d // c, c)
        data = torch.empty_permuted(shape, (0, *ORDERS[layout]), dtype=dtype)
        scale = _floats(pages, case.h_kv, case.page_size).mT if case.token_scales else None
        yield Pages(data, form, scale)


def paged_params(case, b=3, queries=1, pages=7, columns=5, **scoring):
    """A ragged batch with a block table."""
    h_q, tokens = case.group * case.h_kv, b * queries
    return PagedAttentionParams(
        torch.empty(1, tokens, h_q, case.d, dtype=case.dtype),
        _ints(b + 1),
        queries,
        *pages_of(case, pages),
        PageTable(_ints(b, columns), None, _ints(b)),
        Scoring(0.1, **scoring),
        True,
        torch.empty(1, tokens, h_q, case.d_v, dtype=case.dtype),
        _floats(1, h_q, tokens),
    )


def write_pages_params(case, tokens=3, pages=7):
    key, value = (torch.empty(tokens, case.h_kv, d, dtype=case.dtype) for d in (case.d, case.d_v))
    slots = torch.empty(tokens, dtype=torch.int64)
    return WritePagesParams(key, value, slots, *pages_of(case, pages), case.token_scales)


def every_op(ops, logit, at: "Place", bias, flags, period, gain) -> "Any":  # noqa: F821
    """Triton knows neither of the annotations, and has another `//` and `%` than Python."""
    distance = at.keys - at.queries + at.query - at.key
    wave = (distance - 40) % period + (distance - 40) // 50 + (gain * at.head) % 1.5
    wave -= ops.log(1 + ops.abs(distance)) * ops.exp(-1) + ops.load(bias, distance - 3)
    bounded = ops.maximum(ops.minimum(logit, 2), -2.0)
    return ops.where(ops.load(flags, at.request) > 0, bounded, ops.tanh(logit)) + gain * wave


def some_keys(ops, at, bias, flags, period, gain):
    return ~(at.key % period == 2) | (ops.load(flags, at.query) != 0)


def variant_of(bias, flags, period=7, gain=0.25):
    return Variant(every_op, some_keys, (bias, flags, period, gain))


def resized_paged_calls():
    """Calls that differ only in what must compile nothing; see `resized_calls`."""
    for size in (0, 1, 16, 37):
        some = max(size, 1)
        case = PagedCase(h_kv=some + 1, page_size=16 * some)
        optional = {"q_scale": _floats(1), "sink": _floats(4 * case.h_kv)} if size else {}
        call = paged_params(case, some, 9 + size, size, size, left=size, right=size - 1, **optional)
        if size == 1:
            scale = _floats(1).expand(1, 16, 2)
            call = call._replace(keys=call.keys._replace(scale=scale), split=False)
        if size == 16:
            call = call._replace(table=PageTable(_ints(1, size), _ints(some + 1), None))
        yield call
        yield write_pages_params(case._replace(form="fp8_e4m3", token_scales=True), some, some)


def varied_paged_calls(arch):
    """Between them: each height, each layout, each way to find tokens, and every option.

    With so many heads nothing is split, which spares compiling a combine for each.
    """
    case = PagedCase(h_kv=800)
    aiter = case._replace(form="fp8_e4m3fnuz", layouts=("x-packed", "shuffled"), token_scales=True)
    narrow = case._replace(d=8, d_v=16, dtype=torch.float16, form="fp16", page_size=5)
    calls = {
        "aiter": paged_params(aiter, b=1),
        "write shuffled": write_pages_params(aiter._replace(form="bf16", token_scales=False)),
    }
    for size in () if arch in ("sm80", "sm120") else (16, 37):
        variant = variant_of(_floats(size), torch.empty(size % 5, dtype=torch.bool), size, size / 2)
        scoring = {"cap": 30.0, "slopes": _floats(4 * case.h_kv), "variant": variant}
        calls[f"variant {size}"] = paged_params(narrow, b=1, **scoring)
    if arch in ("sm90", "sm120"):
        calls["widest"] = paged_params(case._replace(d=256, d_v=256), b=1, queries=5)
    if arch == "sm90":
        varlen = paged_params(case._replace(group=1, d=192, page_size=1), b=1, queries=20)
        calls["varlen"] = varlen._replace(table=PageTable(None, _ints(2), None))
    if arch == "gfx942":
        calls["hygon"] = paged_params(case._replace(d=72, d_v=72, layouts=("hnd", "transposed")))
    return calls
