"""A plan only says how to share the work out: the answer is right for any."""

import pytest
import torch

from flash_mla_rocm import get_mla_metadata

from .accuracy import assert_means, assert_same_bits
from .cases import each, each_loop, make_case, narrow_and_wide, one_row_plan, random_lengths


def random_like(tensor, low, high):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(low, high, tensor.shape, generator=generator).to(tensor)


def with_rows(change):
    def make(case):
        plan, num_splits = case.plan()
        return change(plan), num_splits

    return make


def with_one_entry_moved(column, step):
    def change(plan):
        plan[len(plan) // 2, column] += step
        return plan

    return with_rows(change)


def flash_mla_plan(case):
    """Equal runs of requests in FlashMLA's G3 columns: first, last, start and end block."""
    plan, num_splits = case.plan()
    edges = torch.linspace(0, len(case.lengths), len(plan) + 1).to(plan)
    plan.zero_()
    plan[:, 0], plan[:, 1], plan[:, 3] = edges[:-1], edges[1:] - 1, 1
    return plan, num_splits


PLANS = {
    "shorter_lengths": lambda case: case.but(lengths=case.lengths // 3).plan(),
    "longer_lengths": lambda case: case.but(lengths=case.lengths * 3 + 64).plan(),
    "reversed_lengths": lambda case: case.but(lengths=case.lengths.flip(0)).plan(),
    "larger_batch": lambda case: case.but(lengths=case.lengths.repeat(2)).plan(),
    "smaller_batch": lambda case: (case.but(lengths=case.lengths[:-1]).plan()[0], None),
    "other_rows": lambda case: get_mla_metadata(case.lengths, 48, 1),
    "other_heads": lambda case: get_mla_metadata(case.lengths, 16, 2),
    "zeros": lambda case: tuple(tensor.zero_() for tensor in case.plan()),
    "small_integers": lambda case: tuple(random_like(t, -1, 5) for t in case.plan()),
    "any_integers": lambda case: tuple(random_like(t, -(2**31), 2**31) for t in case.plan()),
    "junk_num_splits": lambda case: (case.plan()[0], random_like(case.plan()[1], -9, 9)),
    "junk_padding": with_rows(lambda p: torch.cat([p[:, :4], random_like(p[:, 4:], -9, 9)], 1)),
    "rotated_rows": with_rows(lambda plan: plan.roll(1, 0)),
    "one_row_repeated": with_rows(lambda plan: plan[:1].repeat(len(plan), 1)),
    "one_late_start": with_one_entry_moved(1, 1),
    "one_early_end": with_one_entry_moved(3, -1),
    "one_end_in_the_next_request": with_one_entry_moved(2, 1),
    "too_many_rows": with_rows(lambda plan: plan.repeat(3, 1)),
    "strided": with_rows(lambda plan: plan.repeat(1, 2)[:, :8]),
    "unaligned": with_rows(lambda p: torch.cat([p[0, :1], p.flatten()])[1:].view_as(p)),
    "one_row": one_row_plan,
    "flash_mla": flash_mla_plan,
}
each_plan = pytest.mark.parametrize("make_plan", PLANS.values(), ids=PLANS)


@each_plan
def test_any_plan_gives_the_right_answer(backend, make_plan):
    case = make_case(backend.device, [400, 0, 70, 3])
    case.check(case.decode(make_plan(case)))


@each_plan
@narrow_and_wide
def test_any_plan_for_a_large_batch(gpu_backend, h_q, make_plan):
    lengths = [*random_lengths(600, 100), 20_000, *random_lengths(30, 2000)]
    case = make_case(gpu_backend.device, lengths, h_q=h_q)
    case.check(case.decode(make_plan(case)))


@pytest.mark.parametrize("form", ["tensors", "object"])
def test_a_plan_made_before_the_requests_grew(backend, form):
    case = make_case(backend.device, [65, 4000]).averaging(lambda t: t >= 64)
    before = case.with_lengths([64, 64])
    plan = before.plan() if form == "tensors" else get_mla_metadata()
    assert_means(before.decode(plan), 0, 64)
    assert_means(case.decode(plan), [1 / 65, 0.984], [65, 4000])


def test_one_object_serves_calls_of_other_shapes(backend):
    plan = get_mla_metadata()
    for case in (
        make_case(backend.device, [130, 7]),
        make_case(backend.device, [7, 0, 200], h_q=64, s_q=2, causal=True),
        make_case(backend.device, [70], dtype=torch.float16, page_size=16),
    ):
        case.check(case.decode(plan))


def assert_same_bits_alone_and_in(batch, places):
    together = batch.decode(one_row_plan(batch))
    batch.check(together)
    for place in places:
        index = slice(place, place + 1)
        alone = batch.requests(index)
        assert_same_bits(alone.decode(one_row_plan(alone)), [part[index] for part in together])


def test_a_one_row_plan_never_splits(backend):
    assert_same_bits_alone_and_in(make_case(backend.device, [400, 70, 300]), [0, 2])


@each_loop
@each("b", [2, 33, 256])
def test_a_one_row_plan_never_splits_in_a_large_batch(gpu_backend, b, h_q):
    lengths, places = random_lengths(b, 500), sorted({0, b // 2, b - 1})
    for place in places:
        lengths[place] = 3000 + place
    assert_same_bits_alone_and_in(make_case(gpu_backend.device, lengths, h_q=h_q), places)
