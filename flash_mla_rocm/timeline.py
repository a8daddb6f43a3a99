"""When each work item of a native Hopper kernel ran, and on which SM."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import checks
from .device import hardware

_MARK_WORDS = 2  # a `TimeMark` of csrc/params.h

recording: ContextVar[Tensor | None] = ContextVar("flash_mla_rocm_timeline", default=None)


class WorkItem(NamedTuple):
    """The tiles of one request that one block takes, for some of its heads."""

    sm: int
    block: int
    start_ns: int  # since the first block began
    end_ns: int
    query: int  # the request's first query token, counted through the batch
    tiles: int


def checked(name: str, buffer: object, device: torch.device | None = None) -> Tensor:
    words = checks.tensor(name, buffer, ("words",), (torch.int64, torch.uint64), device)
    if len(words) < _MARK_WORDS or not words.is_contiguous():
        raise ValueError(f"{name} must be contiguous and have at least {_MARK_WORDS} words")
    return words


@contextmanager
def record_timeline(buffer: Tensor) -> Iterator[None]:
    """Has each attention call inside the block replace the timeline in `buffer`.

    A call that would not run on a native Hopper kernel raises a ValueError. Nothing synchronises.

    Args:
        buffer: int64 or uint64 `[words]`, on the calls' device. 2^17 words hold about 490 work
            items for each of 132 SMs.
    """
    token = recording.set(checked("buffer", buffer))
    try:
        yield
    finally:
        recording.reset(token)


def begin(buffer: Tensor, backend: str, device: torch.device) -> None:
    """Clears the buffer for a call, or refuses the call."""
    arch = hardware(device).arch
    if (backend, arch) != ("native", "sm90"):
        raise ValueError(
            "only the native kernels for sm90 record a timeline, "
            f"but this call would run on the {backend} backend on {arch}"
        )
    checked("the timeline's buffer", buffer, device).view(torch.int64).zero_()


def struct() -> tuple[int, int] | None:
    """The `Timeline` of csrc/params.h."""
    buffer = recording.get()
    return None if buffer is None else (buffer.data_ptr(), len(buffer) // _MARK_WORDS)


def read_timeline(buffer: Tensor) -> list[WorkItem]:
    """The work items of the call last recorded, block by block. It synchronises.

    Raises:
        ValueError: the buffer holds no timeline, or was too small for it.
    """
    words = checked("buffer", buffer).view(torch.int64)
    marks = words[: len(words) // _MARK_WORDS * _MARK_WORDS].cpu().view(-1, _MARK_WORDS)
    times, values = marks[:, 0], marks.view(torch.int32)[:, 2:]
    blocks = int(values[0, 1])
    if blocks <= 0:
        raise ValueError("buffer holds no timeline: no kernel has recorded in it")
    if times[-blocks:].any():  # some block had no room for one more mark
        raise ValueError(
            f"buffer is full, so work items may be missing: give it more than {len(words)} words"
        )
    used = int(times.nonzero().max()) + 1
    ends, numbers = times[:used].tolist(), values[:used].tolist()
    origin = min(ends[:blocks])
    return [
        WorkItem(numbers[block][0], block, ends[n - blocks] - origin, ends[n] - origin, *numbers[n])
        for block in range(blocks)
        for n in range(block + blocks, used, blocks)
        if ends[n]
    ]


def save_timeline(buffer: Tensor, path: str | os.PathLike[str]) -> None:
    """Writes what `read_timeline` finds as a Chrome trace, with a track for each SM."""
    items = read_timeline(buffer)
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 0, "tid": sm, "name": "thread_name", "args": {"name": f"SM {sm:03}"}}
        for sm in sorted({item.sm for item in items})
    ]
    events += [
        {
            "ph": "X",
            "pid": 0,
            "tid": item.sm,
            "name": f"query {item.query}",
            "ts": item.start_ns / 1e3,
            "dur": (item.end_ns - item.start_ns) / 1e3,
            "args": {"block": item.block, "tiles": item.tiles},
        }
        for item in items
    ]
    draft = Path(f"{os.fspath(path)}.part")
    try:
        draft.write_text(json.dumps({"displayTimeUnit": "ns", "traceEvents": events}) + "\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
