"""The Triton backend: every shape, on any GPU that Triton supports.

Only this file and tiles.py can be imported without Triton.
"""

import os
from functools import cache
from types import ModuleType

from ...device import hardware
from ...params import Params, ScheduleParams
from .tiles import decode_grid, decode_tiles, why_no_tiles


@cache
def _missing() -> str | None:
    try:
        import triton  # noqa: F401
    except ImportError as error:
        return f"Triton is not installed ({error})"
    return None


@cache
def _launcher() -> ModuleType:
    from . import launch

    return launch


def why_not(params: Params) -> str | None:
    device = params.device_tensor.device
    if reason := _missing():
        return reason
    interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not interpreted:
        return f"Triton needs a GPU, or the CPU with TRITON_INTERPRET=1, but got {device} tensors"
    if isinstance(params, ScheduleParams):
        return None
    return why_no_tiles(params.cache.data.shape[3], params.out.shape[3], hardware(device).arch)


def describe(params: Params) -> str:
    if isinstance(params, ScheduleParams):
        return f"schedule_kernel, {params.sharing.parts} parts"
    gpu = hardware(params.out.device)
    _, s_q, h_q, d_v = params.out.shape
    _, page_size, h_kv, d = params.cache.data.shape
    rows = s_q * h_q // h_kv
    tiles = decode_tiles(rows, d, d_v, page_size, gpu.arch)
    grid = decode_grid(tiles, rows, h_kv, d_v, params.sharing.parts, params.split, gpu.processors)
    return (
        f"mla_decode_kernel, {tiles.rows} rows x {tiles.tokens} tokens, "
        f"{grid.parts} parts x {grid.slices} slices, {'splits' if grid.split else 'no splits'}"
    )


def run(params: Params) -> None:
    _launcher().run(params)
