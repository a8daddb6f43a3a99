"""Numbers to and from their bits. A code is the name of a `Number` of formats.py.

Triton's own FP8 types differ between targets in whether they exist and in how they round, so all is
done with integer operations. Only the code `float8e4nv` is e4m3fn that the hardware widens.
"""

import triton
import triton.language as tl


@triton.jit
def convert(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if values.dtype != DTYPE:
        values = values.to(tl.float32).to(DTYPE)
    return values


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def decode(stored: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """The exact values of uint8 codes, in a float type that holds them. Wider types pass through.

    A small float's fields are moved to their places in a float16, subnormals included. What
    remains is a power of two for the difference of the biases.
    """
    if CODE == "e4m3fn" or CODE == "e4m3fnuz":
        # Widening repeats the sign; the mask drops its copy in the top bit of the exponent.
        values = _half((stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000)
        if CODE == "e4m3fn":
            values = tl.where((stored & 0x7F) == 0x7F, float("nan"), values * 256.0)
        else:
            values = tl.where(stored == 0x80, float("nan"), values * 128.0)
    elif CODE == "float8e4nv":
        values = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif CODE == "e5m2":
        values = _half(stored.to(tl.int16) << 8)
    elif CODE == "e2m1":
        nibble = stored.to(tl.int16)
        values = _half(((nibble & 8) << 12) | ((nibble & 7) << 9)) * 16384.0
    elif CODE == "int8":
        values = stored.to(tl.int8, bitcast=True).to(tl.float16)
    elif CODE == "ue8m0":
        bits = tl.where(stored == 0, 1 << 22, stored.to(tl.int32) << 23)
        values = tl.where(stored == 255, float("nan"), bits.to(tl.float32, bitcast=True))
    else:
        values = stored
    return values


@triton.jit
def _minifloat(
    values: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr
) -> tl.tensor:
    """The code of each magnitude, rounded to nearest even and limited to the code `LARGEST`."""
    bits = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    DROPPED: tl.constexpr = 23 - MANTISSA
    odd = (bits >> DROPPED) & 1
    normal = (bits - ((127 - BIAS) << 23) + (1 << (DROPPED - 1)) - 1 + odd) >> DROPPED
    # Adding a number whose last place is the subnormals' step makes the hardware round to it.
    STEP: tl.constexpr = 1 - BIAS - MANTISSA
    shifted = bits.to(tl.float32, bitcast=True) + 2.0 ** (STEP + 23)
    subnormal = shifted.to(tl.int32, bitcast=True) - ((127 + STEP + 23) << 23)
    return tl.minimum(tl.where(bits < ((128 - BIAS) << 23), subnormal, normal), LARGEST)


@triton.jit
def _encode_narrow(values: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    negative = (values.to(tl.int32, bitcast=True) >> 31) & 1
    nan = values != values
    if CODE == "e4m3fn":
        stored = tl.where(nan, 0x7F, _minifloat(values, 3, 7, 0x7E) | negative << 7)
    elif CODE == "e4m3fnuz":
        magnitude = _minifloat(values, 3, 8, 0x7F)
        signed = tl.where(magnitude == 0, 0, magnitude | negative << 7)
        stored = tl.where(nan, 0x80, signed)
    elif CODE == "e5m2":
        stored = tl.where(nan, 0x7F, _minifloat(values, 2, 15, 0x7B) | negative << 7)
    elif CODE == "e2m1":
        stored = tl.where(nan, 0, _minifloat(values, 1, 1, 7) | negative << 3)
    elif CODE == "int8":
        # The sum's last place is 1, so its low bits are the rounded number.
        shifted = tl.minimum(tl.maximum(values, -128.0), 127.0) + 1.5 * 2**23
        stored = tl.where(nan, 0, shifted.to(tl.int32, bitcast=True) & 0xFF)
    else:
        tl.static_assert(CODE == "ue8m0")
        exponent = (values.to(tl.int32, bitcast=True) + (1 << 23) - 1) >> 23
        stored = tl.where(nan, 255, exponent)
    return stored.to(tl.uint8)


@triton.jit
def encode(values: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """What is stored for `values`: rounded to nearest even (ue8m0: up), and saturated if narrow.

    NaN stays NaN, or becomes zero in a code that has none.
    """
    if CODE == "float32":
        stored = convert(values, tl.float32)
    elif CODE == "bf16":
        stored = convert(values, tl.bfloat16)
    elif CODE == "fp16":
        stored = convert(values, tl.float16)
    else:
        stored = _encode_narrow(values.to(tl.float32), CODE)
    return stored
