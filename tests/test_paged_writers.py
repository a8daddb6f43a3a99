"""The writers of keys and values: exact bytes in every layout, and nothing else touched."""

import pytest
import torch

import flash_mla_rocm as mla

from .cases import each
from .layouts import moved, padded
from .mistakes import (
    FEWER_ROWS,
    FLAG,
    MORE_ROWS,
    NARROWER,
    PLACED,
    REQUIRED,
    each_mistake,
    elsewhere,
    with_gradient,
)
from .paged_cases import WORDS, laid_out, make_paged
from .storage import BYTES, HALVES, Stored, store

PAGES, PAGE_SIZE, HEADS, WIDTHS = 3, 16, 2, (64, 32)
SLOTS = [17, -1, 0, 47, 48, 5, 2**33 + 3]
STORED = [0, 2, 3, 5]  # the tokens whose slot is in the cache
FILLER = 3


def tokens(device):
    """Strided rows, and one more of them than there are slots."""
    generator = torch.Generator().manual_seed(0)
    both = 3 * torch.randn(len(SLOTS) + 1, HEADS, sum(WIDTHS), generator=generator)
    return both.to(device, torch.bfloat16).split(WIDTHS, 2)


def filled(source, format, rows=None):
    """An NHD cache of FILLER; with `rows`, the tokens' slots hold those instead."""
    slots = source.new_full((PAGES * PAGE_SIZE, *source.shape[1:]), FILLER, dtype=torch.float32)
    if rows is not None:
        slots[[SLOTS[token] for token in STORED]] = rows[STORED].float()
    return store(slots.unflatten(0, (PAGES, PAGE_SIZE)), format).data


def assert_holds(cache, layout, source, format, rows):
    expected = laid_out(filled(source, format, rows), layout)
    assert torch.equal(cache.view(torch.uint8), expected.view(torch.uint8))


def check_writer(device, format, layouts, scale_count=1):
    sources, slots = tokens(device), torch.tensor(SLOTS, device=device)
    caches = [laid_out(filled(s, format), each) for s, each in zip(sources, layouts, strict=True)]
    scales = [torch.linspace(low, 0.3, scale_count, device=device) for low in (0.07, 0.11)]
    rest = slots, WORDS.get(format, "auto"), *scales
    if layouts[0] == "x_packed":
        mla.reshape_and_cache(*sources, *caches, *rest, layouts[1] == "shuffled")
    else:
        orders = {"NHD": (0, 1, 2, 3), "HND": (0, 2, 1, 3), "transposed": (0, 3, 1, 2)}
        views = (cache.permute(orders[each]) for cache, each in zip(caches, layouts, strict=True))
        mla.reshape_and_cache_flash(*sources, *views, *rest)
    for cache, layout, source, scale in zip(caches, layouts, sources, scales, strict=True):
        rows = source if format in HALVES else source.float() / scale[:, None]
        assert_holds(cache, layout, source, format, rows)


@pytest.mark.parametrize(
    ("format", "layouts"),
    [
        ("bf16", ("NHD", "NHD")),
        ("e4m3fn", ("HND", "transposed")),
        ("bf16", ("x_packed", "shuffled")),
    ],
    ids=str,
)
def test_the_usual_caches(portable_backend, format, layouts):
    check_writer(portable_backend.device, format, layouts, HEADS)


@each("format", [*HALVES, *BYTES])
@pytest.mark.parametrize(
    "layouts", [("HND", "HND"), ("x_packed", "transposed"), ("x_packed", "shuffled")], ids=str
)
def test_every_format_in_every_layout(cpu_backend, layouts, format):
    check_writer(cpu_backend.device, format, layouts)


def check_token_scales(device, format, largest, asm_layout):
    sources, slots = tokens(device), torch.tensor(SLOTS, device=device)
    sources[0][2, 1] = 0
    layouts = "x_packed", "shuffled" if asm_layout else "transposed"
    caches = [laid_out(filled(s, format), each) for s, each in zip(sources, layouts, strict=True)]
    shape = (PAGES, HEADS, PAGE_SIZE, 1) if asm_layout else (HEADS, PAGES * PAGE_SIZE)
    scales = [torch.full(shape, 9.0, device=device) for _ in sources]
    mla.reshape_and_cache_with_pertoken_quant(*sources, *caches, *scales, slots, asm_layout)

    for cache, layout, source, scale in zip(caches, layouts, sources, scales, strict=True):
        found = (source.double().abs().amax(2) / largest).float()
        found[found == 0] = 1
        assert_holds(cache, layout, source, format, source.float() / found[..., None])
        expected = found.new_full((PAGES * PAGE_SIZE, HEADS), 9)
        expected[slots[STORED]] = found[STORED]
        by_slot = scale[..., 0].transpose(1, 2).flatten(0, 1) if asm_layout else scale.T
        assert torch.equal(by_slot, expected)


def test_token_scales(portable_backend):
    check_token_scales(portable_backend.device, "e4m3fn", 448, True)


@each("asm_layout", [False, True])
@pytest.mark.parametrize(("format", "largest"), [("e4m3fnuz", 240), ("e5m2", 57344), ("int8", 127)])
def test_token_scales_of_the_other_formats(cpu_backend, format, largest, asm_layout):
    check_token_scales(cpu_backend.device, format, largest, asm_layout)


