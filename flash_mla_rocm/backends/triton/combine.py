"""The pieces of split requests: how they are kept, and the kernel that merges them.

A stretch of the line leaves at most two pieces for each block of rows: one of a request that began
in an earlier stretch, and one of a request that begins in it and goes on. Every piece has a record,
and a program of the combine. The n programs of a request in n pieces each merge one nth of its
output, so all read about as much, whether a batch has one split request or hundreds.

With a cutting, each block of rows of each request has one record and `most_pieces` slots instead,
and a fixed number of programs merge it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from . import softmax, tiles
from .overlap import wait_for_previous_kernel
from .pieces import Turn
from .rows import Heads, Shape, Statistics, Strided, rows_of, store_results
from .schedule import Share, stretch_at

_CHUNK = tl.constexpr(tiles.CHUNK)
_FIELDS = tl.constexpr(tiles.RECORD_FIELDS)


class Scratch(NamedTuple):
    weighted: Tensor  # float32 [slots, rows, chunks, CHUNK]
    statistics: Tensor  # float32 [slots, rows, 2]: maximum and sum
    records: Tensor  # int32 [programs, 2, RECORD_FIELDS]
    queries: Tensor  # float16 [programs, rows, channels]; see bands.py
    chunks: tl.constexpr


class Piece(NamedTuple):
    """A record. One of 0 pieces is unused."""

    request: tl.tensor
    first: tl.tensor  # the stretch that holds the request's first piece; with a cutting, its slot
    rank: tl.tensor  # which of the request's pieces this is
    pieces: tl.tensor
    block: tl.tensor  # of the request's rows


@triton.jit
def _slot(piece: Piece, rank: tl.tensor, program: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """Of the request's piece `rank`, where `program` of the attention kernel left `piece`."""
    return ((piece.first + rank) * blocks + program % blocks) * 2 + (rank == 0).to(tl.int32)


@triton.jit
def clear_records(scratch: Scratch) -> None:
    fields = tl.arange(0, 16)
    tl.store(scratch.records + tl.program_id(0) * 2 * _FIELDS + fields, 0, fields < 2 * _FIELDS)
    tl.debug_barrier()  # other threads of this program may write the records again


@triton.jit
def _store_piece(
    scratch: Scratch,
    piece: Piece,
    number: tl.tensor,
    slot: tl.tensor,
    live: tl.tensor,
    state: softmax.State,
    shape: Shape,
) -> None:
    weighted, peak, mass = state
    record = scratch.records + number * _FIELDS
    for field in tl.static_range(_FIELDS):
        tl.store(record + field, piece[field])

    rows = slot * shape.rows + tl.arange(0, shape.rows)
    for band in tl.static_range(len(weighted)):
        channels = band * shape.band + tl.arange(0, shape.band)[None, :]
        pointers = scratch.weighted + rows[:, None] * (scratch.chunks * _CHUNK) + channels
        tl.store(pointers, weighted[band], mask=live[:, None] & (channels < shape.value))
    tl.store(scratch.statistics + rows * 2, peak, mask=live)
    tl.store(scratch.statistics + rows * 2 + 1, mass, mask=live)


@triton.jit
def deliver(
    state: softmax.State,
    share: Share,
    request: tl.tensor,
    block: tl.tensor,
    origin: tl.tensor,
    tiles: tl.tensor,
    turn: Turn,
    split: tl.tensor,
    most_pieces: tl.tensor,
    heads: Heads,
    out: Strided,
    statistics: Statistics,
    scratch: Scratch,
    gain: tl.tensor,
    shape: Shape,
) -> None:
    """Writes the results of a request that lies wholly in `share`, and otherwise its piece.

    `state.weighted` is a tuple of bands.
    """
    rows = rows_of(heads, request, block, tl.arange(0, shape.rows), shape)
    if shape.longest > 0:
        whole = turn.pieces == 1
    else:
        whole = (split == 0) | ((origin >= share.begin) & (origin + tiles <= share.end))
    if whole:
        for band in tl.static_range(len(state.weighted)):
            channels = band * shape.band + tl.arange(0, shape.band)[None, :]
            part = softmax.State(state.weighted[band], state.peak, state.mass)
            leading = rows.live & (band == 0)
            store_results(part, out, statistics, rows, channels, leading, gain, shape)
    else:
        if shape.longest > 0:
            number = request * heads.blocks + tl.program_id(0) % heads.blocks
            piece = Piece(request, number * most_pieces, 0, turn.pieces, block)
            slot = piece.first + turn.rank
        else:
            first = stretch_at(share, origin)
            pieces = stretch_at(share, origin + tiles - 1) - first + 1
            piece = Piece(request, first, share.number - first, pieces, block)
            number = tl.program_id(0) * 2 + (piece.rank == 0).to(tl.int32)
            slot = _slot(piece, piece.rank, tl.program_id(0), heads.blocks)
        _store_piece(scratch, piece, number, slot, rows.live, state, shape)


