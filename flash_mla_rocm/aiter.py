"""AITER's MLA decode call: an adapter onto the dense params struct."""

import torch
from torch import Tensor

from . import backends, caches, checks, results
from .caches import Declared
from .dense import Q_DTYPES, Scale, check_scale
from .device import hardware
from .formats import Cache
from .params import MlaDecodeParams, Ragged, sharing
from .tracing import traceable

_O_AXES = ("tokens", "h_q", "d_v")
_DECLARED = Declared(None, integers="int8")


@traceable(results.AITER_DECODE)
def mla_decode_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    max_seqlen_q: int,
    page_size: int = 1,
    nhead_kv: int = 1,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
    num_kv_splits_indptr: Tensor | None = None,
    work_meta_data: Tensor | None = None,
    work_indptr: Tensor | None = None,
    work_info_set: Tensor | None = None,
    reduce_indptr: Tensor | None = None,
    reduce_final_map: Tensor | None = None,
    reduce_partial_map: Tensor | None = None,
    q_scale: Tensor | float | None = None,
    kv_scale: Tensor | float | None = None,
    intra_batch_mode: bool = False,
    return_logits: bool = False,
    return_lse: bool = False,
    g_kv_indptr: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    causal: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Dense decode for requests with their own numbers of query tokens, written into `o`.

    Args:
        q: `[tokens, h_q, d]`: 16-bit, or FP8 like the cache.
        kv_buffer: `[pages, page_size, nhead_kv, d]`. Unpacked uint8 and int8 both mean int8.
        o: `[tokens, h_q, d_v]` of q's dtype; for an FP8 q, bfloat16 or float16.
        qo_indptr, kv_indptr: `[b + 1]`, where each request starts in `q` and in `kv_indices`.
        kv_indices: page ids.
        kv_last_page_lens: `[b]`, the tokens in each request's last page.
        max_seqlen_q: at least the most query tokens of a request.
        sm_scale: `d ** -0.5` by default.
        logit_cap: if positive, a score `s` becomes `logit_cap * tanh(s / logit_cap)`.
        num_kv_splits: 1 never splits a request. Otherwise the kernels choose.
        q_scale, kv_scale: `[1]` or `[b]`; they multiply the numbers in `q` and `kv_buffer`.

    `intra_batch_mode` and the buffers from `num_kv_splits_indptr` to `reduce_partial_map` only
    steer AITER's scheduling, and are unused. `return_logits` and context parallelism are refused.

    Returns:
        `o`, and with `return_lse` the float32 natural log-sum-exp `[tokens, h_q]`, which is +inf
        for a row with no keys.
    """
    if checks.flag("return_logits", return_logits):
        raise ValueError("return_logits must be False: the outputs of the splits are not kept")
    _refuse_context_parallelism(g_kv_indptr, cp_world_size, cp_rank)

    q = checks.query("q", q, ("tokens", "h_q", "d"), Q_DTYPES)
    tokens, h_q, d = q.shape
    device = q.device
    d_v = checks.tensor("o", o, _O_AXES, checks.HALF_DTYPES).shape[2]
    if not 1 <= d_v <= d:
        raise ValueError(f"o must have 1 to {d} channels, the width of q, got {d_v}")
    checks.output("o", o, _O_AXES, (tokens, h_q, d_v), q)
    cache = caches.attended("kv_buffer", kv_buffer, _DECLARED, q, d, ("o's width", d_v))
    _check_sizes(cache, page_size, nhead_kv)
    checks.apart("o", o, q=q, kv_buffer=cache.data)

    ragged = _check_offsets(qo_indptr, kv_indptr, max_seqlen_q, q)
    b = len(ragged.query_starts) - 1
    cap = checks.soft_cap("logit_cap", logit_cap)
    with_lse = checks.flag("return_lse", return_lse)
    lse = q.new_empty((tokens, h_q), dtype=torch.float32)
    h_kv = cache.data.shape[2]
    params = MlaDecodeParams(
        q=q.unsqueeze(0),
        q_pe=None,
        cache=cache,
        block_table=checks.indices("kv_indices", kv_indices, ("pages",), device).unsqueeze(0),
        lengths=checks.lengths("kv_last_page_lens", kv_last_page_lens, "b", b, device),
        scale=checks.softmax_scale("sm_scale", sm_scale, d),
        causal=checks.flag("causal", causal),
        sharing=sharing(ragged.max_queries * h_q // h_kv, h_kv, hardware(device).processors),
        plan=None,
        split=num_kv_splits is None or checks.integer("num_kv_splits", num_kv_splits) != 1,
        out=o.unsqueeze(0),
        lse=lse.T.unsqueeze(0),
        q_scale=check_scale(Scale("q_scale", q_scale), cache, b),
        k_scale=check_scale(Scale("kv_scale", kv_scale), cache, b),
        logit_cap=cap,
        ragged=ragged,
    )
    if with_lse:
        lse.fill_(torch.inf)  # for the padding tokens, which belong to no request
    if b and tokens and h_q:
        backends.run(params)
    return o, lse if with_lse else None


def _refuse_context_parallelism(g_kv_indptr: object, world_size: object, rank: object) -> None:
    reason = "context parallelism is not supported"
    checks.absent(f"must be None: {reason}", g_kv_indptr=g_kv_indptr)
    for name, value, expected in (("cp_world_size", world_size, 1), ("cp_rank", rank, 0)):
        if checks.integer(name, value) != expected:
            raise ValueError(f"{name} must be {expected}, got {value}: {reason}")


def _check_sizes(cache: Cache, page_size: object, nhead_kv: object) -> None:
    for axis, name, value in ((1, "page_size", page_size), (2, "nhead_kv", nhead_kv)):
        size = cache.data.shape[axis]
        if checks.integer(name, value) != size:
            raise ValueError(f"{name} must be {size}, axis {axis} of kv_buffer, got {value}")


def _check_offsets(qo_indptr: object, kv_indptr: object, max_seqlen_q: object, q: Tensor) -> Ragged:
    query_starts = checks.offsets("qo_indptr", qo_indptr, q.device)
    page_starts = checks.lengths("kv_indptr", kv_indptr, "b + 1", len(query_starts), q.device)
    # No request has more queries than q, and a loose bound would only add idle blocks.
    max_queries = min(checks.positive_int("max_seqlen_q", max_seqlen_q), len(q))
    return Ragged(query_starts, max_queries, page_starts)
