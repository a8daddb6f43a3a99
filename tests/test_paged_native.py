"""The paths of the native paged kernels: each width, layout, format and way to share a tile."""

import pytest
import torch

from .accuracy import assert_same_bits
from .cases import each, each_mask, random_lengths
from .layouts import interleaved, moved, padded
from .paged_cases import each_call, each_native_widths, laid_out, make_paged, per_head
from .storage import Stored

# With a group of 4, these queries make up to 16, 32, 64 and 128 rows, and several blocks of them.
MIXED = {"lengths": [300, 0, 150, 333, 90, 260, 17], "queries": [1, 2, 7, 13, 30, 70, 0]}
each_8_bit_format = each("format", ["e4m3fn", "int8"])


def all_options(device, heads=8):
    slopes, sinks = per_head(device, 0.001, 0.03, heads), per_head(device, -1, 3, heads)
    return {"window_left": 141, "cap": 2.5, "slopes": slopes, "sinks": sinks}


@each("dtype", [torch.bfloat16, torch.float16])
@each_native_widths
def test_every_width_with_every_number_of_rows(native_backend, widths, dtype):
    make_paged(native_backend, **MIXED, widths=widths, dtype=dtype).check()


@each_native_widths
def test_every_width_in_pages_of_one_token(native_backend, widths):
    make_paged(native_backend, **MIXED, widths=widths, page_size=1).check()


@each_mask
@each_native_widths
def test_every_width_with_all_options(native_backend, widths, causal):
    options = all_options(native_backend.device)
    make_paged(native_backend, **MIXED, widths=widths, causal=causal, **options).check("batch_hnd")


@each("queries", [1, 5])
@pytest.mark.parametrize("heads", [(1, 1), (18, 3), (12, 6), (28, 4), (32, 8), (64, 1)], ids=str)
def test_heads_that_share_a_tile(native_backend, heads, queries):
    options = {"sinks": per_head(native_backend.device, -1, 3, heads[0]), "heads": heads}
    make_paged(native_backend, [700, 3, 130], queries, **options).check()


@pytest.mark.parametrize("page_size, with_options", [(1, False), (16, False), (16, True)])
@each("format", ["bf16", "e4m3fn"])
@each_native_widths
def test_pairs_of_heads_in_a_large_batch(native_backend, widths, format, page_size, with_options):
    """Requests of many rows, up to 64, have them once there are more items than SMs."""
    lengths, queries = [3000, 0, *random_lengths(22, 300)], [16, 9, 8, 17, 1, 5] * 4
    options = all_options(native_backend.device, 32) if with_options else {}
    options |= {"format": format, "widths": widths, "page_size": page_size}
    options |= {"window_left": 2000, "heads": (32, 8)}
    make_paged(native_backend, lengths, queries, scales="head", **options).check()


@each("queries", [5, 12])
@each("format", ["bf16", "int8"])
def test_pairs_of_heads_in_parts_of_their_own(native_backend, format, queries):
    """There are more items than SMs, but fewer pairs."""
    lengths = [900, *random_lengths(36, 250)]
    options = {"heads": (16, 4), "format": format, "scales": "head"}
    make_paged(native_backend, lengths, queries, **options).check()


@each("format", ["bf16", "e4m3fn"])
def test_decodes_beside_a_prefill_that_outweighs_them(native_backend, format):
    lengths, queries = [600, *random_lengths(30, 150)], [600, *[1, 2] * 15]
    make_paged(native_backend, lengths, queries, heads=(16, 2), format=format).check()


@each("dtype", [torch.bfloat16, torch.float16])
@each("rise", [0.02, 0.1, 3, -0.1])
def test_scores_that_rise_or_fall_along_the_keys(native_backend, rise, dtype):
    """With many rows the maximum is raised late, so weights pass through their whole range."""
    case = make_paged(native_backend, [500], 40, dtype=dtype)
    positions = torch.arange(500, device=case.q.device)
    case.keys.data[(*case.places(0), slice(None), 0)] = (positions[:, None] * rise).to(dtype)
    case.q[..., 0] = 1 / case.options.scale
    case.check(normal=False)


@each("scale", [-0.1, 0.0])
@each("with_options", [False, True])
def test_a_scale_that_is_not_positive(native_backend, scale, with_options):
    options = all_options(native_backend.device) if with_options else {}
    make_paged(native_backend, **MIXED, scale=scale, **options).check()


