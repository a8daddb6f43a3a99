"""The launches of the attention kernels, and of the combine after them."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...checks import INT32_MAX
from ...device import Hardware
from ...formats import PLAIN_BYTE, PLAIN_HALF, Packed
from ...params import (
    TILE_TOKENS,
    MlaDecodeParams,
    Selection,
    SparseDecodeParams,
    SparsePrefillParams,
)
from . import tokens
from .arguments import Launch, optional, stored, strides
from .combine import Scratch, combine_kernel
from .mla import mla_decode_kernel
from .rows import Shape, Strided
from .softmax import Scale, factor_scale
from .sparse import sparse_kernel
from .tiles import CHUNK, RECORD_FIELDS, Keys, Tiles, band_of, chunks, padded, parked_channels
from .work import Work, work_of

MAX_LENGTH = INT32_MAX - TILE_TOKENS  # the loop counts tokens in 32 bits, a step at a time
_MERGERS_FOR_A_PROGRAM = 4  # with a cutting; many find their request whole
_QUERY_FORMATS = PLAIN_HALF | PLAIN_BYTE


class RowTensors(NamedTuple):
    """The tensors that have something for each query row."""

    q_parts: tuple[Tensor, Tensor]  # as out
    out: Tensor  # [entries, tokens, heads, channels]
    lse: tuple[Tensor, int, int, int]  # with its strides between entries, tokens and heads
    sink: Tensor | None
    fold: int  # requests in an entry
    query_starts: tuple[Tensor, int]  # with the number of tokens, or 0 if not ragged
    base_2: bool = False  # of lse


def dense(params: MlaDecodeParams, gpu: Hardware) -> list[Launch]:
    work = work_of(params, gpu)
    table, lengths, plan, ragged = params.block_table, params.lengths, params.plan, params.ragged
    pages, page_size = params.cache.data.shape[:2]
    # What is not read is given as any pointer of its type.
    query_starts = (ragged.query_starts, params.out.shape[1]) if ragged else (lengths, 0)
    rows = RowTensors(params.q_parts(), params.out, decode_lse(params.lse), None, 1, query_starts)
    arguments = (
        stored(params.cache, gpu.arch),
        *(table, *table.stride(), min(table.shape[1], INT32_MAX)),
        *(min(pages, INT32_MAX), page_size, min(table.shape[1] * page_size, MAX_LENGTH)),
        *(lengths, ragged.page_starts if ragged else lengths, *query_starts),
        *(lengths if plan is None else plan, int(plan is not None), int(params.causal)),
        *optional(params.q_scale, params.lse),
        *optional(params.k_scale, params.lse),
        ragged is not None,
        _page_locator(page_size, work.tiles),
    )
    scale = factor_scale(params.scale, params.logit_cap)
    shape = shape_of(
        work.tiles,
        work.keys,
        band_of(work.keys),
        params.q.dtype,
        params.out.dtype,
        params.logit_cap > 0,
    )
    return attention(mla_decode_kernel, work, rows, scale, shape, arguments)


def _page_locator(page_size: int, tiles: Tiles) -> Any:
    if page_size % tiles.tokens == 0:
        return tokens.locate_in_one_page
    return tokens.locate_in_own_pages if page_size == 1 else tokens.locate_in_pages


def sparse(params: SparseDecodeParams | SparsePrefillParams, gpu: Hardware) -> list[Launch]:
    work = work_of(params, gpu)
    prefill = isinstance(params, SparsePrefillParams)
    if isinstance(params, SparsePrefillParams):
        q, out, selections = params.q[:, None], params.out[:, None], [params.selection]
        lse, max_logits = (params.lse, out.shape[2], 0, 1), params.max_logits
    else:
        q, out, selections = params.q, params.out, list(params.selections)
        lse, max_logits = decode_lse(params.lse), params.lse
    q_parts = q[..., : work.keys.d_v], q[..., work.keys.d_v :]
    rows = RowTensors(q_parts, out, lse, params.sink, out.shape[1], (selections[0].indices, 0))
    arguments = (
        *optional(params.sink, params.lse),
        *(max_logits, int(prefill)),
        *_selection(selections[0], gpu),
        *_selection(selections[-1], gpu),
        len(selections) > 1,
    )
    shape = shape_of(work.tiles, work.keys, band_of(work.keys), q.dtype, out.dtype, False)
    return attention(sparse_kernel, work, rows, factor_scale(params.scale), shape, arguments)


def _selection(selection: Selection, gpu: Hardware) -> tuple[Any, ...]:
    cache, indices, lengths = selection
    data, form = cache
    scales_apart = isinstance(form, Packed) and form.split
    if data.shape[1] == 1 and not scales_apart:
        cache = cache._replace(data=data.transpose(0, 1))
    in_sequence = data.shape[1] == 1 or data.stride(0) == data.shape[1] * data.stride(1)
    return (
        stored(cache, gpu.arch),
        *(indices, *indices.stride()),
        *(min(cache.slots, INT32_MAX), max(data.shape[1], 1)),
        *(*optional(lengths, indices), indices.shape[2]),
        tokens.locate_in_sequence if in_sequence and not scales_apart else tokens.locate_slots,
    )


def decode_lse(lse: Tensor) -> tuple[Tensor, int, int, int]:
    entry_stride, head_stride, token_stride = lse.stride()
    return lse, entry_stride, token_stride, head_stride


def attention(
    kernel: Any, work: Work, rows: RowTensors, scale: Scale, shape: Shape, own: tuple[Any, ...]
) -> list[Launch]:
    """The kernels' first arguments are alike; `own` are the rest."""
    tiles, grid = work.tiles, work.grid
    shape = shape._replace(overlaps=tl.constexpr(work.overlaps))
    most_pieces, helpers = 1, 0
    records = slots = 2 * grid.programs * grid.split
    if work.cutting:
        shortest, longest, wanted, most_pieces = work.cutting
        sizes = {"shortest": shortest, "longest": longest, "wanted": wanted}
        shape = shape._replace(**{name: tl.constexpr(size) for name, size in sizes.items()})
        records = work.requests * grid.blocks * (most_pieces > 1)
        slots = records * most_pieces
        helpers = min(-(-_MERGERS_FOR_A_PROGRAM * grid.programs // max(records, 1)), most_pieces)
    out, scratch = _strided(rows.out), _scratch(rows.lse[0], work, slots, records)
    arguments = (
        *map(_strided, rows.q_parts),
        *(out, scratch, scale, shape, *rows.lse),
        *(work.queries * rows.fold, work.group, grid.blocks),  # an entry's tokens; a factor is 1
        *(work.requests, work.request_cost, grid.parts, grid.slices, int(grid.split)),
        most_pieces,
        *own,
    )
    attend = Launch(kernel, grid.programs, arguments, tiles.warps, tiles.stages, work.overlaps)
    if not records:
        return [attend]
    shape = _output_shape(tiles.rows, work.keys.d_v, work.overlaps)
    arguments = (
        *(scratch, out, shape, scale.gain, *rows.lse),
        *optional(rows.sink, rows.lse[0]),
        *(work.queries, work.group, grid.blocks, rows.fold, *rows.query_starts),
        *(helpers, int(rows.base_2), tiles.combine_chunks),
    )
    mergers = records * max(helpers, 1)
    return [attend, Launch(combine_kernel, mergers, arguments, overlaps=work.overlaps)]


def _strided(tensor: Tensor) -> Strided:
    # Not every target has a pointer type for every FP8 encoding.
    return Strided(tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor, *strides(tensor))


@lru_cache(maxsize=256)
def _output_shape(rows: int, d_v: int, overlaps: bool) -> Shape:
    """All that the combine depends on, so that one serves many attention kernels."""
    return Shape(*map(tl.constexpr, (rows, d_v, padded(d_v))))._replace(
        overlaps=tl.constexpr(overlaps)
    )


@lru_cache(maxsize=256)
def shape_of(
    tiles: Tiles, keys: Keys, band: int, q: torch.dtype, out: torch.dtype, capped: bool
) -> Shape:
    rest = keys.d - keys.d_v
    dtype = tl.float16 if out == torch.float16 else tl.bfloat16
    sizes = (tiles.rows, keys.d_v, band, tiles.tokens, rest, padded(rest))
    options = (
        dtype,
        _QUERY_FORMATS[q].number.name,
        capped,
        tiles.stages,
        tiles.fenced,
        parked_channels(tiles, keys),
    )
    return Shape(*map(tl.constexpr, (*sizes, *options)))


def _scratch(like: Tensor, work: Work, slots: int, records: int) -> Scratch:
    # With a cutting, no program owns the record of a request that stays whole.
    new_records = like.new_zeros if work.cutting else like.new_empty
    rows, row_chunks = slots * work.tiles.rows, chunks(work.keys.d_v)
    parked = parked_channels(work.tiles, work.keys)
    return Scratch(
        like.new_empty(rows * row_chunks * CHUNK),
        like.new_empty(rows * 2),
        new_records(records * RECORD_FIELDS, dtype=torch.int32),
        like.new_empty(work.grid.programs * work.tiles.rows * parked, dtype=torch.float16),
        tl.constexpr(row_chunks),
    )
