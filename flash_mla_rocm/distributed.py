"""Context-parallel decode: every rank holds a part of each request's cache (docs/distributed.md).

Tokens are dealt to the ranks in runs of `interleave`: position `p` belongs to rank
`p // interleave % ranks`, which keeps its own tokens in order.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from . import caches, checks, merge
from .caches import Declared
from .decode import flash_mla_with_kvcache
from .dense import Q_AXES, Q_DTYPES
from .params import MergeParams, States
from .schedule import get_mla_metadata

__all__ = ["context_parallel_decode", "local_positions"]

_ALIGNMENT = 32  # bytes, of both parts of a message: the merge then loads whole vectors


def local_positions(
    positions: Tensor, interleave: int, *, group: "dist.ProcessGroup | None" = None
) -> Tensor:
    """Where positions in a request lie among this rank's tokens of it; -1 for another rank's.

    `positions` has any shape, and a negative one gives -1. `topk_to_slots` turns the result into
    slots, both for writing new tokens and for sparse decode.
    """
    axes = ("...",) * getattr(positions, "ndim", 1)
    positions = checks.indices("positions", positions, axes, None)
    interleave = checks.positive_int("interleave", interleave)
    rank, ranks = _place_in(group)
    mine = (positions >= 0) & (positions.long() // interleave % ranks == rank)
    return _tokens_before(positions, interleave, rank, ranks).masked_fill(~mine, -1)


def context_parallel_decode(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    *,
    interleave: int | None = None,
    causal: bool = False,
    attn_sink: Tensor | None = None,
    group: "dist.ProcessGroup | None" = None,
    scatter_heads: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`flash_mla_with_kvcache` over the caches of all ranks of `group`, which must all call it.

    Args:
        q: `[b, s_q, h_q, d]`, the same on every rank.
        k_cache, block_table: this rank's tokens, and their pages.
        cache_seqlens: `[b]`, the lengths of the whole requests.
        interleave: the tokens of a run. Only dense decode needs it.
        causal: by position in the whole request.
        attn_sink: `[h_q]`, the same on every rank. It counts once.
        scatter_heads: if True, rank `r` gets only the `r`-th equal share of the heads.
        options: other keywords of `flash_mla_with_kvcache`, but no plan and no `out`. `indices`
            are slots of this rank's cache, with -1 for the tokens of other ranks.

    Returns:
        `out [b, s_q, heads, head_dim_v]` and the natural `lse [b, heads, s_q]`, as on one device.
    """
    rank, ranks = _place_in(group)
    b, s_q, h_q, _ = checks.tensor("q", q, Q_AXES, Q_DTYPES).shape
    sink = checks.per_head("attn_sink", attn_sink, h_q, q.device)
    if checks.flag("scatter_heads", scatter_heads) and h_q % ranks:
        raise ValueError(f"scatter_heads needs a multiple of the {ranks} ranks as heads, got {h_q}")
    for name in ("out", "tile_scheduler_metadata", "num_splits"):
        if name in options:
            raise TypeError(f"context_parallel_decode takes no {name}")

    if options.get("indices") is not None:
        local = _decode(q, k_cache, None, None, head_dim_v, causal=causal, **options)
    else:
        interleave = checks.positive_int("interleave", interleave)
        ends = checks.lengths("cache_seqlens", cache_seqlens, "b", b, q.device)
        if checks.flag("causal", causal) and s_q > 1:
            ends = ends[:, None] + torch.arange(1 - s_q, 1, device=q.device)
            seen = _tokens_before(ends, interleave, rank, ranks)
            local = _decode_causally(q, k_cache, block_table, seen, head_dim_v, options)
        else:
            seen = _tokens_before(ends, interleave, rank, ranks)
            local = _decode(q, k_cache, block_table, seen, head_dim_v, **options)

    states = _exchange(local, group, ranks, scatter_heads)
    _, _, heads, d_v = states.out.shape
    if scatter_heads and sink is not None:
        sink = sink[rank * heads : (rank + 1) * heads]
    out, lse = states.out.new_empty((b, s_q, heads, d_v)), states.lse.new_empty((b, s_q, heads))
    results = out.flatten(0, 1), lse.flatten(0, 1)
    merge.run(MergeParams(*merge.alone(states), *results, empty_lse=torch.inf, sink=sink))
    return out, lse.mT


