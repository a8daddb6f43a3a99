"""Hopper's short loops for the tiles that all of an item's rows see, and the ways out of them."""

from .cases import each, each_mask
from .paged_cases import each_native_widths, make_paged


def prefill(device, **options):
    """It has items enough that each SM takes dozens of tiles in a row."""
    return make_paged(device, [6000], 500, heads=(32, 4), **{"widths": (128, 128)} | options)


@each("page_size", [1, 8, 256])
@each("format", [None, "e4m3fn"])
@each_native_widths
def test_a_few_missing_pages(hopper, widths, format, page_size):
    case = prefill(hopper, widths=widths, format=format, page_size=page_size)
    case.table[0, [token // page_size for token in (1400, 1600, 2943, 4096)]] = -1
    case.check()


@each_mask
@each("page_size", [1, 16])
@each("cap", [0.0, 2.5])
def test_a_window_with_whole_tiles_inside(hopper, cap, page_size, causal):
    prefill(hopper, page_size=page_size, window_left=3001, cap=cap, causal=causal).check()


@each("page_size", [1, 16])
def test_a_cap_forgets_the_pages_that_a_stage_lacked(hopper, page_size):
    case = prefill(hopper, page_size=page_size, cap=2.5)
    case.table[0, 2000 // page_size : 2100 // page_size] = -1
    case.check()


@each("page_size", [1, 16])
def test_a_page_past_the_cache_spoils_every_row(hopper, page_size):
    case = prefill(hopper, page_size=page_size)
    pages = case.plan_arguments()["kv_indices"]
    attention = case.planned(kv_indices=pages)
    pages[3000 // page_size] = len(case.keys.data)
    assert attention.run(**case.run_arguments())[0].isnan().all()


@each_native_widths
def test_an_unpaged_cache(hopper, widths):
    prefill(hopper, widths=widths).check("varlen")


def wide_decodes(device, **options):
    """An SM takes several items that share no tokens, and whose lengths end all over a tile."""
    lengths = [700 + request for request in range(150)]
    return make_paged(device, lengths, 8, heads=(28, 2), **options)


@each("format", [None, "e4m3fn", "int8"])
@each_native_widths
def test_decodes_in_pages_of_one_token(hopper, widths, format):
    case = wide_decodes(hopper, widths=widths, format=format, page_size=1)
    case.table[::7, 300] = -1
    case.table[3::7, 699] = -1
    case.check()


@each_mask
@each("page_size", [1, 8, 32])
@each("format", [None, "e4m3fn"])
def test_the_tile_after_a_loop_may_end_anywhere(hopper, format, page_size, causal):
    lengths = [1150 + 5 * request for request in range(28)]
    shape = {"heads": (32, 4), "widths": (64, 64), "format": format, "page_size": page_size}
    make_paged(hopper, lengths, 40, causal=causal, **shape).check()
