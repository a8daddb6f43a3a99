"""concat_and_cache_mla, quantize_k_cache, dequantize_k_cache and topk_to_slots.

test_formats.py pins the bytes. Here the writers meet many tokens, odd layouts and bad input.
"""

import pytest
import torch

from flash_mla_rocm import (
    backends,
    concat_and_cache_mla,
    dequantize_k_cache,
    quantize_k_cache,
    topk_to_slots,
    use_backend,
)
from flash_mla_rocm.formats import FORMATS, PACKED

from .conftest import HAS_TRITON

PAGES, PAGE_SIZE, UNWRITTEN = 3, 5, 0xA5
SLOTS = [7, 0, 14, 4, 5]
each_format = pytest.mark.parametrize("name", FORMATS)
each_packed = pytest.mark.parametrize("name", PACKED)
each_kind = pytest.mark.parametrize("name", ["bf16", "fp8_e4m3", "v32", "v4"])


def channels(name):
    return PACKED[name].channels if name in PACKED else 576


def tokens(name, count, device, seed=0):
    """`[count, d]`, with magnitudes that differ between tokens and between groups."""
    generator = torch.Generator().manual_seed(seed)
    d = channels(name)
    magnitudes = torch.randn(count, d // 64, 1, generator=generator).mul(1.5).exp()
    values = torch.randn(count, d // 64, 64, generator=generator) * magnitudes
    return values.flatten(1).to(device, torch.float16 if name == "fp16" else torch.bfloat16)


def blank(name, device, *leading):
    format = FORMATS[name]
    width = format.token_bytes if name in PACKED else 576 * format.number.bits // 8
    shape = (*(leading or (PAGES,)), PAGE_SIZE, width)
    cache = torch.full(shape, UNWRITTEN, dtype=torch.uint8, device=device)
    return cache.view(format.number.dtype) if name in ("bf16", "fp16") else cache


def write(name, source, cache, slots, scale=0.37):
    slots = torch.as_tensor(slots, device=cache.device)
    concat_and_cache_mla(source[:, :-64], source[:, -64:], cache, slots, name, scale)
    return cache


def expected(name, source, slots, scale=0.37):
    with use_backend("reference"):
        return write(name, source.cpu().contiguous(), blank(name, "cpu"), slots, scale)


def assert_same_bytes(actual, wanted):
    as_bytes = [each.cpu().contiguous().view(torch.uint8) for each in (actual, wanted)]
    torch.testing.assert_close(*as_bytes, rtol=0, atol=0)


@each_format
def test_kernels_write_the_bytes_of_the_reference(kernel_backend, name):
    source = tokens(name, len(SLOTS), kernel_backend.device)
    cache = write(name, source, blank(name, kernel_backend.device), SLOTS)
    assert_same_bytes(cache, expected(name, source, SLOTS))


@each_packed
def test_a_round_trip_loses_only_the_rounding(backend, name):
    format = PACKED[name]
    source = tokens(name, PAGES * PAGE_SIZE, backend.device).view(PAGES, PAGE_SIZE, 1, -1)
    packed = quantize_k_cache(source, name)
    assert packed.shape == (PAGES, PAGE_SIZE, 1, format.token_bytes)
    result = dequantize_k_cache(packed, name)
    assert (result.dtype, result.shape) == (torch.bfloat16, source.shape)

    # Half a step is 1/16 of an e4m3 number, and 1 in the 6 of e2m1, whose scale is an e4m3.
    share = 1 / 16 if format.body.number.bits == 8 else 1 / 6 * 17 / 16
    errors, sizes = (result.float() - source.float()).abs(), source.float().abs()
    for error, size in zip(
        errors.split(format.group, -1), sizes.split(format.group, -1), strict=True
    ):
        assert (
            error <= size.amax(-1, keepdim=True) * (share + 2**-8) + 6 * format.least_scale
        ).all()


@each_packed
def test_both_writers_agree(backend, name):
    source = tokens(name, PAGES * PAGE_SIZE, backend.device)
    cache = write(name, source, blank(name, backend.device), list(range(len(source))))
    assert_same_bytes(quantize_k_cache(source.view(PAGES, PAGE_SIZE, -1), name)[:, :, 0], cache)


@each_kind
def test_a_slot_outside_the_cache_is_never_written(backend, name):
    slots = [-1, 15, 3, 16, -5, 2**32 + 1, 2**31, -(2**63), 2**63 - 1, -(2**32) + 2]
    source = tokens(name, len(slots), backend.device)
    pool = blank(name, backend.device, 3, PAGES)
    write(name, source, pool[1], slots)
    assert_same_bytes(pool[1], expected(name, source[2:3], [3]))
    assert (pool[::2].view(torch.uint8) == UNWRITTEN).all()


def test_checking_names_a_slot_past_the_cache(backend, monkeypatch):
    monkeypatch.setenv("FLASH_MLA_ROCM_CHECK", "1")
    cache = blank("v32", backend.device)
    with pytest.raises(ValueError, match=r"^slot_mapping: token 2 has slot 15"):
        write("v32", tokens("v32", 3, backend.device), cache, [0, -1, 15])
    assert (cache == UNWRITTEN).all()


@each_kind
def test_strided_sources_slots_and_pages(backend, name):
    source = tokens(name, len(SLOTS), backend.device)
    wide = source.new_full((channels(name) + 3, 2 * len(SLOTS)), torch.nan)
    strided = wide.T[::2, 3:].copy_(source)
    slots = torch.tensor(SLOTS, dtype=torch.int32, device=backend.device).repeat_interleave(2)[::2]
    layers = blank(name, backend.device, PAGES, 2)
    write(name, strided, layers[:, 1], slots)
    assert_same_bytes(layers[:, 1], expected(name, source, SLOTS))
    assert (layers[:, 0].view(torch.uint8) == UNWRITTEN).all()


@pytest.mark.parametrize("name", ["v32", "v4"])
def test_quantizing_and_reading_one_layer_of_a_pool(backend, name):
    pool = tokens(name, PAGES * 2 * PAGE_SIZE, backend.device).view(PAGES, 2, PAGE_SIZE, 1, -1)
    packed = quantize_k_cache(pool[:, 1], name)
    assert_same_bytes(packed, quantize_k_cache(pool[:, 1].contiguous(), name))
    assert_same_bytes(dequantize_k_cache(packed[::2]), dequantize_k_cache(packed.contiguous())[::2])


@pytest.mark.parametrize("cut", [448, 500, 512])
def test_a_token_may_be_cut_anywhere(backend, cut):
    source, cache = tokens("v4", len(SLOTS), backend.device), blank("v4", backend.device)
    slots = torch.tensor(SLOTS, device=backend.device)
    concat_and_cache_mla(source[:, :cut], source[:, cut:], cache, slots, "fp8_ds_mla", None)
    assert_same_bytes(cache, expected("v4", source, SLOTS))


@each_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_source_dtypes(backend, name, dtype):
    source = (tokens(name, len(SLOTS), backend.device).float() * 1.01).to(dtype)
    cache = write(name, source, blank(name, backend.device), SLOTS)
    assert_same_bytes(cache, expected(name, source, SLOTS))


def test_tokens_past_the_mapping_are_padding(backend):
    source = tokens("v32", 8, backend.device)
    cache = write("v32", source, blank("v32", backend.device), SLOTS)
    assert_same_bytes(cache, expected("v32", source[: len(SLOTS)], SLOTS))


@pytest.mark.parametrize("name", ["v32", "v32_fnuz", "v4", "v41", "v41_fp4", "nvfp4"])
def test_a_nan_survives_and_stays_in_its_group(backend, name):
    source = tokens(name, 2, backend.device).view(1, 2, 1, -1)
    clean = dequantize_k_cache(quantize_k_cache(source, name), name).flatten()
    source[0, 0, 0, 3] = torch.nan
    result = dequantize_k_cache(quantize_k_cache(source, name), name).flatten()
    group = PACKED[name].group
    assert result[3].isnan()
    assert torch.equal(result[group:], clean[group:])


def test_nothing_to_do(backend):
    source, cache = tokens("v4", 2, backend.device), blank("v4", backend.device)
    write("v4", source[:0], cache, torch.zeros(0, dtype=torch.int64))
    write("v4", source, cache[:0], [0, 1])
    assert (cache == UNWRITTEN).all()
    packed = quantize_k_cache(source.new_empty((0, 4, 1, 512)), "v4")
    assert dequantize_k_cache(packed).shape == (0, 4, 1, 512)


def slots_of(positions, table, page_size, device, dtype=torch.int32):
    given = [torch.tensor(each, dtype=dtype, device=device) for each in (positions, table)]
    result = topk_to_slots(*given, page_size)
    assert result.dtype == torch.int32
    return result.tolist()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_positions_become_slots(backend, dtype):
    positions = [[[0, 47, 48], [143, 144, -1]], [[5, 50, 100], [-7, 2**31 - 1, 96]]]
    assert slots_of(positions, [[2, 0, 9], [1, -1, 4]], 48, backend.device, dtype) == [
        [[96, 143, 0], [479, -1, -1]],
        [[53, -1, 196], [-1, -1, 192]],
    ]


def test_slots_do_not_wrap(backend):
    table = [[2**25 - 1, 2**25, 2**26]]
    assert slots_of([[[63, 64, 128]]], table, 64, backend.device) == [[[2**31 - 1, -1, -1]]]
    assert slots_of([[[2**32]]], table, 64, backend.device, torch.int64) == [[[-1]]]
    assert slots_of([[[0, 1]]], [[]], 64, backend.device) == [[[-1, -1]]]


def test_slots_from_strided_positions_and_tables(backend):
    generator = torch.Generator().manual_seed(0)
    positions = torch.randint(0, 160, (2051, 2, 3), generator=generator).permute(2, 1, 0)
    table = torch.randint(0, 1000, (3, 25), generator=generator)
    wanted = (
        table[:, ::2].gather(1, positions.flatten(1) // 16).view(3, 2, -1) * 16 + positions % 16
    )
    positions, table = (each.to(backend.device, torch.int32) for each in (positions, table))
    assert topk_to_slots(positions, table[:, ::2], 16).tolist() == wanted.tolist()


@each_kind
def test_writing_in_a_graph(gpu_backend, name):
    device = gpu_backend.device
    source, cache = tokens(name, len(SLOTS), device), blank(name, device)
    slots, scale = torch.full((len(SLOTS),), -1, device=device), torch.ones(1, device=device)
    write(name, source, cache, slots, scale)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        write(name, source, cache, slots, scale)
    source.copy_(tokens(name, len(SLOTS), device, seed=1))
    slots.copy_(torch.tensor(SLOTS))
    scale.fill_(0.37)
    graph.replay()
    assert_same_bytes(cache, expected(name, source, SLOTS))


def test_the_other_helpers_in_a_graph(gpu_backend):
    source = tokens("v4", PAGES * PAGE_SIZE, gpu_backend.device).view(PAGES, PAGE_SIZE, 1, -1)
    positions = torch.arange(8, dtype=torch.int32, device=source.device).view(1, 1, 8)
    table = positions[0, :, :2].clone()

    def run():
        return dequantize_k_cache(quantize_k_cache(source, "v4")), topk_to_slots(
            positions, table, 4
        )

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    source.mul_(3)
    table.add_(5)
    graph.replay()
    for result, wanted in zip(results, run(), strict=True):
        assert_same_bytes(result, wanted)


@pytest.mark.filterwarnings("error")
@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_forcing_native_leaves_the_helpers_alone(device, monkeypatch):
    chosen = []
    monkeypatch.setattr(backends, "run", lambda params: chosen.append(backends.choose(params)))
    source = tokens("v32", 1, device)
    for _ in range(2):
        dequantize_k_cache(quantize_k_cache(source[None], "v32"))
        slots_of([[[0]]], [[0]], 1, device)
        monkeypatch.setenv("FLASH_MLA_ROCM_BACKEND", "native")
    assert chosen == ["triton" if device.type == "cuda" else "reference"] * 6


@pytest.mark.parametrize(
    ("name", "error", "spoil"),
    [
        ("kv_c", TypeError, lambda x: x.int()),
        ("kv_c", ValueError, lambda x: x[None]),
        ("kv_c", ValueError, lambda x: x.clone().requires_grad_()),
        ("k_pe", TypeError, lambda x: x.half()),
        ("k_pe", ValueError, lambda x: x[1:]),
        ("k_pe", ValueError, lambda x: x.to("meta")),
        ("kv_cache", TypeError, lambda x: x.float()),
        ("kv_cache", ValueError, lambda x: x[..., :512]),
        ("kv_cache", ValueError, lambda x: x[:1].expand_as(x)),
        ("kv_cache", ValueError, lambda x: x[:, :4].unflatten(1, (2, 2))),
        ("slot_mapping", TypeError, lambda x: x.float()),
        ("slot_mapping", ValueError, lambda x: x.repeat(2)),
        ("kv_cache_dtype", ValueError, lambda x: "auto"),
        ("kv_cache_dtype", ValueError, lambda x: "fp7"),
        ("kv_cache_dtype", TypeError, lambda x: torch.uint8),
        ("scale", ValueError, lambda x: x.repeat(2)),
        ("scale", ValueError, lambda x: 0.0),
        ("scale", ValueError, lambda x: torch.nan),
        ("scale", TypeError, lambda x: "1"),
        ("skip_scale", ValueError, lambda x: True),
    ],
)
def test_a_refused_write_changes_nothing(name, error, spoil):
    source, cache = tokens("fp8_e4m3", len(SLOTS), "cpu"), blank("fp8_e4m3", "cpu")
    arguments = {
        "kv_c": source[:, :512],
        "k_pe": source[:, 512:],
        "kv_cache": cache,
        "slot_mapping": torch.tensor(SLOTS),
        "kv_cache_dtype": "fp8",
        "scale": torch.ones(1),
        "skip_scale": False,
    }
    with pytest.raises(error, match=rf"^{name}\b"):
        concat_and_cache_mla(**arguments | {name: spoil(arguments[name])})
    assert (cache == UNWRITTEN).all()


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "error", "call"),
    [
        ("k_cache", ValueError, lambda: quantize_k_cache(torch.zeros(1, 1, 1, 512), "v32")),
        ("k_cache", ValueError, lambda: quantize_k_cache(torch.zeros(1, 1, 2, 576), "v32")),
        ("k_cache", TypeError, lambda: quantize_k_cache(zeros(1, 1, 1, 576), "v32")),
        ("kv_format", ValueError, lambda: quantize_k_cache(torch.zeros(1, 1, 1, 576), "fp8")),
        ("kv_format", TypeError, lambda: quantize_k_cache(torch.zeros(1, 1, 1, 576), None)),
        ("packed", TypeError, lambda: dequantize_k_cache(torch.zeros(1, 1, 1, 656))),
        ("packed", ValueError, lambda: dequantize_k_cache(zeros(1, 1, 528, dtype=torch.uint8))),
        ("packed", ValueError, lambda: dequantize_k_cache(zeros(1, 1, 576, dtype=torch.uint8))),
        ("positions", ValueError, lambda: topk_to_slots(zeros(2, 4), zeros(2, 1), 4)),
        ("block_table", ValueError, lambda: topk_to_slots(zeros(2, 1, 4), zeros(3, 1), 4)),
        ("page_size", ValueError, lambda: topk_to_slots(zeros(2, 1, 4), zeros(2, 1), 0)),
    ],
)
def test_bad_input_to_the_other_helpers(name, error, call):
    with pytest.raises(error, match=rf"^{name}\b"):
        call()
