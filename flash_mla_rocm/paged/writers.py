"""vLLM's and AITER's calls that store keys and values. All work in place."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends, checks
from ..caches import BYTE_DTYPES, Declared
from ..formats import Pages
from ..params import WritePagesParams
from ..tracing import traceable
from . import aiter, layouts
from .layouts import NHD, SHUFFLED, TRANSPOSED, X_PACKED, Given, Layout


class _Tokens(NamedTuple):
    key: Tensor
    value: Tensor
    slots: Tensor


@traceable(writes=["key_cache", "value_cache"])
def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    interleaved_v: bool = False,
    *,
    asm_layout: bool = False,
) -> None:
    """Stores each token's key and value at its slot, in the layouts of `pa_fwd_naive`.

    Args:
        key, value: `[tokens, h_kv, d]` and `[tokens, h_kv, d_v]`, 16-bit or float32.
        key_cache: `[pages, h_kv, d / x, page_size, x]`, where `x` numbers take 16 bytes.
        value_cache: `[pages, h_kv, d_v, page_size]`.
        slot_mapping: `[tokens]`. A slot outside the cache is skipped, and so are the tokens past
            the end of a shorter mapping.
        kv_cache_dtype: `"auto"` for a 16-bit cache, or an unpacked format of docs/formats.md.
        k_scale, v_scale: one number or `[h_kv]`. An 8-bit cache stores `channel / scale`,
            saturated. A 16-bit cache does not use them.
        interleaved_v, asm_layout: vLLM's and AITER's names for the `value_cache` of `pa_fwd_asm`,
            `[pages, h_kv, page_size / x, d_v, x]`.
    """
    shuffled = checks.flag("interleaved_v", interleaved_v) | checks.flag("asm_layout", asm_layout)
    tokens = _tokens(key, value, slot_mapping)
    given = _given(key_cache, X_PACKED, value_cache, SHUFFLED if shuffled else TRANSPOSED)
    keys, values = _caches(tokens, given, Declared("kv_cache_dtype", kv_cache_dtype))
    _write(tokens, _divided(keys, "k_scale", k_scale), _divided(values, "v_scale", v_scale))


@traceable(writes=["key_cache", "value_cache"])
def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """`reshape_and_cache` for caches `[pages, page_size, h_kv, width]` of any strides.

    Pass an HND cache as `cache.transpose(1, 2)`, and the values of `paged_attention` as
    `cache.permute(0, 3, 1, 2)`.
    """
    tokens = _tokens(key, value, slot_mapping)
    given = _given(key_cache, NHD, value_cache, NHD)
    keys, values = _caches(tokens, given, Declared("kv_cache_dtype", kv_cache_dtype))
    _write(tokens, _divided(keys, "k_scale", k_scale), _divided(values, "v_scale", v_scale))


@traceable(writes=["key_cache", "value_cache", "k_dequant_scales", "v_dequant_scales"])
def reshape_and_cache_with_pertoken_quant(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    k_dequant_scales: Tensor,
    v_dequant_scales: Tensor,
    slot_mapping: Tensor,
    asm_layout: bool,
) -> None:
    """`reshape_and_cache` into 8-bit caches, with a scale found for each token and head.

    The scale is the largest magnitude over the format's largest number, or 1 where that is 0. It
    goes to `k_dequant_scales` or `v_dequant_scales`: float32 `[pages, h_kv, page_size]`, with or
    without a last axis of 1, or `[h_kv, pages * page_size]`. uint8 and int8 both mean int8.
    """
    value_layout = SHUFFLED if checks.flag("asm_layout", asm_layout) else TRANSPOSED
    tokens = _tokens(key, value, slot_mapping)
    given = _given(key_cache, X_PACKED, value_cache, value_layout)
    keys, values = _caches(tokens, given, aiter.DECLARED._replace(dtypes=BYTE_DTYPES))
    keys = layouts.with_token_scales(keys, "k_dequant_scales", k_dequant_scales)
    values = layouts.with_token_scales(values, "v_dequant_scales", v_dequant_scales)
    checks.no_overlap("k_dequant_scales", k_dequant_scales)
    checks.no_overlap("v_dequant_scales", v_dequant_scales)
    checks.apart("v_dequant_scales", v_dequant_scales, k_dequant_scales=k_dequant_scales)
    _write(tokens, keys, values, find_scales=True)


def _tokens(key: object, value: object, slot_mapping: object) -> _Tokens:
    key = checks.tensor("key", key, ("tokens", "h_kv", "d"), checks.SOURCE_DTYPES)
    value = checks.tensor("value", value, ("tokens", "h_kv", "d_v"), (key.dtype,), key.device)
    checks.shape("value", value, (*key.shape[:2], value.shape[2]))
    checks.no_gradient("key", key)
    checks.no_gradient("value", value)
    slots = checks.slot_mapping(slot_mapping, "key", key)
    return _Tokens(key[: len(slots)], value[: len(slots)], slots)


def _given(
    key_cache: object, key_layout: Layout, value_cache: object, value_layout: Layout
) -> tuple[Given, Given]:
    keys = Given("key_cache", key_cache, key_layout)
    return keys, Given("value_cache", value_cache, value_layout)


def _caches(tokens: _Tokens, given: tuple[Given, Given], declared: Declared) -> tuple[Pages, Pages]:
    keys, values = layouts.pair(*given, declared, tokens.key.device)
    for (name, _, layout), pages, source in zip(given, (keys, values), tokens[:2], strict=True):
        _, heads, channels = source.shape
        if (pages.heads, pages.channels) != (heads, channels):
            raise ValueError(
                f"{name} [{', '.join(layout.axes)}] must have {heads} heads of width {channels} "
                f"like the tokens, got {pages.heads} of width {pages.channels}"
            )
        checks.no_overlap(name, pages.data)
        checks.apart(name, pages.data, key=tokens.key, value=tokens.value)
    checks.apart("value_cache", values.data, key_cache=keys.data)
    return keys, values


def _divided(pages: Pages, name: str, scale: object) -> Pages:
    if pages.data.dtype is not torch.uint8:
        return pages
    checks.divisor(name, scale)
    return layouts.with_scale(pages, name, scale)


def _write(tokens: _Tokens, keys: Pages, values: Pages, find_scales: bool = False) -> None:
    if len(tokens.slots) and keys.slots:
        backends.run(WritePagesParams(*tokens, keys, values, find_scales))
