"""Strided arguments are read and written where they are, and nothing beside them."""

import pytest
import torch

from .accuracy import assert_same_bits
from .cases import each, make_case, narrow_and_wide
from .layouts import guarded, interleaved, moved, padded, swapped


def each_layout(**layouts):
    return pytest.mark.parametrize(("field", "layout"), layouts.values(), ids=layouts)


each_unaligned_layout = each_layout(
    q_off_by_one=("q", padded(3, 1, 2)),
    q_channel_stride=("q", interleaved(3)),
    cache_off_by_one=("cache", padded(3, 1, 2)),
    cache_channel_stride=("cache", swapped(1, 3)),
    out_off_by_one=("out", padded(3, 1, 2)),
    out_channel_stride=("out", interleaved(3)),
)


def small_case(device, h_q=16, page_size=64):
    """`h_q` is also the number of query rows for each of its two cache heads."""
    return make_case(device, [130, 7], h_q=h_q, s_q=2, h_kv=2, page_size=page_size, causal=True)


def decode_with(case, field, layout):
    if field == "out":
        return case.decode(out=layout(case.nan_out(), torch.nan))
    return case.but(**{field: moved(getattr(case, field), layout)}).decode()


@narrow_and_wide
@each_layout(
    q_heads=("q", padded(2, 3, 1)),
    q_channels=("q", padded(3, 64, 8)),
    q_heads_first=("q", swapped(0, 2)),
    q_heads_before_tokens=("q", swapped(1, 2)),
    table_columns=("table", padded(1, 1, 2)),
    table_transposed=("table", swapped(0, 1)),
    lengths=("lengths", interleaved(0)),
    out_heads_first=("out", swapped(0, 2)),
)
def test_strided_queries_tables_and_results(backend, field, layout, h_q):
    case = small_case(backend.device, h_q)
    assert_same_bits(decode_with(case, field, layout), case.decode())


@pytest.mark.parametrize(("h_q", "page_size"), [(16, 64), (16, 61), (128, 16), (64, 1)])
@each_layout(
    layer_of_a_pool=("cache", interleaved(0)),
    padded_pages=("cache", padded(1, 0, 3)),
    padded_tokens=("cache", padded(3, 8, 56)),
    some_heads=("cache", padded(2, 1, 0)),
    heads_before_tokens=("cache", swapped(1, 2)),
    heads_first=("cache", swapped(0, 2)),
)
def test_strided_caches(backend, field, layout, h_q, page_size):
    case = small_case(backend.device, h_q, page_size)
    case.check(decode_with(case, field, layout))


def test_two_views_that_start_at_one_address(backend):
    """Whatever is remembered about a cache must not be found by its address alone."""
    case = make_case(backend.device, [128, 64]).with_lengths([64, 32])
    case.check()
    case.but(cache=case.cache[:, ::2]).check()
    case.but(cache=case.cache.view(torch.float16).zero_().add_(1), q=case.q.half()).check()


@narrow_and_wide
def test_a_query_and_a_table_broadcast_over_the_batch(backend, h_q):
    case = make_case(backend.device, [130], h_q=h_q).with_lengths([130, 20, 64])
    case.but(q=case.q.expand(3, -1, -1, -1), table=case.table.expand(3, -1)).check()


@each("h_q", [1, 4, 6, 12, 20, 24, 48, 96])
@each("axis", [0, 2, 3])
def test_nothing_is_written_beside_out(backend, axis, h_q):
    case = make_case(backend.device, [130, 0, 7], h_q=h_q)
    with guarded(case.nan_out(), axis) as out:
        case.check(case.decode(out=out))


@each_unaligned_layout
def test_rows_that_are_not_aligned_vectors(portable_backend, field, layout):
    case = small_case(portable_backend.device)
    case.check(decode_with(case, field, layout))


@each_unaligned_layout
def test_dispatch_finds_a_backend_for_unaligned_rows(device, field, layout):
    case = small_case(device)
    case.check(decode_with(case, field, layout))
