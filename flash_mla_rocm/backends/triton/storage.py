"""How a token is stored.

A reader is a jit function `(cache, head, page, place, present, CHANNELS, COUNT, OFFSET)`. It
returns `COUNT` channels from `OFFSET` of each token as `[tokens, CHANNELS]`, in the query's dtype.
What is not present is zero and is never read, since a zero weight does not cancel a NaN.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class PlainCache(NamedTuple):
    data: Tensor  # 16-bit [pages, page_size, heads, channels]
    page_stride: int
    token_stride: int
    head_stride: int
    channel_stride: int
    page_size: tl.constexpr


@triton.jit
def load_channels(
    starts: tl.tensor,
    stride: tl.tensor,
    present: tl.tensor,
    CHANNELS: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """`COUNT` elements from each of the pointers `starts`, padded with zeros to `CHANNELS`."""
    channels = tl.arange(0, CHANNELS)[None, :]
    mask = present[:, None]
    if COUNT < CHANNELS:
        mask = mask & (channels < COUNT)
    return tl.load(starts[:, None] + channels.to(tl.int64) * stride, mask=mask, other=0.0)


@triton.jit
def read_plain(
    cache: PlainCache,
    head: tl.tensor,
    page: tl.tensor,
    place: tl.tensor,
    present: tl.tensor,
    CHANNELS: tl.constexpr,
    COUNT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    origin = (
        head.to(tl.int64) * cache.head_stride + tl.cast(OFFSET, tl.int64) * cache.channel_stride
    )
    offsets = page.to(tl.int64) * cache.page_stride + place.to(tl.int64) * cache.token_stride
    starts = cache.data + origin + offsets
    return load_channels(starts, cache.channel_stride, present, CHANNELS, COUNT)