@each_call("batch", "asm")
@each("dtype", [torch.bfloat16, torch.float16])
def test_key_scales_of_each_sign(native_backend, call, dtype):
    """The heads of one tile then differ in it."""
    options = {"heads": (16, 4), "format": "e4m3fn", "scales": "head", "dtype": dtype}
    case = make_paged(native_backend, **MIXED, **options)
    case.but(k_scale=case.k_scale * case.k_scale.new_tensor([1, -1, 0, -1])).check(call)


@each("page_size", [1, 5, 8, 24, 48, 256])
@each("format", ["bf16", "e4m3fn"])
def test_pages_of_any_size(native_backend, format, page_size):
    options = {"heads": (8, 4), "format": format, "scales": "head", "page_size": page_size}
    make_paged(native_backend, [300, 77], [1, 40], **options).check()


@each("window_left", [-1, 77])
@each("page_size", [32, 48, 96])
@pytest.mark.parametrize("format, width", [("bf16", 64), ("e4m3fn", 64), ("int8", 128)])
def test_larger_boxes_beside_a_prefill(native_backend, format, width, page_size, window_left):
    options = {"heads": (16, 4), "widths": (width, width), "format": format, "scales": "head"}
    options |= {"page_size": page_size, "window_left": window_left}
    make_paged(native_backend, **MIXED, **options).check()


@each_call("batch", "hygon", "asm")
@each("dtype", [torch.bfloat16, torch.float16])
@each_8_bit_format
def test_8_bit_caches_in_every_layout(native_backend, call, format, dtype):
    batch = {"lengths": [400, 37], "queries": 6} if call == "hygon" else MIXED
    scales = "token" if call == "asm" else "head"
    make_paged(native_backend, **batch, format=format, scales=scales, dtype=dtype).check(call)


@each("page_size", [1, 16])
@each_8_bit_format
@each_native_widths
def test_8_bit_caches_of_every_width(native_backend, widths, format, page_size):
    options = {"format": format, "scales": "head", "page_size": page_size}
    options |= all_options(native_backend.device) if page_size == 1 else {}
    make_paged(native_backend, **MIXED, widths=widths, **options).check()


@each_call("hygon", "asm")
@each("runs", [1, 2, 3, 4, 8, 16])
@pytest.mark.parametrize(("format", "run"), [("bf16", 8), ("fp16", 8), ("int8", 16)])
def test_values_along_tokens_in_pages_of_any_size(native_backend, call, format, run, runs):
    dtype = torch.float16 if format == "fp16" else torch.bfloat16
    options = {"format": format, "dtype": dtype, "page_size": run * runs}
    make_paged(native_backend, [390, 21], 11 if runs % 2 else 2, **options).check(call)


@each("format", ["bf16", "e4m3fn"])
@each("evicted", [1, 130, 143])
@pytest.mark.parametrize(("call", "page_size"), [("hygon", 16), ("batch", 16), ("batch", 8)])
def test_a_window_that_begins_within_a_run_or_a_box(
    native_backend, call, page_size, format, evicted
):
    options = {"format": format, "page_size": page_size, "window_left": 299 - evicted}
    case = make_paged(native_backend, [300], **options)
    exact = case.exact()
    before = tuple(index[:evicted] for index in case.places(0))
    for stored in (case.keys, case.values):
        stored.data.view(torch.uint8)[before] = 0xFF  # NaN in both formats
    case.check(call, exact)


@each("queries", [1, 10])
def test_lengths_on_both_sides_of_the_shortest_that_is_split(native_backend, queries):
    make_paged(native_backend, list(range(70, 420, 29)), queries, heads=(4, 1)).check()


@each("size", [1e-12, -1.0, 1e12])
@each_8_bit_format
def test_token_scales_of_any_size(native_backend, format, size):
    case = make_paged(native_backend, [500, 40], format=format, scales="token")
    spread = torch.logspace(-4, 4, case.v_scale.shape[1], device=case.q.device)[:, None]
    case = case.but(v_scale=case.v_scale * spread * size)
    case.but(q=case.q * size, k_scale=case.k_scale / size).check("asm", normal=False)


def test_a_large_token_scale_hides_nothing_from_rows_that_do_not_see_it(native_backend):
    case = make_paged(native_backend, [40], 3, format="int8", scales="token")
    case.v_scale[tuple(index[-1] for index in case.places(0))] = 1e20
    case.check("asm", normal=False)


