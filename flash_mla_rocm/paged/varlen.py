"""FlashMLA's dense prefill, forward only. Its keys and values are a cache with pages of a token."""

import torch
from torch import Tensor

from .. import checks, results
from ..caches import Declared
from ..params import PageTable, Scoring
from ..tracing import traceable
from . import call
from .layouts import UNPAGED, Given

_DECLARED = Declared(None, dtypes=checks.HALF_DTYPES)


@traceable(results.VARLEN)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """Attention over requests that lie end to end. A call that needs gradients raises.

    Args:
        q, k, v: `[tokens, h_q, d]`, `[kv_tokens, h_kv, d]` and `[kv_tokens, h_kv, d_v]`, of one
            16-bit dtype.
        cu_seqlens_qo, cu_seqlens_kv: `[b + 1]`, where each request starts in `q` and in `k`.
        max_seqlen_qo: at least the most query tokens of a request.
        dropout_p: must be 0.
        softmax_scale: `d ** -0.5` by default.
        causal: query `i` of `n` sees key `j` of `m` when `j <= m - n + i`.
        deterministic: makes a request's bits independent of the rest of the batch.
        max_seqlen_kv, is_varlen: hints, which the offsets make needless.

    Returns:
        `out [tokens, h_q, d_v]` and the float32 natural log-sum-exp `[tokens, h_q]`, a transposed
        view. A row with no keys, or of no request, has 0 and +inf.
    """
    if checks.finite_float("dropout_p", dropout_p):
        raise ValueError(f"dropout_p must be 0, since this is inference only, got {dropout_p}")
    checks.flag("is_varlen", is_varlen)
    query = call.queries("q", q, call.TOKEN_AXES)
    tokens, h_q, d = q.shape
    kv = call.attended(query, Given("k", k, UNPAGED), Given("v", v, UNPAGED), _DECLARED)
    starts = checks.offsets("cu_seqlens_qo", cu_seqlens_qo, q.device)
    kv_starts = checks.lengths("cu_seqlens_kv", cu_seqlens_kv, "b + 1", len(starts), q.device)
    most = checks.positive_int("max_seqlen_qo", max_seqlen_qo) if tokens else 1
    checks.integer("max_seqlen_kv", max_seqlen_kv)
    query = query._replace(starts=starts, most=most)
    scoring = Scoring(
        checks.softmax_scale("softmax_scale", softmax_scale, d),
        right=0 if checks.flag("causal", causal) else -1,
    )
    split = not checks.flag("deterministic", deterministic)

    out = call.output("out", None, query, kv, q.dtype)
    lse = q.new_full((h_q, tokens), torch.inf, dtype=torch.float32).T
    call.attend(query, kv, PageTable(None, kv_starts, None), scoring, out, lse, split)
    return out, lse


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """`flash_attn_varlen_func` for `qkv [tokens, heads, 2 * head_dim_qk + d_v]`."""
    q, k, v = _unpack("qkv", qkv, head_dim_qk, 2)
    starts = checks.offsets("cu_seqlens", cu_seqlens, q.device)
    most = checks.positive_int("max_seqlen", max_seqlen) if len(q) else 1
    options = dropout_p, softmax_scale, causal, deterministic, is_varlen
    return flash_attn_varlen_func(q, k, v, starts, starts, most, most, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """`flash_attn_varlen_func` for `kv [kv_tokens, h_kv, head_dim_qk + d_v]`."""
    k, v = _unpack("kv", kv, head_dim_qk, 1)
    options = dropout_p, softmax_scale, causal, deterministic, is_varlen
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv, *options
    )


def _unpack(name: str, value: object, head_dim_qk: object, parts: int) -> tuple[Tensor, ...]:
    """Views of `parts` runs of `head_dim_qk` channels, and of the values after them."""
    packed = checks.tensor(name, value, ("tokens", "heads", "channels"), checks.HALF_DTYPES)
    checks.no_gradient(name, packed)
    d, channels = checks.positive_int("head_dim_qk", head_dim_qk), packed.shape[2]
    if parts * d >= channels:
        raise ValueError(
            f"head_dim_qk must leave some of {name}'s {channels} channels to the values, got {d}"
        )
    return packed.split([*[d] * parts, channels - parts * d], dim=2)
