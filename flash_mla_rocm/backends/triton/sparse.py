"""Sparse decode and prefill: every query token is a request, whose tokens are listed by slot."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import loop, softmax
from .combine import RESULT_ARGUMENTS, Scratch, clear_records, deliver
from .overlap import wait_for_previous_kernel
from .pieces import after, turn_at
from .rows import Heads, Shape, Statistics, Strided, cache_head_of, rows_of
from .schedule import ANY_LENGTH, Line, find_share, place_in_grid, tiles_of
from .storage import Stored, load_optional
from .tokens import Ids


class _Counts(NamedTuple):
    """How many indices of a selection count, for each entry of q."""

    lengths: tl.tensor  # optional
    stride: tl.tensor
    topk: tl.tensor


class _Batch(NamedTuple):
    main: _Counts
    extra: _Counts
    fold: tl.tensor


@triton.jit
def _count(counts: _Counts, entries: tl.tensor, live: tl.tensor) -> tl.tensor:
    given = load_optional(counts.lengths, counts.stride, entries, live, counts.topk)
    return tl.minimum(tl.maximum(given, 0), counts.topk)


@triton.jit
def _length(batch: _Batch, requests: tl.tensor, live: tl.tensor) -> tl.tensor:
    entries = requests // batch.fold
    return _count(batch.main, entries, live) + _count(batch.extra, entries, live)


# Triton would compile again when one of these became 1, or a multiple of 16, or ceased to be.
_SELECTION = (
    "indices entry_stride list_stride index_stride slots page_size lengths lengths_stride topk"
)
_VARYING = [
    *"requests request_cost parts slices split max_logits prefill".split(),
    *(prefix + name for prefix in ("", "extra_") for name in _SELECTION.split()),
]


@triton.jit(do_not_specialize=RESULT_ARGUMENTS + _VARYING)
def sparse_kernel(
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
    fold: tl.int32,
    group: tl.int32,
    blocks: tl.int32,
    requests: tl.int32,
    request_cost: tl.int32,
    parts: tl.int32,
    slices: tl.int32,
    split: tl.int32,
    most_pieces: tl.int32,
    sink: tl.tensor,
    sink_stride: tl.int32,
    max_logits: tl.tensor,
    prefill: tl.int32,
    cache: Stored,
    indices: tl.tensor,
    entry_stride: tl.int64,
    list_stride: tl.int64,
    index_stride: tl.int64,
    slots: tl.int32,
    page_size: tl.int32,
    lengths: tl.tensor,
    lengths_stride: tl.int32,
    topk: tl.int32,
    LOCATE: tl.constexpr,
    extra_cache: Stored,
    extra_indices: tl.tensor,
    extra_entry_stride: tl.int64,
    extra_list_stride: tl.int64,
    extra_index_stride: tl.int64,
    extra_slots: tl.int32,
    extra_page_size: tl.int32,
    extra_lengths: tl.tensor,
    extra_lengths_stride: tl.int32,
    extra_topk: tl.int32,
    LOCATE_EXTRA: tl.constexpr,
    EXTRA: tl.constexpr,
) -> None:
    """An entry has a list of indices for each of its `fold` tokens, or for each cache head.

    There is never more than one of both. The plan is not read: it could only save a short search.
    """
    wait_for_previous_kernel(shape)
    heads = Heads(1, group, blocks, fold, lengths, 0)
    statistics = Statistics(
        lse,
        lse_entry_stride,
        lse_token_stride,
        lse_head_stride,
        sink,
        sink_stride,
        max_logits,
        prefill != 0,
        False,
    )
    batch = _Batch(
        _Counts(lengths, lengths_stride, topk),
        _Counts(extra_lengths, extra_lengths_stride if EXTRA else -1, extra_topk if EXTRA else 0),
        fold,
    )
    line = Line(requests, request_cost, ANY_LENGTH)
    block, part, cut = place_in_grid(blocks, parts)
    cache_head = cache_head_of(heads, block, shape)
    share, request, start = find_share(line, batch, 0, part, parts, cut, slices, _length)
    if split != 0:
        clear_records(scratch)

    origin = start + request_cost  # the position of the request's first tile
    rank = tl.zeros([], tl.int32)
    while origin < share.end:
        length = _length(batch, request, True)
        tiles = tiles_of(line, length)
        turn = turn_at(share, origin, tiles, length, rank, split, most_pieces, shape)
        if turn.taken:
            begin, stop = turn.begin, turn.stop
            rows = rows_of(heads, request, block, tl.arange(0, shape.rows), shape)
            entry = (request // fold).to(tl.int64)
            which = (request % fold + cache_head).to(tl.int64)
            main = _count(batch.main, entry, True)
            all_visible = tl.full([shape.rows], ANY_LENGTH, tl.int32)

            listed = indices + entry * entry_stride + which * list_stride
            state = loop.attend(
                loop.begin(shape),
                q_value,
                q_rest,
                rows,
                scratch.queries,
                loop.Run(cache_head, begin, tl.minimum(stop, main), all_visible),
                Ids(listed, index_stride, slots, page_size),
                cache,
                scale,
                shape,
                LOCATE,
            )
            if EXTRA:
                listed = extra_indices + entry * extra_entry_stride + which * extra_list_stride
                state = loop.attend(
                    state,
                    q_value,
                    q_rest,
                    rows,
                    scratch.queries,
                    loop.Run(cache_head, tl.maximum(begin - main, 0), stop - main, all_visible),
                    Ids(listed, extra_index_stride, extra_slots, extra_page_size),
                    extra_cache,
                    scale,
                    shape,
                    LOCATE_EXTRA,
                    True,
                )
            deliver(
                state,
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
