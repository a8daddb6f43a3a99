"""Dense decode over 8-bit caches against the oracle: encodings, shapes, scales and limits."""

import pytest
import torch

from flash_mla_rocm import get_mla_metadata
from flash_mla_rocm.device import hardware

from .accuracy import assert_matches, assert_means, assert_same_bits
from .cases import (
    UNUSED_PAGE,
    each,
    each_loop,
    int32,
    narrow_and_wide,
    one_row_plan,
    random_lengths,
)
from .execution import (
    Captured,
    assert_repeatable,
    assert_scratch_is_bounded,
    each_planning,
    planner,
    synchronising_forbidden,
)
from .layouts import guarded
from .quantized_cases import FNUZ_KINDS, FP16_KINDS, NATIVE_KINDS, each_kind, make_quantized
from .storage import BYTES, decode, with_page_stride

UNEVEN = [9000, *random_lengths(500, 200), 4097, *random_lengths(20, 1500)]
PLAIN_KINDS = [kind for kind in NATIVE_KINDS if kind[0] in BYTES]
FP8, FP8_QUERY, V32 = ("e4m3fn", "bf16"), ("e4m3fn", "e4m3fn"), ("v32", "bf16")


@each_kind()
@narrow_and_wide
def test_decode(backend, h_q, kind):
    shape = {"h_q": h_q // 2, "s_q": 2, "causal": True}
    make_quantized(backend.device, kind, [200, 0, 65, 1], **shape).check()


@each_kind(FNUZ_KINDS)
def test_fnuz(portable_backend, kind):
    make_quantized(portable_backend.device, kind, [200, 0, 65, 1]).check()


@each_kind(FP16_KINDS)
def test_float16_queries(sweep_backend, kind):
    make_quantized(sweep_backend.device, kind, [200, 0, 65, 1]).check()


@each_kind(PLAIN_KINDS)
def test_a_width_of_512(sweep_backend, kind):
    make_quantized(sweep_backend.device, kind, [130, 7], d=512).check()


@each_kind([FP8])
def test_another_latent_size(portable_backend, kind):
    make_quantized(portable_backend.device, kind, [130, 7], d=288, d_v=256).check()


@each_loop
@pytest.mark.parametrize(
    ("kind", "d"),
    [
        pytest.param(kind, d, id=f"{'-'.join(kind)}-{d}")
        for kind in NATIVE_KINDS + FP16_KINDS
        for d in ([576, 512] if kind[0] in BYTES else [576])
    ],
)
def test_every_native_kernel(native_backend, kind, d, h_q):
    for page_size, s_q in ((64, 1), (16, 2), (61, 4)):
        shape = {"h_q": h_q // s_q, "s_q": s_q, "d": d, "page_size": page_size, "causal": True}
        make_quantized(native_backend.device, kind, UNEVEN, **shape).check()


@each_kind()
@narrow_and_wide
def test_a_large_uneven_batch(gpu_backend, h_q, kind):
    case = make_quantized(gpu_backend.device, kind, UNEVEN, h_q=h_q)
    case.table[::3, 1] = -1
    for plan in (case.plan(), one_row_plan(case), case.but(lengths=case.lengths // 3).plan()):
        case.check(case.decode(plan))


@each_kind()
@each("h_q", [8, 16, 32])
def test_every_length_over_several_tiles(native_backend, h_q, kind):
    case = make_quantized(native_backend.device, kind, range(330), h_q=h_q, s_q=2, causal=True)
    case.check()
    counts = torch.tensor([[max(length - 1, 0), length] for length in range(330)])
    assert_means(case.averaging(lambda t: 1).decode(), counts > 0, counts)


@each_kind([FP8_QUERY, V32])
@each("page_size", [1, 2, 48, 61, 256, 1280])
def test_every_token_of_odd_pages_counts_once(sweep_backend, page_size, kind):
    case = make_quantized(sweep_backend.device, kind, [300], page_size=page_size)
    assert_means(case.averaging(lambda t: t % 4).decode(), 1.5, 300)


@each_kind([FP8_QUERY, V32])
@each("h_q", [1, 6, 20, 48, 96])
def test_any_head_count(sweep_backend, h_q, kind):
    case = make_quantized(sweep_backend.device, kind, [130, 0, 7], h_q=h_q, s_q=3, causal=True)
    with guarded(case.nan_out(), 2) as out:
        case.check(case.decode(out=out), normal=h_q > 1)


@each_kind([FP8_QUERY, ("int8", "bf16")])
@narrow_and_wide
def test_several_cache_heads(sweep_backend, h_q, kind):
    make_quantized(sweep_backend.device, kind, [130, 7], h_q=h_q, h_kv=2).check()


@each_kind()
def test_one_layer_of_a_pool(sweep_backend, kind):
    case = make_quantized(sweep_backend.device, kind, [130, 7])
    pages = with_page_stride(case.cache, 3 * case.cache.stride(0) + 64)
    assert_same_bits(case.decode(k_cache=pages), case.decode())


@each_kind()
@narrow_and_wide
def test_the_tail_of_a_page_is_not_read(backend, h_q, kind):
    case = make_quantized(backend.device, kind, [1, 13, 63, 65], h_q=h_q)
    ones = case.averaging(lambda t: 1)
    ones.k_scale, ones.q_scale = (x if x is None else x / x for x in (case.k_scale, case.q_scale))
    assert_means(ones.decode(), 1, [1, 13, 63, 65])


def assert_every_code_is_read_exactly(device, kind, h_q):
    """Each request is one token, which holds every finite code twice over."""
    case = make_quantized(device, kind, [1, 1], h_q=h_q)
    codes = torch.arange(576, device=device).to(torch.uint8)
    codes[~decode(codes, kind[0]).isfinite()] = 0
    case.cache.view(torch.uint8)[case.live_tokens()[2]] = torch.stack([codes, codes.roll(3)])[
        :, None
    ]
    case.q.view(torch.uint8).zero_()
    case.k_scale.fill_(1)
    out, expected = case.decode()[0].double(), case.exact()[0]
    if hardware(device).arch == "gfx90a":  # its matrix cores may take these for zero
        expected[(expected.abs() < torch.finfo(torch.float16).tiny) & (out == 0)] = 0
    assert torch.equal(out, expected)


@each_kind(PLAIN_KINDS)
@narrow_and_wide
def test_every_code(backend, h_q, kind):
    assert_every_code_is_read_exactly(backend.device, kind, h_q)


@each_kind(FNUZ_KINDS)
def test_every_fnuz_code(portable_backend, kind):
    assert_every_code_is_read_exactly(portable_backend.device, kind, 16)


def read_back(device, encoding, codes):
    """What attention makes of a token filled with each code."""
    case = make_quantized(device, (encoding, "bf16"), [1] * len(codes))
    filling = torch.tensor(codes, dtype=torch.uint8, device=device)[:, None, None]
    case.cache.view(torch.uint8)[case.live_tokens()[2]] = filling
    case.q.zero_()
    case.k_scale.fill_(1)
    return case.decode()[0][:, 0, 0, 0].tolist()


def test_the_codes_that_tell_e4m3fn_from_fnuz(backend):
    expected = pytest.approx([1, 0, torch.nan, torch.nan], nan_ok=True)
    assert read_back(backend.device, "e4m3fn", [0x38, 0x80, 0x7F, 0xFF]) == expected


def test_the_codes_that_tell_fnuz_from_e4m3fn(portable_backend):
    expected = pytest.approx([0.5, torch.nan, 240, -240], nan_ok=True)
    assert read_back(portable_backend.device, "e4m3fnuz", [0x38, 0x80, 0x7F, 0xFF]) == expected


@narrow_and_wide
@pytest.mark.parametrize("per_request", ["q", "k", "both"])
def test_a_scale_for_each_request(sweep_backend, per_request, h_q):
    case = make_quantized(sweep_backend.device, FP8_QUERY, [200, 70, 0, 5], h_q=h_q)
    factors = torch.tensor([0.37, 1.9, 5, -0.8], device=sweep_backend.device)
    if per_request != "k":
        case.q_scale = case.q_scale * factors.flip(0).clamp(max=1.3)
    if per_request != "q":
        case.k_scale = case.k_scale * factors
    case.check()


@each_kind(PLAIN_KINDS)
@narrow_and_wide
def test_scales_of_split_requests_in_a_large_batch(gpu_backend, h_q, kind):
    case = make_quantized(gpu_backend.device, kind, UNEVEN, h_q=h_q)
    factors = torch.arange(len(UNEVEN), device=gpu_backend.device) % 7 / 5 + 0.1
    case.but(k_scale=case.k_scale * factors).check()


@each_kind([FP8, FP8_QUERY])
@each("size", [3e-15, 7e14, -1.0, 0.0])
def test_a_scale_of_any_value(backend, size, kind):
    case = make_quantized(backend.device, kind, [200, 5])
    case.k_scale *= size
    if case.q_scale is None:
        case.q /= size or 1
    else:
        case.q_scale /= size or 1
    case.check()


@each_kind([FP8, FP8_QUERY])
def test_a_missing_scale_is_one(sweep_backend, kind):
    case = make_quantized(sweep_backend.device, kind, [130, 7])
    scale = case.scale * case.k_scale.item() * (1 if case.q_scale is None else case.q_scale.item())
    case.but(q_scale=None, k_scale=None, scale=scale).check()


@narrow_and_wide
@each("size", [3e-12, 1.0, 5e11])
def test_packed_scales_that_vary_between_tokens_and_groups(backend, size, h_q):
    case = make_quantized(backend.device, V32, [200, 70], h_q=h_q)
    values = case.values() * size
    groups = values[..., :512].unflatten(-1, (4, 128))
    powers = 1 - 21 * torch.rand(*groups.shape[:-1], 1, generator=torch.Generator().manual_seed(0))
    groups *= powers.exp2().to(backend.device)
    case.with_values(values).but(q=case.q / size).check(normal=False)


@each_kind()
@each("h_q", [20, 96])
def test_nan_in_one_head_stays_there(sweep_backend, h_q, kind):
    case = make_quantized(sweep_backend.device, kind, [70, 9], h_q=h_q)
    clean = case.decode()
    case.q.view(torch.uint8)[:, :, 3] = 0xFF
    result = case.decode()
    for out, lse in (clean, result):
        out[:, :, 3], lse[:, 3] = 0, 0
    assert_same_bits(result, clean)


@each_kind([FP8_QUERY, V32])
@narrow_and_wide
def test_a_page_past_the_cache_gives_nan_for_that_request_alone(kernel_backend, h_q, kind):
    case = make_quantized(kernel_backend.device, kind, [70, 320, 5], h_q=h_q)
    case.table[1, 2] = UNUSED_PAGE
    out, lse = case.decode(out=case.nan_out().zero_())
    assert out[1].isnan().all()
    case.requests([0, 2]).check((out[[0, 2]], lse[[0, 2]]))


@each_kind()
@narrow_and_wide
@pytest.mark.parametrize("scores", ["flat", "peaked"])
def test_no_drift_over_a_long_context(gpu_backend, scores, h_q, kind):
    """Values in [1, 2) never cancel, so a sum that loses low bits, or small weights, drifts."""
    case = make_quantized(gpu_backend.device, kind, [131_072], h_q=h_q)
    values, k_scale = case.values(), 1 if case.k_scale is None else case.k_scale
    generator = torch.Generator(gpu_backend.device).manual_seed(1)
    values[..., :512].uniform_(1, 2, generator=generator).div_(k_scale)
    case = case.with_values(values)
    del values
    # Only the RoPE channels score: with a deviation of 4 when peaked.
    case.q.view(torch.uint8)[..., : 512 * case.q.itemsize] = 0
    case.scale = 0.5 if scores == "peaked" else 0.001
    exact = case.exact()
    for plan in (case.plan(), one_row_plan(case)):
        result = case.decode(plan)
        assert_matches(result, exact, normal=False, bounds=case.bounds())
        assert ((result[0] - exact[0]).abs() <= 0.005 * exact[0]).all()


@each_kind([FP8_QUERY, V32])
def test_pages_past_32_bit_offsets(huge, kind):
    """A request lies across each of 2**31 and 2**32 bytes."""
    for h_q in (16, 128):
        small = make_quantized(huge, kind, [250, 250], h_q=h_q)
        pages = small.cache.view(torch.uint8)
        firsts = int32([size // pages.stride(0) - 2 for size in (2**31, 2**32)], huge)
        table = firsts[:, None] + int32(range(4), huge)
        cache = pages.new_full((int(table.max()) + 1, *pages.shape[1:]), 0xFF)
        cache[table] = pages[small.table[:, :4]]
        small.check(small.decode(k_cache=cache.view(small.cache.dtype), block_table=table))
        del cache


@each_kind([FP8_QUERY, V32])
@pytest.mark.parametrize(("b", "length", "h_q"), [(1, 131_072, 16), (2048, 20, 128)])
def test_scratch_is_bounded(gpu_backend, b, length, h_q, kind):
    assert_scratch_is_bounded(make_quantized(gpu_backend.device, kind, [length] * b, h_q=h_q))


@each_planning
@narrow_and_wide
def test_a_graph_follows_changed_lengths_and_scales(gpu_backend, h_q, planning):
    case = make_quantized(gpu_backend.device, FP8_QUERY, [4000] * 4, h_q=h_q)
    case.lengths.fill_(1)
    graph = Captured(case, planner(case, planning))
    for lengths in ([65, 4000, 0, 700], [4000] * 4):
        case.lengths.copy_(int32(lengths, "cpu"))
        case.q_scale *= -0.7
        case.k_scale *= 1.3
        case.check(graph.replay())


@each_kind()
def test_nothing_synchronises(gpu_backend, kind):
    case = make_quantized(gpu_backend.device, kind, [3000, 70])
    expected = case.call()  # compiles
    with synchronising_forbidden():
        results = [case.call(), case.call(get_mla_metadata())]
    for result in results:
        assert_same_bits(result, expected)


@each_kind()
@narrow_and_wide
def test_the_same_call_gives_the_same_bits(gpu_backend, h_q, kind):
    assert_repeatable(make_quantized(gpu_backend.device, kind, UNEVEN, h_q=h_q), 50)