def _place_in(group: "dist.ProcessGroup | None") -> tuple[int, int]:
    """This process's rank in the group, and the number of ranks."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("call torch.distributed.init_process_group first")
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError("group must include this process")
    return rank, dist.get_world_size(group)


def _tokens_before(ends: Tensor, interleave: int, rank: int, ranks: int) -> Tensor:
    """How many of the positions below each of `ends` belong to `rank`."""
    ends, turn = ends.long().clamp(min=0), interleave * ranks
    return (
        ends // turn * interleave + (ends % turn - rank * interleave).clamp(0, interleave)
    ).int()


def _decode(
    q: Tensor, cache: Tensor, table: Tensor | None, lengths: Tensor | None, d_v: int, **options: Any
) -> States:
    """One state for each query token."""
    out, lse = flash_mla_with_kvcache(q, cache, table, lengths, d_v, *get_mla_metadata(), **options)
    return States(out.flatten(0, 1)[:, None], lse.mT.flatten(0, 1)[:, None])


def _decode_causally(
    q: Tensor, cache: Tensor, block_table: object, seen: Tensor, d_v: int, options: dict[str, Any]
) -> States:
    """Query `i` of request `r` sees the first `seen[r, i]` of this rank's tokens.

    Those counts need not rise by one a query, as the kernels' causal mask does. So the whole pages
    that all of a request's queries see are read once, and the few after them once for each query.
    """
    b, s_q = seen.shape
    table = checks.indices("block_table", block_table, ("b", "max_pages"), q.device)
    page_size = max(caches.paged("k_cache", cache, Declared(None), q.device).shape[1], 1)
    shared_pages = seen[:, :1] // page_size
    shared_tokens = shared_pages * page_size
    shared = _decode(q, cache, table, shared_tokens[:, 0], d_v, **options)

    columns = shared_pages + torch.arange(1 + -(-(s_q - 2) // page_size), device=q.device)
    # A length beyond the table meets a page id beyond the cache, and fails as that does.
    pages = pad(table, (0, 1), value=checks.INT32_MAX).gather(1, columns.clamp(max=table.shape[1]))
    per_query = {
        name: scale.repeat_interleave(s_q)
        for name in ("descale_q", "descale_k")
        if isinstance(scale := options.get(name), Tensor) and scale.numel() > 1
    }
    rest = _decode(
        q.flatten(0, 1)[:, None],
        cache,
        pages.repeat_interleave(s_q, 0),
        (seen - shared_tokens).view(b * s_q),
        d_v,
        **options | per_query,
    )
    merge.run(MergeParams(shared, rest, shared.out[:, 0], shared.lse[:, 0]))
    return shared


def _exchange(
    local: States, group: "dist.ProcessGroup | None", ranks: int, scatter_heads: bool
) -> States:
    """A state from every rank, for all heads or for this rank's share, in one collective."""
    tokens, _, h_q, d_v = local.out.shape
    shares = ranks if scatter_heads else 1
    heads, dtype = h_q // shares, local.out.dtype
    out_bytes, lse_bytes = tokens * heads * d_v * dtype.itemsize, tokens * heads * 4
    lse_start = out_bytes + -out_bytes % _ALIGNMENT
    size = lse_start + lse_bytes + -lse_bytes % _ALIGNMENT
    if not size:
        return States(local.out[:, :, :heads], local.lse[:, :, :heads])

    def contents(messages: Tensor) -> States:
        out = messages[:, :out_bytes].view(dtype).unflatten(1, (tokens, heads, d_v))
        lse = messages[:, lse_start : lse_start + lse_bytes].view(torch.float32)
        return States(out.transpose(0, 1), lse.unflatten(1, (tokens, heads)).transpose(0, 1))

    sent, received = (local.out.new_empty((n, size), dtype=torch.uint8) for n in (shares, ranks))
    for part, source in zip(contents(sent), local, strict=True):
        part.copy_(source[:, 0].unflatten(1, (shares, heads)))
    if scatter_heads:
        dist.all_to_all_single(received, sent, group=group)
    else:
        dist.all_gather(list(received), sent[0], group=group)
    return contents(received)