@triton.jit
def _merge(
    scratch: Scratch,
    piece: Piece,
    helpers: tl.tensor,
    heads: Heads,
    out: Strided,
    statistics: Statistics,
    gain: tl.tensor,
    shape: Shape,
    UNITS: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """Merges this piece's turns of `UNITS` chunks of output, reading `PIECES` pieces at a time."""
    turns = tl.where(helpers > 0, helpers, piece.pieces)
    for turn in range(piece.rank * UNITS, shape.rows * scratch.chunks, turns * UNITS):
        units = turn + tl.arange(0, UNITS)
        within = units // scratch.chunks
        chunk = units % scratch.chunks
        rows = rows_of(heads, piece.request, piece.block, within, shape)
        channels = chunk[:, None] * _CHUNK + tl.arange(0, _CHUNK)[None, :]

        weighted, peak, mass = softmax.begin(UNITS, _CHUNK)
        for first in range(0, piece.pieces, PIECES):
            ranks = first + tl.arange(0, PIECES)
            present = rows.live[:, None] & (ranks < piece.pieces)[None, :]
            slots = _slot(piece, ranks, tl.program_id(0) // 2, heads.blocks)
            slots = tl.where(helpers > 0, piece.first + ranks, slots)
            stored = slots[None, :] * shape.rows + within[:, None]
            peaks = tl.load(scratch.statistics + stored * 2, mask=present, other=float("-inf"))
            masses = tl.load(scratch.statistics + stored * 2 + 1, mask=present, other=0.0)
            offsets = stored[:, :, None] * (scratch.chunks * _CHUNK) + channels[:, None, :]
            mask = present[:, :, None] & (channels < shape.value)[:, None, :]
            partials = tl.load(scratch.weighted + offsets, mask=mask, other=0.0)

            weights, decay, peak = softmax.weigh(peaks, peak, gain)
            mass = mass * decay + tl.sum(weights * masses, 1)
            weighted = weighted * decay[:, None] + tl.sum(weights[:, :, None] * partials, 1)

        state = softmax.State(weighted, peak, mass)
        store_results(state, out, statistics, rows, channels, rows.live & (chunk == 0), gain, shape)


_STATISTICS = "lse lse_entry_stride lse_token_stride lse_head_stride"
_VARYING = f"{_STATISTICS} sink sink_stride queries group blocks fold query_starts ragged_queries"
# No kernel that has these is to be specialised on them.
RESULT_ARGUMENTS = [*_VARYING.split(), "most_pieces", "helpers", "base_2"]


@triton.jit(do_not_specialize=RESULT_ARGUMENTS)
def combine_kernel(
    scratch: Scratch,
    out: Strided,
    shape: Shape,
    gain: tl.float32,
    lse: tl.tensor,
    lse_entry_stride: tl.int64,
    lse_token_stride: tl.int64,
    lse_head_stride: tl.int64,
    sink: tl.tensor,
    sink_stride: tl.int64,
    queries: tl.int32,
    group: tl.int32,
    blocks: tl.int32,
    fold: tl.int32,
    query_starts: tl.tensor,
    ragged_queries: tl.int32,
    helpers: tl.int32,
    base_2: tl.int32,
    STEP: tl.constexpr,
) -> None:
    """A program for each record or, with a cutting, `helpers` of them.

    A step reads `STEP` chunks, in a shape that suits the count of pieces.
    """
    wait_for_previous_kernel(shape)
    programs = tl.maximum(helpers, 1)
    record = scratch.records + tl.program_id(0) // programs * _FIELDS
    piece = Piece(
        tl.load(record),
        tl.load(record + 1),
        tl.load(record + 2) + tl.program_id(0) % programs,
        tl.load(record + 3),
        tl.load(record + 4),
    )
    heads = Heads(queries, group, blocks, fold, query_starts, ragged_queries)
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
    if piece.pieces > 64:
        _merge(scratch, piece, helpers, heads, out, statistics, gain, shape, STEP // 256, 256)
    elif piece.pieces > 16:
        _merge(scratch, piece, helpers, heads, out, statistics, gain, shape, STEP // 64, 64)
    elif piece.pieces > 4:
        _merge(scratch, piece, helpers, heads, out, statistics, gain, shape, STEP // 16, 16)
    elif piece.pieces > 0:
        _merge(scratch, piece, helpers, heads, out, statistics, gain, shape, STEP // 4, 4)
