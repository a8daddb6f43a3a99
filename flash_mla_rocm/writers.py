"""The calls around attention: filling a cache, reading it back, and finding slots in it."""

import torch
from torch import Tensor

from . import backends, caches, checks, results
from .caches import BYTE_DTYPES, Declared
from .formats import Cache, KVFormat, Plain
from .params import ReadCacheParams, TopkToSlotsParams, WriteCacheParams
from .tracing import traceable


@traceable(writes=["kv_cache"])
def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: KVFormat | str,
    scale: Tensor | float | None,
    skip_scale: bool = False,
) -> None:
    """Stores each token's latent and RoPE channels at its slot of `kv_cache`, in place.

    Args:
        kv_c, k_pe: `[tokens, channels]` each, 16-bit or float32. `k_pe` may have no channels.
        kv_cache: `[pages, page_size, width]`, with or without a head axis of size 1.
        slot_mapping: `[tokens]`. A slot outside the cache is skipped, and so are the tokens past
            the end of a shorter mapping.
        kv_cache_dtype: `"auto"` for a 16-bit cache, or a format of docs/formats.md.
        scale: an unpacked 8-bit cache stores `value / scale`, saturated. Others do not use it.
        skip_scale: must be False.
    """
    if checks.flag("skip_scale", skip_scale):
        raise ValueError("skip_scale must be False: pass a scale of 1 to store unscaled values")
    kv_c = checks.tensor("kv_c", kv_c, ("tokens", "channels"), checks.SOURCE_DTYPES)
    device = kv_c.device
    k_pe = checks.tensor("k_pe", k_pe, ("tokens", "channels"), (kv_c.dtype,), device)
    checks.shape("k_pe", k_pe, (len(kv_c), k_pe.shape[1]))
    checks.no_gradient("kv_c", kv_c)
    checks.no_gradient("k_pe", k_pe)
    if not kv_c.shape[1]:
        raise ValueError("kv_c must have at least 1 channel, got 0")

    declared = Declared("kv_cache_dtype", kv_cache_dtype)
    data = caches.paged("kv_cache", kv_cache, declared, device)
    caches.one_head("kv_cache", data)
    cache = caches.described("kv_cache", data, declared, kv_c.shape[1] + k_pe.shape[1])
    checks.no_overlap("kv_cache", data)
    checks.apart("kv_cache", data, kv_c=kv_c, k_pe=k_pe)
    slots = checks.slot_mapping(slot_mapping, "kv_c", kv_c)
    tokens = len(slots)
    scaled = isinstance(cache.format, Plain) and cache.format.number.bits == 8
    divisor = checks.scale("scale", scale, 1, device) if scaled else None
    if scaled:
        checks.divisor("scale", scale)

    if tokens and cache.slots:
        source_pe = k_pe[None, :tokens] if k_pe.shape[1] else None
        backends.run(WriteCacheParams(kv_c[None, :tokens], source_pe, slots, divisor, cache))


@traceable(results.QUANTIZED)
def quantize_k_cache(k_cache: Tensor, kv_format: KVFormat | str) -> Tensor:
    """Packs a 16-bit or float32 cache `[pages, page_size, 1, d]`; the head axis may be left out.

    Returns uint8 `[pages, page_size, 1, bytes]`. The pages of a split format are padded as
    FlashMLA pads them, so that the result may not be contiguous.
    """
    format = caches.named_packed("kv_format", kv_format)
    source = caches.paged("k_cache", k_cache, Declared(None, dtypes=checks.SOURCE_DTYPES), None)
    caches.one_head("k_cache", source)
    pages, page_size, _, d = source.shape
    if d != format.channels:
        raise ValueError(f"k_cache must have {format.channels} channels for {format.name}, got {d}")

    used = page_size * format.token_bytes
    padding = -used % format.page_multiple
    pool = source.new_empty((pages, used + padding), dtype=torch.uint8)
    if padding:
        pool[:, used:].zero_()
    packed = pool[:, :used].view(pages, page_size, 1, format.token_bytes)
    if pages and page_size:
        backends.run(WriteCacheParams(source[:, :, 0], None, None, None, Cache(packed, format)))
    return packed


@traceable(results.DEQUANTIZED)
def dequantize_k_cache(packed: Tensor, kv_format: KVFormat | str | None = None) -> Tensor:
    """The values of a packed cache, rounded to bfloat16 `[pages, page_size, 1, d]`."""
    if kv_format is not None:
        caches.named_packed("kv_format", kv_format)
    declared = Declared("kv_format", kv_format, dtypes=BYTE_DTYPES)
    data = caches.paged("packed", packed, declared, None)
    caches.one_head("packed", data)
    cache = caches.described("packed", data, declared, None)
    out = data.new_empty((*data.shape[:3], cache.channels), dtype=torch.bfloat16)
    if cache.slots:
        backends.run(ReadCacheParams(cache, out))
    return out


@traceable(results.SLOTS)
def topk_to_slots(positions: Tensor, block_table: Tensor, page_size: int) -> Tensor:
    """Turns positions within each request into the slots that sparse decode takes.

    Args:
        positions: `[b, s_q, topk]`.
        block_table: `[b, max_pages]` page ids.
        page_size: the tokens in a page.

    Returns:
        int32 `[b, s_q, topk]`, with -1 for a position outside the table or on a negative page id.
    """
    positions = checks.indices("positions", positions, ("b", "s_q", "topk"), None)
    table = checks.indices("block_table", block_table, ("b", "max_pages"), positions.device)
    if len(table) != len(positions):
        raise ValueError(f"block_table must have b = {len(positions)} rows, got {len(table)}")
    page_size = checks.positive_int("page_size", page_size)
    if page_size > checks.INT32_MAX:
        raise ValueError(f"page_size must be below 2 ** 31, got {page_size}")
    out = positions.new_empty(positions.shape)
    if out.numel():
        backends.run(TopkToSlotsParams(positions, table, page_size, out))
    return out
