"""How a token is stored: one reader for every format of formats.py.

A token is `numbers` channels in one code, perhaps in groups that each have a scale, and then
perhaps `tail` channels in another code, without scales.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .codecs import convert, decode


class Stored(NamedTuple):
    """A cache. Offsets and strides count elements of `data`."""

    data: Tensor  # [pages, page_size, heads, width]: 16-bit floats, or uint8
    page_stride: int
    token_stride: int
    head_stride: int
    channel_stride: int
    scales_offset: int  # of the first token's scales in a page
    scales_stride: tl.constexpr  # between tokens, or 0 where they lie within the token
    code: tl.constexpr
    numbers: tl.constexpr
    group: tl.constexpr  # channels that share a scale; 0 for no scales
    scale_code: tl.constexpr
    scale_ways: tl.constexpr  # consecutive groups' scales are dealt to this many runs
    tail_code: tl.constexpr
    tail: tl.constexpr
    tail_offset: tl.constexpr


class Tokens(NamedTuple):
    head: tl.tensor
    page: tl.tensor
    place: tl.tensor  # within the page
    present: tl.tensor  # others are never touched, and read as zero: 0 does not cancel a NaN


@triton.jit
def _pages(cache: Stored, tokens: Tokens) -> tl.tensor:
    origin = cache.data + tokens.head.to(tl.int64) * cache.head_stride
    return origin + tokens.page.to(tl.int64) * cache.page_stride


@triton.jit
def token_starts(cache: Stored, tokens: Tokens) -> tl.tensor:
    return _pages(cache, tokens) + tokens.place.to(tl.int64) * cache.token_stride


@triton.jit
def _typed(pointers: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    if CODE == "float32":
        pointers = pointers.to(tl.pointer_type(tl.float32))
    elif CODE == "bf16":
        pointers = pointers.to(tl.pointer_type(tl.bfloat16))
    return pointers


@triton.jit
def tail_starts(cache: Stored, tokens: Tokens) -> tl.tensor:
    return _typed(token_starts(cache, tokens) + cache.tail_offset, cache.tail_code)


@triton.jit
def scale_pointers(cache: Stored, tokens: Tokens, groups: tl.tensor) -> tl.tensor:
    """`[tokens, n]`, for `groups [1, n]`."""
    if cache.scales_stride == 0:
        starts = token_starts(cache, tokens)
    else:
        starts = _pages(cache, tokens) + tokens.place.to(tl.int64) * cache.scales_stride
    run: tl.constexpr = cache.numbers // cache.group // cache.scale_ways
    places = groups % cache.scale_ways * run + groups // cache.scale_ways
    return _typed(starts + cache.scales_offset, cache.scale_code)[:, None] + places


@triton.jit
def load_channels(
    starts: tl.tensor,
    stride: tl.tensor,
    present: tl.tensor,
    CHANNELS: tl.constexpr,
    OFFSET: tl.constexpr,
    STOP: tl.constexpr,
) -> tl.tensor:
    """`CHANNELS` elements from `OFFSET` after each pointer: zero for any outside 0 to `STOP`."""
    channels = OFFSET + tl.arange(0, CHANNELS)[None, :]
    mask = present[:, None]
    if OFFSET < 0:
        mask = mask & (channels >= 0)
    if OFFSET + CHANNELS > STOP:
        mask = mask & (channels < STOP)
    return tl.load(starts[:, None] + channels.to(tl.int64) * stride, mask=mask, other=0)


@triton.jit
def _read_numbers(
    cache: Stored, tokens: Tokens, CHANNELS: tl.constexpr, OFFSET: tl.constexpr, STOP: tl.constexpr
) -> tl.tensor:
    starts = token_starts(cache, tokens)
    if cache.code == "e2m1":
        pairs = load_channels(starts, 1, tokens.present, CHANNELS // 2, OFFSET // 2, STOP // 2)
        stored = tl.interleave(pairs & 15, pairs >> 4)
    else:
        stored = load_channels(starts, cache.channel_stride, tokens.present, CHANNELS, OFFSET, STOP)
    values = decode(stored, cache.code)

    if cache.group > 0:
        tl.static_assert(OFFSET == 0, "scaled channels are all part of the value")
        GROUPS: tl.constexpr = CHANNELS // cache.group
        groups = tl.arange(0, GROUPS)[None, :]
        mask = tokens.present[:, None] & (groups < STOP // cache.group)
        scales = tl.load(scale_pointers(cache, tokens, groups), mask=mask, other=0)
        scales = decode(scales, cache.scale_code).to(tl.float32)
        grouped = tl.reshape(values, [values.shape[0], GROUPS, cache.group])
        values = tl.reshape(grouped.to(tl.float32) * scales[:, :, None], values.shape)
    return values


@triton.jit
def read(
    cache: Stored,
    tokens: Tokens,
    CHANNELS: tl.constexpr,
    OFFSET: tl.constexpr,
    STOP: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The channels from `OFFSET` to `STOP` as `[tokens, CHANNELS]`, padded with zeros.

    They come in the 16-bit `DTYPE`, or in float32 if they have too many digits for that.
    """
    NUMBERS: tl.constexpr = cache.numbers
    if OFFSET < NUMBERS:
        values = _read_numbers(cache, tokens, CHANNELS, OFFSET, STOP if STOP < NUMBERS else NUMBERS)
        if cache.scale_code != "float32":
            values = convert(values, DTYPE)
    if STOP > NUMBERS:
        starts = tail_starts(cache, tokens)
        tail = load_channels(starts, 1, tokens.present, CHANNELS, OFFSET - NUMBERS, STOP - NUMBERS)
        tail = convert(decode(tail, cache.tail_code), DTYPE)
        if OFFSET < NUMBERS:
            in_tail = tl.arange(0, CHANNELS)[None, :] >= NUMBERS - OFFSET
            values = tl.where(in_tail, tail.to(values.dtype), values)
        else:
            values = tail
    return values


@triton.jit
def load_optional(
    data: tl.tensor, stride: tl.tensor, index: tl.tensor, live: tl.tensor, absent: tl.tensor
) -> tl.tensor:
    """Reads a vector that the caller may leave out, which a negative `stride` tells.

    Since that is known only at run time, leaving one out compiles nothing.
    """
    return tl.load(data + index.to(tl.int64) * stride, mask=live & (stride >= 0), other=absent)
