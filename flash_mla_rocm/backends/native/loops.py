"""Which of Hopper's loops takes a sparse decode over packed caches, and how its queries are cut.

A block with fewer heads starts and ends sooner, and leaves less to the combine. But several such
blocks then read each token. So a call of a few tiles for each SM is quickest in many narrow blocks,
and a longer one in few wide ones.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ...params import Sharing, sharing
from .even import pieces_sharing


class Loop(NamedTuple):
    """Times are microseconds, fitted to random shapes on an H200."""

    rows: int  # the heads of a block
    lockstep: bool
    query: float  # to begin and end one
    tile: dict[str, float]  # by format
    combine: float


LOOPS = (
    Loop(8, True, 1.0, {"v32": 1.3, "v4": 1.35}, 1.75),
    Loop(16, True, 1.4, {"v32": 1.5, "v4": 1.6}, 2.05),
    Loop(16, False, 2.5, {"v32": 1.5, "v4": 1.6}, 2.1),
    Loop(32, False, 3.3, {"v32": 1.8, "v4": 1.85}, 2.9),
    Loop(64, False, 4.0, {"v32": 2.5, "v4": 2.25}, 4.5),
)
_GATHER = {"v32": 1.45, "v4": 1.3}  # for memory to bring a tile to every SM


class Shape(NamedTuple):
    format: str
    heads: int
    queries: int
    tiles: int  # of each
    processors: int


class Choice(NamedTuple):
    time: float
    loop: Loop
    sharing: Sharing
    split: bool


def choices(shape: Shape) -> Iterator[Choice]:
    """Each loop with queries whole, in equal pieces, and on the plan's line."""
    format, heads, queries, tiles, processors = shape
    gather = _GATHER[format] * queries * tiles / processors
    for loop in LOOPS:
        blocks = -(-heads // loop.rows)  # of a part
        parts, waves = max(processors // blocks, 1), -(-blocks // processors)
        line = Sharing(parts, sharing(loop.rows, 1, parts).request_cost)
        units = tiles + line.request_cost
        share, whole = -(-queries * units // parts), -(-queries // parts)
        # With the tiles and the queries of the busiest part.
        cuts: list[tuple[Sharing, bool, float, float]] = [(line, False, whole * tiles, whole)]
        if (pieces := min(parts // queries, tiles)) > 1:
            longest = -(-tiles // pieces)
            cuts.append((pieces_sharing(queries, tiles, -(-tiles // longest)), True, longest, 1))
        cuts.append((line, True, max(min(share, tiles), share * tiles / units), 1 + share / units))

        for cut, split, own_tiles, own_queries in cuts:
            work = max(own_tiles * loop.tile[format], gather)
            ends = own_queries * loop.query + split * loop.combine
            yield Choice(waves * (work + ends), loop, cut, split)


@lru_cache(maxsize=4096)
def quickest(shape: Shape) -> Choice:
    return min(choices(shape), key=lambda choice: choice.time)


@lru_cache(maxsize=4096)
def surely_quicker(shape: Shape, rows: int) -> Choice | None:
    """For lists with lengths, which only the main loop of `rows` can share out as they are.

    A lockstep loop takes them if it needs no longer for all their entries than that for a tile.
    """
    lockstep = (choice for choice in choices(shape) if choice.loop.lockstep)
    best = min(lockstep, key=lambda choice: choice.time)
    usual = next(loop for loop in LOOPS if loop.rows == rows and not loop.lockstep)
    return best if best.time <= usual.query + usual.tile[shape.format] + usual.combine else None
