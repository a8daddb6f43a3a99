"""Where the keys or the values of a GQA cache lie, in any layout; see `formats.Pages`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .codecs import convert, decode
from .storage import Tokens

# The fields of the keys' and the values' `Scales`, on which no kernel is to be specialised.
SCALE_ARGUMENTS = [
    f"{cache}_scale{field}"
    for cache in "kv"
    for field in ("", "_page_stride", "_token_stride", "_head_stride")
]


class Layout(NamedTuple):
    """Strides count elements. Tokens and channels are numbered by pack, and within their pack."""

    data: Tensor  # 16-bit floats, or uint8
    page_stride: int
    token_pack_stride: int
    token_stride: int
    head_stride: int
    channel_pack_stride: int
    channel_stride: int
    token_pack: tl.constexpr
    channel_pack: tl.constexpr
    alignment: tl.constexpr  # divides every stride that is not a constant
    together: tl.constexpr  # tokens come in aligned runs of this many, each within a page
    along_tokens: tl.constexpr  # whether it is a run's tokens that are adjacent, not channels
    code: tl.constexpr
    channels: tl.constexpr


class Scales(NamedTuple):
    data: tl.tensor  # float32
    page_stride: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor  # negative if there are no scales


@triton.jit
def _times(index: tl.tensor, stride: "Any", ALIGNMENT: tl.constexpr) -> tl.tensor:
    """Triton itself notices only multiples of 16, and would read 72 channels one by one."""
    if isinstance(stride, tl.tensor):
        return index.to(tl.int64) * (stride // ALIGNMENT * ALIGNMENT)
    else:
        return index.to(tl.int64) * stride


@triton.jit
def pointers_to(layout: Layout, tokens: Tokens, channels: tl.tensor) -> tl.tensor:
    """`[tokens, channels]`. A token's `place` is that of the first of its run."""
    PACK: tl.constexpr = layout.token_pack
    starts = _times(tokens.head, layout.head_stride, layout.alignment)
    starts += _times(tokens.page, layout.page_stride, layout.alignment)
    starts += _times(tokens.place // PACK, layout.token_pack_stride, layout.alignment)
    if layout.together < PACK:
        starts += _times(tokens.place % PACK, layout.token_stride, layout.alignment)
    within = _times(channels // layout.channel_pack, layout.channel_pack_stride, layout.alignment)
    if layout.channel_pack > 1:
        within += _times(channels % layout.channel_pack, layout.channel_stride, layout.alignment)
    within = within[None, :]
    steps = tl.arange(0, tokens.place.shape[0])[:, None]
    if layout.together > PACK:
        packs = (steps // PACK if PACK > 1 else steps) % (layout.together // PACK)
        within += _times(packs, layout.token_pack_stride, layout.alignment)
    if layout.together > 1 and PACK > 1:
        within += _times(steps % PACK, layout.token_stride, layout.alignment)
    return (layout.data + starts)[:, None] + within


@triton.jit
def read_pages(
    layout: Layout,
    tokens: Tokens,
    readable: tl.tensor,
    CHANNELS: tl.constexpr,
    OFFSET: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The numbers of `CHANNELS` channels from `OFFSET`, unscaled, and zero where there are none.

    `readable` adds to the present tokens their neighbours in the same pages. Where one load takes
    several tokens it must take those too, and they are cleared afterwards.
    """
    channels = OFFSET + tl.arange(0, CHANNELS)
    mask = (readable if layout.along_tokens else tokens.present)[:, None]
    if OFFSET + CHANNELS > layout.channels:
        mask = mask & (channels < layout.channels)[None, :]
    stored = tl.load(pointers_to(layout, tokens, channels), mask=mask, other=0)
    if layout.along_tokens:
        stored = tl.where(tokens.present[:, None], stored, tl.zeros_like(stored))
    return convert(decode(stored, layout.code), DTYPE)


@triton.jit
def scales_at(scales: Scales, tokens: Tokens, RUN: tl.constexpr = 1) -> tl.tensor:
    """A pointer for each token."""
    place = tokens.place + tl.arange(0, tokens.place.shape[0]) % RUN
    offsets = tokens.page.to(tl.int64) * scales.page_stride
    offsets += place.to(tl.int64) * scales.token_stride
    return scales.data + tokens.head.to(tl.int64) * scales.head_stride + offsets
