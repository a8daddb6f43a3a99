"""Dense MLA decode: a program takes one block of query rows along one stretch of the line."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import loop, softmax
from .combine import RESULT_ARGUMENTS, Scratch, clear_records, deliver
from .overlap import wait_for_previous_kernel
from .pieces import after, turn_at
from .rows import Heads, Shape, Statistics, Strided, cache_head_of, queries_of, rows_of
from .schedule import Line, find_share, place_in_grid, planned_request, tiles_of
from .storage import Stored, load_optional
from .tokens import Ids


class _Batch(NamedTuple):
    lengths: tl.tensor
    page_starts: tl.tensor  # read only if ragged, as are the rest
    columns: tl.tensor  # of the block table
    page_size: tl.tensor
    capacity: tl.tensor


@triton.jit
def _whole_length(batch: _Batch, requests: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(batch.lengths + requests, mask=live, other=0)


@triton.jit
def _ragged_length(batch: _Batch, requests: tl.tensor, live: tl.tensor) -> tl.tensor:
    """-1 for a request whose offsets or last page are impossible."""
    first = tl.load(batch.page_starts + requests, mask=live, other=0)
    stop = tl.load(batch.page_starts + requests + 1, mask=live, other=0)
    last = tl.load(batch.lengths + requests, mask=live, other=0)
    length = (stop - first - 1).to(tl.int64) * batch.page_size + last
    fits = (last >= 0) & (last <= batch.page_size) & (length <= batch.capacity)
    length = tl.where(first == stop, 0, tl.where(fits, length, -1)).to(tl.int32)
    return tl.where((first >= 0) & (first <= stop) & (stop <= batch.columns), length, -1)


# Triton would compile again when one of these became 1, or a multiple of 16, or ceased to be.
_VARYING = (
    "requests request_cost parts slices split table table_request_stride table_column_stride "
    "columns pages page_size capacity lengths page_starts plan planned causal "
    "q_scale q_scale_stride k_scale k_scale_stride"
)


@triton.jit(do_not_specialize=RESULT_ARGUMENTS + _VARYING.split())
def mla_decode_kernel(
    q_value: Strided,
    q_rest: Strided,
    out: Strided,
    scratch: Scratch,
    scale: softmax.Scale,
    shape: Shape,
    lse: tl.tensor,
    lse_entry_stride: tl.int64,
    lse_token_stride: tl.int64,
    lse_head_stride: tl.int64,
    queries: tl.int32,
    group: tl.int32,
    blocks: tl.int32,
    requests: tl.int32,
    request_cost: tl.int32,
    parts: tl.int32,
    slices: tl.int32,
    split: tl.int32,
    most_pieces: tl.int32,
    cache: Stored,
    table: tl.tensor,
    table_request_stride: tl.int64,
    table_column_stride: tl.int64,
    columns: tl.int32,
    pages: tl.int32,
    page_size: tl.int32,
    capacity: tl.int32,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    query_starts: tl.tensor,
    ragged_queries: tl.int32,
    plan: tl.tensor,
    planned: tl.int32,
    causal: tl.int32,
    q_scale: tl.tensor,
    q_scale_stride: tl.int32,
    k_scale: tl.tensor,
    k_scale_stride: tl.int32,
    RAGGED: tl.constexpr,
    LOCATE: tl.constexpr,
) -> None:
    """Without `split`, a request belongs wholly to the stretch that holds its first tile."""
    wait_for_previous_kernel(shape)
    LENGTH: tl.constexpr = _ragged_length if RAGGED else _whole_length
    heads = Heads(queries, group, blocks, 1, query_starts, ragged_queries if RAGGED else 0)
    statistics = Statistics(
        lse, lse_entry_stride, lse_token_stride, lse_head_stride, lse, -1, lse, False, False
    )
    batch = _Batch(lengths, page_starts, columns, page_size, capacity)
    line = Line(requests, request_cost, capacity)
    block, part, cut = place_in_grid(blocks, parts)
    hint = planned_request(plan, part, planned)
    share, request, start = find_share(line, batch, hint, part, parts, cut, slices, LENGTH)
    if split != 0:
        clear_records(scratch)

    origin = start + request_cost  # the position of the request's first tile
    rank = tl.zeros([], tl.int32)
    while origin < share.end:
        length = LENGTH(batch, request, True)
        tiles = tiles_of(line, length)
        valid = (length >= 0) & (length <= capacity)
        tokens = tl.where(valid, length, 0)
        turn = turn_at(share, origin, tiles, tokens, rank, split, most_pieces, shape)
        if turn.taken:
            rows = rows_of(heads, request, block, tl.arange(0, shape.rows), shape)
            begin, stop = turn.begin, turn.stop
            if RAGGED:
                ids = table + tl.load(page_starts + request).to(tl.int64) * table_column_stride
                valid &= queries_of(heads, request)[1] <= queries
                stop = tl.where(tl.max(rows.live.to(tl.int32)) > 0, stop, begin)
            else:
                ids = table + request.to(tl.int64) * table_request_stride
            q_factor = load_optional(q_scale, q_scale_stride, request, True, 1.0)
            k_factor = load_optional(k_scale, k_scale_stride, request, True, 1.0)
            last_visible = tl.where(causal != 0, length - 1 - rows.later, length)

            weighted, peak, mass = loop.attend(
                loop.begin(shape),
                q_value,
                q_rest,
                rows,
                scratch.queries,
                loop.Run(cache_head_of(heads, block, shape), begin, stop, last_visible),
                Ids(ids, table_column_stride, pages, page_size),
                cache,
                softmax.Scale(scale.factor * q_factor * k_factor, scale.gain),
                shape,
                LOCATE,
            )
            mass = tl.where(valid, mass, float("nan"))
            deliver(
                softmax.State(loop.scaled(weighted, k_factor), peak, mass),
                share,
                request,
                block,
                origin,
                tiles,
                turn,
                split,
                most_pieces,
                heads,
                out,
                statistics,
                scratch,
                scale.gain,
                shape,
            )
        origin, request, rank = after(turn, origin, tiles + request_cost, request, shape)
