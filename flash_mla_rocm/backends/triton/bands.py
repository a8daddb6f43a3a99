"""The operands of the main loop's products, in bands of channels: the value's, then the rest.

A thread then loads for few tokens. Codes are *widened* to float16, whose range is short, so such
keys and their queries count units: powers of two. A code times an 8-bit scale is exact in float16.
A float32 scale, which a whole band shares, goes on the scores and the weights instead.
"""

import triton
import triton.language as tl

from .codecs import convert
from .rows import Rows, Shape, Strided, load_query
from .storage import Stored, Tokens, read_codes, read_scales, read_tail


@triton.jit
def _unit_below(largest: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    """The unit in which `largest` is just below 2^PLACES, as far as float32 allows."""
    exponent = (largest.to(tl.int32, bitcast=True) >> 23) + 1 - PLACES
    return (tl.maximum(exponent, 15) << 23).to(tl.float32, bitcast=True)


@triton.jit
def unit_for(largest_scale: tl.tensor) -> tl.tensor:
    """No code of a packed format is over 448, which times 128 is still a float16."""
    return _unit_below(largest_scale, 7)


@triton.jit
def _inverse(unit: tl.tensor) -> tl.tensor:
    return ((254 << 23) - unit.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def _parked(query: tl.tensor, room: tl.tensor, FIRST: tl.constexpr, shape: Shape) -> tl.tensor:
    """The same numbers. Triton keeps a left operand in shared memory only if it was loaded."""
    rows = tl.program_id(0) * shape.rows + tl.arange(0, shape.rows)[:, None]
    channels = FIRST + tl.arange(0, query.shape[1])[None, :]
    pointers = room + rows * shape.parked + channels
    tl.store(pointers, query)
    tl.debug_barrier()
    return tl.load(pointers)


@triton.jit
def load_queries(
    q_value: Strided, q_rest: Strided, rows: Rows, room: tl.tensor, cache: Stored, shape: Shape
) -> tuple[tuple[tl.tensor, ...], tl.tensor]:
    """The bands, and each row's unit in the widened ones. Down to 2^-31 of a row all is exact."""
    loaded: "tuple[tl.tensor, ...]" = ()
    for first in tl.static_range(0, shape.value, shape.band):
        loaded += (load_query(q_value, rows, shape.band, first, shape.value, shape),)
    if shape.rest > 0:
        loaded += (load_query(q_rest, rows, shape.rest_padded, 0, shape.rest, shape),)
    largest = tl.zeros([shape.rows], tl.float32)
    for band in tl.static_range(len(loaded)):
        if band * shape.band < cache.widened:
            largest = tl.maximum(largest, tl.max(tl.abs(loaded[band].to(tl.float32)), 1))
    unit = _unit_below(largest, 15)

    bands: "tuple[tl.tensor, ...]" = ()
    for band in tl.static_range(len(loaded)):
        query = loaded[band]
        if band * shape.band < cache.widened:
            query = (query.to(tl.float32) * _inverse(unit)[:, None]).to(tl.float16)
            if shape.parked > 0:
                query = _parked(query, room, band * shape.band, shape)
        bands += (query,)
    return bands, unit


@triton.jit
def _times(codes: tl.tensor, factors: tl.tensor) -> tl.tensor:
    GROUPS: tl.constexpr = factors.shape[1]
    factors = factors.to(tl.float16)
    if GROUPS == 1:
        return codes * factors
    else:
        grouped = tl.reshape(codes, [codes.shape[0], GROUPS, codes.shape[1] // GROUPS])
        return tl.reshape(grouped * factors[:, :, None], codes.shape)


@triton.jit
def _read_band(
    cache: Stored,
    tokens: Tokens,
    CHANNELS: tl.constexpr,
    FIRST: tl.constexpr,
    STOP: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    if FIRST < cache.numbers:
        return convert(read_codes(cache, tokens, CHANNELS, FIRST, STOP), DTYPE)
    else:
        return convert(read_tail(cache, tokens, CHANNELS), DTYPE)


@triton.jit
def read_keys(
    cache: Stored, tokens: Tokens, unit: tl.tensor, shape: Shape
) -> tuple[tuple[tl.tensor, ...], tuple[tl.tensor, ...], tl.tensor]:
    """The bands, the factors `[1, tokens]` that the first of them lack, and the widened ones' unit.

    That never falls, so sums only ever shrink.
    """
    scales: "tuple[tl.tensor, ...]" = ()
    owed: "tuple[tl.tensor, ...]" = ()
    if cache.scale_code == "float32":
        together = read_scales(cache, tokens, cache.numbers, 0)
        unit = tl.maximum(unit, unit_for(tl.max(tl.abs(together))))
        even, odd = tl.split(tl.reshape(together * _inverse(unit), [1, shape.tokens, 2, 2]))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        for channel in tl.static_range(0, cache.numbers, shape.band):
            owed += ((first, second, third, fourth)[channel // cache.group],)
    elif cache.group > 0:
        for first in tl.static_range(0, cache.numbers, shape.band):
            scales += (read_scales(cache, tokens, shape.band, first),)
        largest = tl.abs(scales[0])
        for band in tl.static_range(1, len(scales)):
            largest = tl.maximum(largest, tl.abs(scales[band]))
        unit = tl.maximum(unit, unit_for(tl.max(largest)))

    keys: "tuple[tl.tensor, ...]" = ()
    for band in tl.static_range((shape.value + shape.band - 1) // shape.band):
        key = _read_band(
            cache,
            tokens,
            shape.band,
            band * shape.band,
            shape.value,
            tl.float16 if band * shape.band < cache.widened else shape.dtype,
        )
        if band < len(scales):
            key = _times(key, scales[band] * _inverse(unit))
        if shape.fenced and band * shape.band < cache.widened:
            # Or Triton would widen it again for each product, from bytes that it reads one by one.
            key = tl.inline_asm_elementwise("", "=r,0,r", [key, key], tl.float16, False, 2)
        keys += (key,)
    if shape.rest > 0:
        DTYPE: tl.constexpr = tl.float16 if len(keys) * shape.band < cache.widened else shape.dtype
        STOP: tl.constexpr = shape.value + shape.rest
        keys += (_read_band(cache, tokens, shape.rest_padded, shape.value, STOP, DTYPE),)
    return keys, owed, unit
