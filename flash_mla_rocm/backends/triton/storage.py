"""How a token is stored: one reader for every format of formats.py.

A token is `numbers` channels in one code, perhaps in groups that each have a scale, and then
perhaps `tail` channels in another code, without scales.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .codecs import decode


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
    widened: tl.constexpr  # a band that begins before this channel is multiplied as float16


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
    """`CHANNELS` elements from `OFFSET` after each pointer: zero from `STOP` on."""
    channels = OFFSET + tl.arange(0, CHANNELS)[None, :]
    mask = present[:, None]
    if OFFSET + CHANNELS > STOP:
        mask = mask & (channels < STOP)
    return tl.load(starts[:, None] + channels.to(tl.int64) * stride, mask=mask, other=0)


@triton.jit
def read_codes(
    cache: Stored, tokens: Tokens, CHANNELS: tl.constexpr, FIRST: tl.constexpr, STOP: tl.constexpr
) -> tl.tensor:
    """The numbers from `FIRST` to `STOP`, unscaled, as `[tokens, CHANNELS]` padded with zeros."""
    starts = token_starts(cache, tokens)
    if cache.code == "e2m1":
        pairs = load_channels(starts, 1, tokens.present, CHANNELS // 2, FIRST // 2, STOP // 2)
        stored = tl.interleave(pairs & 15, pairs >> 4)
    else:
        stored = load_channels(starts, cache.channel_stride, tokens.present, CHANNELS, FIRST, STOP)
    return decode(stored, cache.code)


@triton.jit
def read_scales(
    cache: Stored, tokens: Tokens, CHANNELS: tl.constexpr, FIRST: tl.constexpr
) -> tl.tensor:
    """Float32 `[tokens, groups]`, of the groups that those channels are in."""
    groups = FIRST // cache.group + tl.arange(0, (CHANNELS - 1) // cache.group + 1)[None, :]
    mask = tokens.present[:, None]
    if FIRST + CHANNELS > cache.numbers:
        mask = mask & (groups < cache.numbers // cache.group)
    scales = tl.load(scale_pointers(cache, tokens, groups), mask=mask, other=0)
    return decode(scales, cache.scale_code).to(tl.float32)


@triton.jit
def read_tail(cache: Stored, tokens: Tokens, CHANNELS: tl.constexpr) -> tl.tensor:
    stored = load_channels(tail_starts(cache, tokens), 1, tokens.present, CHANNELS, 0, cache.tail)
    return decode(stored, cache.tail_code)


@triton.jit
def load_optional(
    data: tl.tensor, stride: tl.tensor, index: tl.tensor, live: tl.tensor, absent: tl.tensor
) -> tl.tensor:
    """Reads a vector that the caller may leave out, which a negative `stride` tells.

    Since that is known only at run time, leaving one out compiles nothing.
    """
    return tl.load(data + index.to(tl.int64) * stride, mask=live & (stride >= 0), other=absent)
