"""The native backend: hands pointers, strides and a stream to the extension built from csrc/.

The tuples here are the structs of csrc/params.h, field by field.
"""

import importlib
import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..device import hardware
from ..params import MlaDecodeParams, Params, ScheduleParams

_TARGETS = {"sm90": "sm90a"}  # a GPU's architecture, and the build target that runs on it
_DTYPES = {torch.bfloat16: 0, torch.float16: 1}
_VALUE_WIDTH = 512
_ABSENT = (0, 0, 0, 0)

_extension: Any
try:
    _extension, _import_error = importlib.import_module("flash_mla_rocm._native"), ""
except ImportError as error:
    _extension, _import_error = None, str(error)


def built_for() -> tuple[str, ...]:
    """The architectures that the extension was built for, such as ("sm90a",)."""
    return tuple(_extension.ARCH.split(";")) if _extension else ()


@cache
def _why_not_on(device: torch.device) -> str | None:
    arch = hardware(device).arch
    if arch not in _TARGETS:
        return f"there are no native kernels for {arch}"
    if _TARGETS[arch] in built_for():
        return None
    reason = f"the native kernels for {arch} were not built"
    if _import_error:
        reason += f" ({_import_error})"
    warnings.warn(
        f"flash_mla_rocm: {reason}. For full speed, put nvcc on PATH and run "
        f"`FLASH_MLA_ROCM_ARCH={_TARGETS[arch]} pip install .` in the source tree.",
        stacklevel=2,
    )
    return reason


def why_not(params: Params) -> str | None:
    reason = _why_not_on(params.device_tensor.device)
    if reason or isinstance(params, ScheduleParams):
        return reason
    if not isinstance(params, MlaDecodeParams):
        return "there is no native kernel for this call"
    if params.cache.format.name not in ("bf16", "fp16"):
        return f"there is no native kernel for the {params.cache.format.name} format"
    if params.ragged or params.q_scale is not None or params.k_scale is not None:
        return "there is no native kernel for ragged queries or scales"
    d, d_v = params.cache.data.shape[3], params.out.shape[3]
    if d_v != _VALUE_WIDTH or d not in (512, 576):
        return f"the widths are {d}/{d_v}, not 576/512 or 512/512"
    if _rows(params.cache.data) is None:
        return "the cache's tokens are not contiguous and aligned to 16 bytes"
    return None


def describe(params: Params) -> str:
    parts = params.sharing.parts
    if isinstance(params, ScheduleParams):
        return f"scheduler, {parts} parts"
    _, s_q, h_q, _ = params.out.shape
    rows = _extension.block_rows(s_q * h_q // params.cache.data.shape[2])
    splits = "requests split" if params.split and parts > 1 else "no splits"
    return f"{'wide' if rows == 64 else 'narrow'} loop of {rows} rows, {parts} parts, {splits}"


def run(params: Params) -> None:
    index = params.device_tensor.get_device()
    stream = index, torch._C._cuda_getCurrentRawStream(index)
    if isinstance(params, ScheduleParams):
        lengths, cut, plan, num_splits = params
        results = plan.data_ptr(), num_splits.data_ptr()
        _extension.schedule((lengths.data_ptr(), len(lengths), *cut, *results), stream)
    else:
        _mla_decode(params, stream)


def _rows(tensor: Tensor) -> tuple[int, int, int, int] | None:
    """The pointer and outer strides of a 4-D tensor, if 16-byte accesses can reach its rows."""
    pointer = tensor.data_ptr()
    first, second, third, last = tensor.stride()
    if (first | second | third) & 7:
        sizes = tensor.shape  # the stride of an axis of size 1 means nothing
        first, second, third = (tensor.stride(i) * (sizes[i] > 1) for i in range(3))
    if last != 1 or pointer & 15 or (first | second | third) & 7:
        return None
    return pointer, first, second, third


def _reachable(tensor: Tensor, copies: list[Tensor]) -> tuple[int, int, int, int]:
    """`_rows` of a query or output, or of a contiguous copy that is added to `copies`."""
    rows = _rows(tensor)
    if rows is None:
        copies.append(tensor.clone(memory_format=torch.contiguous_format))
        return _reachable(copies[-1], copies)
    return rows


def _mla_decode(params: MlaDecodeParams, stream: tuple[int, int]) -> None:
    q, q_pe, (cache, _), table, lengths, scale, causal, cut, plan, split, out, lse = params[:12]
    b, s_q, h_q, _ = out.shape
    pages, page_size, h_kv, d = cache.shape
    group = h_q // h_kv

    query_copies: list[Tensor] = []
    staged_out: list[Tensor] = []
    nope = _reachable(q, query_copies)
    if d == _VALUE_WIDTH:
        rope = _ABSENT
    elif q_pe is None:
        rope = (nope[0] + 2 * _VALUE_WIDTH, nope[1], nope[2], nope[3])
    else:
        rope = _reachable(q_pe, query_copies)
    results = _reachable(out, staged_out), (lse.data_ptr(), h_q * s_q, 1, s_q)

    scratch = None
    if split and cut.parts > 1:
        scratch = lse.new_empty(_extension.scratch_bytes(s_q * group, h_kv, cut.parts) // 4)
    page_stride, token_stride, head_stride, _ = cache.stride()
    _extension.mla_decode(
        (
            (_DTYPES[q.dtype], s_q, h_kv, group, scale, nope, rope, *results),
            (
                cache.data_ptr(),
                pages,
                page_size,
                2 * page_stride,
                2 * token_stride,
                2 * head_stride,
            ),
            (table.data_ptr(), table.shape[1], *table.stride()),
            lengths.data_ptr(),
            causal,
            (b, *cut, split, 0 if plan is None else plan.data_ptr()),
            0 if scratch is None else scratch.data_ptr(),
        ),
        stream,
    )
    if staged_out:
        out.copy_(staged_out[0])
