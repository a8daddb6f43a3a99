"""Dense decode in graphs, on streams and on other devices: no synchronisation, no shared state."""

import statistics

import pytest
import torch

from flash_mla_rocm import get_mla_metadata

from .accuracy import assert_means, assert_same_bits
from .cases import each, each_loop, int32, make_case, narrow_and_wide, random_lengths
from .execution import Captured, assert_repeatable, each_planning, planner, synchronising_forbidden

UNEVEN = [5000, *random_lengths(60, 700)]
STALE_PLAN_SLOWDOWN = 1.3


@each_planning
@narrow_and_wide
def test_a_graph_follows_changed_inputs(gpu_backend, h_q, planning):
    case = make_case(gpu_backend.device, [4000] * 8, h_q=h_q // 2, s_q=2, causal=True)
    case.lengths.fill_(64)
    graph = Captured(case, planner(case, planning))
    for lengths in ([64] * 8, [65, 4000, 0, 1, 700, 64, 3999, 2], [0] * 8, [4000] * 8):
        case.lengths.copy_(int32(lengths, "cpu"))
        case.table.copy_(case.table.roll(1, 0))
        case.q.neg_()
        case.check(graph.replay())


@each_planning
def test_a_graph_captured_at_length_one(gpu_backend, planning):
    case = make_case(gpu_backend.device, [65, 100_000]).averaging(lambda t: t >= 64)
    case = case.but(lengths=torch.ones_like(case.lengths).long(), table=case.table.long())
    graph = Captured(case, planner(case, planning))
    case.lengths.copy_(int32([65, 100_000], "cpu"))
    assert_means(graph.replay(), [1 / 65, 1 - 64 / 100_000], [65, 100_000])


@pytest.mark.timing
@narrow_and_wide
@pytest.mark.parametrize("planning", ["outside", "inside"])
@pytest.mark.parametrize(
    "lengths", [[100_000], [100_000, *random_lengths(127, 2000)]], ids=["alone", "skewed"]
)
def test_a_stale_plan_is_nearly_as_fast_as_a_fresh_one(gpu_backend, lengths, planning, h_q):
    case = make_case(gpu_backend.device, lengths, h_q=h_q)
    fresh = Captured(case, planner(case, planning), calls=10)
    early = case.with_lengths([1] * len(lengths))
    stale = Captured(early, planner(early, planning), calls=10)
    early.lengths.copy_(case.lengths)
    case.check(stale.replay())
    ratio = statistics.median(stale.milliseconds() / fresh.milliseconds() for _ in range(15))
    assert ratio <= STALE_PLAN_SLOWDOWN


@narrow_and_wide
def test_nothing_synchronises(gpu_backend, h_q):
    case = make_case(gpu_backend.device, UNEVEN, h_q=h_q)
    int64 = case.but(table=case.table.long(), lengths=case.lengths.long())
    expected = case.call()  # compiles
    with synchronising_forbidden():
        results = [case.call(), case.call(get_mla_metadata()), int64.call()]
    for result in results:
        assert_same_bits(result, expected)


@each_loop
@each("page_size", [64, 61])
def test_the_same_call_gives_the_same_bits(gpu_backend, page_size, h_q):
    case = make_case(gpu_backend.device, UNEVEN, h_q=h_q, page_size=page_size)
    assert_repeatable(case, 200)


@narrow_and_wide
def test_a_call_sees_what_the_one_before_it_wrote(gpu_backend, h_q):
    """Calls may overlap on the device. In this chain each result is the next query."""
    case = make_case(gpu_backend.device, UNEVEN, h_q=h_q, d=512)
    plan = case.plan()

    def chain(between):
        q = case.q
        for _ in range(8):
            q, lse = case.but(q=q).call(plan)
            between()
        return q, lse

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    graph.replay()
    assert_same_bits(result, expected)


def test_a_graph_survives_a_larger_eager_call(gpu_backend):
    small = make_case(gpu_backend.device, [3000, 70])
    large = make_case(gpu_backend.device, UNEVEN, h_q=128, seed=1)
    expected = small.decode()
    graph = Captured(small, small.plan)
    assert_same_bits(graph.replay(), expected)
    eager = large.decode()
    assert_same_bits(graph.replay(), expected)
    large.check(eager)


@pytest.mark.parametrize("heads", [(16, 16), (128, 128), (16, 128)], ids=str)
def test_two_streams_at_once(gpu_backend, heads):
    cases = [make_case(gpu_backend.device, UNEVEN, h_q=h_q, seed=i) for i, h_q in enumerate(heads)]
    alone = [case.decode() for case in cases]
    streams = [torch.cuda.Stream() for _ in cases]
    torch.cuda.synchronize()
    results = []
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)  # cycles; calls queue up behind it, then run together
    for _ in range(10):
        for case, stream, expected in zip(cases, streams, alone, strict=True):
            with torch.cuda.stream(stream):
                results.append((case.call(), expected))
    torch.cuda.synchronize()
    for result, expected in results:
        assert_same_bits(result, expected)


def test_a_call_runs_on_the_current_stream(gpu_backend):
    case = make_case(gpu_backend.device, UNEVEN)
    expected = case.decode()
    late = case.but(q=torch.full_like(case.q, torch.nan))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        late.q.copy_(case.q)
        result = late.call()
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


@narrow_and_wide
def test_tensors_on_a_device_that_is_not_current(gpu_backend, h_q):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        for index in (0, 1):
            case = make_case(torch.device("cuda", index), UNEVEN, h_q=h_q)
            case.check()
            assert torch.cuda.current_device() == 0
        with pytest.raises(ValueError, match="k_cache"):
            case.decode(k_cache=case.cache.to("cuda:0"))
