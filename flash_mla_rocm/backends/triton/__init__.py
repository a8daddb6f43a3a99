"""The Triton backend: every shape, on any GPU that Triton supports.

Only this file, tiles.py and work.py can be imported without Triton.
"""

import os
from functools import cache
from types import ModuleType

from ...device import hardware
from ...params import (
    MergeParams,
    MlaDecodeParams,
    PagedAttentionParams,
    Params,
    ReadCacheParams,
    ScheduleParams,
    SparseDecodeParams,
    SparsePrefillParams,
    TopkToSlotsParams,
    WriteCacheParams,
    WritePagesParams,
)
from .tiles import why_no_tiles
from .work import AttentionParams, keys_of, paged_work, work_of

_OLDEST = (3, 4)  # torch 2.8's

_KERNELS: dict[type, str] = {
    ScheduleParams: "schedule_kernel",
    MlaDecodeParams: "mla_decode_kernel",
    SparseDecodeParams: "sparse_kernel",
    SparsePrefillParams: "sparse_kernel",
    PagedAttentionParams: "paged_kernel",
    WritePagesParams: "write_pages_kernel",
    WriteCacheParams: "write_cache_kernel",
    ReadCacheParams: "read_cache_kernel",
    TopkToSlotsParams: "topk_to_slots_kernel",
    MergeParams: "merge_kernel",
}


@cache
def _missing() -> str | None:
    try:
        import triton
    except ImportError as error:
        return f"Triton is not installed ({error})"
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        return (
            f"Triton {triton.__version__} is too old: {oldest} or later is needed, "
            "so install the one that your torch asks for"
        )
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
    if isinstance(params, PagedAttentionParams) and params.scoring.variant:
        from . import variants

        return variants.why_not(params.scoring.variant)
    if not isinstance(params, AttentionParams):
        return None
    return why_no_tiles(keys_of(params), hardware(device).arch)


def describe(params: Params) -> str:
    kernel = _KERNELS[type(params)]
    if isinstance(params, ScheduleParams):
        return f"{kernel}, {params.sharing.parts} parts"
    if isinstance(params, PagedAttentionParams):
        work = paged_work(params, hardware(params.out.device))
    elif isinstance(params, AttentionParams):
        work = work_of(params, hardware(params.out.device))
    else:
        return kernel
    tiles, grid = work.tiles, work.grid
    splits = "fixed splits" if work.cutting else "splits" if grid.split else "no splits"
    return (
        f"{kernel}, {tiles.rows} rows x {tiles.tokens} tokens, "
        f"{grid.parts} parts x {grid.slices} slices, {splits}"
    )


def run(params: Params) -> None:
    _launcher().run(params)
