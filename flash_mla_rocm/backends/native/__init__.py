"""The native backend: the extension built from csrc/, and which calls it can take."""

import ctypes
import importlib
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...device import CDNA, hardware
from ...formats import Cache
from ...params import (
    MlaDecodeParams,
    PagedAttentionParams,
    Params,
    ScheduleParams,
    SparseDecodeParams,
    SparsePrefillParams,
)
from . import launch, paged
from .launch import HALF_FORMATS
from .ways import Kernel, dense_way, sparse_way


class Target(NamedTuple):
    """A build of the extension, and the cache formats that it has kernels for."""

    name: str
    compiler: str
    dense: set[str]
    sparse: set[str]


_DENSE = HALF_FORMATS | {"fp8_e4m3", "fp8_e5m2", "int8", "v32"}
_SPARSE = HALF_FORMATS | {"v32", "v4"}
_CDNA_FORMATS = _DENSE | {"fp8_e4m3fnuz", "v32_fnuz"}, _SPARSE | {"v32_fnuz", "v4_fnuz"}
_TARGETS = {  # by the architecture of the GPU
    "sm90": Target("sm90a", "nvcc", _DENSE, _SPARSE),
    **{arch: Target(arch, "hipcc", *_CDNA_FORMATS) for arch in CDNA},
}


def _share_hip_runtime() -> None:
    """A ROCm build links no runtime. It must call the one that torch's streams belong to."""
    mapped = (
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    )
    if path := next((name for name in mapped if "/libamdhip64" in name), None):
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


_extension: Any
try:
    if torch.version.hip:
        _share_hip_runtime()
    _extension, _import_error = importlib.import_module("flash_mla_rocm._native"), ""
except (ImportError, OSError) as error:
    _extension, _import_error = None, str(error)


def built_for() -> tuple[str, ...]:
    """The architectures that the extension was built for, such as ("sm90a",)."""
    return tuple(_extension.ARCH.split(";")) if _extension else ()


@cache
def _why_not_on(device: torch.device) -> str | None:
    arch = hardware(device).arch
    if arch not in _TARGETS:
        return f"there are no native kernels for {arch}"
    target = _TARGETS[arch]
    if target.name in built_for():
        return None
    reason = f"the native kernels for {arch} were not built"
    if _import_error:
        reason += f" ({_import_error})"
    warnings.warn(
        f"flash_mla_rocm: {reason}. For full speed, put {target.compiler} on PATH and run "
        f"`FLASH_MLA_ROCM_ARCH={target.name} pip install .` in the source tree.",
        stacklevel=2,
    )
    return reason


def why_not(params: Params) -> str | None:
    if reason := _why_not_on(params.device_tensor.device):
        return reason
    if isinstance(params, PagedAttentionParams):
        return paged.why_not(params)
    target = _TARGETS[hardware(params.device_tensor.device).arch]
    if isinstance(params, MlaDecodeParams):
        name = params.cache.format.name
        if name in HALF_FORMATS and not (params.q_scale is None and params.k_scale is None):
            return "there is no native kernel for a 16-bit cache with scales"
        return _why_not_cache(params.cache, params.out.shape[3], target.dense)
    if isinstance(params, SparseDecodeParams):
        caches = [selection.cache for selection in params.selections]
    elif isinstance(params, SparsePrefillParams):
        caches = [params.selection.cache]
    else:
        return None if isinstance(params, ScheduleParams) else "this call has no native kernel"
    if caches[0].format is not caches[-1].format:
        return "the two caches have different formats"
    if caches[0].data.shape[2] != 1:
        return "sparse attention is native only over one cache head"
    reasons = (_why_not_cache(each, params.out.shape[-1], target.sparse) for each in caches)
    return next(filter(None, reasons), None)


def _why_not_cache(cache: Cache, d_v: int, formats: set[str]) -> str | None:
    name = cache.format.name
    if name not in formats:
        return f"there is no native kernel for the {name} format in this call"
    if d_v != launch.VALUE_WIDTH or cache.channels not in (512, 576):
        return f"the widths are {cache.channels}/{d_v}, not 576/512 or 512/512"
    alignment = 8 if name in ("v4", "v4_fnuz") else 16
    if not launch.rows_of(cache.data, alignment // cache.data.element_size()):
        return f"the cache's tokens are not contiguous and aligned to {alignment} bytes"
    return None


def describe(params: Params) -> str:
    if isinstance(params, PagedAttentionParams):
        return paged.describe(params)
    if isinstance(params, ScheduleParams):
        return f"scheduler, {params.sharing.parts} parts"
    if isinstance(params, MlaDecodeParams):
        shared, rows = dense_way(_extension, params)
        return f"{_loop(rows)}, {_cuts(shared)}"
    assert isinstance(params, SparseDecodeParams | SparsePrefillParams)
    way = sparse_way(_extension, params)
    loop = _loop(way.rows, way.kernel)
    if isinstance(params, SparsePrefillParams):
        return f"{loop}, {'fixed splits' if way.kernel == Kernel.PIECES else 'no splits'}"
    return f"{loop}, {_cuts(way.params)}"


def _loop(rows: int, kernel: Kernel = Kernel.MAIN_LOOP) -> str:
    kind = "MFMA" if built_for() != ("sm90a",) else "wide" if rows == 64 else "narrow"
    return f"{'lockstep' if kernel == Kernel.LOCKSTEP else kind} loop of {rows} rows"


def _cuts(params: MlaDecodeParams | SparseDecodeParams) -> str:
    parts = params.sharing.parts
    splits = "fixed splits" if params.cutting else "splits" if params.split else "no splits"
    return f"{parts} parts, {splits if parts > 1 else 'no splits'}"


def run(params: Params) -> None:
    if isinstance(params, PagedAttentionParams):
        paged.run(_extension, params)
    else:
        launch.Launch(_extension, params.device_tensor).start(params)


def prepare(params: MlaDecodeParams) -> launch.PreparedDecode | None:
    return launch.Launch(_extension, params.out).prepare(params)
