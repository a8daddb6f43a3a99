"""How an attention call is cut up, in the same terms for every kind of call."""

import math
from typing import NamedTuple

from ...device import Hardware
from ...formats import Cache, Packed
from ...params import (
    Cutting,
    MlaDecodeParams,
    PagedAttentionParams,
    SparseDecodeParams,
    SparsePrefillParams,
    sharing,
)
from .tiles import (
    Grid,
    Keys,
    Tiles,
    decode_grid,
    decode_tiles,
    overlaps_launches,
    paged_tiles,
    parked_channels,
)

AttentionParams = MlaDecodeParams | SparseDecodeParams | SparsePrefillParams


class Work(NamedTuple):
    keys: Keys
    requests: int
    request_cost: int
    queries: int  # the most tokens of a request
    group: int  # query heads of a cache head
    tiles: Tiles
    grid: Grid
    cutting: Cutting | None
    overlaps: bool  # see overlap.py


def _caches(params: AttentionParams) -> list[Cache]:
    if isinstance(params, MlaDecodeParams):
        return [params.cache]
    if isinstance(params, SparsePrefillParams):
        return [params.selection.cache]
    return [selection.cache for selection in params.selections]


def keys_of(params: AttentionParams) -> Keys:
    caches = _caches(params)
    together = caches[0].data.shape[1] if isinstance(params, MlaDecodeParams) else 1
    widths = caches[0].channels, params.out.shape[-1]
    coded = any(each.data.element_size() == 1 for each in caches)
    bodies = (each.format.body.size for each in caches if isinstance(each.format, Packed))
    return Keys(*widths, coded, together, math.gcd(*bodies))


def work_of(params: AttentionParams, gpu: Hardware) -> Work:
    if isinstance(params, SparsePrefillParams):
        requests, queries = len(params.out), 1
        parts, request_cost, split, cutting = 1, 1, False, None
    else:
        (parts, request_cost), split, cutting = params.sharing, params.split, params.cutting
        b, s_q = params.out.shape[:2]
        if isinstance(params, SparseDecodeParams):
            requests, queries = b * s_q, 1
        else:
            requests = len(params.lengths)
            queries = max(params.ragged.max_queries, 1) if params.ragged else s_q

    keys = keys_of(params)
    h_kv = _caches(params)[0].data.shape[2]
    group = params.out.shape[-2] // h_kv
    rows = queries * group
    tiles = decode_tiles(rows, keys, gpu.arch)
    if parked_channels(tiles, keys) and h_kv * -(-rows // tiles.rows) > gpu.processors:
        tiles = decode_tiles(tiles.rows // 2, keys, gpu.arch)  # or scratch would grow with the rows
    grid = decode_grid(tiles, rows, h_kv, keys.d_v, parts, split, gpu.processors)
    overlaps = overlaps_launches(gpu.arch)
    return Work(keys, requests, request_cost, queries, group, tiles, grid, cutting, overlaps)


def paged_work(params: PagedAttentionParams, gpu: Hardware) -> Work:
    """The blocks of a request's rows are on the line, so the grid has one for each cache head."""
    d, d_v, h_kv = params.keys.channels, params.values.channels, params.keys.heads
    queries, group = params.max_queries, params.out.shape[2] // h_kv
    rows = queries * group if params.split else None
    keys, coded = Keys(d, d_v), params.keys.data.element_size() == 1
    tiles = paged_tiles(rows, keys._replace(coded=coded), params.table.ids is not None, gpu.arch)
    grid = decode_grid(tiles, tiles.rows, h_kv, d_v, 1, params.split, gpu.processors)
    request_cost = sharing(tiles.rows, h_kv, gpu.processors).request_cost
    sizes = params.requests, request_cost, queries, group
    return Work(keys, *sizes, tiles, grid, params.cutting, overlaps_launches(gpu.arch))