@each("alone", ["k_scale", "v_scale"])
@each("other", [None, 0.03])
def test_token_scales_for_one_cache_only(native_backend, alone, other):
    case = make_paged(native_backend, [200, 9], format="e4m3fn", scales="token")
    other = other and torch.tensor([other], device=case.q.device)
    case = case.but(**{"k_scale": other, "v_scale": other, alone: getattr(case, alone)})
    case.but(q=case.q / 32 if case.k_scale is None else case.q).check("asm")


def test_zero_nan_and_subnormal_codes(native_backend):
    case = make_paged(native_backend, [1], format="e4m3fn").but(v_scale=None)
    codes = torch.zeros_like(case.values.data, dtype=torch.uint8)
    codes[..., :5] = torch.tensor([0x00, 0x38, 0x80, 0x7F, 0x01])
    out, _ = case.but(values=Stored(codes.view(case.values.data.dtype), "e4m3fn")).run("batch")
    expected = out.new_tensor([0, 1, 0, torch.nan, 2**-9]).expand(1, 1, 8, 5)
    torch.testing.assert_close(out[..., :5], expected, rtol=0, atol=0, equal_nan=True)


def test_strided_caches_and_unaligned_queries(native_backend):
    case = make_paged(native_backend, [170, 20], [2, 1])
    cache = moved(case.keys.data, interleaved(0)), moved(case.values.data, padded(3, 8, 16))
    case.check(case.run("batch", q=moved(case.q, padded(2, 1, 2)), kv_cache=cache))


def test_many_short_requests(native_backend):
    make_paged(native_backend, random_lengths(500, 20), heads=(8, 4)).check()


PREFILLS = {  # the queries of each request, which has 16 rows for each
    "one of many blocks": [1, 530, 2],
    "long beside short": [9, 150, 17, 0, 90, 24],
    "all short": [17, 9, 24, 10] * 5,
    "more requests than threads": [1] * 140 + [70, 9] + [1] * 130 + [45],
}


def check_prefills(where, queries):
    options = {"heads": (16, 1), "widths": (64, 64), "window_left": 70}
    make_paged(where, [count + 5 for count in queries], queries, **options).check()


@pytest.mark.parametrize("queries", PREFILLS.values(), ids=PREFILLS)
def test_parts_that_begin_within_a_prefill(native_backend, queries):
    check_prefills(native_backend, queries)


FEW_ITEMS = {  # lengths, queries
    "whole": ([500, 300], [200, 20]),
    "in several parts": ([2500], [40]),
    "in many parts": ([2700, 1500, 90], [20, 1, 9]),
    "beside a longer decode": ([768, 1400, 0], [255, 1, 1]),
    "too short to cut": ([200], [150]),
}


@each("window_left", [-1, 190])
@each("format", [None, "e4m3fn"])
@pytest.mark.parametrize("batch", FEW_ITEMS.values(), ids=FEW_ITEMS)
def test_fewer_items_of_many_rows_than_processors(native_backend, batch, format, window_left):
    make_paged(native_backend, *batch, format=format, window_left=window_left).check()


@each("format", [None, "e4m3fn"])
def test_a_short_prefill_after_a_long_context(native_backend, format):
    """A part takes the end of such an item after its other pieces."""
    options = {"heads": (16, 2), "widths": (64, 64), "format": format}
    make_paged(native_backend, [8500, 300, 8300], [330, 1, 320], **options).check()


@each("window_left", [-1, 700])
@each("queries", [[6], [5, 12, 1], [1, 80, 0, 7]])
@pytest.mark.parametrize("heads", [(12, 3), (28, 7), (32, 8), (96, 8)], ids=str)
def test_bands_of_cache_heads(native_backend, heads, queries, window_left):
    """They need over 16 rows, and 1,024 tokens to a request."""
    lengths = [2900, 600, 3, 900][: len(queries)]
    make_paged(native_backend, lengths, queries, heads=heads, window_left=window_left).check()


@each("page_size", [1, 16])
@each_native_widths
def test_queries_that_come_between_tiles(native_backend, widths, page_size):
    """Those of over 64 rows take a stage. Short items put them in each, and with each copier."""
    queries = [17, 32, 1, 20, 12, 25, 40] * (2 if native_backend.device.type == "cpu" else 40)
    lengths = random_lengths(len(queries), 200)
    make_paged(native_backend, lengths, queries, widths=widths, page_size=page_size).check()


