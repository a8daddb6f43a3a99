"""The way in which an MLA call runs: its kernel, the rows of a block, and its cuts."""

from enum import IntEnum
from typing import Any, NamedTuple

from ... import timeline
from ...device import hardware
from ...formats import Packed
from ...params import MlaDecodeParams, Sharing, SparseDecodeParams, SparsePrefillParams, sharing
from . import loops
from .even import evened, listed_tiles, table_tiles, unsplit_if_short

_UNPLANNED = 32  # requests, up to which Hopper's kernels never read the plan
_MOST_TILES = 2**29  # of a call whose shares are counted in 32 bits, with its queries' costs
_MOST_PIECES = 2048  # of a prefill, at up to 32 KiB of scratch each
_PIECE_COST, _FOLD_COST = 0.7, 0.7  # estimates, in tiles; the first for each 8 rows
_HELD_BYTES = 25 * 2**20  # by L2, each half of which keeps its own copy of a token
_MISS_COST = 0.3  # an estimate, as a share of a turn's time, if L2 holds none of the tokens
# Queries of a part, beside which one more block starts cheaply on half of the SMs; twice, on all.
_FEWEST_DEALT = 8


class Kernel(IntEnum):
    """SparseKernel of csrc/params.h."""

    MAIN_LOOP = 0
    LOCKSTEP = 1
    FOLDED = 2
    PIECES = 3


class Way(NamedTuple):
    params: SparseDecodeParams
    rows: int
    kernel: Kernel = Kernel.MAIN_LOOP
    pieces: int = 1  # the requests that each query makes
    dealt: int = 0  # as in SparseParams of csrc/params.h


def dense_way(extension: Any, params: MlaDecodeParams) -> tuple[MlaDecodeParams, int]:
    """The call with the cuts that it gets, and the rows of a block."""
    s_q = params.ragged.max_queries if params.ragged else params.out.shape[1]
    rows = s_q * params.out.shape[2] // params.cache.data.shape[2]
    block = extension.block_rows(rows)
    if extension.ARCH == "sm90a" and params.split and len(params.lengths) <= _UNPLANNED:
        params, block = _narrowed(params, rows, block)
    return unsplit_if_short(params), block


def _narrowed(params: MlaDecodeParams, rows: int, usual: int) -> tuple[MlaDecodeParams, int]:
    """Narrower blocks start and end sooner, which pays if the table leaves each a few tiles."""
    processors = hardware(params.out.device).processors
    for block in (each for each in (16, 32, 64) if each <= usual):
        readers = -(-rows // block)  # of a token
        parts = processors // (readers * params.cache.data.shape[2])
        cost = sharing(block, 1, processors).request_cost
        units = len(params.lengths) * (table_tiles(params) + cost)
        if units <= parts * (4 if readers <= 4 else 2):
            return params._replace(sharing=Sharing(min(parts, units), cost)), block
    return params, usual


def sparse_way(extension: Any, params: SparseDecodeParams | SparsePrefillParams) -> Way:
    if isinstance(params, SparsePrefillParams):
        return _prefill(extension, _as_decode(params))
    rows = extension.block_rows(params.out.shape[2])
    if extension.ARCH != "sm90a" or not (choice := _choose_loop(params, rows)):
        return Way(evened(params), rows)
    params = params._replace(sharing=choice.sharing, plan=None, split=choice.split)
    return Way(
        params, choice.loop.rows, Kernel.LOCKSTEP if choice.loop.lockstep else Kernel.MAIN_LOOP
    )


def _choose_loop(params: SparseDecodeParams, rows: int) -> loops.Choice | None:
    """None where the bits must not depend on the batch, or the usual loop is the one."""
    format = params.selections[0].cache.format
    b, s_q, heads, _ = params.out.shape
    queries, tiles = b * s_q, listed_tiles(params)
    if not params.split or not isinstance(format, Packed) or queries * tiles > _MOST_TILES:
        return None
    shape = loops.Shape(format.name, heads, queries, tiles, hardware(params.out.device).processors)
    if all(each.lengths is None for each in params.selections):
        return loops.quickest(shape)
    return loops.surely_quicker(shape, rows)


def _prefill(extension: Any, params: SparseDecodeParams) -> Way:
    queries, _, heads, _ = params.out.shape
    if extension.ARCH != "sm90a" or isinstance(params.selections[0].cache.format, Packed):
        return Way(params, extension.block_rows(heads))
    if heads > 16:  # tokens mostly come from L2, and then 32 rows are slower than 64
        return _dealt(Way(params, 64))

    rows, parts, tiles = 8 if heads <= 8 else 16, params.sharing.parts, listed_tiles(params)
    piece_tiles = extension.folded_tiles(rows)
    pieces = -(-tiles // piece_tiles)
    turns = -(-queries // parts)
    by_pieces = -(-queries * pieces // parts) * (piece_tiles + _PIECE_COST * rows / 8) + _FOLD_COST
    # Pieces put idle SMs to work in the last turn, which gains less if memory is then the bound.
    misses = 1 - _HELD_BYTES / max(params.selections[0].cache.data.nbytes, _HELD_BYTES)
    by_pieces *= 1 + _MISS_COST * misses / max(turns, 1)
    if by_pieces < turns * tiles and queries * pieces <= _MOST_PIECES:
        return Way(params, rows, Kernel.PIECES, pieces)
    return _dealt(Way(params, rows, Kernel.FOLDED))


def _dealt(way: Way) -> Way:
    """SMs differ in speed by a percent or two, so the odd queries should go to the quickest.

    A timeline keeps the fixed shares, since its buffer is sized for one block to an SM.
    """
    params = way.params
    each, odd = divmod(len(params.out), params.sharing.parts)
    fewest = _FEWEST_DEALT * max(2 * odd / params.sharing.parts, 1)
    if each < fewest or params.selections[0].lengths is not None or timeline.struct():
        return way
    cut = params.sharing._replace(parts=params.sharing.parts + odd)
    return way._replace(params=params._replace(sharing=cut), dealt=each)


def _as_decode(params: SparsePrefillParams) -> SparseDecodeParams:
    """Prefill over one cache head is the decode of a batch of single queries, with no plan."""
    q, selection, sink, scale, out, _, lse = params
    cut = sharing(q.shape[1], 1, hardware(q.device).processors)
    return SparseDecodeParams(
        q[:, None], (selection,), sink, scale, cut, None, False, out[:, None], lse[..., None]
    )
