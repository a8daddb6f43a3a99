"""Runs one case: times every contender, and keeps the times of those whose answer is right."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from . import timing
from .peers import FLASH_MLA, PLAIN, Peers
from .results import OURS, CaseResult, Ceilings
from .workload import Calls, Case, Rival, Unsupported, Workload


@contextmanager
def surviving(name: str, failures: dict[str, str]) -> Iterator[None]:
    """Records an exception as `failures[name]` and carries on."""
    try:
        yield
    except Exception as error:
        kind = "" if isinstance(error, Unsupported) else f"{type(error).__name__}: "
        failures[name] = kind + str(error).strip().partition("\n")[0]
        error.__traceback__ = None  # its frames hold the case's tensors, in a cycle
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # raises after an illegal access, which no process survives


def relative_error(value: Tensor, expected: Tensor) -> float:
    """The relative L2 error; infinite if there is a NaN."""
    error = float((value.double() - expected).norm() / expected.double().norm())
    return math.inf if math.isnan(error) else error


def distance(one: Tensor, other: Tensor) -> float:
    """The relative L2 distance in the worst request: over all, short requests would hide it."""
    one, other = one.flatten(1).float(), other.flatten(1).float()
    worst = float(((one - other).norm(dim=1) / other.norm(dim=1)).max())
    return math.inf if math.isnan(worst) else worst


def measure(
    group: str,
    case: Case,
    device: torch.device,
    peers: Peers,
    ceilings: Ceilings,
    with_plain: bool = False,
    burst_ms: float = timing.BURST_MS,
) -> CaseResult:
    """Plain PyTorch takes part if `with_plain`, or if no other peer can run the case."""
    cost = case.cost()
    sizes = case.batch, case.lengths.mean, cost.bytes, cost.operations
    result = CaseResult(group, str(case), *sizes, ceilings.floor_us(cost))
    with surviving(OURS, result.left_out):
        _race(case.build(device), peers, with_plain, burst_ms, result)
    result.fault = result.left_out.pop(OURS, result.fault)
    return result


def _race(
    work: Workload, peers: Peers, with_plain: bool, burst_ms: float, result: CaseResult
) -> None:
    graphs: dict[str, timing.Captured] = {}

    def enter(name: str, prepare: Callable[[], Calls]) -> None:
        with surviving(name, result.left_out):
            graphs[name] = timing.capture(prepare())

    rivals = work.rivals(peers)
    for rival in rivals:
        enter(rival.name, rival.prepare)
    if with_plain or not graphs:
        rivals.append(Rival(PLAIN, "", work.plain))
        enter(PLAIN, work.plain)
    enter(OURS, work.ours)
    if not graphs:
        return

    # What is judged is what the timed replays wrote.
    for graph in graphs.values():
        graph.output.fill_(torch.nan)
    us = timing.time_captured(graphs, burst_ms=burst_ms)
    believed = judge(work, {name: graph.output for name, graph in graphs.items()}, result)
    result.us = us[OURS] if OURS in believed else None
    for rival in rivals:
        if rival.name in believed:
            fastest = result.peer_us.get(rival.peer, math.inf)
            result.peer_us[rival.peer] = min(us[rival.name], fastest)


def judge(work: Workload, outputs: Mapping[str, Tensor], result: CaseResult) -> set[str]:
    """The contenders whose times may be believed. The errors and the reasons go into `result`.

    Float64 checks a few requests of each; a peer that passes then checks all of ours.
    """
    requests, exact = work.exact()
    believed = set()
    for name, output in outputs.items():
        error = relative_error(output[requests], exact)
        if error <= work.agreement:
            result.errors[name] = error
            believed.add(name)
        else:
            result.left_out[name] = f"wrong answer: {error:.1e} from float64"
    if OURS not in believed:
        return believed

    apart = {name: distance(outputs[OURS], outputs[name]) for name in sorted(believed - {OURS})}
    differing = [name for name in apart if apart[name] > work.agreement]
    if differing and len(differing) == len(apart):
        result.left_out[OURS] = f"disagrees with {differing[0]} by {apart[differing[0]]:.1e}"
        return believed - {OURS}
    for name in differing:
        result.left_out[name] = f"disagrees with us and another peer by {apart[name]:.1e}"
    bar = work.error_bar
    if work.flash_mla_error_ratio and FLASH_MLA in result.errors:
        bar = work.flash_mla_error_ratio * result.errors[FLASH_MLA]
    if result.errors[OURS] > bar:
        result.fault = f"error {result.errors[OURS]:.2e} is over the bar of {bar:.2e}"
    return believed - {*differing}
