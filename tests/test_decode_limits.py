"""Caches, batches and contexts past the limits of 32-bit offsets, grids and split counts."""

import pytest
import torch

from .accuracy import assert_means
from .cases import each, each_loop, make_case, narrow_and_wide, random_lengths
from .execution import assert_scratch_is_bounded


@each("page_size", [64, 1])
def test_pages_past_32_bit_offsets(huge, page_size):
    """A request lies across each of 2**31 bytes, 2**31 elements and 2**32 elements."""
    span = 256 // page_size
    firsts = [elements // (page_size * 576) - span // 2 for elements in (2**30, 2**31, 2**32)]
    cache = torch.full(
        (firsts[-1] + span, page_size, 1, 576), torch.nan, dtype=torch.bfloat16, device=huge
    )
    table = torch.tensor(firsts)[:, None] + torch.arange(span)
    for h_q in (16, 128):
        small = make_case(huge, [250] * 3, h_q=h_q, page_size=page_size)
        case = small.but(cache=cache, table=table.to(small.table))
        cache[case.live_tokens()[2]] = small.cache[small.live_tokens()[2]]
        small.check(case.decode())
        assert_means(case.averaging(lambda t: 3).decode(), 3, 250)


def test_a_page_stride_past_32_bits(huge):
    """Each page is one layer of a pool that has gigabytes of other layers."""
    for h_q in (16, 128):
        case = make_case(huge, [60], h_q=h_q)
        pages = case.cache[:2]
        cache = torch.empty_strided(
            pages.shape, (2**31 + 64, 576, 576, 1), dtype=pages.dtype, device=huge
        )
        case.check(case.decode(k_cache=cache.copy_(pages)))
        del cache


@pytest.mark.parametrize("axis", [0, 1], ids=["requests", "query_tokens"])
def test_queries_and_results_past_32_bit_offsets(huge, axis):
    count, step = 65_600, 800
    lengths, s_q = ([3] * count, 1) if axis == 0 else ([70], count)
    case = make_case(huge, lengths, h_q=64, s_q=s_q, page_size=1)
    out, lse = case.decode()
    for first in range(0, count, step):
        some = slice(first, first + step)
        if axis == 0:
            case.requests(some).check((out[some], lse[some]))
        else:
            case.but(q=case.q[:, some]).check((out[:, some], lse[:, :, some]))


@each("b", [12_000, 32_768, 65_536])
def test_many_requests(gpu_backend, b):
    lengths = [*random_lengths(b - 1, 6), 3000]
    make_case(gpu_backend.device, lengths, h_q=1, page_size=16).check()


@each("s_q", [12_000, 32_768, 65_536])
def test_many_causal_query_tokens(gpu_backend, s_q):
    case = make_case(gpu_backend.device, [s_q], h_q=1, s_q=s_q, causal=True)
    counts = torch.arange(1, s_q + 1, dtype=torch.float64)[None]
    result = case.averaging(lambda t: t % 2).decode()
    assert_means(result, counts // 2 / counts, counts)


@each_loop
def test_a_long_context(gpu_backend, h_q):
    case = make_case(gpu_backend.device, [262_144], h_q=h_q)
    case.check()
    assert_means(case.averaging(lambda t: t >= 131_072).decode(), 0.5, 262_144)


@pytest.mark.parametrize(
    ("b", "length", "h_q", "s_q"),
    [
        (1, 131_072, 16, 1),
        (1, 131_072, 128, 2),
        (128, 1000, 64, 1),
        (4096, 60, 32, 1),
        (2048, 60, 128, 1),
        (2, 3000, 128, 33),
        (1, 2048, 128, 1024),
    ],
)
def test_scratch_is_bounded(gpu_backend, b, length, h_q, s_q):
    assert_scratch_is_bounded(make_case(gpu_backend.device, [length] * b, h_q=h_q, s_q=s_q))


@narrow_and_wide
def test_a_strided_cache_is_not_copied(gpu_backend, h_q):
    case = make_case(gpu_backend.device, [100_000], h_q=h_q)
    pool = torch.stack([case.cache, case.cache], dim=1)
    assert_scratch_is_bounded(case.but(cache=pool[:, 1]))
