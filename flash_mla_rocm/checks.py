"""Checks of what the host can see of an argument. Each error names the argument."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import limits

HALF_DTYPES = (torch.bfloat16, torch.float16)
SOURCE_DTYPES = (*HALF_DTYPES, torch.float32)  # of tokens to store in a cache
INDEX_DTYPES = (torch.int32, torch.int64)
INT32_MAX = 2**31 - 1

_FLOAT_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)


def tensor(
    name: str,
    value: object,
    axes: Sequence[str],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
) -> Tensor:
    """Returns `value` if it is a tensor with these axes, one of these dtypes and this device."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor [{', '.join(axes)}], got {type(value).__name__}")
    if value.ndim != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {list(value.shape)}")
    if value.dtype not in dtypes:
        expected = " or ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{name} must have dtype {expected}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {value.device}")
    return value


def query(name: str, value: object, axes: Sequence[str], dtypes: Sequence[torch.dtype]) -> Tensor:
    q = tensor(name, value, axes, dtypes)
    no_gradient(name, q)
    limits.check_queries(name, q)
    return q


def shape(name: str, value: Tensor, expected: tuple[int, ...]) -> None:
    if value.shape != expected:
        raise ValueError(f"{name} must have shape {list(expected)}, got {list(value.shape)}")


def indices(name: str, value: object, axes: Sequence[str], device: torch.device | None) -> Tensor:
    """An int32 form of a table, length or index tensor. What was out of range stays so."""
    checked = tensor(name, value, axes, INDEX_DTYPES, device)
    if checked.dtype is torch.int32:
        return checked
    return checked.clamp(-INT32_MAX, INT32_MAX).to(torch.int32)


def lengths(name: str, value: object, axis: str, count: int, device: torch.device | None) -> Tensor:
    """A contiguous int32 form of `count` lengths or offsets."""
    checked = indices(name, value, (axis,), device)
    if checked.numel() != count:
        shape(name, checked, (count,))
    return checked.contiguous()


def offsets(name: str, value: object, device: torch.device | None) -> Tensor:
    """A contiguous int32 form of where each request starts, and the last one ends."""
    starts = indices(name, value, ("b + 1",), device)
    if not len(starts):
        raise ValueError(f"{name} must have b + 1 entries, got none")
    limits.REQUESTS.check(name, starts.shape[0] - 1)
    return starts.contiguous()


def table(name: str, value: object, b: int, page_size: int, device: torch.device) -> Tensor:
    """An int32 form of a row of page ids for each of `b` requests."""
    ids = indices(name, value, ("b", "max_pages"), device)
    rows, columns = ids.shape
    if rows != b:
        raise ValueError(f"{name} must have b = {b} rows, got {rows}")
    limits.LENGTH.check(name, columns * page_size)
    return ids


def num_splits(value: object, b: int, device: torch.device) -> None:
    if value is not None:
        entries = tensor("num_splits", value, ("b + 1",), (torch.int32,), device).numel()
        if entries <= b:
            raise ValueError(f"num_splits must have b + 1 = {b + 1} entries, got {entries}")


def slot_mapping(value: object, source_name: str, source: Tensor) -> Tensor:
    """A contiguous form of the slots for some leading rows of `source`."""
    slots = tensor("slot_mapping", value, ("tokens",), INDEX_DTYPES, source.device)
    if len(slots) > len(source):
        raise ValueError(
            f"slot_mapping must have at most {source_name}'s {len(source)} rows, got {len(slots)}"
        )
    return slots.contiguous()


def per_head(name: str, value: object, heads: int, device: torch.device) -> Tensor | None:
    """A contiguous float32 form of a sink or a slope for each head. It may be a Parameter."""
    if value is None:
        return None
    checked = tensor(name, value, ("h_q",), _FLOAT_DTYPES, device)
    shape(name, checked, (heads,))
    return _float32(checked)


