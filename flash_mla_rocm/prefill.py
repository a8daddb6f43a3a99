"""Sparse prefill: checks the call, fills its params struct and runs it."""

import math

import torch
from torch import Tensor

from . import backends, checks, limits, results
from .formats import Cache, KVFormat, Packed
from .params import Selection, SparsePrefillParams
from .sparse import gathered_cache
from .tracing import traceable


@traceable(results.SPARSE_PREFILL)
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    out: Tensor | None = None,
    kv_format: KVFormat | str | None = None,
    return_log2_lse: bool | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Attends each query token to its own list of tokens.

    Args:
        q: `[s_q, h_q, d]`, bfloat16 or float16.
        kv: `[s_kv, h_kv, width]` or `[pages, page_size, h_kv, width]`, of q's dtype or packed.
        indices: `[s_q, h_kv, topk]` rows of `kv`, or slots of its pages. Others are skipped.
        sm_scale: multiplies the scores.
        d_v: a token's value is its first `d_v` channels.
        attn_sink: `[h_q]`; the output is multiplied by `1 / (1 + exp(sink - lse))`.
        topk_length: `[s_q]`, how many leading entries of each list count.
        out: where to write the result.
        kv_format: the format of a packed `kv`, where its shape does not settle it.
        return_log2_lse: None for natural logs, True for base 2, False for no statistics.

    Returns:
        `out [s_q, h_q, d_v]`, and float32 `max_logits` and `lse`, both `[s_q, h_q]`. A row with no
        keys has 0, -inf and +inf; in base 2 its `lse` is -inf.
    """
    q = checks.query("q", q, ("s_q", "h_q", "d"), checks.HALF_DTYPES)
    s_q, h_q, d = q.shape
    device = q.device
    d_v = checks.positive_int("d_v", d_v)
    if d_v > d:
        raise ValueError(f"d_v must be at most q's width {d}, got {d_v}")

    cache = _check_kv(kv, kv_format, q, d_v)
    indices = checks.indices("indices", indices, ("s_q", "h_kv", "topk"), device)
    checks.shape("indices", indices, (s_q, cache.data.shape[2], indices.shape[2]))
    limits.TOPK.check("indices", indices.shape[2])
    if topk_length is not None:
        topk_length = checks.lengths("topk_length", topk_length, "s_q", s_q, device)
    sink = checks.per_head("attn_sink", attn_sink, h_q, device)
    scale = checks.finite_float("sm_scale", sm_scale)
    base_2 = return_log2_lse is not None and checks.flag("return_log2_lse", return_log2_lse)
    result = checks.output("out", out, ("s_q", "h_q", "d_v"), (s_q, h_q, d_v), q)
    if out is not None:
        checks.apart("out", result, q=q, kv=cache.data)

    max_logits = q.new_empty((s_q, h_q), dtype=torch.float32)
    lse = torch.empty_like(max_logits)
    if s_q and h_q:
        selection = Selection(cache, indices, topk_length)
        backends.run(SparsePrefillParams(q, selection, sink, scale, result, max_logits, lse))

    if base_2:
        max_logits.mul_(math.log2(math.e))
        lse.mul_(math.log2(math.e)).nan_to_num_(nan=math.nan, posinf=-math.inf, neginf=-math.inf)
    elif return_log2_lse is not None:
        return result, None, None
    return result, max_logits, lse


def _check_kv(kv: object, kv_format: object, q: Tensor, d_v: int) -> Cache:
    if not isinstance(kv, Tensor) or kv.ndim not in (2, 3):
        return gathered_cache("kv", kv, "kv_format", kv_format, q, ("d_v", d_v))
    cache = gathered_cache("kv", kv.unsqueeze(1), "kv_format", kv_format, q, ("d_v", d_v))
    if isinstance(cache.format, Packed) and cache.format.split:
        raise ValueError(
            f"kv must have shape [pages, page_size, 1, bytes] for {cache.format.name}, where a "
            f"token's place depends on the page size, got {list(kv.shape)}"
        )
    return cache
