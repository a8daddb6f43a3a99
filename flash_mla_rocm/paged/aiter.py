"""AITER's paged attention."""

import torch
from torch import Tensor

from .. import checks, results
from ..backends import use_backend
from ..caches import Declared
from ..formats import Pages
from ..params import Scoring
from ..tracing import traceable
from . import call, layouts
from .layouts import SHUFFLED, TRANSPOSED, X_PACKED, Given

DECLARED = Declared(None, integers="int8")


@traceable(results.PA_FWD)
def pa_fwd_asm(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    block_tables_stride0: int,
    max_qlen: int = 1,
    K_QScale: Tensor | None = None,
    V_QScale: Tensor | None = None,
    out_: Tensor | None = None,
    qo_indptr: Tensor | None = None,
    high_precision: int | None = 1,
    kernelName: str | None = None,
    *,
    enable_batch_invariant: bool = False,
) -> Tensor:
    """Causal attention with the softmax scale `d ** -0.5`. Returns `[tokens, h_q, d_v]`.

    Args:
        Q: 16-bit `[tokens, h_q, d]`, with one token a request unless there is a `qo_indptr`.
        K: `[pages, h_kv, d / x, page_size, x]`, of Q's dtype or 8-bit; `x` numbers take 16 bytes.
            uint8 and int8 both mean int8.
        V: `[pages, h_kv, page_size / x, d_v, x]`, likewise.
        block_tables, context_lens: `[b, max_pages]` page ids and `[b]` lengths.
        block_tables_stride0: the table's row stride, or its width.
        max_qlen: at least the most query tokens of a request.
        K_QScale, V_QScale: float32 `[pages, h_kv, page_size]`, with or without a last axis of 1;
            or any shape that `pa_fwd_naive` takes.
        qo_indptr: `[b + 1]`, where each request starts in `Q`.
        high_precision, kernelName: unused.
        enable_batch_invariant: gives a request the same bits in any batch.
    """
    query = call.queries("Q", Q, call.TOKEN_AXES)
    most = checks.positive_int("max_qlen", max_qlen)
    if qo_indptr is not None:
        query = query._replace(starts=checks.offsets("qo_indptr", qo_indptr, Q.device), most=most)
    keys, values = call.attended(query, Given("K", K, X_PACKED), Given("V", V, SHUFFLED), DECLARED)
    kv = _scaled(keys, "K_QScale", K_QScale), _scaled(values, "V_QScale", V_QScale)
    table = call.block_table(query, keys, block_tables, "context_lens", context_lens)
    _check_row_stride("block_tables_stride0", block_tables_stride0, block_tables)
    out = call.output("out_", out_, query, kv, Q.dtype)
    split = not checks.flag("enable_batch_invariant", enable_batch_invariant)
    call.attend(query, kv, table, Scoring(keys.channels**-0.5, right=0), out, split=split)
    return out


@traceable(results.PA_FWD)
def pa_fwd(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    max_num_blocks: int,
    K_QScale: Tensor | None = None,
    V_QScale: Tensor | None = None,
    out_: Tensor | None = None,
    high_precision: int | None = 1,
) -> Tensor:
    """The early form of `pa_fwd_asm`. `max_num_blocks` is its `block_tables_stride0`."""
    checks.tensor("block_tables", block_tables, ("b", "max_pages"), checks.INDEX_DTYPES)
    _check_row_stride("max_num_blocks", max_num_blocks, block_tables)
    return pa_fwd_asm(
        Q, K, V, block_tables, context_lens, max_num_blocks, 1, K_QScale, V_QScale, out_
    )


@traceable(results.PA_FWD_NAIVE)
def pa_fwd_naive(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    k_dequant_scales: Tensor | None,
    v_dequant_scales: Tensor | None,
    max_seq_len: int,
    num_kv_heads: int,
    scale_s: float,
    scale_k: float,
    scale_v: float,
    block_size: int,
    quant_algo: int,
    out: Tensor | None = None,
) -> Tensor:
    """Decodes on the reference backend, to check other calls by. Returns `[b, h_q, d_v]`.

    Args:
        query: 16-bit `[b, h_q, d]`.
        key_cache: as `K` of `pa_fwd_asm`.
        value_cache: `[pages, h_kv, d_v, page_size]`.
        k_dequant_scales, v_dequant_scales: float32 `[h_kv, pages * page_size]`, or `[h_kv]` with or
            without a last axis of 1. Empty or None for a 16-bit cache.
        num_kv_heads, block_size: must be the caches' `h_kv` and `page_size`.
        scale_s: the softmax scale.
        quant_algo: 0 for a 16-bit cache; 1 or 2 for an 8-bit one, whose scales' shape decides.
        max_seq_len, scale_k, scale_v: unused.
    """
    queries = call.queries("query", query, ("b", "h_q", "d"))
    keys, values = call.attended(
        queries,
        Given("key_cache", key_cache, X_PACKED),
        Given("value_cache", value_cache, TRANSPOSED),
        DECLARED,
    )
    for name, value, size in (
        ("num_kv_heads", num_kv_heads, keys.heads),
        ("block_size", block_size, keys.page_size),
    ):
        if checks.integer(name, value) != size:
            raise ValueError(f"{name} must be {size}, as in key_cache, got {value}")

    quantised = keys.data.dtype is torch.uint8
    if checks.integer("quant_algo", quant_algo) not in ((1, 2) if quantised else (0,)):
        raise ValueError(
            f"quant_algo must be {'1 or 2' if quantised else '0'} for a cache of "
            f"{keys.format.name}, got {quant_algo}"
        )
    kv = (
        _scaled(keys, "k_dequant_scales", k_dequant_scales),
        _scaled(values, "v_dequant_scales", v_dequant_scales),
    )
    for name, pages in zip(("k_dequant_scales", "v_dequant_scales"), kv, strict=True):
        if pages.slots and (pages.scale is not None) != quantised:
            state = "must not be empty" if quantised else "must be empty"
            raise ValueError(f"{name} {state} when quant_algo is {quant_algo}")

    table = call.block_table(queries, keys, block_tables, "context_lens", context_lens)
    scoring = Scoring(checks.finite_float("scale_s", scale_s))
    out = call.output("out", out, queries, kv, query.dtype)
    with use_backend("reference"):
        call.attend(queries, kv, table, scoring, out)
    return out


def _scaled(pages: Pages, name: str, scale: object) -> Pages:
    """The shape says whether there is a scale for each token, for each head, for all, or none."""
    if isinstance(scale, Tensor):
        if not scale.numel():
            return pages
        if scale.shape == (pages.heads, 1):
            scale = scale[:, 0]
        elif scale.ndim > 1:
            return layouts.with_token_scales(pages, name, scale)
    return layouts.with_scale(pages, name, scale)


def _check_row_stride(name: str, value: object, table: Tensor) -> None:
    """The table's own strides are used. Any other number would mean another table."""
    if checks.integer(name, value) not in (table.stride(0), table.shape[1]):
        raise ValueError(
            f"{name} must be the row stride of block_tables, {table.stride(0)}, got {value}"
        )
