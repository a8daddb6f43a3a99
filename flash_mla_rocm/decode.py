"""The MLA decode calls: adapters from FlashMLA's signatures onto the params structs."""

from torch import Tensor

from . import checks, results
from .caches import Declared
from .dense import DecodeCall, Encoding, Scale, dense_decode
from .formats import KVFormat
from .schedule import INVARIANT, FlashMLASchedMeta
from .sparse import SelectionArguments, sparse_decode
from .tracing import traceable

_BY_DTYPE = Encoding(Declared("kv_format"))
_HALF = Encoding(Declared(None, dtypes=checks.HALF_DTYPES), q_dtypes=checks.HALF_DTYPES)


@traceable(results.DECODE)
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
    is_fp8_kvcache: bool | None = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    *,
    out: Tensor | None = None,
    kv_format: KVFormat | str | None = None,
    extra_kv_format: KVFormat | str | None = None,
    descale_q: Tensor | float | None = None,
    descale_k: Tensor | float | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attends each request's queries to its tokens in a paged latent cache, or to some of them.

    Args:
        q: `[b, s_q, h_q, d]`, bfloat16 or float16; for dense decode, also FP8 like the cache.
        k_cache: `[pages, page_size, h_kv, width]`, of q's dtype or in a format of docs/formats.md.
            The head axis may be left out.
        block_table: `[b, max_pages]` page ids. The tokens of a negative id are skipped.
        cache_seqlens: `[b]` lengths, the new tokens included.
        head_dim_v: a token's value is its first `head_dim_v` channels.
        tile_scheduler_metadata, num_splits: what `get_mla_metadata` returned.
        softmax_scale: `d ** -0.5` by default.
        causal: query `i` sees key `j` when `j <= length - s_q + i`.
        is_fp8_kvcache: says that the bytes of an integer cache are FP8, or packed.
        indices: `[b, s_q, topk]` slots, for sparse decode, which uses no table and no lengths.
            A slot outside the cache is skipped.
        attn_sink: `[h_q]`; the output is multiplied by `1 / (1 + exp(sink - lse))`.
        extra_k_cache, extra_indices_in_kvcache: a second cache and its slots, in the same softmax.
        topk_length, extra_topk_length: `[b]`, how many leading entries of each list count.
        out: where to write the result.
        kv_format, extra_kv_format: each cache's format, where its dtype and shape do not settle it.
        descale_q, descale_k: `[1]` or `[b]`; they multiply q and an unpacked 8-bit cache.
        enable_batch_invariant: gives a request the same bits in any batch. The plan is not used.

    Returns:
        `out [b, s_q, h_q, head_dim_v]` and the float32 natural log-sum-exp `[b, h_q, s_q]`.
        A row with no keys has a zero output and a log-sum-exp of +inf.
    """
    invariant = enable_batch_invariant is not False and checks.flag(
        "enable_batch_invariant", enable_batch_invariant
    )
    call = DecodeCall(
        k_cache,
        block_table,
        cache_seqlens,
        head_dim_v,
        INVARIANT if invariant else tile_scheduler_metadata,
        num_splits,
        softmax_scale,
        causal,
        out,
    )
    fp8 = is_fp8_kvcache is not None and checks.flag("is_fp8_kvcache", is_fp8_kvcache)
    if fp8 and isinstance(k_cache, Tensor) and k_cache.dtype in checks.HALF_DTYPES:
        raise ValueError(f"is_fp8_kvcache=True contradicts the dtype of k_cache, {k_cache.dtype}")

    if indices is not None:
        checks.absent("is for dense decode only", descale_q=descale_q, descale_k=descale_k)
        main = SelectionArguments(k_cache, indices, topk_length, kv_format)
        extra = SelectionArguments(
            extra_k_cache, extra_indices_in_kvcache, extra_topk_length, extra_kv_format
        )
        return sparse_decode(q, call, main, extra, attn_sink)

    # Tested first, since gathering the names costs an eager call half a microsecond.
    if (
        attn_sink is not None
        or extra_k_cache is not None
        or extra_indices_in_kvcache is not None
        or topk_length is not None
        or extra_topk_length is not None
        or extra_kv_format is not None
    ):
        checks.absent(
            "is for sparse decode only, but indices is None",
            attn_sink=attn_sink,
            extra_k_cache=extra_k_cache,
            extra_indices_in_kvcache=extra_indices_in_kvcache,
            topk_length=topk_length,
            extra_topk_length=extra_topk_length,
            extra_kv_format=extra_kv_format,
        )
    fp8 = fp8 or descale_q is not None or descale_k is not None
    if not fp8 and kv_format is None:
        return dense_decode((q,), call, _BY_DTYPE)
    declared = Declared("kv_format", kv_format, integers="fp8")
    scales = Scale("descale_q", descale_q), Scale("descale_k", descale_k)
    return dense_decode((q,), call, Encoding(declared, *scales))


@traceable(results.DECODE)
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
    """`flash_mla_with_kvcache` for a 16-bit query in two parts, which are read where they are.

    `q_nope` is `[b, s_q, h_q, head_dim_v]` and `q_pe` is `[b, s_q, h_q, d - head_dim_v]`.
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
    return dense_decode((q_nope, q_pe), call, _HALF)
