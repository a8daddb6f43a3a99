"""How any kind of case must run: in a graph, unsynchronised, repeatably, in bounded memory."""

import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from flash_mla_rocm import get_mla_metadata, invariance

from .accuracy import assert_same_bits
from .poison import poison_free_blocks

SCRATCH_PER_PROCESSOR = 512 * 1024
HOPPER_PROCESSORS = 132  # so 66 MiB

each_planning = pytest.mark.parametrize("planning", ["outside", "inside", "object"])


class Captured:
    """A graph of `calls` decode calls. `plan` is called inside it, once."""

    def __init__(self, case, plan, calls=1):
        case.call(plan())  # compiles
        self.inputs = case, plan
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            made = plan()
            for _ in range(calls):
                self.result = case.call(made)

    def replay(self):
        for tensor in self.result:
            tensor.fill_(torch.nan)
        self.graph.replay()
        return self.result

    def milliseconds(self):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.graph.replay()  # keeps the GPU busy while the host queues the timed one
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)


def planner(case, planning):
    if planning == "outside":
        plan = case.plan()
        return lambda: plan
    return case.plan if planning == "inside" else get_mla_metadata


@contextmanager
def synchronising_forbidden():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def short_pieces():
    """A block in which batch-invariant calls cut even short requests."""
    cutting, shortest = invariance._cutting, 2 if torch.cuda.is_available() else 1
    return mock.patch.object(invariance, "_cutting", lambda _, __, *a: cutting(shortest, 2, *a))


def assert_repeatable(case, calls):
    first = case.decode()[:2]
    case.check(first)
    last_different = first
    for _ in range(calls):
        poison_free_blocks(case.q.device)
        result = case.call()
        differs = (result[0] != first[0]).any() | (result[1] != first[1]).any()
        # Chosen on the device: a host that waited would leave the GPU idle between calls.
        pairs = zip(result[:2], last_different, strict=True)
        last_different = [torch.where(differs, new, old) for new, old in pairs]
    assert_same_bits(last_different, first)


def assert_scratch_is_bounded(case):
    """Returns the result."""
    device, plan = case.q.device, case.plan()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    result = case.call(plan)
    peak = torch.cuda.memory_stats(device)["requested_bytes.all.peak"]
    scratch = peak - before - sum(tensor.nbytes for tensor in result)
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    assert scratch <= SCRATCH_PER_PROCESSOR * max(processors, HOPPER_PROCESSORS)
    return result
