"""Indices and numbers on which sparse kernels are known to go wrong."""

import math

import pytest
import torch

from .accuracy import assert_matches, assert_means, assert_same_bits
from .cases import each, each_dtype, int32, make_case, narrow_and_wide, one_row_plan
from .sparse_cases import Decode, Prefill, Selection, each_call, each_format, make_sparse, seeded
from .storage import PACKED, Stored, store

each_packed = each_format(["v32", "v4"])


def magnitudes(shape, low, high, device):
    """Factors between 2**low and 2**high, even in the exponent."""
    return (low + (high - low) * torch.rand(shape, generator=seeded())).exp2().to(device)


@each_call
@each_format()
def test_invalid_indices_are_skipped(backend, kv_format, call):
    case = make_sparse(backend.device, kv_format, call=call)
    invalid = case.main.invalid_slots().tolist() * 8
    lists = [[70, 71, *[-1] * 64], [*invalid, 71, 70], [*invalid, -1, -1]]
    assert_means(case.averaging({70: 1, 71: 3}, lists).decode()[:2], [2, 2, 0], [2, 2, 0])


@each_call
@narrow_and_wide
def test_only_the_last_of_many_indices_is_valid(backend, h_q, call):
    case = make_sparse(backend.device, "v32", call=call, b=2, h_q=h_q)
    case = case.averaging({9: 5}, [[*[-1] * 2047, 9], [-1] * 2048])
    result = case.decode()
    assert_means(result[:2], [5, 0], [1, 0])
    case.check(result)


@each_call
@each_format()
def test_the_first_and_last_slots_count_once_for_each_mention(backend, kv_format, call):
    case = make_sparse(backend.device, kv_format, call=call, b=1)
    last = case.main.cache.slots - 1
    assert_means(case.averaging({0: 1, last: 5}, [[0, last, 0, 0]]).decode()[:2], 2, 4)


@each_call
def test_int64_indices_do_not_wrap(sweep_backend, call):
    case = make_sparse(sweep_backend.device, "v32", call=call, b=1)
    case = case.averaging({70: 1, 71: 3}, [[70, 71, 71]])
    indices = case.main.indices.long() + torch.tensor([0, 2**32, -(2**32)], device=case.q.device)
    assert_means(case.decode(indices=indices)[:2], 1, 1)


@each_call
def test_lengths_are_clamped_to_the_list(backend, call):
    d = 512 if call is Prefill else 576
    case = make_sparse(backend.device, "bf16", call=call, b=5, d=d)
    lengths = int32([151, -1, 2**31 - 1, -(2**31), 0], backend.device)
    if call is Decode:
        case = case.with_extra(100)
    case.with_sink().with_each(lambda selection: selection.but(lengths=lengths)).check()


@each_call
@pytest.mark.parametrize("missing", ["columns", "pages"])
def test_a_list_without_columns_or_a_cache_without_pages(sweep_backend, missing, call):
    case = make_sparse(sweep_backend.device, "v32", call=call).with_sink()
    if missing == "columns":
        main = case.main.but(indices=case.main.indices[:, :, :0])
    else:
        main = case.main.but(cache=Stored(case.main.cache.data[:0], "v32"))
    assert_means(case.but(main=main).decode()[:2], 0, 0)


def test_each_cache_bounds_its_own_indices(sweep_backend):
    case = make_sparse(sweep_backend.device, "v4", tokens=40).with_extra(70, tokens=900)
    for small, large in (("main", "extra"), ("extra", "main")):
        selection = case.main.but(indices=case.main.indices.clone())
        selection.indices[:, :, ::3] = case.main.cache.slots + 5
        case.but(**{small: selection, large: case.extra}).check()


