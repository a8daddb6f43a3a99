"""The launches of the kernels in caches.py."""

import torch
import triton.language as tl
from torch import Tensor

from ...checks import INT32_MAX
from ...device import Hardware
from ...formats import Cache, Packed
from ...params import ReadCacheParams, TopkToSlotsParams, WriteCacheParams
from .arguments import Launch, optional, stored, strides
from .caches import (
    Blocks,
    Scaling,
    Source,
    read_cache_kernel,
    topk_to_slots_kernel,
    write_cache_kernel,
)
from .tiles import copied_tokens, padded

_POSITIONS = 512  # that one program turns into slots


def write(params: WriteCacheParams, gpu: Hardware) -> Launch:
    source, source_pe, slots, scale, cache = params
    n, m, cut = source.shape
    blocks = _blocks(cache, gpu)
    arguments = (
        source_of(source, 0, cut),
        source_of(source if source_pe is None else source_pe, cut, cache.channels),
        stored(cache),
        blocks,
        _scaling(cache),
        n * m,
        m,
        source.new_empty(0, dtype=torch.int64) if slots is None else slots,
        int(slots is not None),
        cache.slots,
        cache.data.shape[1],
        *optional(scale, source.new_empty(0, dtype=torch.float32)),
    )
    return Launch(write_cache_kernel, -(-n * m // blocks.tokens.value), arguments)


def read(params: ReadCacheParams, gpu: Hardware) -> Launch:
    cache, out = params
    blocks = _blocks(cache, gpu)
    arguments = (stored(cache), blocks, out, cache.slots, cache.data.shape[1])
    return Launch(read_cache_kernel, -(-cache.slots // blocks.tokens.value), arguments)


def topk_to_slots(params: TopkToSlotsParams) -> Launch:
    positions, table, page_size, out = params
    arguments = (
        *(positions, *positions.stride()),
        *(table, *table.stride()),
        *(out, out.numel(), *out.shape[1:]),
        *(table.shape[1], min(page_size, INT32_MAX), _POSITIONS),
    )
    return Launch(topk_to_slots_kernel, -(-out.numel() // _POSITIONS), arguments)


def source_of(tensor: Tensor, first: int, stop: int) -> Source:
    outer, inner, channel = strides(tensor)
    return Source(tensor, outer, inner, channel, tl.constexpr(first), tl.constexpr(stop))


def _blocks(cache: Cache, gpu: Hardware) -> Blocks:
    body = cache.format.body.size if isinstance(cache.format, Packed) else cache.channels
    sizes = (copied_tokens(body, gpu.arch), padded(body), padded(cache.channels - body))
    return Blocks(*map(tl.constexpr, sizes))


def _scaling(cache: Cache) -> Scaling:
    form = cache.format
    if not isinstance(form, Packed):
        return Scaling(*map(tl.constexpr, (0, 0, 0)))
    scale_row_bits = 8 * (form.token_bytes - form.data_row_bytes)
    places = scale_row_bits // form.scales.number.bits if form.split else form.scales.size
    return Scaling(*map(tl.constexpr, (form.body.number.largest, form.least_scale, places)))
