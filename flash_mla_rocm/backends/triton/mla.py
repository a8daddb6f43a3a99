"""Dense MLA decode: a program takes one block of query rows along one stretch of the line."""

import triton
import triton.language as tl

from . import softmax
from .combine import Piece, Scratch, clear_records, store_piece
from .loop import Queries, Run, attend
from .rows import (
    Heads,
    Shape,
    Strided,
    cache_head_of,
    load_query,
    rows_of,
    store_lse,
    store_output,
)
from .schedule import TILE, Line, find_share, planned_request, stretch_at, tiles_of
from .storage import PlainCache, read_plain
from .tokens import PageTable, locate_paged

# Triton would compile again when one of these became 1, or a multiple of 16, or ceased to be.
_VARYING = (
    "table lengths plan table_request_stride table_column_stride pages capacity requests "
    "request_cost s_q h_q group blocks parts slices planned split causal"
)


@triton.jit(do_not_specialize=_VARYING.split())
def mla_decode_kernel(
    q_value: Strided,
    q_rest: Strided,
    cache: PlainCache,
    out: Strided,
    lse: tl.tensor,
    scratch: Scratch,
    scale: softmax.Scale,
    shape: Shape,
    table: tl.tensor,
    lengths: tl.tensor,
    plan: tl.tensor,
    table_request_stride: tl.int64,
    table_column_stride: tl.int64,
    pages: tl.int32,
    capacity: tl.int32,
    requests: tl.int32,
    request_cost: tl.int32,
    s_q: tl.int32,
    h_q: tl.int32,
    group: tl.int32,
    blocks: tl.int32,
    parts: tl.int32,
    slices: tl.int32,
    planned: tl.int32,
    split: tl.int32,
    causal: tl.int32,
) -> None:
    """The grid is `[slices, parts, blocks]`, flat: blocks that read the same tokens run together.

    Without `split`, a request belongs wholly to the stretch that holds its first tile.
    """
    block = tl.program_id(0) % blocks
    part = tl.program_id(0) // blocks % parts
    cut = tl.program_id(0) // blocks // parts
    heads = Heads(s_q, h_q, group, blocks)
    line = Line(lengths, requests, request_cost, capacity)
    hint = planned_request(plan, part, planned)
    share, request, start = find_share(line, hint, part, parts, cut, slices)
    if split != 0:
        clear_records(scratch)

    origin = start + request_cost  # the position of the request's first tile
    while origin < share.end:
        length = tl.load(lengths + request)
        tiles = tiles_of(line, length)
        if (split != 0) | (origin >= share.begin):
            valid = (length >= 0) & (length <= capacity)
            first_tile = tl.maximum(share.begin - origin, 0)
            stop_tile = tl.where(split != 0, tl.minimum(share.end - origin, tiles), tiles)
            begin = first_tile.to(tl.int32) * TILE
            stop = tl.minimum(stop_tile * TILE, tl.where(valid, length, 0)).to(tl.int32)

            rows = rows_of(heads, block, tl.arange(0, shape.rows), shape)
            value_part = load_query(q_value, request, rows, shape.value_padded, shape.value)
            rest_part = value_part
            if shape.rest > 0:
                rest_part = load_query(q_rest, request, rows, shape.rest_padded, shape.rest)
            last_visible = tl.where(causal != 0, length - s_q + rows.token, length)
            weighted, peak, mass = attend(
                Queries(value_part, rest_part, last_visible),
                Run(request, cache_head_of(heads, block, shape), begin, stop),
                PageTable(table, table_request_stride, table_column_stride, pages, cache.page_size),
                cache,
                scale,
                shape,
                locate_paged,
                read_plain,
            )
            state = softmax.State(weighted, peak, tl.where(valid, mass, float("nan")))

            if stop_tile - first_tile == tiles:
                values, log_mass = softmax.finish(state, scale.gain)
                channels = tl.arange(0, shape.value_padded)[None, :]
                store_output(out, request, rows, channels, values, shape)
                store_lse(lse, heads, request, rows, log_mass, rows.live)
            else:
                first = stretch_at(share, origin)
                pieces = stretch_at(share, origin + tiles - 1) - first + 1
                piece = Piece(request, first, share.number - first, pieces)
                store_piece(scratch, piece, block, blocks, rows.live, state, shape)
        origin += tiles + request_cost
        request += 1
