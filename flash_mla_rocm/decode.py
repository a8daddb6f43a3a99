"""The MLA decode calls: adapters from FlashMLA's signatures onto the params structs."""

from torch import Tensor

from .dense import dense_decode
from .schedule import FlashMLASchedMeta


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends each request's queries to its tokens in a paged latent cache.

    Args:
        q: `[b, s_q, h_q, d]`, bfloat16 or float16.
        k_cache: `[pages, page_size, h_kv, d]` of q's dtype; the head axis may be left out.
        block_table: `[b, max_pages]` page ids. The tokens of a negative id are skipped.
        cache_seqlens: `[b]` lengths, the new tokens included.
        head_dim_v: a token's value is its first `head_dim_v` channels.
        tile_scheduler_metadata, num_splits: what `get_mla_metadata` returned.
        softmax_scale: `d ** -0.5` by default.
        causal: query `i` sees key `j` when `j <= length - s_q + i`.
        out: where to write the result.

    Returns:
        `out [b, s_q, h_q, head_dim_v]` and the float32 natural log-sum-exp `[b, h_q, s_q]`.
        A row with no keys has a zero output and a log-sum-exp of +inf.
    """
    if is_fp8_kvcache:
        raise NotImplementedError("is_fp8_kvcache: FP8 caches are not supported")
    for name, value in (
        ("indices", indices),
        ("attn_sink", attn_sink),
        ("extra_k_cache", extra_k_cache),
        ("extra_indices_in_kvcache", extra_indices_in_kvcache),
        ("topk_length", topk_length),
        ("extra_topk_length", extra_topk_length),
    ):
        if value is not None:
            raise NotImplementedError(f"{name}: sparse decode is not supported")
    return dense_decode(
        (q,),
        (k_cache, block_table, cache_seqlens),
        head_dim_v,
        (tile_scheduler_metadata, num_splits),
        softmax_scale,
        causal,
        out,
    )


def flash_mla_with_kvcache_q_nope_pe(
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
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`flash_mla_with_kvcache` for a query in two parts, which are read where they are.

    `q_nope` is `[b, s_q, h_q, head_dim_v]` and `q_pe` is `[b, s_q, h_q, d - head_dim_v]`.
    """
    return dense_decode(
        (q_nope, q_pe),
        (k_cache, block_table, cache_seqlens),
        head_dim_v,
        (tile_scheduler_metadata, num_splits),
        softmax_scale,
        causal,
        out,
    )
