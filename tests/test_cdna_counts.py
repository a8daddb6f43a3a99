"""The emulator counts bank conflicts, matrix instructions and narrow loads as it should."""

from collections import Counter

import numpy as np
import pytest
import torch

from .cdna import budgets, counts
from .cdna.banks import extra_cycles
from .cdna.counts import Counts
from .cdna.wave import LANES
from .test_cdna_emulator import THREADS, run

READ, WRITE = True, False
WAVES = THREADS // 64


def cycles(arch, size, reading, addresses, lanes=LANES):
    active = np.isin(LANES, lanes)
    return extra_cycles(arch, size, reading, np.asarray(addresses, np.uint32), active)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])
@pytest.mark.parametrize("size", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("reading", [READ, WRITE])
def test_consecutive_or_equal_addresses_never_conflict(arch, size, reading):
    assert cycles(arch, size, reading, size * LANES) == 0
    assert cycles(arch, size, reading, 0 * LANES) == 0


@pytest.mark.parametrize(
    ("arch", "size", "stride", "expected"),
    [
        ("gfx942", 4, 8, 2),  # two phases, each twice as long
        ("gfx942", 4, 128, 62),
        ("gfx942", 4, 132, 0),
        ("gfx950", 4, 128, 31),  # one phase, over two banks
        ("gfx942", 8, 128, 60),
        ("gfx942", 16, 1152, 56),  # rows of 576 bfloat16
        ("gfx942", 16, 1168, 0),
        ("gfx950", 16, 1152, 28),
    ],
)
def test_a_column_of_rows(arch, size, stride, expected):
    assert cycles(arch, size, READ, stride * LANES) == expected


@pytest.mark.parametrize(
    ("arch", "size", "reading", "lane", "phase"),
    [
        ("gfx942", 4, READ, 32, [*range(32, 64)]),
        ("gfx942", 8, READ, 16, [*range(16, 32)]),
        ("gfx942", 16, READ, 0, [0, 1, 2, 3, 20, 21, 22, 23]),
        ("gfx942", 16, READ, 44, [44, 45, 46, 47, 56, 57, 58, 59]),
        ("gfx942", 16, WRITE, 8, [*range(8, 16)]),
        ("gfx950", 8, READ, 0, [*range(32)]),
        ("gfx950", 8, WRITE, 0, [*range(16)]),
        ("gfx950", 16, READ, 0, [*range(4), *range(12, 16), *range(20, 28)]),
        ("gfx950", 16, READ, 36, [*range(36, 44), *range(48, 52), *range(60, 64)]),
    ],
)
def test_two_lanes_meet_only_within_a_phase(arch, size, reading, lane, phase):
    others = [other for other in range(64) if other != lane]
    met = [other for other in others if cycles(arch, size, reading, [0, 256], [lane, other])]
    assert met == [other for other in phase if other != lane]


def counted(*lines):
    run(*lines, lds=16 * THREADS)
    return counts.launches.pop()


def test_conflicts_are_counted_by_instruction():
    single, double = "ds_read_b32 v3, v4", "ds_read2_b32 v[5:6], v4 offset1:1"
    conflicts = counted("v_lshlrev_b32 v4, 3, v0", single, double, "ds_read_b32 v3, v1").conflicts
    assert conflicts == {single: 2 * WAVES, double: 4 * WAVES}


def test_a_large_product_counts_as_two():
    small = "v_mfma_f32_16x16x16_f16 v[8:11], v[4:5], v[6:7], 0"
    large = "v_mfma_f32_32x32x8_f16 v[8:23], v[4:5], v[6:7], 0"
    assert counted(small, large).products == 3 * WAVES


def test_narrow_loads_count_each_byte_of_a_tensor_once():
    tensor, tally = torch.zeros(64, dtype=torch.uint8), Counts("kernel")
    start = tensor.data_ptr()
    tally.loaded(start + np.array([0, 16, 32]), 16)
    tally.loaded(start + np.array([0, 0, 4, 64, -8]), 8)
    assert tally.narrow_bytes(tensor) == 12


def test_loads_reach_the_count():
    assert [size for _, size in counted().narrow_loads] == [4] * WAVES


@pytest.mark.parametrize(
    ("products", "conflicts", "width", "message"),
    [
        (140, 5, 16, None),
        (141, 5, 16, "141 matrix instructions, where 128 would do"),
        (128, 6, 16, "1 cycles of bank conflicts"),
        (128, 5, 8, "8 bytes of a token come in loads of under 16"),
    ],
)
def test_the_budget_is_for_what_more_tokens_add(products, conflicts, width, message):
    cache = torch.zeros(budgets.LONG, 16, dtype=torch.uint8)
    short = Counts("kernel", products=1000, conflicts=Counter(read=5))
    long = Counts("kernel", products=1000 + products, conflicts=Counter(read=conflicts))
    long.loaded(cache.data_ptr() + 16 * np.arange(budgets.LONG), width)
    workload = budgets.Workload(None, 16, 256, [cache])
    found = list(budgets.faults(short, long, workload, "gfx942"))
    assert [fault[: len(message)] for fault in found] == ([message] if message else [])
