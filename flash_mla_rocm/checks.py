"""Checks of what the host can see of an argument. Each error names the argument."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

HALF_DTYPES = (torch.bfloat16, torch.float16)
INT32_MAX = 2**31 - 1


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


def shape(name: str, value: Tensor, expected: tuple[int, ...]) -> None:
    if value.shape != expected:
        raise ValueError(f"{name} must have shape {list(expected)}, got {list(value.shape)}")


def indices(name: str, value: object, axes: Sequence[str], device: torch.device | None) -> Tensor:
    """An int32 form of a table, length or index tensor. What was out of range stays so."""
    checked = tensor(name, value, axes, (torch.int32, torch.int64), device)
    if checked.dtype is torch.int32:
        return checked
    return checked.clamp(-INT32_MAX, INT32_MAX).to(torch.int32)


def positive_int(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}") from None
    if number < 1:
        raise ValueError(f"{name} must be at least 1, got {number}")
    return number


def finite_float(name: str, value: Any) -> float:
    if type(value) is not float:
        # Reading a tensor on a GPU would synchronise.
        unreadable = isinstance(value, Tensor) and (not value.is_cpu or value.numel() != 1)
        if unreadable or not hasattr(value, "__float__"):
            raise TypeError(f"{name} must be a number on the host, got {type(value).__name__}")
        value = float(value)
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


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
    name: str, value: object, axes: Sequence[str], expected: tuple[int, ...], like: Tensor
) -> Tensor:
    """The caller's result tensor, checked; or a new one with the dtype and device of `like`."""
    if value is None:
        return like.new_empty(expected)
    checked = tensor(name, value, axes, (like.dtype,), like.device)
    shape(name, checked, expected)
    no_gradient(name, checked)
    if not checked.is_contiguous() and _overlaps_itself(checked):
        raise ValueError(f"{name} must not overlap itself, got strides {list(checked.stride())}")
    return checked


def _overlaps_itself(value: Tensor) -> bool:
    span = 1
    for stride, size in sorted(zip(value.stride(), value.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


def apart(name: str, result: Tensor, input_name: str, source: Tensor) -> None:
    """Refuses a result that starts where an input does: blocks would read what others wrote."""
    if result.data_ptr() == source.data_ptr() and result.numel() and source.numel():
        raise ValueError(f"{name} must not share memory with {input_name}")
