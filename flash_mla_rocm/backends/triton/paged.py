"""Paged attention: a program takes one cache head along one stretch of the line of items."""

from typing import Any

import triton
import triton.language as tl

from . import softmax
from .combine import RESULT_ARGUMENTS, Scratch, clear_records, deliver
from .items import (
    SCAN,
    Batch,
    Table,
    Window,
    blocks_of_a_head,
    count_items,
    item_at,
    item_length,
    visible_from,
)
from .overlap import wait_for_previous_kernel
from .paged_loop import Features, Logits, Span, attend_pages
from .pages import SCALE_ARGUMENTS, Layout, Scales
from .pieces import after, turn_at
from .rows import Heads, Shape, Statistics, Strided, load_query, rows_of
from .schedule import ANY_LENGTH, Line, find_share, place_in_grid, tiles_of
from .storage import load_optional
from .tokens import Ids

_VARYING = (
    "requests request_cost parts slices split ids ids_request_stride ids_column_stride starts "
    "starts_stride lengths lengths_stride columns pages page_size capacity search left right "
    "q_scale q_scale_stride slopes"
)


@triton.jit
def _head_scale(scales: Scales, head: tl.tensor, PER_TOKEN: tl.constexpr) -> tl.tensor:
    return load_optional(scales.data, scales.head_stride, head, not PER_TOKEN, 1.0)


@triton.jit(do_not_specialize=RESULT_ARGUMENTS + SCALE_ARGUMENTS + _VARYING.split())
def paged_kernel(
    q_front: Strided,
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
    keys: Layout,
    k_scale: tl.tensor,
    k_scale_page_stride: tl.int64,
    k_scale_token_stride: tl.int64,
    k_scale_head_stride: tl.int64,
    values: Layout,
    v_scale: tl.tensor,
    v_scale_page_stride: tl.int64,
    v_scale_token_stride: tl.int64,
    v_scale_head_stride: tl.int64,
    ids: tl.tensor,
    ids_request_stride: tl.int64,
    ids_column_stride: tl.int64,
    starts: tl.tensor,
    starts_stride: tl.int32,
    lengths: tl.tensor,
    lengths_stride: tl.int32,
    columns: tl.int32,
    pages: tl.int32,
    page_size: tl.int32,
    capacity: tl.int32,
    query_starts: tl.tensor,
    ragged_queries: tl.int32,
    search: tl.int32,
    left: tl.int32,
    right: tl.int32,
    q_scale: tl.tensor,
    q_scale_stride: tl.int32,
    sink: tl.tensor,
    sink_stride: tl.int64,
    slopes: tl.tensor,
    magnitude: tl.float32,
    base_2: tl.int32,
    extras: "Any",
    features: Features,
    SCORE: tl.constexpr,
    MASK: tl.constexpr,
) -> None:
    """Without `split`, an item belongs wholly to the stretch that holds its first tile."""
    wait_for_previous_kernel(shape)
    heads = Heads(queries, group, blocks, 1, query_starts, ragged_queries)
    statistics = Statistics(
        lse,
        lse_entry_stride,
        lse_token_stride,
        lse_head_stride,
        sink,
        sink_stride,
        lse,
        False,
        base_2 != 0,
    )
    table = Table(starts, starts_stride, lengths, lengths_stride, columns, page_size, capacity)
    batch = Batch(heads, table, Window(left, right), requests, shape.rows, search)
    key_scales = Scales(k_scale, k_scale_page_stride, k_scale_token_stride, k_scale_head_stride)
    value_scales = Scales(v_scale, v_scale_page_stride, v_scale_token_stride, v_scale_head_stride)
    line = Line(count_items(batch), request_cost, ANY_LENGTH)
    cache_head, part, cut = place_in_grid(blocks, parts)
    share, number, start = find_share(line, batch, 0, part, parts, cut, slices, item_length, SCAN)
    if split != 0:
        clear_records(scratch)
    factor = scale.factor * load_optional(
        q_scale, q_scale_stride, tl.zeros([], tl.int32), True, 1.0
    )
    factor *= _head_scale(key_scales, cache_head, features.key_scales)
    v_factor = _head_scale(value_scales, cache_head, features.value_scales)

    origin = start + request_cost  # the position of the item's first tile
    rank = tl.zeros([], tl.int32)
    while origin < share.end:
        item = item_at(batch, number)
        tiles = tiles_of(line, item.length)
        most = tl.where(item.queries * group <= shape.rows, most_pieces, 1)  # a prefill stays whole
        turn = turn_at(share, origin, tiles, item.length, rank, split, most, shape)
        if item.used & turn.taken:
            block = cache_head * blocks_of_a_head(batch) + item.block
            rows = rows_of(heads, item.request, block, tl.arange(0, shape.rows), shape)
            front = load_query(q_front, rows, features.front_padded, 0, features.front, shape)
            rest = front
            if shape.rest > 0:
                rest = load_query(q_rest, rows, shape.rest_padded, 0, shape.rest, shape)

            begin, stop = turn.begin, turn.stop
            first, last = visible_from(batch.window, item.keys, rows.later)
            span = Span(cache_head, item.base + begin, item.begin, item.base + stop, first, last)
            listed = load_optional(starts, starts_stride, item.request, True, 0)
            if features.listed:
                row = ids + item.request.to(tl.int64) * ids_request_stride
                listed = row + listed.to(tl.int64) * ids_column_stride
            logits = Logits(
                magnitude,
                tl.load(slopes + rows.head, rows.live & features.alibi, 0.0)[:, None],
                item.request,
                rows.head[:, None],
                (item.queries - 1 - rows.later)[:, None],
                item.queries,
                item.keys,
            )
            weighted, peak, mass = attend_pages(
                front,
                rest,
                span,
                Ids(listed, ids_column_stride, pages, page_size),
                keys,
                key_scales,
                values,
                value_scales,
                softmax.Scale(factor, scale.gain),
                logits,
                extras,
                shape,
                features,
                SCORE,
                MASK,
            )
            deliver(
                softmax.State(
                    (weighted * v_factor,), peak, tl.where(item.valid, mass, float("nan"))
                ),
                share,
                item.request,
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
        origin, number, rank = after(turn, origin, tiles + request_cost, number, shape)
