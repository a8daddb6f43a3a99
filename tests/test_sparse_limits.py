"""Sparse calls at scale, in graphs and with any plan."""

import pytest
import torch

from flash_mla_rocm import get_mla_metadata

from .accuracy import assert_same_bits
from .cases import each, each_loop, int32, make_case, narrow_and_wide, one_row_plan
from .execution import (
    Captured,
    assert_repeatable,
    assert_scratch_is_bounded,
    each_planning,
    planner,
    synchronising_forbidden,
)
from .sparse_cases import Decode, Prefill, Selection, each_call, each_format, make_sparse, seeded
from .storage import Stored


def full_case(device, call, h_q, **shape):
    """A call with every option, of a format for which other tests compile Triton's kernel."""
    name, d = ("v32", 576) if call is Decode else ("bf16", 512)
    shape = {"b": 20, "topk": 1000, "tokens": 2000} | shape
    return make_sparse(device, name, call=call, h_q=h_q, d=d, **shape).with_every_option()


@each_format()
def test_slots_past_32_bit_offsets(huge, kv_format):
    """Copies of a small cache lie across 2**31 bytes, 2**31 elements and 2**32 elements."""
    small = make_sparse(huge, kv_format).main.cache.data
    stride = small.stride(0)
    firsts = [elements // stride - len(small) // 2 for elements in (2**30, 2**31, 2**32)]
    pool = small.new_empty(firsts[-1] + len(small), stride)
    pool.view(torch.int64).fill_(-1)
    data = pool[:, : small[0].numel()].view(-1, *small.shape[1:])
    for first in firsts:
        data[first : first + len(small)] = small
    for call in (Decode, Prefill):
        for h_q in (16, 128):
            case = make_sparse(huge, kv_format, call=call, h_q=h_q)
            indices = case.main.indices + 64 * int32(firsts, huge)[:, None, None]
            case.check(case.but(main=Selection(Stored(data, kv_format), indices)).decode())


def check_some_query_tokens(case, result):
    """The first, the last and some between, whichever of the first two axes holds them."""
    b, s_q = case.q.shape[:2]
    some = torch.linspace(0, b * s_q - 1, 600, device=case.q.device).long()
    q, indices, out = (x.flatten(0, 1)[some, None] for x in (case.q, case.main.indices, result[0]))
    lse = result[1].transpose(1, 2).flatten(0, 1)[some, :, None]
    case.but(q=q, main=case.main.but(indices=indices)).check((out, lse))
    assert not result[0][..., ::64].isnan().any()
    assert result[1].isfinite().all()


@pytest.mark.parametrize(
    ("call", "b", "s_q"),
    [(Decode, 1, 32_768), (Decode, 32_768, 1), (Prefill, 32_768, 1), (Decode, 1, 65_600)],
    ids=["query_tokens", "requests", "prefill", "past_32_bits"],
)
def test_scratch_does_not_grow_with_the_queries(huge, call, b, s_q):
    case = make_sparse(huge, "v32", call=call, b=b, s_q=s_q, h_q=64, topk=128)
    check_some_query_tokens(case, assert_scratch_is_bounded(case))


@each_call
@each("b", [12_000, 65_536])
def test_many_query_tokens(gpu_backend, b, call):
    case = make_sparse(gpu_backend.device, "v32", call=call, b=b, h_q=2, topk=6)
    case.with_each(Selection.with_holes).check()


@each_call
@each_format()
def test_the_cache_is_not_converted(gpu_backend, kv_format, call):
    case = make_sparse(gpu_backend.device, kv_format, call=call, topk=2048, tokens=100_000)
    assert_scratch_is_bounded(case)


PLANS = {
    "tensors": Decode.plan,
    "other_topk": lambda case: get_mla_metadata(case.main.lengths, 32, 1, 16, True, 4096),
    "dense": lambda case: get_mla_metadata(case.main.lengths, 16, 1),
    "zeros": lambda case: tuple(tensor.zero_() for tensor in case.plan()),
    "small_integers": lambda case: tuple(
        torch.randint(-1, 5, t.shape, generator=seeded()).to(t) for t in case.plan()
    ),
    "one_row": one_row_plan,
}


@pytest.mark.parametrize("make_plan", PLANS.values(), ids=PLANS)
def test_any_plan_gives_the_right_answer(backend, make_plan):
    case = full_case(backend.device, Decode, 16, b=2, s_q=2, topk=200, tokens=300)
    case.check(case.decode(make_plan(case)))


def test_one_object_serves_other_lengths_and_dense_calls(backend):
    plan = get_mla_metadata()
    case = full_case(backend.device, Decode, 16, b=2, topk=300, tokens=300)
    short = case.with_each(lambda selection: selection.with_lengths([1, 0]))
    for step in (short, case, make_case(backend.device, [130, 7])):
        step.check(step.decode(plan))


@narrow_and_wide
def test_a_one_row_plan_gives_the_same_bits_in_any_batch(gpu_backend, h_q):
    batch = full_case(gpu_backend.device, Decode, h_q, b=256)
    together = batch.decode(one_row_plan(batch))
    for place in (0, 100, 255):
        index = slice(place, place + 1)
        alone = batch.requests(index)
        assert_same_bits(alone.decode(one_row_plan(alone)), [part[index] for part in together])


def assert_a_graph_follows(case, planning):
    """It is captured while every list is empty."""
    lengths = [selection.lengths.clone() for selection in case.selections]
    for selection in case.selections:
        selection.lengths.zero_()
    graph = Captured(case, planner(case, planning))
    for step, divisor in enumerate((1, 9, 1), start=1):
        for selection, full in zip(case.selections, lengths, strict=True):
            selection.lengths.copy_(full.roll(step) // divisor)
            selection.indices.copy_(selection.indices.roll(1, 0))
        case.q.neg_()
        case.sink.sub_(1)
        case.check(graph.replay())


@each_planning
@narrow_and_wide
def test_a_graph_of_decode_follows_changed_inputs(gpu_backend, h_q, planning):
    assert_a_graph_follows(full_case(gpu_backend.device, Decode, h_q, s_q=2), planning)


@narrow_and_wide
def test_a_graph_of_prefill_follows_changed_inputs(gpu_backend, h_q):
    assert_a_graph_follows(full_case(gpu_backend.device, Prefill, h_q), "inside")


@each_call
@narrow_and_wide
def test_nothing_synchronises(gpu_backend, h_q, call):
    case = full_case(gpu_backend.device, call, h_q)
    int64 = case.with_each(lambda s: s.but(indices=s.indices.long(), lengths=s.lengths.long()))
    expected = case.call(case.plan())  # compiles
    with synchronising_forbidden():
        results = [case.call(), case.call(case.plan()), int64.call()]
    for result in results:
        assert_same_bits(result[:2], expected[:2])


@each_call
@narrow_and_wide
def test_the_same_call_gives_the_same_bits(gpu_backend, h_q, call):
    assert_repeatable(full_case(gpu_backend.device, call, h_q), 200)


@each_format()
@each_loop
def test_no_native_kernel_races(native_backend, h_q, kv_format):
    case = make_sparse(native_backend.device, kv_format, b=200, h_q=h_q, topk=500)
    assert_repeatable(case.with_every_option(), 50)
