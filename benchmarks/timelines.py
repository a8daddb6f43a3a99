"""Saves the timeline of a case, and says how much of it the SMs spent idle."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch

import flash_mla_rocm
from flash_mla_rocm.device import hardware
from flash_mla_rocm.timeline import WorkItem

from .workload import Case

_LEAST_WORDS = 2**17
_WORDS_A_REQUEST = 64


def summary(items: Sequence[WorkItem], processors: int) -> str:
    ends: dict[int, int] = {}
    for item in items:
        ends[item.sm] = max(item.end_ns, ends.get(item.sm, 0))
    first, last = min(ends.values()), max(ends.values())
    busy = sum(item.end_ns - item.start_ns for item in items) / (processors * last)
    return (
        f"{len(items)} items on {len(ends)} of {processors} SMs, which finish after "
        f"{first / 1e3:.1f} to {last / 1e3:.1f} us; {1 - busy:.0%} idle"
    )


def save(case: Case, device: torch.device, folder: Path) -> str:
    """Writes a file named for the case, and returns a line about it."""
    words = max(_LEAST_WORDS, _WORDS_A_REQUEST * case.batch)
    buffer = torch.empty(words, dtype=torch.int64, device=device)
    calls = case.build(device).ours()
    with flash_mla_rocm.record_timeline(buffer):
        for call in calls:  # the last layer's stays, with the GPU awake and L2 cold
            call()
    name = re.sub(r"[^\w~]+", "-", str(case))
    flash_mla_rocm.save_timeline(buffer, folder / f"{name}.json")
    return f"{case}: {summary(flash_mla_rocm.read_timeline(buffer), hardware(device).processors)}"
