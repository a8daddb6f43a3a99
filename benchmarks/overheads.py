"""What a decode step costs apart from its kernels' time: planning, host time and scratch."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import flash_mla_rocm

from . import cases, timing
from .dense import DenseWorkload
from .measure import surviving
from .peers import FLASH_MLA, Peers
from .results import OURS, Overhead
from .sparse import SparseWorkload

PLANNED_BATCHES = (128, 8192)
SCRATCH_SHAPES = (
    "h 16, b 1, len 131072",
    "h 128, b 128, len ~4096",
    "h 128, s_q 16, b 1, len 8192",
    "h 128, b 4096, len 64",
    # 32,768 query tokens, as SGLang and then vLLM arrange them.
    "h 64, s_q 1, b 32768, top-k 128, len 64",
    "h 64, s_q 32768, b 1, top-k 2048",
)
_PLANS_IN_A_GRAPH = 16
# A launch queue holds about 1,000 kernels, and a full one makes the host wait for the GPU.
_CALLS_IN_A_BURST = 32
_HOST_ROUNDS = 31


def measure(device: torch.device, peers: Peers) -> Iterator[Overhead]:
    libraries = {OURS: flash_mla_rocm}
    if FLASH_MLA in peers.libraries:
        libraries[FLASH_MLA] = peers.libraries[FLASH_MLA]

    def run(what: str, unit: str, shape: str, method: Callable[..., None]) -> Overhead:
        result = Overhead(what, unit)
        with surviving(OURS, result.left_out):
            method(cases.parse(shape).build(device, layers=1), libraries, result)
        return result

    for batch in PLANNED_BATCHES:
        yield run(f"planning, b {batch}", "us", f"h 16, b {batch}, len ~128", _planning)
    yield run("host time of an eager decode call", "us", "h 16, b 8, len ~512", _host_time)
    for shape in SCRATCH_SHAPES:
        yield run(f"scratch, {shape}", "MiB", shape, _scratch)


def _planning(work: DenseWorkload, libraries: dict[str, Any], result: Overhead) -> None:
    """FlashMLA plans inside a decode call, so its time is what a fresh plan adds to that call.

    The requests are short to keep that call from drowning the difference.
    """
    cache = work.caches[0]

    def decode(library: Any, plan: tuple[Any, Any] | None) -> Tensor:
        return work.decode(library, plan or work.plan(library), cache)[0]

    graphs = {}
    with surviving(OURS, result.left_out):
        graphs[OURS] = timing.capture([lambda: work.plan(flash_mla_rocm)[0]] * _PLANS_IN_A_GRAPH)
    if peer := libraries.get(FLASH_MLA):
        with surviving(FLASH_MLA, result.left_out):
            graphs["ready"] = timing.capture([partial(decode, peer, work.planned(peer))] * 4)
            graphs["fresh"] = timing.capture([partial(decode, peer, None)] * 4)
    us = timing.time_captured(graphs) if graphs else {}
    if OURS in us:
        result.values[OURS] = us[OURS]
    if "fresh" in us:
        result.values[FLASH_MLA] = us["fresh"] - us["ready"]


def _ready_calls(
    work: DenseWorkload | SparseWorkload, libraries: dict[str, Any], result: Overhead
) -> dict[str, Callable[[], object]]:
    calls: dict[str, Callable[[], object]] = {}
    for name, library in libraries.items():
        with surviving(name, result.left_out):
            calls[name] = work.ready(library)
    return calls


def _host_time(work: DenseWorkload, libraries: dict[str, Any], result: Overhead) -> None:
    """Where FlashMLA comes from vLLM's library, its time lacks its own Python wrapper's checks."""
    calls = _ready_calls(work, libraries, result)
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_HOST_ROUNDS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_CALLS_IN_A_BURST):
                call()
            seconds[name].append(time.perf_counter() - start)
    for name, bursts in seconds.items():
        result.values[name] = statistics.median(bursts) / _CALLS_IN_A_BURST * 1e6


def _scratch(
    work: DenseWorkload | SparseWorkload, libraries: dict[str, Any], result: Overhead
) -> None:
    """The peak during a call, less what is left after it: the inputs and the results."""
    for name, call in _ready_calls(work, libraries, result).items():
        torch.cuda.reset_peak_memory_stats()
        outputs = call()
        stats = torch.cuda.memory_stats()
        del outputs
        scratch = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
        result.values[name] = scratch / 2**20
