"""What the instructions that work on each lane alone compute, from arrays of their source type."""

import operator
from functools import lru_cache

import numpy as np

from .wave import LANES

_ZERO_AND_255 = np.full(64, 0xFF00, np.uint32)


def fma(a, b, c):
    return (a.astype(np.float64) * b + c).astype(a.dtype)


def _pair(low, high):
    return high.view(np.uint16).astype(np.uint32) << 16 | low.view(np.uint16)


def _bfloat16(x):
    bits = x.view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(x), 0x7FC0, nearest_even).astype(np.uint16)


def _half_towards_0(x):
    nearest = x.astype(np.float16)
    return nearest.view(np.uint16) - (np.abs(nearest) > np.abs(x))


def _saturated(x, dtype):
    limits = np.iinfo(dtype)
    return np.nan_to_num(x.astype(np.float64)).clip(limits.min, limits.max).astype(dtype)


def _flushed(x):
    """The transcendental instructions neither take nor give subnormal numbers."""
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, x * 0, x)


def _low24(x):
    return x << 8 >> 8


def _high_product(a, b):
    wide = np.int64 if a.dtype == np.int32 else np.uint64
    return (a.astype(wide) * b.astype(wide) >> 32).astype(a.dtype)


def _bit_field(value, offset, width):
    unused = 32 - (width & 31)
    return value >> (offset & 31) << unused >> unused


@lru_cache(maxsize=256)
def _byte_places(selectors):
    """Where each byte of the result lies in four rows of words, and whether any is a sign."""
    picks = np.minimum(np.frombuffer(selectors, np.uint8), 13).astype(np.intp)
    return picks // 4 * 256 + LANES.repeat(4) * 4 + picks % 4, (picks // 4 == 2).any()


def _permuted_bytes(high, low, selectors):
    """Selectors 0-7 take a byte, 8-11 the sign of an odd byte, 12 gives 0 and the rest 255."""
    places, signed = _byte_places(selectors.tobytes())
    signs = low
    if signed:
        signs = (np.stack([low, high], 1).view(np.int8)[:, 1::2] >> 7).view(np.uint32)[:, 0]
    return np.concatenate([low, high, signs, _ZERO_AND_255]).view(np.uint8)[places].view(np.uint32)


def _shift_count(count):
    return count & 8 * count.itemsize - 1


def _median(a, b, c):
    """With a NaN among them, the least of the others."""
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(np.isnan(middle), np.fmin(np.fmin(a, b), c), middle)


_NUMBERS = "u16 i16 u32 i32 f16 f32"
# Name: the source types, which end the instruction's name, and the function.
_OPERATIONS = {
    "mov": ("b32", np.copy),
    "accvgpr_mov": ("b32", np.copy),
    "accvgpr_read": ("b32", np.copy),
    "accvgpr_write": ("b32", np.copy),
    "not": ("b32", operator.invert),
    "and": ("b32", operator.and_),
    "or": ("b32", operator.or_),
    "xor": ("b32", operator.xor),
    "xnor": ("b32", lambda a, b: ~(a ^ b)),
    "or3": ("b32", lambda a, b, c: a | b | c),
    "and_or": ("b32", lambda a, b, c: a & b | c),
    "bfi": ("b32", lambda mask, a, b: mask & a | ~mask & b),
    "bfe": ("u32 i32", _bit_field),
    "bfrev": ("b32", lambda a: np.uint32([int(f"{x:032b}"[::-1], 2) for x in a])),
    "perm": ("b32", _permuted_bytes),
    "alignbit": ("b32", lambda a, b, c: a << 32 - (c & 31) | b >> (c & 31)),
    "lshlrev": ("b16 b32", lambda count, a: a << _shift_count(count)),
    "lshrrev": ("b16 b32", lambda count, a: a >> _shift_count(count)),
    "ashrrev": ("i16 i32", lambda count, a: a >> _shift_count(count)),
    "lshl_or": ("b32", lambda a, b, c: a << (b & 31) | c),
    "lshl_add": ("u32", lambda a, b, c: (a << (b & 31)) + c),
    "add_lshl": ("u32", lambda a, b, c: (a + b) << (c & 31)),
    "xad": ("u32", lambda a, b, c: (a ^ b) + c),
    "add": (_NUMBERS, operator.add),
    "sub": (_NUMBERS, operator.sub),
    "subrev": (_NUMBERS, lambda a, b: b - a),
    "add3": ("u32", lambda a, b, c: a + b + c),
    "mul": ("f16 f32", operator.mul),
    "mul_lo": ("u16 u32", operator.mul),
    "mul_hi": ("u32 i32", _high_product),
    "mul_u32": ("u24", lambda a, b: _low24(a) * _low24(b)),
    "mul_i32": ("i24", lambda a, b: _low24(a) * _low24(b)),
    "mad_u32": ("u24", lambda a, b, c: _low24(a) * _low24(b) + c),
    "mad_i32": ("i24", lambda a, b, c: _low24(a) * _low24(b) + c),
    "mad": ("u16", lambda a, b, c: a * b + c),
    "mad_legacy": ("u16", lambda a, b, c: a * b + c),
    "min": (_NUMBERS, np.fmin),
    "max": (_NUMBERS, np.fmax),
    "min3": ("u32 i32 f32", lambda a, b, c: np.fmin(np.fmin(a, b), c)),
    "max3": ("u32 i32 f32", lambda a, b, c: np.fmax(np.fmax(a, b), c)),
    "med3": ("u32 i32 f32", _median),
    "fma": ("f16 f32", fma),
    "fmac": ("f32", fma),
    "fmaak": ("f32", fma),
    "fmamk": ("f32", fma),
    "mac": ("f32", lambda a, b, c: a * b + c),
    "madmk": ("f32", lambda a, b, c: a * b + c),
    "floor": ("f32", np.floor),
    "trunc": ("f32", np.trunc),
    "rndne": ("f32", np.rint),
    "ldexp": ("f32", lambda a, b: np.ldexp(a, b.view(np.int32))),
    "exp": ("f32", lambda a: _flushed(np.exp2(a))),
    "log": ("f32", lambda a: np.log2(_flushed(a))),
    "rcp": ("f32", lambda a: _flushed(1 / _flushed(a))),
    "rcp_iflag": ("f32", np.reciprocal),
    # Division is a fixed sequence that gives IEEE's quotient, so its last step just divides.
    "div_fmas": ("f32", fma),
    "div_fixup": ("f32", lambda estimate, divisor, dividend: dividend / divisor),
    "cvt_f32": ("u32 i32 f16", lambda a: a.astype(np.float32)),
    "cvt_f16": ("f32 i16 u16", lambda a: a.astype(np.float16)),
    "cvt_u32": ("f32", lambda a: _saturated(a, np.uint32)),
    "cvt_i32": ("f32", lambda a: _saturated(a, np.int32)),
    "cvt_pk_f16": ("f32", lambda a, b: _pair(a.astype(np.float16), b.astype(np.float16))),
    "cvt_pkrtz_f16": ("f32", lambda a, b: _pair(_half_towards_0(a), _half_towards_0(b))),
    "cvt_pk_bf16": ("f32", lambda a, b: _pair(_bfloat16(a), _bfloat16(b))),
    "pack_b32": ("f16", _pair),
}
OPERATIONS = {
    f"{name}_{kind}": function
    for name, (kinds, function) in _OPERATIONS.items()
    for kind in kinds.split()
}
