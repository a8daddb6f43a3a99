"""The kernels around attention: writing a cache, dequantising one, and finding slots."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .codecs import convert, decode, encode
from .storage import (
    Stored,
    Tokens,
    load_channels,
    load_optional,
    read_codes,
    read_scales,
    read_tail,
    scale_pointers,
    tail_starts,
    token_starts,
)
from .tokens import divide

_INT32_MAX = tl.constexpr(2**31 - 1)


class Source(NamedTuple):
    """The channels of the new tokens from `first` to `stop`."""

    data: Tensor  # [n, m, stop - first]
    outer_stride: int
    inner_stride: int
    channel_stride: int
    first: tl.constexpr
    stop: tl.constexpr


class Blocks(NamedTuple):
    tokens: tl.constexpr  # of a program
    numbers: tl.constexpr  # padded, as is the next
    tail: tl.constexpr


class Scaling(NamedTuple):
    """How a group's scale is chosen; see `formats.Packed`."""

    largest: tl.constexpr
    least: tl.constexpr
    places: tl.constexpr  # for scales in a token, spare ones included


@triton.jit
def numbered(COUNT: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)


@triton.jit
def _at_slots(slots: tl.tensor, page_size: tl.tensor, present: tl.tensor) -> Tokens:
    return Tokens(tl.zeros([], tl.int32), slots // page_size, slots % page_size, present)


@triton.jit
def load_source(
    source: Source,
    outer: tl.tensor,
    inner: tl.tensor,
    live: tl.tensor,
    CHANNELS: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    starts = source.data + outer * source.outer_stride + inner * source.inner_stride
    return load_channels(
        starts,
        source.channel_stride,
        live,
        CHANNELS,
        OFFSET - source.first,
        source.stop - source.first,
    )


@triton.jit
def _load_new(
    front: Source,
    back: Source,
    outer: tl.tensor,
    inner: tl.tensor,
    live: tl.tensor,
    CHANNELS: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    values = load_source(front, outer, inner, live, CHANNELS, OFFSET)
    if back.first < back.stop and back.first < OFFSET + CHANNELS:
        behind = OFFSET + tl.arange(0, CHANNELS)[None, :] >= back.first
        values = tl.where(behind, load_source(back, outer, inner, live, CHANNELS, OFFSET), values)
    return values


@triton.jit
def _store_channels(
    starts: tl.tensor, stride: tl.tensor, present: tl.tensor, stored: tl.tensor, COUNT: tl.constexpr
) -> None:
    channels = tl.arange(0, stored.shape[1])[None, :]
    mask = present[:, None] & (channels < COUNT)
    tl.store(starts[:, None] + channels.to(tl.int64) * stride, stored, mask=mask)


@triton.jit
def _scale_groups(values: tl.tensor, cache: Stored, tokens: Tokens, scaling: Scaling) -> tl.tensor:
    """Chooses and stores the scales of `values`, and returns the values divided by them."""
    GROUPS: tl.constexpr = values.shape[1] // cache.group
    grouped = tl.reshape(values.to(tl.float32), [values.shape[0], GROUPS, cache.group])
    # As integers, magnitudes have the same order, and NaN is the largest.
    amax = tl.max(grouped.to(tl.int32, bitcast=True) & _INT32_MAX, 2).to(tl.float32, bitcast=True)
    wanted = tl.div_rn(amax, tl.full(amax.shape, scaling.largest, tl.float32))
    least = tl.full(amax.shape, scaling.least, tl.float32)
    stored = encode(tl.where(wanted < least, least, wanted), cache.scale_code)

    groups = tl.arange(0, GROUPS)[None, :]
    written = tl.where(groups < cache.numbers // cache.group, stored, tl.zeros_like(stored))
    mask = tokens.present[:, None] & (groups < scaling.places)
    tl.store(scale_pointers(cache, tokens, groups), written, mask=mask)
    scales = decode(stored, cache.scale_code).to(tl.float32)
    return tl.reshape(tl.div_rn(grouped, scales[:, :, None]), values.shape)


@triton.jit(do_not_specialize="count m slots listed capacity page_size scale scale_stride".split())
def write_cache_kernel(
    front: Source,
    back: Source,
    cache: Stored,
    blocks: Blocks,
    scaling: Scaling,
    count: tl.int64,
    m: tl.int64,
    slots: tl.tensor,
    listed: tl.int32,
    capacity: tl.int64,
    page_size: tl.int64,
    scale: tl.tensor,
    scale_stride: tl.int32,
) -> None:
    """Divisions are `div_rn`, since Triton's `/` is approximate and the bytes must not vary."""
    numbers = numbered(blocks.tokens)
    slot = tl.load(slots + numbers, mask=(numbers < count) & (listed != 0), other=-1)
    slot = tl.where(listed != 0, slot.to(tl.int64), numbers)
    present = (numbers < count) & (slot >= 0) & (slot < capacity)
    tokens = _at_slots(slot, page_size, present)
    outer, inner = numbers // m, numbers % m

    values = _load_new(front, back, outer, inner, present, blocks.numbers, 0)
    if cache.group > 0:
        values = _scale_groups(values, cache, tokens, scaling)
    elif cache.code != "bf16" and cache.code != "fp16":
        divisor = load_optional(scale, scale_stride, tl.zeros([], tl.int32), True, 1.0)
        values = tl.div_rn(values.to(tl.float32), divisor)
    stored = encode(values, cache.code)
    starts = token_starts(cache, tokens)
    if cache.code == "e2m1":
        even, odd = tl.split(tl.reshape(stored, [blocks.tokens, blocks.numbers // 2, 2]))
        _store_channels(starts, 1, present, even | odd << 4, cache.numbers // 2)
    else:
        _store_channels(starts, cache.channel_stride, present, stored, cache.numbers)

    if cache.tail > 0:
        tail = _load_new(front, back, outer, inner, present, blocks.tail, cache.numbers)
        stored_tail = encode(tail, cache.tail_code)
        _store_channels(tail_starts(cache, tokens), 1, present, stored_tail, cache.tail)


@triton.jit(do_not_specialize=["count", "page_size"])
def read_cache_kernel(
    cache: Stored, blocks: Blocks, out: tl.tensor, count: tl.int64, page_size: tl.int64
) -> None:
    slots = numbered(blocks.tokens)
    present = slots < count
    tokens = _at_slots(slots, page_size, present)
    starts = out + slots * (cache.numbers + cache.tail)
    codes = read_codes(cache, tokens, blocks.numbers, 0, cache.numbers).to(tl.float32)
    scales = read_scales(cache, tokens, blocks.numbers, 0)
    body = tl.reshape(codes, [blocks.tokens, scales.shape[1], cache.group]) * scales[:, :, None]
    body = tl.reshape(body, codes.shape).to(tl.bfloat16)
    _store_channels(starts, 1, present, body, cache.numbers)
    if cache.tail > 0:
        tail = convert(read_tail(cache, tokens, blocks.tail), tl.bfloat16)
        _store_channels(starts + cache.numbers, 1, present, tail, cache.tail)


_SLOT_ARGUMENTS = (
    "positions request_stride token_stride position_stride table table_request_stride "
    "table_column_stride out count s_q topk columns page_size"
)


@triton.jit(do_not_specialize=_SLOT_ARGUMENTS.split())
def topk_to_slots_kernel(
    positions: tl.tensor,
    request_stride: tl.int64,
    token_stride: tl.int64,
    position_stride: tl.int64,
    table: tl.tensor,
    table_request_stride: tl.int64,
    table_column_stride: tl.int64,
    out: tl.tensor,
    count: tl.int64,
    s_q: tl.int64,
    topk: tl.int64,
    columns: tl.int64,
    page_size: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    numbers = numbered(BLOCK)
    live = numbers < count
    row = numbers // topk
    request = row // s_q
    offsets = request * request_stride + row % s_q * token_stride + numbers % topk * position_stride
    position = tl.load(positions + offsets, mask=live, other=-1)
    column, place = divide(position, page_size)
    ids = table + request * table_request_stride + column.to(tl.int64) * table_column_stride
    page = tl.load(ids, mask=(position >= 0) & (column < columns), other=-1)
    slot = page.to(tl.int64) * page_size + place
    slot = tl.where((page >= 0) & (slot <= _INT32_MAX), slot, -1)
    tl.store(out + numbers, slot.to(tl.int32), mask=live)
