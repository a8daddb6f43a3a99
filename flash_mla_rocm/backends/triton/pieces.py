"""The piece of a request that a program takes in one turn of its loop.

With a `Shape` that has a cutting (`params.Cutting`), a piece belongs to the stretch of the line
that holds its first tile. Otherwise a stretch takes one piece of each request that it meets.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .rows import Shape
from .schedule import TILE, Share, tokens_in


class Turn(NamedTuple):
    taken: tl.tensor  # if not, the stretch has no more of this request
    begin: tl.tensor  # tokens
    stop: tl.tensor
    rank: tl.tensor  # with a cutting: which of the request's pieces it is, ...
    pieces: tl.tensor  # ... and of how many


@triton.jit
def turn_at(
    share: Share,
    origin: tl.tensor,
    tiles: tl.tensor,
    length: tl.tensor,
    rank: tl.tensor,
    split: tl.tensor,
    most_pieces: tl.tensor,
    shape: Shape,
) -> Turn:
    """The stretch's first piece, from `rank` on, of the request whose first tile is at `origin`."""
    if shape.longest > 0:
        wanted = tl.minimum(tl.cdiv(tiles, shape.shortest), shape.wanted)
        pieces = tl.minimum(tl.maximum(tl.cdiv(tiles, shape.longest), wanted), most_pieces)
        passed = tl.cdiv(tl.maximum(share.begin - origin, 0) * pieces, tiles)
        rank = tl.maximum(rank, tl.minimum(passed, pieces).to(tl.int32))
        first_tile = rank.to(tl.int64) * tiles // pieces
        stop_tile = (rank + 1).to(tl.int64) * tiles // pieces
        taken = (rank < pieces) & (origin + first_tile < share.end)
        begin = first_tile.to(tl.int32) * TILE
        stop = tl.minimum(stop_tile * TILE, length).to(tl.int32)
    else:
        pieces = rank
        taken = (split != 0) | (origin >= share.begin)
        begin, stop = tokens_in(share, origin, tiles, length, split)
    return Turn(taken, begin, stop, rank, pieces)


@triton.jit
def after(
    turn: Turn, origin: tl.tensor, units: tl.tensor, number: tl.tensor, shape: Shape
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The origin, number and rank of the next turn. This request takes `units` of the line."""
    step, rank = 1, turn.rank
    if shape.longest > 0:
        more = turn.taken & (turn.rank + 1 < turn.pieces)
        step, rank = tl.where(more, 0, 1), tl.where(more, turn.rank + 1, 0)
    return origin + step * units, number + step, rank
