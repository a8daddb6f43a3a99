"""GPU time of CUDA graphs that take turns, so that all meet the same clocks and temperature."""

import gc
import statistics
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .workload import Calls

BURST_MS = 10.0
BRIEF_BURST_MS = 2.0  # for a look at many shapes
ROUNDS = 7


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    calls: Calls  # held because the graph reads the tensors that they hold
    output: Tensor  # of the last call; every replay writes it again


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture(calls: Calls) -> Captured:
    """One graph that makes the calls in order."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # a graph's own pool cannot take over cached memory
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        calls[0]()  # compiles and loads kernels, and gives cuBLAS a workspace for this stream
        torch.cuda.synchronize()
        gc.disable()  # collecting an old graph would spoil this capture
        try:
            graph.capture_begin()
            for call in calls[:-1]:
                call()
            output = calls[-1]()
        finally:
            gc.enable()
            graph.capture_end()
    graph.replay()  # the first replay also uploads the graph
    return Captured(graph, calls, output)


def time_captured(
    contenders: Mapping[str, Captured], rounds: int = ROUNDS, burst_ms: float = BURST_MS
) -> dict[str, float]:
    """The median over the rounds of each contender's microseconds for one call."""
    once = _take_turns(contenders, dict.fromkeys(contenders, 1), 1)
    replays = {name: max(round(burst_ms / max(ms[0], 1e-2)), 1) for name, ms in once.items()}
    bursts = _take_turns(contenders, replays, rounds)
    return {
        name: statistics.median(ms) * 1e3 / (replays[name] * len(contenders[name].calls))
        for name, ms in bursts.items()
    }


def time_in_turns(
    contenders: Mapping[str, Calls], rounds: int = ROUNDS, burst_ms: float = BURST_MS
) -> dict[str, float]:
    """Captures each contender's calls, one for each layer; returns microseconds for one call."""
    captured = {name: capture(calls) for name, calls in contenders.items()}
    return time_captured(captured, rounds, burst_ms)


def _take_turns(
    contenders: Mapping[str, Captured], replays: Mapping[str, int], rounds: int
) -> dict[str, list[float]]:
    """The milliseconds of every burst. The host runs ahead, so the GPU never waits between them."""
    turns = list(contenders) * rounds
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(turns) + 1)]
    contenders[turns[-1]].graph.replay()  # keeps the GPU busy while the first burst is launched
    marks[0].record()
    for name, end in zip(turns, marks[1:], strict=True):
        for _ in range(replays[name]):
            contenders[name].graph.replay()
        end.record()
    torch.cuda.synchronize()
    bursts: dict[str, list[float]] = {name: [] for name in contenders}
    for name, start, end in zip(turns, marks[:-1], marks[1:], strict=True):
        bursts[name].append(start.elapsed_time(end))
    return bursts
