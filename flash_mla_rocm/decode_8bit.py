"""The dense decode calls that vLLM's and Hygon's FlashMLA offer for 8-bit caches.

They take the arguments of `flash_mla_with_kvcache`, or of its two-part form, up to `causal`. A
scale is a number or a tensor `[1]` or `[b]`, which is read on the device. A missing one is 1.
"""

from torch import Tensor

from . import results
from .caches import BYTE_DTYPES, Declared
from .checks import HALF_DTYPES
from .dense import DecodeCall, Encoding, Scale, dense_decode
from .schedule import FlashMLASchedMeta
from .tracing import traceable


def _fp8(descale_q: object, descale_k: object) -> Encoding:
    declared = Declared(None, integers="fp8", dtypes=BYTE_DTYPES)
    return Encoding(declared, Scale("descale_q", descale_q), Scale("descale_k", descale_k))


def _quantized(k_scale: object, kv_cache_dtype: object) -> Encoding:
    declared = Declared("kv_cache_dtype", kv_cache_dtype, dtypes=BYTE_DTYPES)
    return Encoding(declared, k_scale=Scale("k_scale", k_scale), q_dtypes=HALF_DTYPES)


@traceable(results.DECODE)
def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | float | None = None,
    descale_k: Tensor | float | None = None,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Dense decode over an FP8 cache, for a 16-bit query or an FP8 one, whose output is bfloat16.

    Scores are multiplied by `descale_q * descale_k`, and the output by `descale_k`.
    """
    call = DecodeCall(
        k_cache,
        block_table,
        cache_seqlens,
        head_dim_v,
        tile_scheduler_metadata,
        num_splits,
        softmax_scale,
        causal,
        out,
    )
    return dense_decode((q,), call, _fp8(descale_q, descale_k))


@traceable(results.DECODE)
def flash_mla_with_kvcache_fp8_with_cat(
    q_nope: Tensor,
    q_pe: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | float | None = None,
    descale_k: Tensor | float | None = None,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`flash_mla_with_kvcache_fp8` for a query in two parts."""
    call = DecodeCall(
        k_cache,
        block_table,
        cache_seqlens,
        head_dim_v,
        tile_scheduler_metadata,
        num_splits,
        softmax_scale,
        causal,
        out,
    )
    return dense_decode((q_nope, q_pe), call, _fp8(descale_q, descale_k))


@traceable(results.DECODE)
def flash_mla_with_kvcache_quantization(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    k_scale: Tensor | float | None = None,
    kv_cache_dtype: str | None = None,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Dense decode for a 16-bit query over an 8-bit cache, whose numbers `k_scale` multiplies.

    `kv_cache_dtype` is `"fp8_e4m3"`, `"fp8_e4m3fnuz"`, `"fp8_e5m2"` or `"int8"`. A cache with a
    float8 dtype does not need it.
    """
    call = DecodeCall(
        k_cache,
        block_table,
        cache_seqlens,
        head_dim_v,
        tile_scheduler_metadata,
        num_splits,
        softmax_scale,
        causal,
        out,
    )
    return dense_decode((q,), call, _quantized(k_scale, kv_cache_dtype))


@traceable(results.DECODE)
def flash_mla_with_kvcache_quantization_q_nope_pe(
    q_nope: Tensor,
    q_pe: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    k_scale: Tensor | float | None = None,
    kv_cache_dtype: str | None = None,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`flash_mla_with_kvcache_quantization` for a query in two parts."""
    call = DecodeCall(
        k_cache,
        block_table,
        cache_seqlens,
        head_dim_v,
        tile_scheduler_metadata,
        num_splits,
        softmax_scale,
        causal,
        out,
    )
    return dense_decode((q_nope, q_pe), call, _quantized(k_scale, kv_cache_dtype))
