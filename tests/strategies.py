"""Hypothesis strategies for valid calls. Each draws a recipe, which makes its call on a device.

With `native`, they draw only what has a native kernel.
"""

from functools import partial

import pytest
from hypothesis import strategies as st

from . import any_call
from .quantized_cases import FNUZ_KINDS, FP16_KINDS, NATIVE_KINDS
from .sparse_cases import NATIVE_FORMATS
from .storage import BYTES, HALVES, PACKED


def one(*choices):
    return st.sampled_from(choices)


_LENGTH = one(70, 0, 1, 15, 16, 17, 63, 64, 65, 127, 128, 129, 257) | st.integers(0, 330)
_PAGE_SIZE = one(64, 1, 2, 16, 48, 61, 256)
_GROUP = one(16, 1, 4, 6, 12, 20, 24, 32, 48, 64, 96, 128)
_HALF_KINDS = [(name, name) for name in HALVES]
_MOST_ROWS = 260


def _lengths(native):
    """Only native kernels are quick enough for requests that batch invariance would split."""
    return st.lists(_LENGTH | one(700, 1100) if native else _LENGTH, min_size=1, max_size=5)


def _query_counts(draw, lengths, most):
    """One for each request, of which the first is not 0."""
    others = st.lists(st.integers(0, most), min_size=len(lengths) - 1, max_size=len(lengths) - 1)
    return [most, *draw(others)]


@st.composite
def _latent_shapes(draw, native, kinds):
    kind = draw(one(*kinds))
    packing = PACKED.get(kind[0])
    widths = [(576, 512), (512, 512)] + ([] if native else [(320, 256), (96, 96)])
    d, d_v = (packing.d, 512) if packing else draw(one(*widths))
    h_kv = 1 if packing else draw(one(1, 2, 3))
    h_q = h_kv * min(draw(_GROUP), 128 // h_kv)
    return {
        "lengths": draw(_lengths(native)),
        "kind": kind,
        "h_q": h_q,
        "h_kv": h_kv,
        "s_q": draw(st.integers(1, min(5, _MOST_ROWS // h_q))),
        "d": d,
        "d_v": d_v,
        "page_size": draw(_PAGE_SIZE),
        "causal": draw(st.booleans()),
        "scale": draw(one(192**-0.5, 0.02, -0.05)),
    }


def _dense(native, kinds):
    shapes = _latent_shapes(native, kinds)
    return st.builds(
        lambda shape, two: partial(any_call.dense_call, two_parts=two, **shape),
        shapes,
        st.booleans(),
    )


def dense(native):
    return _dense(native, _HALF_KINDS)


def quantized(native):
    others = [] if native else FNUZ_KINDS + [(name, "bf16") for name in PACKED]
    return _dense(native, NATIVE_KINDS + FP16_KINDS + others)


@st.composite
def aiter(draw, native):
    kinds = _HALF_KINDS + NATIVE_KINDS + ([] if native else FNUZ_KINDS)
    shape = draw(_latent_shapes(native, kinds))
    shape["s_q"] = _query_counts(draw, shape["lengths"], shape["s_q"])
    return partial(any_call.aiter_call, logit_cap=draw(one(0.0, 2.0, 30.0)), **shape)


@st.composite
def _selections(draw, native):
    format = draw(one("fp16", *NATIVE_FORMATS) if native else one(*HALVES, *PACKED))
    packing = PACKED.get(format)
    return {
        "lengths": draw(_lengths(native)),
        "format": format,
        "h_q": draw(_GROUP),
        "d": packing.d if packing else draw(one(576, 512)),
        "dtype": HALVES[draw(one(*HALVES)) if packing else format],
        "page_size": draw(_PAGE_SIZE),
        "tokens": 100,
        "holes": draw(st.booleans()),
        "sink": draw(st.booleans()),
    }


@st.composite
def sparse(draw, native):
    options = draw(_selections(native))
    names = [] if native else [name for name, each in PACKED.items() if each.d == options["d"]]
    extra = {"topk": _LENGTH, "name": one(None, *names), "page_size": _PAGE_SIZE}
    options["extra"] = draw(st.none() | st.fixed_dictionaries(extra))
    return partial(any_call.sparse_call, s_q=draw(st.integers(1, 2)), **options)


def prefill(native):
    return _selections(native).map(lambda options: partial(any_call.prefill_call, **options))


@st.composite
def paged(draw, native):
    name = draw(one("batch", "hygon", "asm", "varlen"))
    formats = [] if name == "varlen" else ["e4m3fn", "int8"] if native else BYTES
    format, lengths, h_kv = draw(one(None, *formats)), draw(_lengths(native)), draw(one(2, 1, 3, 4))
    # Other layouts than rows of tokens come in runs of up to 16 channels or tokens.
    rows = name in ("batch", "varlen")
    widths = [(128, 128)]
    if not native or (rows and not format):
        widths += [(64, 64), (192, 128), (256, 256)] + ([] if native else [(80, 48)])
    most = draw(one(1, 2, 3, 5, 17, 40))
    options = {
        "lengths": lengths,
        "s_q": most if name == "hygon" else _query_counts(draw, lengths, most),
        "h_q": h_kv * draw(one(4, 1, 3, 8)),
        "h_kv": h_kv,
        "widths": draw(one(*widths)),
        "page_size": draw(_PAGE_SIZE if rows else one(16, 48, 64)),
        "dtype": draw(one(*HALVES.values())),
        "format": format,
        "scales": draw(one("tensor", "head", *["token"] * (name == "asm"))),
    }
    window = one(-1, 0, 5, 64, 100)
    choices = {} if name == "asm" else {"causal": st.booleans(), "scale": one(0.09, -0.05)}
    if name in ("batch", "hygon"):
        choices |= {"window_left": window, "sink": st.booleans(), "alibi": st.booleans()}
    if name == "batch":
        choices |= {"cap": one(0.0, 2.0), "layout": one("NHD", "HND")}
    if name == "hygon":
        choices["window_right"] = window
    options |= draw(st.fixed_dictionaries(choices))
    return partial(getattr(any_call, f"{name}_call"), **options)


each_family = pytest.mark.parametrize("family", [dense, quantized, aiter, sparse, prefill, paged])


def draw_call(draw, family, backend):
    call = draw(family(backend.name == "native"))(backend.device)
    if call.may_be_invariant and draw(one(False, False, True), "batch invariant"):
        return call.given(enable_batch_invariant=True)
    return call
