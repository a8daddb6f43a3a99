"""Impossible lengths and page ids, which the host cannot see without synchronising."""

import pytest
import torch

from flash_mla_rocm import use_backend

from .cases import UNUSED_PAGE, each, make_case, narrow_and_wide, one_row_plan

BAD, OTHERS = 1, [0, 2, 3]
SENTINEL = 77


def capacity(case):
    return case.table.shape[1] * case.cache.shape[1]


def first_page_is_one_past_the_cache(case):
    case.table[BAD, 0] = len(case.cache)


def last_page_is_far_past_the_cache(case):
    case.table[BAD, -1] = UNUSED_PAGE


def int64_page_would_wrap(case):
    case.table = case.table.long()
    case.table[BAD, 2] += 2**32


def length_is_one_past_the_table(case):
    case.lengths[BAD] = capacity(case) + 1


def length_is_the_largest_int32(case):
    case.lengths[BAD] = 2**31 - 1


def int64_length_would_wrap(case):
    case.lengths = case.lengths.long()
    case.lengths[BAD] += 2**32


def length_is_negative(case):
    case.lengths[BAD] = -70


FAULTS = {
    first_page_is_one_past_the_cache: "block_table",
    last_page_is_far_past_the_cache: "block_table",
    int64_page_would_wrap: "block_table",
    length_is_one_past_the_table: "cache_seqlens",
    length_is_the_largest_int32: "cache_seqlens",
    int64_length_would_wrap: "cache_seqlens",
    length_is_negative: "cache_seqlens",
}
each_fault = pytest.mark.parametrize("fault", FAULTS)


def full_table_case(device, h_q=16, page_size=64):
    """Request BAD fills its row of the table, so that only its length can say it is too long."""
    case = make_case(device, [70, 320, 5, 0], h_q=h_q, page_size=page_size)
    return case.but(table=case.table[:, :-1].contiguous())


def assert_raises_and_writes_nothing(case, fault):
    fault(case)
    out = case.nan_out()
    with pytest.raises(ValueError, match=rf"{FAULTS[fault]}: request {BAD}\b"):
        case.decode(out=out)
    assert out.isnan().all()


@pytest.mark.parametrize(("h_q", "page_size"), [(16, 64), (32, 1), (128, 64), (64, 1)])
@each_fault
def test_a_kernel_gives_nan_for_that_request_alone(kernel_backend, fault, h_q, page_size):
    case = full_table_case(kernel_backend.device, h_q, page_size)
    fault(case)
    for plan in (case.plan(), one_row_plan(case)):
        out, lse = case.decode(plan, out=case.nan_out().fill_(SENTINEL))
        case.requests(OTHERS).check((out[OTHERS], lse[OTHERS]))
        assert out[BAD].isnan().all(), f"with a plan of {len(plan[0])} rows"


@narrow_and_wide
@each("column", [0, 100, 312])
def test_one_bad_page_reaches_the_result_through_many_splits(gpu_backend, column, h_q):
    case = make_case(gpu_backend.device, [70, 20_000, 5, 3000], h_q=h_q)
    case.table[BAD, column] = UNUSED_PAGE
    out, lse = case.decode(out=case.nan_out().fill_(SENTINEL))
    case.requests(OTHERS).check((out[OTHERS], lse[OTHERS]))
    assert out[BAD].isnan().all()


@each_fault
def test_the_reference_raises(device, fault):
    with use_backend("reference"):
        assert_raises_and_writes_nothing(full_table_case(device), fault)


@each_fault
def test_every_backend_raises_when_asked_to_check(backend, fault, monkeypatch):
    monkeypatch.setenv("FLASH_MLA_ROCM_CHECK", "1")
    assert_raises_and_writes_nothing(full_table_case(backend.device), fault)


def test_checking_accepts_a_full_row_padding_and_the_last_page(backend, monkeypatch):
    monkeypatch.setenv("FLASH_MLA_ROCM_CHECK", "1")
    case = full_table_case(backend.device)
    case.table[0, 0] = -1
    case.cache = case.cache[:-1]
    assert torch.isin(len(case.cache) - 1, case.table)
    case.check()
