"""What is particular to Triton's paged kernels, judged by the reference's unrounded results."""

import itertools
import random

import pytest
import torch

from flash_mla_rocm import backends
from flash_mla_rocm.backends import triton as backend
from flash_mla_rocm.backends.triton import tiles
from flash_mla_rocm.device import Hardware
from flash_mla_rocm.params import PageTable
from flash_mla_rocm.variant import Variant

from .accuracy import assert_matches, assert_same_bits
from .cases import each
from .conftest import HAS_GPU
from .test_triton_backend import ARCHS, needs_triton
from .triton_paged_calls import PagedCase, paged_params, variant_of, write_pages_params

SMALL = PagedCase(group=3, d=24, d_v=16)
AITER = SMALL._replace(d=32, layouts=("x-packed", "shuffled"))
MIXED = [(1, 200), (50, 130), (0, 9), (3, 0), (30, 20), (1, 1), (22, 22)]  # queries and keys


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu) if HAS_GPU else "cpu"])
def device(request):
    pytest.importorskip("triton", reason="needs Triton")
    return torch.device(request.param)


def moved(value, to):
    """A copy with the same strides, however deep its tensors lie."""
    if isinstance(value, torch.Tensor):
        return value.to(to, copy=True)
    if isinstance(value, Variant):
        return Variant(value.score, value.mask, [moved(extra, to) for extra in value.extras])
    if hasattr(value, "_fields"):
        return type(value)(*(moved(field, to) for field in value))
    return value


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def filled(case, requests, **scoring):
    """A call on the CPU whose unused slots hold NaN, as do their scales."""
    torch.manual_seed(len(requests))
    queries, lengths = zip(*requests, strict=True)
    columns = -(-max(lengths) // case.page_size)
    b = len(requests)
    call = paged_params(case, b, max(queries), b * columns, columns, **scoring)
    ids = torch.randperm(b * columns).view(b, columns).int()
    unused = torch.ones(b * columns, case.page_size, dtype=torch.bool)
    unused[ids.long()] = torch.arange(columns * case.page_size).view(columns, -1) >= ints(
        lengths
    ).view(-1, 1, 1)
    for data, form, scale in (call.keys, call.values):
        numbers = torch.randn(data.shape)
        numbers[unused.view(data.shape[:3])] = torch.nan
        data.copy_(numbers.to(form.number.dtype).view(data.dtype))
        if scale is not None:
            scale.uniform_(-1.5, 1.5)[unused] = torch.nan
    tokens = sum(queries)
    return call._replace(
        q=call.q[:, :tokens].normal_(),
        query_starts=ints([0, *itertools.accumulate(queries)]),
        table=PageTable(ids, None, ints(lengths)),
        out=call.out[:, :tokens].fill_(-7),
        lse=call.lse[..., :tokens].fill_(-7),
    )


def on_triton(call, to):
    call = moved(call, to)
    backend.run(call)
    return call.out.cpu(), call.lse.cpu()


def check(call, to, **options):
    exact = call._replace(out=call.out.double(), lse=call.lse.double())
    backends.load("reference").run(exact)
    assert_matches(on_triton(call, to), (exact.out, exact.lse), **options)


@pytest.mark.parametrize(("left", "right"), [(-1, -1), (-1, 0), (70, 0), (0, 0), (5, 9), (3, -1)])
@each("split", [True, False])
def test_windows_over_a_mixed_batch(device, left, right, split):
    check(filled(SMALL, MIXED, left=left, right=right)._replace(split=split), device)


@pytest.mark.parametrize(
    "case",
    [
        SMALL._replace(page_size=5, layouts=("hnd", "transposed"), d=72, d_v=40),
        SMALL._replace(page_size=48, layouts=("transposed", "transposed"), d=192),
        AITER,
        AITER._replace(page_size=8),
        AITER._replace(form="fp8_e4m3", token_scales=True, page_size=32),
    ],
    ids=["odd", "transposed", "aiter", "short-pages", "token-scales"],
)
@each("tokens", [16, 64])
def test_layouts_in_steps_of_each_size(device, monkeypatch, case, tokens):
    forced = tiles.Tiles(16, tokens, 4, 3, 1, 4096 if device.type == "cpu" else 256)
    monkeypatch.setattr("flash_mla_rocm.backends.triton.work.paged_tiles", lambda *_: forced)
    check(filled(case, [(1, 150), (7, 37)], left=100, right=0), device)


@each("size", [1e-9, 1e3])
def test_scales_of_values_need_not_fit_float16(device, size):
    case = SMALL._replace(dtype=torch.float16, form="fp8_e5m2", token_scales=True)
    call = filled(case, [(2, 300)], right=0)
    call.values.scale.mul_(size * 100)
    check(call._replace(out=call.out.bfloat16()), device)


def test_variant_computes_as_the_reference_does(device):
    variant = variant_of(torch.linspace(-1, 1, 60).half(), torch.arange(5) % 2 == 0)
    options = {"cap": 3.0, "slopes": torch.linspace(0, 0.1, 6), "sink": torch.linspace(-2, 5, 6)}
    check(filled(SMALL, MIXED, variant=variant, right=0, **options), device)


@needs_triton
def test_variant_without_source_is_declined(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    scope = {}
    exec("def even(ops, at): return at.key % 2 == 0", scope)
    call = paged_params(SMALL, variant=Variant(mask=scope["even"]))
    assert "not in a source file" in backend.why_not(call)


def test_more_items_than_one_scan_takes(device):
    """Only a few requests have queries, so that the interpreter has little to do."""
    requests = [(0, 0)] * 300
    requests[0], requests[255], requests[-1] = (30, 40), (2, 16), (45, 48)
    check(filled(SMALL._replace(h_kv=1), requests, right=0), device)


def test_unsplit_request_has_the_same_bits_beside_a_prefill(device):
    call = filled(SMALL, MIXED, right=0)._replace(split=False)
    ids, _, lengths = call.table
    alone = call._replace(
        query_starts=ints([0, 1]), max_queries=1, table=PageTable(ids[:1], None, lengths[:1])
    )
    results = [on_triton(each_call, device) for each_call in (call, alone)]
    assert_same_bits(*((out[:, :1], lse[..., :1]) for out, lse in results))


def test_hidden_pages_are_not_read(device):
    call = filled(SMALL, [(4, 300)], left=30, right=0)
    call.table.ids[0, : 266 // 16] = 2**31 - 1
    call.values.data[call.table.ids[0, 266 // 16], : 266 % 16] = torch.nan
    check(call, device)


@pytest.mark.parametrize("mistake", ["page", "long", "negative", "queries"])
def test_impossible_request_is_nan_and_harms_no_other(device, mistake):
    call = filled(SMALL, [(2, 70), (40, 90), (1, 5)], right=0)
    right, _ = on_triton(call, device)
    if mistake == "page":
        call.table.ids[1, 0] = len(call.keys.data)
    elif mistake == "queries":
        call = call._replace(max_queries=39)
    else:
        call.table.lengths[1] = 97 if mistake == "long" else -1
    out, lse = on_triton(call, device)
    assert out[0, 2:42].isnan().all()
    assert lse[..., 2:42].isnan().all()
    torch.testing.assert_close(out[0, [0, 1, 42]], right[0, [0, 1, 42]])


@each("seed", range(6))
def test_garbage_offsets_and_ids_stay_in_bounds(device, seed):
    """An address made from one of these would be far from any tensor."""
    rng = random.Random(seed)
    call = moved(filled(SMALL, [(2, 70), (40, 90), (1, 5), (9, 33)], left=20), device)
    ids, _, lengths = call.table
    starts = torch.arange(5, dtype=torch.int32, device=device) * ids.shape[1]
    for tensor in (ids.view(-1), lengths, starts, call.query_starts):
        tensor[rng.randrange(len(tensor))] = rng.choice([-(2**31), -1, 0, 2**30, 2**31 - 1])
    table = PageTable(ids.view(1, -1), starts, lengths) if seed % 2 else call.table
    guarded = call.out.new_full((3, *call.out.shape[1:]), -7)
    backend.run(call._replace(table=table, out=guarded[1:2]))
    assert (guarded[::2] == -7).all()


@pytest.mark.parametrize(
    "case",
    [
        AITER,
        AITER._replace(form="int8", token_scales=True),
        SMALL._replace(form="fp8_e4m3fnuz", layouts=("hnd", "transposed"), page_size=5),
    ],
    ids=["bf16", "token-scales", "odd"],
)
def test_writer_gives_the_bytes_of_the_reference(device, case):
    call = write_pages_params(case, tokens=9, pages=3)
    call.slots.copy_(torch.tensor([14, -1, 0, 2**40, 7, 3 * case.page_size, 1, -(2**62), 9]))
    for source, (data, _, scale) in ((call.key, call.keys), (call.value, call.values)):
        source.normal_(std=50)[2, 0] = 0
        data.fill_(3)
        if scale is not None:
            scale.fill_(5)
            source[4, 1, 3] = torch.nan
    written = moved(call, device)
    backend.run(written)
    backends.load("reference").run(call)
    for got, wanted in ((written.keys, call.keys), (written.values, call.values)):
        assert torch.equal(got.data.cpu(), wanted.data)
        assert wanted.scale is None or torch.equal(got.scale.cpu(), wanted.scale)


@needs_triton
@pytest.mark.parametrize("arch", ARCHS)
def test_scratch_and_grid_are_bounded(arch):
    from flash_mla_rocm.backends.triton.combine import Scratch
    from flash_mla_rocm.backends.triton.launch import launches

    sizes = itertools.product([1, 8, 128, 1000], [1, 4096], [8, 200, 256], [8, 132, 304])
    for h_kv, queries, d, processors in sizes:
        with torch.device("meta"):
            call = paged_params(PagedCase(h_kv=h_kv, d=d, d_v=d), b=4096, queries=queries)
        attend, *combine = launches(call, Hardware(arch, arch, processors))
        (scratch,) = (item for item in attend.arguments if isinstance(item, Scratch))
        used = scratch.weighted.nbytes + scratch.statistics.nbytes + scratch.records.nbytes
        assert used <= processors * 512 * 1024
        assert bool(used) == bool(combine)
        resident = max(8 // attend.warps, 2) * processors  # 8 warps fill an SM's registers
        assert processors // 2 < attend.programs <= max(resident, h_kv)