@each_call
@narrow_and_wide
def test_a_sink_scales_the_output_and_stays_out_of_lse(sweep_backend, h_q, call):
    case = make_sparse(sweep_backend.device, "v32", call=call, b=2, h_q=h_q)
    case = case.averaging({70: 4}, [[70] * 200, [-1] * 200])
    log = math.log
    factors = {-math.inf: 1, -1e30: 1, -200: 1, log(200): 0.5, log(600): 0.25, 200: 0, 1e30: 0}
    factors[math.inf] = 0
    sink, factor = (
        torch.tensor(list(x), device=case.q.device).repeat(h_q // 8)
        for x in (factors, factors.values())
    )
    out, lse, *_ = case.but(sink=sink).decode()
    expected = torch.zeros_like(out)
    expected[0, 0] = 4 * factor[:, None]
    torch.testing.assert_close(out, expected, rtol=0, atol=1e-30)
    assert_means((torch.zeros_like(out), lse), 0, [200, 0])


@each_call
@each("sign", [1, -1])
@each("power", [10, 40])
def test_extreme_scores(sweep_backend, power, sign, call):
    """All scores are huge and of one sign, and one token wins by far."""
    case = make_sparse(sweep_backend.device, "v32", call=call, b=1, h_q=18)
    winner = case.main.indices[0, 0, 100]

    def with_last_channel(values):
        values[..., -1] = 200
        values.flatten(0, 1)[winner, 0, -1] += sign
        return values

    case.q.zero_()[..., -1] = sign * 2.0**power
    sink = torch.tensor([torch.inf, 0, -torch.inf] * 6, device=case.q.device)
    case = case.with_values(with_last_channel)
    case.check(normal=False)
    case.but(sink=sink).check(normal=False)


@each_packed
@narrow_and_wide
def test_scales_that_vary_between_tokens_and_groups(backend, h_q, kv_format):
    case = make_sparse(backend.device, kv_format, h_q=h_q)
    packing = PACKED[kv_format]

    def vary(values):
        groups = values[..., : packing.scaled].unflatten(-1, (-1, packing.group))
        groups *= magnitudes((*groups.shape[:-1], 1), -20, 1, values.device)
        return values

    case.with_values(vary).check(normal=False)


@each_packed
@narrow_and_wide
def test_a_small_group_of_channels_is_as_exact_as_a_large_one(backend, h_q, kv_format):
    """The query undoes each group's size, so every group counts in the scores too."""
    case = make_sparse(backend.device, kv_format, h_q=h_q)
    sizes = torch.tensor([2.0**-9, 1, 2.0**8, 2.0**-3, 1], device=backend.device)
    sizes = sizes.repeat_interleave(128)[: case.q.shape[3]]
    case = case.with_values(lambda values: values * sizes).but(q=(case.q / sizes).bfloat16())
    (out, lse), (exact_out, exact_lse, _) = case.decode(), case.exact()
    result = (out / sizes[:512]).to(out.dtype), lse
    assert_matches(result, (exact_out / sizes[:512], exact_lse), bounds=case.bounds())


@each_format()
@narrow_and_wide
@each("size", [3e-12, 7e-4, 9e4, 5e11])
def test_a_tiny_or_huge_cache_and_a_query_that_undoes_it(backend, size, h_q, kv_format):
    case = make_sparse(backend.device, kv_format, b=2, h_q=h_q, topk=70)
    case.with_values(lambda values: values * size).but(q=case.q / size).check()


@each_packed
@narrow_and_wide
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.bfloat16, 1e-20), (torch.bfloat16, 1e20), (torch.float16, 1e-5), (torch.float16, 1e4)],
    ids=["bf16-tiny", "bf16-huge", "fp16-tiny", "fp16-huge"],
)
def test_a_tiny_or_huge_query_and_a_scale_that_undoes_it(
    sweep_backend, dtype, size, h_q, kv_format
):
    case = make_sparse(sweep_backend.device, kv_format, b=2, h_q=h_q, topk=70, dtype=dtype)
    case.but(q=case.q * size, scale=case.scale / size).check()


@each_packed
@narrow_and_wide
def test_a_huge_head_does_not_blur_the_others(backend, h_q, kv_format):
    case = make_sparse(backend.device, kv_format, h_q=h_q)
    case.q[:, :, 3] *= 1e15
    out, lse = case.decode()
    others = [head for head in range(h_q) if head != 3]
    case.but(q=case.q[:, :, others]).check((out[:, :, others], lse[:, others]))