def scale(name: str, value: object, count: int, device: torch.device) -> Tensor | None:
    """A contiguous float32 form, `[1]` or `[count]`, of a number or of a tensor of scales."""
    if value is None:
        return None
    if not isinstance(value, Tensor):
        return torch.full((1,), finite_float(name, value), dtype=torch.float32, device=device)
    if value.ndim != 1 and value.numel() == 1:
        value = value.view(1)
    checked = tensor(name, value, ("1" if count == 1 else f"1 or {count}",), _FLOAT_DTYPES, device)
    if checked.shape[0] not in (1, count):
        expected = "[1]" if count == 1 else f"[1] or [{count}]"
        raise ValueError(f"{name} must have shape {expected}, got {list(checked.shape)}")
    return _float32(checked)


def divisor(name: str, value: object) -> None:
    if not isinstance(value, Tensor) and value == 0:
        raise ValueError(f"{name} must not be 0, since values are divided by it")


def _float32(value: Tensor) -> Tensor:
    return (value.detach() if value.requires_grad else value).float().contiguous()


def absent(reason: str, **arguments: object) -> None:
    """Refuses arguments that would otherwise be ignored."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} {reason}")


def integer(name: str, value: Any) -> int:
    if isinstance(value, Tensor) and not value.is_cpu:  # reading it would synchronise
        raise TypeError(f"{name} must be an integer on the host, got a tensor on {value.device}")
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}") from None


def positive_int(name: str, value: Any) -> int:
    number = value if type(value) is int else integer(name, value)
    if number < 1:
        raise ValueError(f"{name} must be at least 1, got {number}")
    return number


def finite_float(name: str, value: Any) -> float:
    if type(value) is not float:
        # Reading a tensor on a GPU would synchronise.
        unreadable = isinstance(value, Tensor) and not value.is_cpu
        several = math.prod(getattr(value, "shape", ())) != 1
        if unreadable or several or not hasattr(value, "__float__"):
            raise TypeError(f"{name} must be a number on the host, got {type(value).__name__}")
        value = float(value)
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def softmax_scale(name: str, value: object, d: int) -> float:
    return d**-0.5 if value is None else finite_float(name, value)


def soft_cap(name: str, value: object) -> float:
    cap = finite_float(name, value)
    if cap < 0:
        raise ValueError(f"{name} must be positive, or 0 for none, got {cap}")
    return cap


def flag(name: str, value: object) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def no_gradient(name: str, value: Tensor) -> None:
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, but there is no backward pass: "
            "call under torch.no_grad() or torch.inference_mode()"
        )


def output(
    name: str, value: object, axes: Sequence[str], expected: tuple[int, ...], q: Tensor
) -> Tensor:
    """The caller's result tensor, checked, or a new one: of q's dtype, or bfloat16 for FP8."""
    half = q.dtype in HALF_DTYPES
    if value is None:
        return q.new_empty(expected) if half else q.new_empty(expected, dtype=torch.bfloat16)
    return result(name, value, axes, expected, (q.dtype,) if half else HALF_DTYPES, q.device)


def result(
    name: str,
    value: object,
    axes: Sequence[str],
    expected: tuple[int, ...],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
) -> Tensor:
    """Returns `value` if a kernel can write a result of this shape to it."""
    checked = tensor(name, value, axes, dtypes, device)
    shape(name, checked, expected)
    no_gradient(name, checked)
    no_overlap(name, checked)
    return checked


def no_overlap(name: str, value: Tensor) -> None:
    """Refuses a result in which two elements may have one address."""
    if value.is_contiguous():
        return
    span = 1
    for stride, size in sorted(zip(value.stride(), value.shape, strict=True)):
        if size > 1 and stride < span:
            raise ValueError(f"{name} must not overlap itself, got strides {list(value.stride())}")
        span += stride * (size - 1)


def apart(name: str, result: Tensor, **inputs: Tensor | None) -> None:
    """Refuses a result that starts where an input does: blocks would read what others wrote."""
    start = result.data_ptr()
    for input_name, source in inputs.items():
        if source is not None and source.data_ptr() == start and result.numel() and source.numel():
            raise ValueError(f"{name} must not share memory with {input_name}")
