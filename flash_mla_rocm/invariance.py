"""Batch invariance: where a request is cut, and how many requests one launch takes.

A request's cuts follow from its own length, the call's heads and the GPU. Every piece is attended
to from an empty state and has a slot of scratch, and the pieces are merged in one order. Which
processor takes a piece therefore changes no bit.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .formats import Cache
from .params import (
    BLOCK_ROWS,
    TILE_TOKENS,
    Cutting,
    MlaDecodeParams,
    PagedAttentionParams,
    PageTable,
    Selection,
    SparseDecodeParams,
)

SCRATCH_BYTES = 496 * 2**20
MOST_REQUESTS = 512  # of a launch: each is ranked against all the others
_MANY_PARTS = 64  # more than many batches have requests
_ROW_OVERHEAD = 48  # float32 words that bound a partial row's padding, statistics and records

CutParams = MlaDecodeParams | SparseDecodeParams | PagedAttentionParams


def _padded_rows(rows: int) -> int:
    step = 16 if rows <= 32 else BLOCK_ROWS
    return -(-rows // step) * step


def _cutting(shortest: int, longest: int, most: int, parts: int, tokens: int) -> Cutting:
    """For a request that `parts` processors could share, and that has at most `tokens`."""
    # With two pieces each, the longer requests of a batch can be paired with the shorter.
    wanted = 2 if parts >= _MANY_PARTS else 1
    cutting = Cutting(shortest, longest, wanted, max(min(most, parts), 1))
    return cutting._replace(most=cutting.pieces(-(-max(tokens, 1) // TILE_TOKENS)))


def latent_cutting(
    rows: int, cache: Cache, parts: int, tokens: int, gathered: bool = False
) -> Cutting:
    """Beginning a piece and merging it cost more with more rows, so those have longer pieces.

    Only for the fewest rows over a 16-bit cache does the wait for memory hide those costs. Tokens
    that are `gathered` come in short lists, which must be cut sooner to fill the processors.
    """
    rows = _padded_rows(max(rows, 1))
    most = max(2048 // (rows * cache.data.shape[2]), 8)
    if rows > BLOCK_ROWS:
        return _cutting(32, 48, most, parts, tokens)
    hidden = rows == 16 and cache.data.element_size() == 2
    return _cutting(8 if gathered else 16, 24 if hidden else 40, most, parts, tokens)


def paged_cutting(cache_heads: int, processors: int, tokens: int) -> Cutting:
    return _cutting(8, 64, 128, processors // cache_heads, tokens)


def launches(params: CutParams) -> Iterator[CutParams]:
    """The call, in runs of requests whose pieces fit the scratch however long they are."""
    assert params.cutting is not None
    b, s_q, h_q, d_v = params.out.shape
    if isinstance(params, PagedAttentionParams):
        requests, rows = params.requests, params.keys.heads * BLOCK_ROWS
    elif isinstance(params, MlaDecodeParams):
        h_kv = params.cache.data.shape[2]
        requests, rows = b, h_kv * _padded_rows(s_q * h_q // h_kv)
    else:
        requests, rows = b * s_q, _padded_rows(h_q)
    request_bytes = params.cutting.most * rows * (d_v + _ROW_OVERHEAD) * 4
    size = min(max(SCRATCH_BYTES // request_bytes, 1), MOST_REQUESTS)

    if requests <= size or params.cutting.most == 1:
        yield params
    elif isinstance(params, PagedAttentionParams):
        yield from (_some_paged(params, run) for run in _runs(requests, size))
    elif isinstance(params, MlaDecodeParams):
        yield from (_some_dense(params, run) for run in _runs(b, size))
    else:  # every query token is a request
        for entries in _runs(b, max(size // s_q, 1)):
            yield from (_some_sparse(params, entries, queries) for queries in _runs(s_q, size))


def _runs(count: int, most: int) -> list[slice]:
    runs = -(-count // most)
    return [slice(count * i // runs, count * (i + 1) // runs) for i in range(runs)]


def _some(vector: Tensor | None, run: slice) -> Tensor | None:
    """Of a tensor that has an entry for each request, or one for all."""
    return vector if vector is None or len(vector) == 1 else vector[run]


def _some_dense(params: MlaDecodeParams, run: slice) -> MlaDecodeParams:
    names = "q", "q_pe", "block_table", "lengths", "out", "lse", "q_scale", "k_scale"
    fields: dict[str, Any] = {name: _some(getattr(params, name), run) for name in names}
    return params._replace(**fields)


def _some_sparse(params: SparseDecodeParams, entries: slice, queries: slice) -> SparseDecodeParams:
    selections = tuple(
        Selection(cache, indices[entries, queries], _some(lengths, entries))
        for cache, indices, lengths in params.selections
    )
    q, out = params.q[entries, queries], params.out[entries, queries]
    return params._replace(q=q, selections=selections, out=out, lse=params.lse[entries, :, queries])


def _some_paged(params: PagedAttentionParams, run: slice) -> PagedAttentionParams:
    edges = slice(run.start, run.stop + 1)
    ids, starts, lengths = params.table
    if starts is None:
        table = PageTable(_some(ids, run), None, _some(lengths, run))
    else:
        table = PageTable(ids, starts[edges], _some(lengths, run))
    if params.query_starts is not None:
        return params._replace(table=table, query_starts=params.query_starts[edges])
    return params._replace(table=table, q=params.q[run], out=params.out[run], lse=params.lse[run])
