"""Dispatch: the first backend that can run a call gets it."""

import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import repeat
from typing import Any, Protocol, cast

from torch import Tensor

from .. import invariance, timeline
from ..formats import Cache, Pages
from ..params import HelperParams, MlaDecodeParams, Params, ScheduleParams
from .validate import check_device_data

NAMES = ("native", "triton", "reference")

# Takes the tensors of a dense decode call, and returns (out, lse) or None (see repeats.py).
Repeat = Callable[..., tuple[Tensor, Tensor] | None]


class Backend(Protocol):
    """What each module named in NAMES offers."""

    def why_not(self, params: Params) -> str | None:
        """One sentence on why it cannot run this call, or None if it can."""

    def describe(self, params: Params) -> str:
        """The kernel and the splits that it would use."""

    def run(self, params: Params) -> None:
        """Writes the results."""


_forced: ContextVar[str | None] = ContextVar("flash_mla_rocm_backend", default=None)
_logged: set[str] = set()

# Asking os.environ for a missing name costs a microsecond; asking the dict behind it does not.
_ENVIRONMENT: Mapping[Any, Any] = getattr(os.environ, "_data", os.environ)
_SETTINGS = tuple(
    name if _ENVIRONMENT is os.environ else os.fsencode(name)
    for name in ("FLASH_MLA_ROCM_BACKEND", "FLASH_MLA_ROCM_CHECK", "FLASH_MLA_ROCM_LOG")
)


@cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


def _known(source: str, name: str) -> str:
    if name not in NAMES:
        raise ValueError(f"{source} must be one of {', '.join(NAMES)}, got {name!r}")
    return name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs the calls inside the block on `"native"`, `"triton"` or `"reference"`.

    A call which that backend cannot run raises a ValueError that says why. Cache writers, merges
    and `topk_to_slots` have no native kernels, and under `"native"` run where they otherwise would.
    """
    token = _forced.set(_known("name", name))
    try:
        yield
    finally:
        _forced.reset(token)


def choose(params: Params) -> str:
    """The name of the backend that gets this call."""
    forced = _forced.get() or os.environ.get("FLASH_MLA_ROCM_BACKEND")
    helper = isinstance(params, HelperParams)
    if forced and not (helper and forced == "native"):
        reason = load(_known("FLASH_MLA_ROCM_BACKEND", forced)).why_not(params)
        if reason:
            raise ValueError(f"the {forced} backend cannot run this call: {reason}")
        return forced
    if not params.device_tensor.is_cuda:
        return "reference"
    if not helper and not load("native").why_not(params):
        return "native"
    reason = load("triton").why_not(params)
    if not reason:
        return "triton"
    warnings.warn(f"flash_mla_rocm is using its slow reference backend: {reason}", stacklevel=2)
    return "reference"


def overridden() -> bool:
    """Whether anything asks for more than the automatic choice of backend."""
    return (
        _forced.get() not in (None, "native")
        or timeline.recording.get() is not None
        or not _ENVIRONMENT.keys().isdisjoint(_SETTINGS)
    )


def prepare(params: MlaDecodeParams) -> Repeat | None:
    """A quicker way to run calls that differ from this one only in their addresses, if any."""
    native = cast(Any, load("native"))
    return None if native.why_not(params) else cast(Repeat | None, native.prepare(params))


def run(params: Params) -> None:
    name = choose(params)
    # A slot outside the cache is skipped on every backend, unless checks are asked for.
    checks_anyway = name == "reference" and not isinstance(params, HelperParams)
    if checks_anyway or os.environ.get("FLASH_MLA_ROCM_CHECK") == "1":
        check_device_data(params)
    if os.environ.get("FLASH_MLA_ROCM_LOG") == "1":
        _log(name, params)
    if name == "reference" or getattr(params, "cutting", None) is None:
        _launch(name, params)
    else:
        for some in invariance.launches(cast(invariance.CutParams, params)):
            _launch(name, some)


def _launch(name: str, params: Params) -> None:
    buffer = timeline.recording.get()
    if buffer is not None and not isinstance(params, HelperParams | ScheduleParams):
        timeline.begin(buffer, name, params.device_tensor.device)
    load(name).run(params)


def _shapes(field: str, value: Any) -> Iterator[str]:
    """The tensors in a field, however deep."""
    if isinstance(value, Tensor):
        yield f"{field} {list(value.shape)}"
    elif isinstance(value, Cache | Pages):
        yield f"{field} {list(value.data.shape)} {value.format.name}"
    elif isinstance(value, tuple):
        for inner, item in zip(getattr(value, "_fields", repeat(field)), value, strict=False):
            yield from _shapes(inner, item)


def _log(name: str, params: Params) -> None:
    shapes = ", ".join(_shapes("", params))
    line = f"flash_mla_rocm: {name}: {load(name).describe(params)} ({shapes})"
    if line not in _logged:
        _logged.add(line)
        print(line, file=sys.stderr)
