"""The pieces of split requests: how they are kept, and the kernel that merges them.

A stretch of the line leaves at most two pieces for each block of rows: one of a request that began
in an earlier stretch, and one of a request that begins in it and goes on. Every piece has a record,
and a program of the combine. The n programs of a request in n pieces each merge one nth of its
output, so all read about as much, whether a batch has one split request or hundreds.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from . import softmax, tiles
from .rows import Heads, Shape, Strided, rows_of, store_lse, store_output

_CHUNK = tl.constexpr(tiles.CHUNK)
_FIELDS = tl.constexpr(tiles.RECORD_FIELDS)


class Scratch(NamedTuple):
    weighted: Tensor  # float32 [slots, rows, chunks, CHUNK]
    statistics: Tensor  # float32 [slots, rows, 2]: maximum and sum
    records: Tensor  # int32 [programs, 2, RECORD_FIELDS]
    chunks: tl.constexpr


class Piece(NamedTuple):
    """A record. One of 0 pieces is unused."""

    request: tl.tensor
    first: tl.tensor  # the stretch that holds the request's first piece
    rank: tl.tensor  # which of the request's pieces this is
    pieces: tl.tensor


@triton.jit
def _slot(piece: Piece, rank: tl.tensor, block: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    return ((piece.first + rank) * blocks + block) * 2 + (rank == 0).to(tl.int32)


@triton.jit
def clear_records(scratch: Scratch) -> None:
    fields = tl.arange(0, 2 * _FIELDS)
    tl.store(scratch.records + tl.program_id(0) * 2 * _FIELDS + fields, 0)
    tl.debug_barrier()  # other threads of this program may write the records again


@triton.jit
def store_piece(
    scratch: Scratch,
    piece: Piece,
    block: tl.tensor,
    blocks: tl.tensor,
    live: tl.tensor,
    state: softmax.State,
    shape: Shape,
) -> None:
    weighted, peak, mass = state
    record = scratch.records + (tl.program_id(0) * 2 + (piece.rank == 0).to(tl.int32)) * _FIELDS
    for field in tl.static_range(_FIELDS):
        tl.store(record + field, piece[field])

    rows = _slot(piece, piece.rank, block, blocks) * shape.rows + tl.arange(0, shape.rows)
    channels = tl.arange(0, shape.value_padded)[None, :]
    pointers = scratch.weighted + rows[:, None] * (scratch.chunks * _CHUNK) + channels
    tl.store(pointers, weighted, mask=live[:, None] & (channels < shape.value))
    tl.store(scratch.statistics + rows * 2, peak, mask=live)
    tl.store(scratch.statistics + rows * 2 + 1, mass, mask=live)


@triton.jit
def _merge(
    scratch: Scratch,
    piece: Piece,
    heads: Heads,
    out: Strided,
    lse: tl.tensor,
    gain: tl.tensor,
    shape: Shape,
    UNITS: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """Merges this piece's turns of `UNITS` chunks of output, reading `PIECES` pieces at a time."""
    block = tl.program_id(0) // 2 % heads.blocks
    for turn in range(piece.rank * UNITS, shape.rows * scratch.chunks, piece.pieces * UNITS):
        units = turn + tl.arange(0, UNITS)
        within = units // scratch.chunks
        chunk = units % scratch.chunks
        rows = rows_of(heads, block, within, shape)
        channels = chunk[:, None] * _CHUNK + tl.arange(0, _CHUNK)[None, :]

        weighted, peak, mass = softmax.begin(UNITS, _CHUNK)
        for first in range(0, piece.pieces, PIECES):
            ranks = first + tl.arange(0, PIECES)
            present = rows.live[:, None] & (ranks < piece.pieces)[None, :]
            slots = _slot(piece, ranks, block, heads.blocks)
            stored = slots[None, :] * shape.rows + within[:, None]
            peaks = tl.load(scratch.statistics + stored * 2, mask=present, other=float("-inf"))
            masses = tl.load(scratch.statistics + stored * 2 + 1, mask=present, other=0.0)
            offsets = stored[:, :, None] * (scratch.chunks * _CHUNK) + channels[:, None, :]
            mask = present[:, :, None] & (channels < shape.value)[:, None, :]
            partials = tl.load(scratch.weighted + offsets, mask=mask, other=0.0)

            weights, decay, peak = softmax.weigh(peaks, peak, gain)
            mass = mass * decay + tl.sum(weights * masses, 1)
            weighted = weighted * decay[:, None] + tl.sum(weights[:, :, None] * partials, 1)

        values, log_mass = softmax.finish(softmax.State(weighted, peak, mass), gain)
        store_output(out, piece.request, rows, channels, values, shape)
        store_lse(lse, heads, piece.request, rows, log_mass, rows.live & (chunk == 0))


@triton.jit(do_not_specialize=["s_q", "h_q", "group", "blocks"])
def combine_kernel(
    scratch: Scratch,
    out: Strided,
    lse: tl.tensor,
    scale: softmax.Scale,
    shape: Shape,
    s_q: tl.int32,
    h_q: tl.int32,
    group: tl.int32,
    blocks: tl.int32,
    STEP: tl.constexpr,
) -> None:
    """One program for each record. A step reads `STEP` chunks, in a shape that suits the count."""
    record = scratch.records + tl.program_id(0) * _FIELDS
    piece = Piece(tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3))
    heads = Heads(s_q, h_q, group, blocks)
    if piece.pieces > 64:
        _merge(scratch, piece, heads, out, lse, scale.gain, shape, STEP // 256, 256)
    elif piece.pieces > 16:
        _merge(scratch, piece, heads, out, lse, scale.gain, shape, STEP // 64, 64)
    elif piece.pieces > 4:
        _merge(scratch, piece, heads, out, lse, scale.gain, shape, STEP // 16, 16)
    elif piece.pieces > 0:
        _merge(scratch, piece, heads, out, lse, scale.gain, shape, STEP // 4, 4)