@pytest.mark.parametrize(
    ("format", "low", "high"), [("e4m3fn", -448, 448), ("e5m2", -57344, 57344), ("int8", -128, 127)]
)
def test_values_saturate(cpu_backend, format, low, high):
    source = torch.tensor([[[-torch.inf, -1e6, 1e6, torch.inf] * 2]])
    keys, values = torch.zeros(2, 1, 1, 1, 8, dtype=torch.uint8)
    slots = torch.zeros(1, dtype=torch.int32)
    mla.reshape_and_cache_flash(source, source, keys, values, slots, WORDS[format], 0.5, None)
    for cache in (keys, values):
        assert Stored(cache, format).values().flatten().tolist() == [low, low, high, high] * 2


def test_attention_reads_what_was_written(portable_backend):
    """Within e4m3's rounding, which is 2 ** -4 at the most and a third of that on average."""
    case = make_paged(portable_backend.device, [40, 7])
    given, rows = case.asm_arguments(), case.varlen_arguments()
    slots = torch.cat([pages * 16 + places for pages, places in map(case.places, (0, 1))])
    empty = torch.full_like(case.keys.data, torch.nan).to(torch.float8_e4m3fn)
    caches = {"K": laid_out(empty, "x_packed"), "V": laid_out(empty, "shuffled")}
    unset = given["Q"].new_full((2, len(empty), 2, 16, 1), torch.nan, dtype=torch.float32)
    scales = {"K_QScale": unset[0], "V_QScale": unset[1]}
    mla.reshape_and_cache_with_pertoken_quant(
        rows["k"], rows["v"], *caches.values(), *scales.values(), slots, True
    )
    out, exact = case.run("asm", **caches, **scales)[0], case.exact()[0]
    assert (out - exact).norm() <= 2**-4 * exact.norm()


def arguments(format="e4m3fn"):
    key, value = tokens("cpu")
    return {
        "key": key,
        "value": value,
        "key_cache": laid_out(filled(key, format), "x_packed"),
        "value_cache": laid_out(filled(value, format), "transposed"),
        "slot_mapping": torch.tensor(SLOTS),
        "kv_cache_dtype": "fp8",
        "k_scale": 0.5,
        "v_scale": torch.ones(1),
        "interleaved_v": False,
    }


def assert_untouched(given):
    assert all((given[name].float() == FILLER).all() for name in ("key_cache", "value_cache"))


def test_aiters_name_for_the_shuffled_layout():
    given = arguments()
    given["value_cache"] = laid_out(filled(given["value"], "e4m3fn"), "shuffled")
    mla.reshape_and_cache(**given, asm_layout=True)
    assert_holds(given["value_cache"], "shuffled", given["value"], "e4m3fn", given["value"])


def test_a_slot_past_the_cache_is_named_on_request(monkeypatch):
    monkeypatch.setenv("FLASH_MLA_ROCM_CHECK", "1")
    given = arguments()
    with pytest.raises(ValueError, match="^slot_mapping: token 4 has slot 48"):
        mla.reshape_and_cache(**given)
    assert_untouched(given)


OVERLAPPING = {"overlapping": (ValueError, lambda x: x[:1].expand(x.shape))}


@each_mistake(
    key=REQUIRED | {"gradient": (ValueError, with_gradient), "int": (TypeError, lambda x: x.int())},
    value=PLACED | FEWER_ROWS,
    key_cache=PLACED | NARROWER | OVERLAPPING | {"heads": (ValueError, lambda x: x[:, :, :2])},
    value_cache=PLACED
    | NARROWER
    | FEWER_ROWS
    | OVERLAPPING
    | {"encoding": (TypeError, lambda x: x.view(torch.float8_e5m2))},
    slot_mapping=PLACED | MORE_ROWS,
    kv_cache_dtype={
        "packed": (ValueError, lambda x: "v32"),
        "contradiction": (ValueError, lambda x: "auto"),
    },
    k_scale={"zero": (ValueError, lambda x: 0), "text": (TypeError, str)},
    v_scale={"device": (ValueError, elsewhere), "three": (ValueError, lambda x: x.repeat(3))},
    interleaved_v=FLAG,
)
def test_bad_input_is_named_and_nothing_is_written(name, error, spoil):
    given = arguments()
    with pytest.raises(error, match=rf"^{name}\b"):
        mla.reshape_and_cache(**given | {name: spoil(given[name])})
    assert_untouched(given)


@each_mistake(
    key_cache={"16_bit": (TypeError, lambda x: x.bfloat16())},
    k_dequant_scales=REQUIRED | FEWER_ROWS | OVERLAPPING | {"device": (ValueError, elsewhere)},
    v_dequant_scales=NARROWER | {"float16": (TypeError, lambda x: x.half())},
)
def test_bad_token_scales_are_named_and_nothing_is_written(name, error, spoil):
    given = dict(list(arguments().items())[:5])
    scales = moved(torch.ones(2, PAGES, HEADS, PAGE_SIZE), padded(3, 0, 4))
    given |= {"k_dequant_scales": scales[0], "v_dequant_scales": scales[1], "asm_layout": False}
    with pytest.raises(error, match=rf"^{name}\b"):
        mla.reshape_and_cache_with_pertoken_quant(**given | {name: spoil(given[name])})
    assert_untouched(given)
    assert (scales == 1).all()
