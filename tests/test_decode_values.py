"""Inputs on which attention kernels are known to go wrong, most with answers worked out by hand."""

import pytest
import torch

from .accuracy import assert_means, assert_same_bits
from .cases import each, each_dtype, each_loop, each_mask, make_case, narrow_and_wide, one_row_plan


@narrow_and_wide
@each("page_size", [64, 61])
@each("filler", [torch.nan, torch.inf, -torch.inf])
def test_the_tail_of_a_page_is_not_read(backend, filler, page_size, h_q):
    lengths = [1, 13, 63, 65]
    case = make_case(backend.device, lengths, h_q=h_q, page_size=page_size)
    case.cache.fill_(filler)
    assert_means(case.averaging(lambda t: 1).decode(), 1, lengths)


@each_loop
def test_padding_requests_are_written_as_empty(backend, h_q):
    case = make_case(backend.device, [5, 0, 0, 70], h_q=h_q).averaging(lambda t: 2)
    case.table[1:3] = -1
    assert_means(case.decode(), [2, 0, 0, 2], [5, 0, 0, 70])


@narrow_and_wide
@pytest.mark.parametrize("missing", ["columns", "pages", "both"])
def test_a_table_or_cache_without_pages(backend, missing, h_q):
    case = make_case(backend.device, [0, 0, 0], h_q=h_q)
    if missing != "pages":
        case.table = case.table.new_empty(3, 0)
    if missing != "columns":
        case.cache = case.cache.new_empty(0, 64, 1, 576)
    assert_means(case.decode(), 0, 0)


@each("h_q", [4, 8, 16, 32])
def test_causal_rows_with_no_key_are_empty(backend, h_q):
    case = make_case(backend.device, [2], h_q=h_q, s_q=4, causal=True)
    assert_means(case.averaging(lambda t: 2 + 2 * t).decode(), [[0, 0, 2, 3]], [[0, 0, 1, 2]])


def test_three_query_tokens(backend):
    case = make_case(backend.device, [5], s_q=3).averaging(lambda t: t)
    assert_means(case.decode(causal=True), [[1, 1.5, 2]], [[3, 4, 5]])
    assert_means(case.decode(causal=False), 2, 5)


def test_lengths_beside_tile_edges(backend):
    lengths = [edge + step for edge in (16, 32, 64, 128, 192) for step in (-1, 0, 1)]
    case = make_case(backend.device, lengths).averaging(lambda t: 1)
    assert_means(case.decode(), 1, lengths)


@each("page_size", [64, 16, 61])
@each("h_q", [8, 16, 32, 64])
def test_every_length_over_several_tiles(gpu_backend, h_q, page_size):
    lengths = range(330)
    case = make_case(gpu_backend.device, lengths, h_q=h_q, s_q=2, page_size=page_size, causal=True)
    case.check()
    counts = torch.tensor([[max(length - 1, 0), length] for length in lengths])
    assert_means(case.averaging(lambda t: 1).decode(), counts > 0, counts)


@each("page_size", [1, 2, 16, 48, 61, 256, 1280])
def test_every_token_of_odd_pages_counts_once(backend, page_size):
    case = make_case(backend.device, [300], page_size=page_size).averaging(lambda t: t % 4)
    assert_means(case.decode(), 1.5, 300)


def test_splits_merge_by_their_share_of_the_tokens(backend):
    case = make_case(backend.device, [330]).averaging(lambda t: t >= 66)
    assert_means(case.decode(), 0.8, 330)


def test_the_lse_of_shards_merges_in_base_e(backend):
    case = make_case(backend.device, [2, 8]).averaging(lambda t: 0)
    case.cache[case.table[1, 0], :8] = 1
    out, lse = case.decode()
    merged = (out[:, 0].float() * lse.softmax(0)).sum(0)
    torch.testing.assert_close(merged, torch.full_like(merged, 0.8))