@each("queries", [9, 16, 17, 40])
@each_native_widths
def test_many_rows_over_a_long_8_bit_cache(native_backend, widths, queries):
    """Blocks pass between few rows and many, after odd and even numbers of steps."""
    lengths = [5000, *random_lengths(90, 330)]
    options = {"format": "e4m3fn", "scales": "head", "widths": widths}
    make_paged(native_backend, lengths, [queries, *[queries, 1, 20] * 30], **options).check()


@each_native_widths
def test_many_rows_that_wait_for_memory(native_backend, widths):
    """Warps of one warpgroup then disagree on whether the next tile has come."""
    call = make_paged(native_backend, [9000, 11000, 7000, 10500], 7, heads=(44, 4), widths=widths)
    exact = call.exact()
    for _ in range(3):
        call.check(exact=exact)


@pytest.mark.parametrize("page_size, cap", [(1, 0.0), (16, 0.0), (16, 30.0)])
@each("format", [None, "e4m3fn"])
@each_native_widths
def test_a_causal_prefill_never_changes(hopper, widths, format, page_size, cap):
    """A masked tile that lands just as a warp looks for it must not pass for a plain one, and
    no tile may land on queries that a warp has yet to read."""
    options = {"heads": (48, 4), "widths": widths, "format": format, "page_size": page_size}
    call = make_paged(hopper, [1900, 400], [1900, 4], cap=cap, **options)
    attention, arguments = call.planned(), call.run_arguments()
    first = attention.run(**arguments)[0].clone()
    crowd = torch.empty(2**26, dtype=torch.int8, device=first.device)
    changed = torch.zeros((), dtype=torch.int64, device=first.device)
    for repeat in range(600):
        if repeat % 3 == 0:
            crowd.zero_()  # tiles then come from memory, and late
        changed += (attention.run(**arguments)[0] != first).any()
    assert changed.item() == 0


@each("format", [None, "e4m3fn"])
@each_native_widths
def test_a_high_score_late_in_a_long_piece(native_backend, widths, format):
    """Only some warps must raise their maxima, in the midst of steps that keep them."""
    options = {"heads": (12, 1), "widths": widths, "format": format}
    call = make_paged(native_backend, [700] * 140, 10, **options)
    call.q[..., 0] = 0
    call.q[::7, :, 0] = 40 / call.options.scale
    keys = call.keys.data
    first = torch.zeros(keys.shape[:3], device=keys.device)
    for request in range(140):
        pages, places = call.places(request)
        first[pages[300 + request], places[300 + request]] = 24 if format else 1
    keys[..., 0] = first.to(keys.dtype)
    call.check(normal=False)


@pytest.mark.parametrize("queries, cap", [(1, 0.0), (4, 2.5), (8, 0.0), (8, 2.5)])
@each("format", [None, "e4m3fn", "int8"])
@each_native_widths
def test_few_rows_alone_and_beside_many(native_backend, widths, format, queries, cap):
    """The two calls have different kernels, which batch invariance must not show."""
    options = {"widths": widths, "cap": cap}
    options |= {"format": format, "scales": "head"} if format else {}
    case = make_paged(native_backend, [40, 0, 70, 900], [20, *[queries] * 3], **options)
    case.requests([1, 2, 3]).check()
    results = []
    for batch in (case.requests([3]), case):
        out, lse = batch.run("batch", attention=batch.planned(enable_batch_invariant=True))
        results.append((out[:, -queries:], lse[..., -queries:]))
    assert_same_bits(*results)


def test_a_long_unpaged_prefill(native_backend):
    options = {"heads": (4, 4), "widths": (192, 128)}
    make_paged(native_backend, [700, 45], [600, 45], **options).check("varlen")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"widths": (72, 72)}, "no native kernel for widths of 72/72"),
        ({"widths": (96, 96), "format": "int8"}, "no native kernel for widths of 96/96"),
    ],
)
def test_what_has_no_kernel_is_refused_with_the_reason(native_backend, options, reason):
    with pytest.raises(ValueError, match=reason):
        make_paged(native_backend, [20], **options).run("batch")


def test_a_cache_that_is_not_aligned_is_refused(native_backend):
    case = make_paged(native_backend, [20])
    keys = moved(laid_out(case.keys.data, "NHD"), padded(3, 1, 0))
    with pytest.raises(ValueError, match="aligned runs of 16 bytes"):
        case.run("batch", kv_cache=(keys, case.values.data))
