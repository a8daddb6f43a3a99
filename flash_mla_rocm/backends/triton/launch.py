"""Turns a params struct into kernel launches.

Triton 3.6 loses the constants of a tuple argument that is nested in another or assigned to a new
name, so the tuples here are flat and kernels only pass them on.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...checks import INT32_MAX
from ...device import Hardware, hardware
from ...params import TILE_TOKENS, MlaDecodeParams, Params, ScheduleParams
from .combine import Scratch, combine_kernel
from .mla import mla_decode_kernel
from .rows import Shape, Strided
from .schedule import schedule_kernel
from .softmax import factor_scale
from .storage import PlainCache
from .tiles import CHUNK, RECORD_FIELDS, Grid, Tiles, chunks, decode_grid, decode_tiles, padded

_MAX_LENGTH = INT32_MAX - TILE_TOKENS  # the loop counts tokens in 32 bits, a step at a time


class Launch(NamedTuple):
    kernel: Any
    programs: int  # always on the first axis of the grid, which alone holds more than 65,535
    arguments: tuple[Any, ...]
    warps: int = 4
    stages: int = 1

    def start(self) -> None:
        self.kernel[(self.programs,)](*self.arguments, num_warps=self.warps, num_stages=self.stages)


def run(params: Params) -> None:
    device = params.device_tensor.device
    # Triton launches on the current device. An index of -1 leaves that as it is.
    with torch.cuda.device(device if device.type == "cuda" else -1):
        for launch in launches(params, hardware(device)):
            launch.start()


def launches(params: Params, gpu: Hardware) -> list[Launch]:
    """What running the call on `gpu` takes, in order. Allocates the scratch."""
    if isinstance(params, ScheduleParams):
        parts, request_cost = params.sharing
        arguments = (params.lengths, params.plan, params.num_splits, len(params.lengths))
        return [Launch(schedule_kernel, parts + 1, (*arguments, request_cost))]
    return _mla_decode(params, gpu)


def _mla_decode(params: MlaDecodeParams, gpu: Hardware) -> list[Launch]:
    b, s_q, h_q, d_v = params.out.shape
    pages, page_size, h_kv, d = params.cache.data.shape
    group = h_q // h_kv
    rows = s_q * group
    tiles = decode_tiles(rows, d, d_v, page_size, gpu.arch)
    grid = decode_grid(tiles, rows, h_kv, d_v, params.sharing.parts, params.split, gpu.processors)

    scratch = _scratch(params.lse, grid, tiles, d_v)
    results = (_strided(params.out), params.lse)
    softmax = (factor_scale(params.scale), _shape(tiles, d, d_v))
    heads = (s_q, h_q, group, grid.blocks)
    table, plan = params.block_table, params.plan
    arguments = (
        *map(_strided, params.q_parts()),
        _plain_cache(params.cache.data),
        *results,
        scratch,
        *softmax,
        table,
        params.lengths,
        params.lengths if plan is None else plan,  # any pointer of the type, if it is not read
        *table.stride(),
        min(pages, INT32_MAX),
        min(table.shape[1] * page_size, _MAX_LENGTH),
        b,
        params.sharing.request_cost,
        *heads,
        grid.parts,
        grid.slices,
        int(plan is not None),
        int(grid.split),
        int(params.causal),
    )
    decode = Launch(mla_decode_kernel, grid.programs, arguments, tiles.warps, tiles.stages)
    if not grid.split:
        return [decode]
    arguments = (scratch, *results, *softmax, *heads, tiles.combine_chunks)
    return [decode, Launch(combine_kernel, 2 * grid.programs, arguments)]


def _strided(tensor: Tensor) -> Strided:
    return Strided(tensor, *tensor.stride())


def _plain_cache(cache: Tensor) -> PlainCache:
    _, page_size, h_kv, d = cache.shape
    page_stride, token_stride, head_stride, channel_stride = cache.stride()
    # With the usual stride as a constant, a thread needs no registers for each token's address.
    between_tokens = tl.constexpr(token_stride) if token_stride == h_kv * d else token_stride
    return PlainCache(
        cache, page_stride, between_tokens, head_stride, channel_stride, tl.constexpr(page_size)
    )


@lru_cache(maxsize=256)
def _shape(tiles: Tiles, d: int, d_v: int) -> Shape:
    sizes = (tiles.rows, tiles.tokens, d_v, padded(d_v), d - d_v, padded(d - d_v))
    return Shape(*map(tl.constexpr, sizes))


def _scratch(like: Tensor, grid: Grid, tiles: Tiles, d_v: int) -> Scratch:
    slots = 2 * grid.programs if grid.split else 0
    return Scratch(
        like.new_empty(slots * tiles.rows * chunks(d_v) * CHUNK),
        like.new_empty(slots * tiles.rows * 2),
        like.new_empty(slots * RECORD_FIELDS, dtype=torch.int32),
        tl.constexpr(chunks(d_v)),
    )