@narrow_and_wide
@each("sign", [1, -1])
@pytest.mark.parametrize(
    ("dtype", "power"),
    [(torch.float16, 15), (torch.bfloat16, 10), (torch.bfloat16, 20), (torch.bfloat16, 40)],
    ids=["fp16-5e5", "bf16-1e4", "bf16-2e7", "bf16-2e13"],
)
def test_extreme_scores(backend, dtype, power, sign, h_q):
    """All scores are huge and of one sign, and the token in the middle wins by far."""
    case = make_case(backend.device, [200, 3], h_q=h_q, dtype=dtype)
    request, position, (page, offset) = case.live_tokens()
    wins = position == case.lengths[request] // 2
    case.cache[page, offset, 0, -1] = (200 + sign * wins).to(dtype)
    case.q.zero_()[..., -1] = sign * 2.0**power
    case.check(normal=False)


@each_dtype
@narrow_and_wide
@each("slope", [0.05, 0.4, -0.4])
def test_scores_that_rise_or_fall_through_a_request(backend, slope, h_q, dtype):
    """Without splits the running maximum moves in every tile, or in none."""
    case = make_case(backend.device, [330], h_q=h_q, dtype=dtype)
    _, position, (page, offset) = case.live_tokens()
    case.cache[page, offset, 0, -1] = (position / 16).to(dtype)
    case.q[..., -1] = 16 * slope / case.scale
    case.check(normal=False)
    case.check(case.decode(one_row_plan(case)), normal=False)


@each_dtype
@each_loop
def test_peaked_scores(gpu_backend, h_q, dtype):
    case = make_case(gpu_backend.device, [5000, *range(1, 900, 9)], h_q=h_q, dtype=dtype)
    case.but(q=case.q * 8).check(normal=False)


@narrow_and_wide
def test_values_at_the_top_of_float16_do_not_overflow(backend, h_q):
    case = make_case(backend.device, [200], h_q=h_q, dtype=torch.float16)
    assert_means(case.averaging(lambda t: 65504).decode(), 65504, 200)


@narrow_and_wide
@each("scale", [0.1352, 0.0, -0.05])
def test_any_scale(backend, scale, h_q):
    make_case(backend.device, [70, 1], h_q=h_q // 2, s_q=2, scale=scale, causal=True).check()


@each("h_q", [6, 20, 48, 96])
def test_nan_in_one_head_stays_there(backend, h_q):
    case = make_case(backend.device, [200, 9], h_q=h_q)
    clean = case.decode()
    case.q[:, :, 3] = torch.nan
    result = case.decode()
    for out, lse in (clean, result):
        out[:, :, 3], lse[:, 3] = 0, 0
    assert_same_bits(result, clean)


@each_loop
def test_nan_in_one_request_stays_there(backend, h_q):
    """Without splits, short requests follow it through the same buffers."""
    case = make_case(backend.device, [5, 256, 3, 70, 0, 1], h_q=h_q)
    case.cache[case.table[1, :4]] = torch.nan
    others = [0, 2, 3, 4, 5]
    for plan in (case.plan(), one_row_plan(case)):
        out, lse = case.decode(plan)
        case.requests(others).check((out[others], lse[others]))


@each_mask
@narrow_and_wide
@each("page_size", [64, 16, 61])
def test_the_tokens_of_negative_pages_are_skipped(backend, page_size, h_q, causal):
    case = make_case(
        backend.device, [200, 130, 70, 70], h_q=h_q // 2, s_q=2, page_size=page_size, causal=causal
    )
    case.table[0, : 128 // page_size + 1] = -1  # whole tiles, before any that counts
    case.table[1, 1::2] = -(2**31)
    case.table[2] = -1
    case.table[3, 69 // page_size] = -7  # where the causal mask falls
    case.check()


@each_loop
@each("page_size", [64, 16, 1])
def test_negative_pages_scattered_through_a_large_batch(gpu_backend, page_size, h_q):
    case = make_case(gpu_backend.device, [6000, *range(0, 900, 7)], h_q=h_q, page_size=page_size)
    generator = torch.Generator().manual_seed(0)
    dropped = torch.rand(case.table.shape, generator=generator) < 0.3
    case.table.masked_fill_(dropped.to(gpu_backend.device), -1)
    case.check()
