"""What a custom variant calls as `ops`; see `variant.Ops`."""

from typing import Any

import triton
import triton.language as tl

from . import softmax


@triton.jit
def load(extra: "Any", index: "Any") -> tl.tensor:
    data, size = extra
    offset = tl.cast(index, tl.int64)
    found = tl.load(data + offset, mask=(offset >= 0) & (offset < size), other=0)
    if found.dtype.is_floating():
        found = found.to(tl.float32)
    elif found.dtype != tl.int64:
        found = found.to(tl.int32)
    return found


@triton.jit
def where(condition: "Any", a: "Any", b: "Any") -> tl.tensor:
    return tl.where(condition != 0, a, b)


@triton.jit
def minimum(a: "Any", b: "Any") -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def maximum(a: "Any", b: "Any") -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def abs(x: "Any") -> tl.tensor:
    return tl.abs(x)


@triton.jit
def exp(x: "Any") -> tl.tensor:
    return tl.exp(tl.cast(x, tl.float32))


@triton.jit
def log(x: "Any") -> tl.tensor:
    return tl.log(tl.cast(x, tl.float32))


@triton.jit
def tanh(x: "Any") -> tl.tensor:
    return softmax.tanh(tl.cast(x, tl.float32))


@triton.jit
def floor_divide(a: "Any", b: "Any") -> tl.tensor:
    """Python's `//`. Triton's rounds towards zero, and takes no floats."""
    top, bottom = tl.where(True, a, b), tl.where(True, b, a)  # tensors of one type
    if top.dtype.is_floating():
        return tl.floor(tl.div_rn(top, bottom))
    else:
        inexact = top % bottom != 0
        return top // bottom - (inexact & ((top < 0) != (bottom < 0))).to(top.dtype)


@triton.jit
def remainder(a: "Any", b: "Any") -> tl.tensor:
    """Python's `%`, which has the sign of `b`."""
    return a - floor_divide(a, b) * b