@each_packed
@narrow_and_wide
def test_a_huge_token_without_weight_does_not_blur_the_others(backend, h_q, kv_format):
    case = make_sparse(backend.device, kv_format, h_q=h_q)
    case.main.indices[:, :, ::50] = 0

    def with_outlier(values):
        values[0, 0] = -3e5
        return values

    case.with_values(with_outlier).but(q=case.q.abs()).check()


@each_packed
@narrow_and_wide
def test_requests_of_very_different_sizes_in_one_block(backend, h_q, kv_format):
    sizes = torch.tensor([1e9, 1e-9, 1, 1e-4], device=backend.device)
    case = make_sparse(backend.device, kv_format, b=4, h_q=h_q)
    values = torch.randn(4, 64, 1, case.q.shape[3], generator=seeded()).to(backend.device)
    cache = store(values * sizes.view(4, 1, 1, 1), kv_format)
    indices = torch.arange(256, dtype=torch.int32, device=backend.device).view(4, 1, 64)
    case = Decode((case.q / sizes.view(4, 1, 1, 1)).bfloat16(), Selection(cache, indices))
    case.check(case.decode(one_row_plan(case)), normal=False)


@each_packed
@narrow_and_wide
def test_tokens_of_all_zero_bytes(backend, h_q, kv_format):
    """As in a fresh cache. Request 0 has only such tokens, and request 1 starts with a tile."""
    case = make_sparse(backend.device, kv_format, h_q=h_q)
    case.main.cache.data[0] = 0
    zeros = torch.arange(150, dtype=torch.int32, device=backend.device) % 64
    indices = case.main.indices
    indices[0], indices[1, :, :64], indices[2, :, 1::2] = zeros, zeros[:64], zeros[1::2]
    case.check()


@each_call
@each_packed
@each("h_q", [20, 96])
def test_nan_in_one_head_stays_there(sweep_backend, h_q, kv_format, call):
    case = make_sparse(sweep_backend.device, kv_format, call=call, b=2, h_q=h_q).with_sink()
    clean = case.decode()[:2]
    case.q[:, :, 3], case.sink[3] = torch.nan, torch.nan
    result = case.decode()[:2]
    for out, lse in (clean, result):
        out[:, :, 3], lse[:, 3] = 0, 0
    assert_same_bits(result, clean)


@each_format()
@narrow_and_wide
def test_a_nan_token_reaches_only_the_request_that_names_it(backend, h_q, kv_format):
    case = make_sparse(backend.device, kv_format, b=4, h_q=h_q, topk=70)
    case.main.indices[1] = 0
    case.main.indices[2, :, 3:] = -1
    out, lse = case.decode(one_row_plan(case))
    assert out[1].isnan().all()
    case.requests([0, 2, 3]).check((out[[0, 2, 3]], lse[[0, 2, 3]]))


@each_dtype
@each_packed
@narrow_and_wide
def test_peaked_scores_over_a_long_list(native_backend, h_q, kv_format, dtype):
    shape = {"h_q": h_q, "topk": 20_000, "tokens": 20_000, "dtype": dtype}
    case = make_sparse(native_backend.device, kv_format, **shape)
    case = case.but(q=case.q * 2)
    for plan in (None, one_row_plan(case)):
        case.check(case.decode(plan), normal=False)


@each_call
@each_format(["bf16", "v32"])
def test_sparse_over_all_tokens_equals_dense(backend, kv_format, call):
    dense = make_case(backend.device, [200, 1, 70, 0])
    cache = store(dense.cache, kv_format)
    request, position, (page, offset) = dense.live_tokens()
    indices = torch.full((4, 1, 200), -1, dtype=torch.int32, device=backend.device)
    indices[request, 0, position] = (64 * page + offset).int()
    sparse = call(dense.q, Selection(cache, indices))
    exact = dense.but(cache=cache.values()).exact()
    dense_result = dense.decode(k_cache=cache.data, is_fp8_kvcache=kv_format in PACKED)
    for result in (sparse.decode()[:2], dense_result):
        assert_matches(result, exact, bounds=sparse.bounds())
