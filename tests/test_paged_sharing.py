"""How Hopper shares out a prefill that has fewer items than SMs, or a long context."""

from collections import Counter

import pytest
import torch

from flash_mla_rocm.device import hardware

from .cases import each, each_mask
from .paged_cases import each_call, make_paged, on_the_line, per_head


def recorded_items(case):
    with on_the_line():
        return case.recorded_items()


def long_context(device, decodes=140, **options):
    """With more requests than SMs, most parts lie within one of its items, and wrap round."""
    lengths, queries = [20000, *[30] * decodes], [100, *[1] * decodes]
    return make_paged(device, lengths, queries, **{"heads": (4, 1), "widths": (128, 128)} | options)


@each("decodes", [0, 3, 9, 14, 40])
def test_a_long_context_beside_decodes(hopper, decodes):
    """Its items have parts of their own until the decodes leave too few."""
    long_context(hopper, decodes).check()


@each("page_size", [1, 5, 16, 48])
@each("format", [None, "e4m3fn"])
@pytest.mark.parametrize("widths", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
def test_parts_that_wrap_round(hopper, widths, format, page_size):
    long_context(hopper, widths=widths, format=format, page_size=page_size).check()


@each_mask
@each("option", ["window_left", "slopes", "cap"])
def test_a_long_context_whose_positions_matter(hopper, option, causal):
    options = {"window_left": 12345, "slopes": per_head(hopper, 1e-4, 1e-3, 4), "cap": 2.5}
    long_context(hopper, causal=causal, **{option: options[option]}).check()


@each("page_size", [1, 16])
@each("apart", [11, 1009])
def test_missing_pages_in_parts_that_wrap_round(hopper, page_size, apart):
    case = long_context(hopper, page_size=page_size)
    case.table[0, 3::apart] = -1
    case.check()


@each_call("batch_hnd", "asm")
def test_scales_in_parts_that_wrap_round(hopper, call):
    scales = "token" if call == "asm" else "head"
    long_context(hopper, heads=(8, 2), format="int8", scales=scales).check(call)


def test_short_items_that_nearly_fill_the_sms_stay_whole(hopper):
    """The longest is half as long again as a share."""
    blocks = hardware(hopper).processors // 2 - 3
    length = 16 * blocks
    items = recorded_items(make_paged(hopper, [length], length, heads=(16, 2), widths=(128, 128)))
    assert len(items) == len({item.block for item in items}) == 2 * blocks


def tiles_to_one_of_the_prefill(items):
    """The most that a part takes of a decode, over the most that one takes of the first request."""
    most = Counter()
    for item in items:
        most[item.query > 0] = max(most[item.query > 0], item.tiles)
    return most[True] / most[False]


def test_decodes_of_half_an_item_get_more_tiles_than_a_prefill(hopper):
    """Their tiles take less time."""
    case = make_paged(hopper, [30000] * 5, [40, 6, 6, 6, 6], heads=(8, 1), widths=(128, 128))
    assert tiles_to_one_of_the_prefill(recorded_items(case)) > 1


@pytest.mark.parametrize(
    ("width", "least", "most"), [(128, 1.1, 1.3), (192, 1.4, 1.6), (256, 0.95, 1.05)]
)
def test_decodes_of_half_an_item_gain_more_over_wide_tokens(hopper, width, least, most):
    """The widest are paced instead. There are too many for each to have parts of its own."""
    lengths, queries = [30000, *[30000] * 3, *[9] * 130], [24, *[6] * 133]
    case = make_paged(hopper, lengths, queries, heads=(8, 1), widths=(width, width))
    assert least < tiles_to_one_of_the_prefill(case.recorded_items()) < most


def test_paced_decodes_and_a_prefill_that_nearly_fill_the_sms_stay_whole(hopper):
    requests = hardware(hopper).processors // 2 - 6
    queries = [23, *[5] * (requests - 1)]
    case = make_paged(hopper, [3000] * requests, queries, heads=(22, 2), widths=(256, 256))
    items = recorded_items(case)
    assert len(items) == len({item.block for item in items}) == 2 * (requests + 1)


@each("window_left", [-1, 700])
@each("page_size", [8, 16, 256])
@each("prefill", [6, 30])
def test_paced_pieces_among_others(hopper, prefill, page_size, window_left):
    """Tiles that are trimmed or lack a page, and shared pieces, come between paced ones."""
    lengths = [2500, *[1 + 613 * request % 3000 for request in range(1, 70)]]
    queries = [prefill, *[1 + request % 6 for request in range(1, 70)]]
    shape = {"heads": (20, 2), "widths": (256, 256), "page_size": page_size}
    case = make_paged(hopper, lengths, queries, window_left=window_left, **shape)
    case.table[::3, 900 // page_size] = -1
    with on_the_line():
        case.check()


@each("pieces", [2, 3, 4, 5])
@each("dtype", [torch.bfloat16, torch.float16])
@each("width", [64, 192, 256])
def test_items_in_a_few_pieces(hopper, width, dtype, pieces):
    """The combine has a way for each count."""
    requests = hardware(hopper).processors // pieces
    shape = {"heads": (15, 1), "widths": (width, width), "dtype": dtype}
    sinks = per_head(hopper, -1, 9, 15)
    items = recorded_items(make_paged(hopper, [5000] * requests, 7, sinks=sinks, **shape))
    assert pieces in Counter(item.query for item in items).values()


def test_a_prefills_tile_is_worth_two_8_bit_ones_of_one_warp_but_not_of_two(hopper):
    def tiles(queries):
        shape = {"heads": (16, 1), "widths": (128, 128), "format": "e4m3fn"}
        case = make_paged(hopper, [60000] * 3, [64, *[queries] * 2], **shape)
        return tiles_to_one_of_the_prefill(recorded_items(case))

    assert tiles(2) < 2 < tiles(1)


@pytest.mark.parametrize(("format", "width"), [("e4m3fn", 128), ("e4m3fn", 256), (None, 64)])
def test_decodes_of_two_warps_rows_get_fewer_tiles_than_those_of_one(hopper, format, width):
    """Beside a prefill, which would otherwise wait for them."""

    def tiles(queries):
        shape = {"heads": (16, 1), "widths": (width, width), "format": format}
        case = make_paged(hopper, [90000] * 3, [32, *[queries] * 2], **shape)
        return tiles_to_one_of_the_prefill(case.recorded_items())

    assert tiles(2) < 0.9 * tiles(1)


def test_decodes_get_fewer_tiles_if_they_are_a_slight_part(hopper):
    def tiles(length):
        case = make_paged(hopper, [length, 30000], [6, 1], heads=(8, 1), widths=(128, 128))
        return tiles_to_one_of_the_prefill(case.recorded_items())

    assert tiles(150000) < 0.8 * tiles(30000)


@each("rows", [129, 130, 160, 192, 193, 257, 400])
@pytest.mark.parametrize(("format", "width"), [(None, 128), (None, 256), ("e4m3fn", 64)])
def test_a_long_context_whose_last_item_takes_rows_from_the_one_before(hopper, format, width, rows):
    shape = {"heads": (2, 2), "widths": (width, width), "format": format}
    case = make_paged(hopper, [8192, 8191, 12000, 9000], [rows, rows, rows, 3], **shape)
    with on_the_line():
        case.check()


@pytest.mark.parametrize(("call", "window"), [("batch_hnd", 70), ("asm", -1), ("varlen", -1)])
def test_a_last_item_that_begins_within_a_query(hopper, call, window):
    shape = {"heads": (14, 2), "widths": (128, 128), "window_left": window}
    make_paged(hopper, [9000, 20000], [22, 41], **shape).check(call)


@pytest.mark.parametrize(("length", "is_cut"), [(384, False), (640, True)])
def test_a_short_list_of_pages_is_spared_the_combine(hopper, length, is_cut):
    case = make_paged(hopper, [length, *[9] * 4], 8, heads=(8, 1), widths=(128, 128), page_size=64)
    assert (len(recorded_items(case)) > 5) == is_cut
