"""Plans cover every tile once, are balanced, and are the same integers on every backend."""

from itertools import accumulate

import pytest
import torch

from flash_mla_rocm import get_mla_metadata, use_backend
from flash_mla_rocm.device import hardware
from flash_mla_rocm.params import sharing

from .cases import each, int32, random_lengths
from .poison import poisoned_allocations

TILE = 64
BATCHES = {
    "none": [],
    "one_empty": [0],
    "one_token": [1],
    "one_long": [1_000_000],
    "all_empty": [0] * 300,
    "tile_edges": [63, 64, 65, 0, 127, 128, 129],
    "equal": [4096] * 128,
    "uneven": random_lengths(37, 8000),
    "skewed": [*random_lengths(50, 100), 262_144, *random_lengths(50, 100, seed=1)],
    "negative": [70, -1, -(2**31), 700],
    "total_past_32_bits": [2**31 - 1] * 200,
}
each_batch = pytest.mark.parametrize("lengths", BATCHES.values(), ids=BATCHES)


def check_plan(device, lengths, rows, h_kv):
    on_device = int32(lengths, device)
    with poisoned_allocations(device):
        plan, num_splits = get_mla_metadata(on_device, rows, h_kv)
    with use_backend("reference"):
        expected = get_mla_metadata(on_device, rows, h_kv)
    parts, request_cost = sharing(rows, h_kv, hardware(device).processors)
    assert (plan.shape, num_splits.shape) == ((parts, 8), (len(lengths) + 1,))
    assert plan.dtype == num_splits.dtype == torch.int32
    assert plan.device == num_splits.device == device
    assert plan.tolist() == expected[0].tolist()
    torch.testing.assert_close(num_splits, expected[1], rtol=0, atol=0)

    tiles = [max(-(-length // TILE), 1) for length in lengths]
    covered, splits, costs = [0] * len(tiles), [0] * len(tiles), []
    for row in plan.tolist():
        costs.append(0)
        for request, first, end in pieces(row, tiles):
            assert first == covered[request] < end <= tiles[request], row
            covered[request] = end
            splits[request] += 1
            costs[-1] += request_cost + end - first
    assert covered == tiles
    assert num_splits.tolist() == [0, *accumulate(splits)]
    # A part pays again for the one request that it takes over from the part before it.
    mean = -(-(sum(tiles) + request_cost * len(tiles)) // parts)
    assert max(costs) <= mean + request_cost


def pieces(row, tiles):
    """The (request, first tile, end tile) that one row of a plan names."""
    first_request, first_tile, end_request, end_tile = row[:4]
    for request in range(first_request, end_request + 1):
        first = first_tile if request == first_request else 0
        end = end_tile if request == end_request else tiles[request]
        if first != end:
            yield request, first, end


@each_batch
@pytest.mark.parametrize(("rows", "h_kv"), [(16, 1), (128, 1), (33, 3), (20_000, 1)])
def test_plans(backend, rows, h_kv, lengths):
    check_plan(backend.device, lengths, rows, h_kv)


@each("b", [31, 32, 33, 127, 129, 255, 257, 1023, 1024, 1025, 4097, 8192, 12_000, 65_535, 65_536])
def test_any_batch_size(backend, b):
    check_plan(backend.device, random_lengths(b, 5000, seed=b), 16, 1)


def test_a_plan_worked_out_by_hand():
    """On 8 parts, 3 + 1 + 9 tiles and a unit for each request make 2 units a part."""
    plan, num_splits = get_mla_metadata(int32([130, 0, 576], "cpu"), 16, 1)
    cuts = [(0, 0), (0, 1), (1, 0), (2, 0), (2, 1), (2, 3), (2, 5), (2, 7), (3, 0)]
    assert plan.tolist() == [[*cuts[p], *cuts[p + 1], 0, 0, 0, 0] for p in range(8)]
    assert num_splits.tolist() == [0, 2, 3, 8]


@pytest.mark.parametrize(("rows", "h_kv", "blocks"), [(1, 1, 1), (64, 1, 1), (65, 1, 2), (8, 4, 4)])
def test_the_row_count_fits_the_buffers_that_engines_keep(device, rows, h_kv, blocks):
    for lengths in ([1], [9000] * 300):
        plan, _ = get_mla_metadata(int32(lengths, device), rows, h_kv)
        assert len(plan) == hardware(device).processors // blocks


def test_int64_strided_and_unaligned_lengths(backend):
    lengths = int32(random_lengths(40, 3000), backend.device)
    expected = get_mla_metadata(lengths, 16, 1)
    strided = lengths.repeat_interleave(2)[::2]
    unaligned = torch.cat([lengths[:1], lengths])[1:]
    for form in (lengths.long(), strided, unaligned):
        assert all(map(torch.equal, get_mla_metadata(form, 16, 1), expected))
