"""Checks a dense decode call, fills its params struct and runs it."""

import torch
from torch import Tensor

from . import backends, checks
from .device import hardware
from .formats import PLAIN_HALF, Cache
from .params import MlaDecodeParams, sharing
from .schedule import resolve_plan

_Q_AXES = ("b", "s_q", "h_q", "d")
_OUT_AXES = ("b", "s_q", "h_q", "head_dim_v")
_CACHE_AXES = ("pages", "page_size", "h_kv", "d")


def dense_decode(
    query: tuple[object] | tuple[object, object],
    paged_cache: tuple[object, object, object],
    head_dim_v: object,
    metadata: tuple[object, object],
    softmax_scale: object,
    causal: object,
    out: object,
) -> tuple[Tensor, Tensor]:
    """`query` is `(q,)` or `(q_nope, q_pe)`; `paged_cache` is the cache, table and lengths."""
    d_v = checks.positive_int("head_dim_v", head_dim_v)
    q, q_pe, d = _check_query(query, d_v)
    b, s_q, h_q, _ = q.shape
    device = q.device

    cache, h_kv = _check_cache(paged_cache[0], q, d)
    table = checks.indices("block_table", paged_cache[1], ("b", "max_pages"), device)
    if table.shape[0] != b:
        raise ValueError(f"block_table must have b = {b} rows, got {table.shape[0]}")
    lengths = checks.indices("cache_seqlens", paged_cache[2], ("b",), device).contiguous()
    checks.shape("cache_seqlens", lengths, (b,))
    scale = (
        d**-0.5 if softmax_scale is None else checks.finite_float("softmax_scale", softmax_scale)
    )
    is_causal = checks.flag("causal", causal)

    result = checks.output("out", out, _OUT_AXES, (b, s_q, h_q, d_v), q)
    if out is not None:
        checks.apart("out", result, "q", q)
        checks.apart("out", result, "k_cache", cache)
    cut = sharing(s_q * h_q // h_kv, h_kv, hardware(device).processors)
    plan, split = resolve_plan(*metadata, lengths, cut)

    lse = q.new_empty((b, h_q, s_q), dtype=torch.float32)
    if b and s_q and h_q:
        backends.run(
            MlaDecodeParams(
                q,
                q_pe,
                Cache(cache, PLAIN_HALF[q.dtype]),
                table,
                lengths,
                scale,
                is_causal,
                cut,
                plan,
                split,
                result,
                lse,
            )
        )
    return result, lse


def _check_query(query: tuple[object, ...], d_v: int) -> tuple[Tensor, Tensor | None, int]:
    """Returns the first part of the query, the second if there is one, and their total width."""
    name = "q" if len(query) == 1 else "q_nope"
    q = checks.tensor(name, query[0], _Q_AXES, checks.HALF_DTYPES)
    checks.no_gradient(name, q)
    width = q.shape[3]
    if len(query) == 1:
        if d_v > width:
            raise ValueError(f"head_dim_v must be at most q's width {width}, got {d_v}")
        return q, None, width

    if width != d_v:
        raise ValueError(f"q_nope must have head_dim_v = {d_v} channels, got {width}")
    q_pe = checks.tensor("q_pe", query[1], _Q_AXES, (q.dtype,), q.device)
    checks.no_gradient("q_pe", q_pe)
    rest = q_pe.shape[3]
    checks.shape("q_pe", q_pe, (*q.shape[:3], rest))
    return q, q_pe, width + rest


def _check_cache(k_cache: object, q: Tensor, d: int) -> tuple[Tensor, int]:
    """Returns the cache with its head axis, and the size of that axis."""
    if isinstance(k_cache, Tensor) and k_cache.ndim == 3:
        k_cache = k_cache.unsqueeze(2)
    cache = checks.tensor("k_cache", k_cache, _CACHE_AXES, (q.dtype,), q.device)
    checks.no_gradient("k_cache", cache)
    _, page_size, h_kv, width = cache.shape
    if width != d:
        raise ValueError(f"k_cache must have the query's {d} channels, got {width}")
    if page_size < 1:
        raise ValueError("k_cache must have at least 1 token in a page, got 0")
    if h_kv < 1 or q.shape[2] % h_kv:
        raise ValueError(f"k_cache's heads must divide the {q.shape[2]} query heads, got {h_kv}")
    return cache, h_kv
