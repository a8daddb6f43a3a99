"""What is particular to the Triton backend. The tests of the public calls run on it too."""

import itertools
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from flash_mla_rocm import backends, use_backend
from flash_mla_rocm.backends import triton as backend
from flash_mla_rocm.backends.triton import tiles
from flash_mla_rocm.device import Hardware
from flash_mla_rocm.params import ScheduleParams, Sharing, sharing

from .accuracy import assert_same_bits
from .cases import each, make_case, one_row_plan
from .conftest import HAS_GPU, HAS_TRITON
from .triton_calls import Case, decode_params

ARCHS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "sm80", "sm86", "sm89", "sm90", "sm100", "sm120"]
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu) if HAS_GPU else "cpu"])
def device(request):
    if not HAS_TRITON:
        pytest.skip("needs Triton")
    with use_backend("triton"):
        yield torch.device(request.param)


@pytest.fixture
def tile_as(monkeypatch):
    """Makes the backend take tiles that it would otherwise only choose on some GPUs."""

    def force(forced):
        monkeypatch.setattr("flash_mla_rocm.backends.triton.work.decode_tiles", lambda *_: forced)

    return force


def plan_on(name, lengths, cut):
    plan = lengths.new_full((cut.parts, 8), -7)
    num_splits = lengths.new_full((len(lengths) + 1,), -7)
    backends.load(name).run(ScheduleParams(lengths, cut, plan, num_splits))
    return plan.tolist(), num_splits.tolist()


@each("b", [0, 1, 1023, 1024, 1025, 65537])
@each("longest", [200, 2**31 - 1])
def test_scheduler_gives_the_integers_of_the_reference(device, b, longest):
    rng = random.Random(b)
    choices = [rng.choice([-5, 0, longest, rng.randint(0, longest)]) for _ in range(b)]
    lengths = torch.tensor(choices, dtype=torch.int32)
    for cut in (Sharing(1, 2), Sharing(3 if b > 2000 else 11, 1)):
        assert plan_on("triton", lengths.to(device), cut) == plan_on("reference", lengths, cut)


@pytest.mark.parametrize(
    ("lengths", "page_size"),
    [([1], 64), ([200], 5), ([64, 0, 400, 3, 130], 64)],
    ids=["one-token", "fewer-tiles-than-slices", "uneven"],
)
def test_parts_cut_into_slices(device, tile_as, lengths, page_size):
    tile_as(tiles.Tiles(rows=16, tokens=32, warps=4, stages=2, programs=3))
    shapes = {"h_q": 6, "s_q": 3, "d": 56, "d_v": 40, "page_size": page_size}
    case = make_case(device, lengths, causal=True, **shapes)
    case.check()
    whole = case.decode(one_row_plan(case))
    case.check(whole)
    last = case.requests(slice(-1, None))
    assert_same_bits(last.decode(one_row_plan(last)), [result[-1:] for result in whole])


@each("pieces", [4, 5, 17, 65, 260])
def test_each_shape_of_the_combine(device, tile_as, pieces):
    tile_as(tiles.Tiles(rows=16, tokens=64, warps=4, stages=1, programs=pieces // 8 + 1))
    make_case(device, [64 * pieces], h_q=5, d=64, d_v=48).check()


def test_fewer_parts_than_planned_where_scratch_would_not_fit(device, monkeypatch):
    monkeypatch.setattr(tiles, "SCRATCH_BYTES_PER_PROCESSOR", 2100)
    make_case(device, [300, 70, 500], d=64, d_v=32).check()


@needs_triton
@pytest.mark.parametrize("arch", ARCHS)
def test_scratch_and_grid_are_bounded(arch):
    from flash_mla_rocm.backends.triton.combine import Scratch
    from flash_mla_rocm.backends.triton.launch import launches

    shapes = itertools.product([1, 20, 64, 128], [1, 3, 65536], [(576, 512), (1024, 1024), (8, 3)])
    settings = itertools.product(shapes, [8, 132, 304], ["bf16", "int8"])
    for (heads, s_q, (d, d_v)), processors, form in settings:
        with torch.device("meta"):
            case = Case(heads, d, d_v, form=form)
            params = decode_params(case, b=65536, s_q=s_q, processors=processors)
        if tiles.why_no_tiles(tiles.Keys(d, d_v, form == "int8"), arch):
            assert d == 1024
            continue
        decode, *combine = launches(params, Hardware(arch, arch, processors))
        (scratch,) = (item for item in decode.arguments if isinstance(item, Scratch))
        used = scratch.weighted.nbytes + scratch.statistics.nbytes + scratch.records.nbytes
        assert used + scratch.queries.nbytes <= processors * 512 * 1024
        assert bool(used) == bool(combine)
        assert 0 < decode.programs < 2**31


@each("rows", [1, 16, 20, 48, 128, 256])
def test_one_request_can_fill_a_hopper(rows):
    chosen = tiles.decode_tiles(rows, tiles.Keys(576, 512, page_size=64), "sm90")
    grid = tiles.decode_grid(chosen, rows, 1, 512, sharing(rows, 1, 132).parts, True, 132)
    assert grid.split
    assert grid.programs >= 132


def test_keys_too_wide_for_shared_memory_are_named():
    assert "8192 channels" in tiles.why_no_tiles(tiles.Keys(8192, 4096), "gfx942")


@needs_triton
def test_cpu_tensors_need_the_interpreter(monkeypatch):
    params = decode_params(Case())
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert "TRITON_INTERPRET=1" in backend.why_not(params)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert backend.why_not(params) is None


def test_backend_says_that_triton_is_missing():
    script = (
        "import sys; sys.modules['triton'] = None\n"
        "from flash_mla_rocm.backends import triton\n"
        "from tests.triton_calls import Case, decode_params\n"
        "print(triton.why_not(decode_params(Case())))"
    )
    root = Path(__file__).parents[1]
    said = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
    assert said.startswith("Triton is not installed")
