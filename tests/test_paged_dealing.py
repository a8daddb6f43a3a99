"""On Hopper, a plan of short requests has its items dealt out whole, from the longest."""

from collections import Counter

import pytest
import torch

import flash_mla_rocm as mla
from flash_mla_rocm.device import hardware

from .cases import each, each_mask, random_lengths
from .paged_cases import each_native_widths, make_paged

WIDE = {"widths": (128, 128)}


def test_a_causal_prefill_pairs_its_long_items_with_its_short_ones(hopper):
    items = make_paged(hopper, [1024], 1024, heads=(32, 8), **WIDE).recorded_items()
    assert Counter(item.tiles for item in items) == dict.fromkeys(range(1, 17), 16)
    loads = Counter()
    for item in items:
        loads[item.block] += item.tiles
    assert len(loads) == hardware(hopper).processors
    assert max(loads.values()) < 1.25 * sum(loads.values()) / len(loads)


def test_blocks_that_take_one_item_more_get_the_shortest(hopper):
    """Each query is one block of rows, so there are two items more than three for each SM."""
    count = 3 * hardware(hopper).processors + 2
    lengths = [60 + 64 * (request % 5) for request in range(count)]
    items = make_paged(hopper, lengths, heads=(128, 1), **WIDE).recorded_items()
    taken = Counter(item.block for item in items)
    assert sorted(item.query for item in items) == list(range(count))
    assert [item.tiles for item in items if taken[item.block] > 3] == [1] * 8


def test_short_decodes_get_a_block_for_each_head(hopper):
    items = make_paged(hopper, [250] * 6, heads=(16, 4), **WIDE).recorded_items()
    assert sorted(item.block for item in items) == list(range(24))
    assert {item.tiles for item in items} == {4}


def test_one_long_request_among_short_ones_is_still_cut(hopper):
    items = make_paged(hopper, [2000, *[20] * 20], heads=(4, 1), **WIDE).recorded_items()
    assert max(item.tiles for item in items) < 8


@pytest.mark.parametrize(("spare", "is_cut"), [(0, False), (500, True)])
def test_spare_ids_count_towards_the_longest_request(hopper, spare, is_cut):
    """A graph of the plan could be given a request that fills them."""
    case = make_paged(hopper, [320] * 4, heads=(4, 1), **WIDE)
    ids = torch.nn.functional.pad(case.plan_arguments()["kv_indices"], (0, spare))
    buffer = torch.empty(2**12, dtype=torch.int64, device=hopper)
    attention = case.planned(kv_indices=ids, use_profiler=True)
    case.check(case.batch(attention=attention, profiler_buffer=buffer))
    assert (len(mla.read_timeline(buffer)) > 4) == is_cut


@each("format", [None, "e4m3fn", "int8"])
@each("requests", [3, 24, 150])
@each_native_widths
def test_requests_of_every_number_of_rows(hopper, widths, requests, format):
    queries = ([70, 1, 0, 9, 33, 5, 17] * 22)[:requests]
    lengths = list(map(max, queries, random_lengths(requests, 200)))
    make_paged(hopper, lengths, queries, heads=(16, 4), widths=widths, format=format).check()


@each_mask
@each("queries", [1, 6, 12, 30])
@each("requests", [33, 34, 66, 67])
def test_about_as_many_items_as_blocks(hopper, requests, queries, causal):
    lengths = [100 + request for request in range(requests)]
    make_paged(hopper, lengths, queries, heads=(16, 4), causal=causal, **WIDE).check()


@pytest.mark.parametrize(
    ("requests", "heads"), [(1017, (1, 1)), (1018, (1, 1)), (508, (8, 8)), (509, (8, 8))]
)
def test_a_roster_that_is_full_and_one_that_would_overflow(hopper, requests, heads):
    """It has 1,024 slots and 4,095 items. In HND each head of a request is one."""
    make_paged(hopper, [20] * requests, heads=heads).check("batch_hnd")
