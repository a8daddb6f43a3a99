"""Sparse decode and prefill against the oracle, over formats, shapes and options."""

import pytest
import torch

from .accuracy import assert_same_bits
from .cases import each, each_dtype, each_loop, narrow_and_wide, one_row_plan, random_lengths
from .layouts import guarded, interleaved, moved, padded, swapped
from .sparse_cases import NATIVE_FORMATS, Decode, Prefill, each_call, each_format, make_sparse
from .storage import PACKED, Stored, with_page_stride

OTHER_FORMATS = [name for name in PACKED if name not in NATIVE_FORMATS]
# One of each placement and kind of number, scale and RoPE that the native formats lack.
COMPILED_FORMATS = ["v32_fnuz", "v32_no_rope", "v41", "v41_split", "v41_fp4", "nvfp4_fnuz"]


@each_format()
@narrow_and_wide
def test_decode(backend, h_q, kv_format):
    make_sparse(backend.device, kv_format, b=2, s_q=2, h_q=h_q).check()


@each_format()
@narrow_and_wide
def test_decode_with_every_option(backend, h_q, kv_format):
    case = make_sparse(backend.device, kv_format, b=2, s_q=2, h_q=h_q).with_every_option()
    case.check(case.decode(out=case.nan_out()))


@each_format()
@narrow_and_wide
def test_prefill(backend, h_q, kv_format):
    make_sparse(backend.device, kv_format, call=Prefill, h_q=h_q).check()


@narrow_and_wide
def test_prefill_with_every_option(backend, h_q):
    case = make_sparse(backend.device, "bf16", call=Prefill, h_q=h_q, d=512).with_every_option()
    case.check(case.decode(out=case.nan_out()))


@each_call
@each_dtype
@each_loop
@pytest.mark.parametrize(
    ("kv_format", "d"), [("half", 576), ("half", 512), ("v32", 576), ("v4", 512)]
)
def test_every_native_kernel(native_backend, kv_format, d, h_q, dtype, call):
    """Many short lists, which follow each other through one block, and a few long ones."""
    if kv_format == "half":
        kv_format = "bf16" if dtype is torch.bfloat16 else "fp16"
    shape = {"call": call, "h_q": h_q, "d": d, "dtype": dtype, "tokens": 3000}
    short = make_sparse(native_backend.device, kv_format, b=700, topk=200, **shape)
    long = make_sparse(native_backend.device, kv_format, b=3, topk=8000, **shape)
    for case in (short, long):
        case.check()
        case.with_every_option().check()


@each_format()
@narrow_and_wide
def test_a_large_uneven_batch(gpu_backend, h_q, kv_format):
    case = make_sparse(gpu_backend.device, kv_format, b=70, s_q=2, h_q=h_q, topk=2048, tokens=8000)
    main = case.main.with_holes().with_lengths([2048, *random_lengths(67, 130), 0, 2047])
    case = case.with_every_option().but(main=main)
    for plan in (None, case.plan(), one_row_plan(case)):
        case.check(case.decode(plan))


@each_format(COMPILED_FORMATS)
def test_other_formats(portable_backend, kv_format):
    make_sparse(portable_backend.device, kv_format).check()


@each_format(OTHER_FORMATS)
def test_every_other_format_with_every_option(cpu_backend, kv_format):
    call = Prefill if kv_format.endswith("_fnuz") else Decode
    case = make_sparse(cpu_backend.device, kv_format, call=call, b=2, topk=70, page_size=6)
    case.with_every_option().check()


@pytest.mark.parametrize(
    ("main", "extra"), [("v4_fnuz", "v4"), ("v41_split", "v41_fp4_split"), ("v32", "bf16")]
)
def test_caches_of_two_formats(portable_backend, main, extra):
    case = make_sparse(portable_backend.device, main).with_extra(70, extra, page_size=2)
    case.with_every_option().check()


@each_format(["fp16", "v32", "v4"])
def test_float16_queries(backend, kv_format):
    make_sparse(backend.device, kv_format, dtype=torch.float16).check()


@each_call
@each("h_q", [1, 4, 6, 12, 20, 24, 48, 96])
def test_any_head_count(sweep_backend, h_q, call):
    name, axis = ("v32", 2) if call is Decode else ("v4", 0)
    case = make_sparse(sweep_backend.device, name, call=call, h_q=h_q, topk=70).with_sink()
    with guarded(case.nan_out(), axis) as out:
        case.check(case.decode(out=out), normal=h_q >= 12)


@each("h_q", [1, 5, 8, 9, 16, 17])
@pytest.mark.parametrize(("kv_format", "d"), [("bf16", 576), ("fp16", 512)])
def test_each_block_of_rows_in_a_16_bit_prefill(native_backend, kv_format, d, h_q):
    options = {"call": Prefill, "b": 16, "h_q": h_q, "d": d, "topk": 330}
    case = make_sparse(native_backend.device, kv_format, **options).with_sink()
    with guarded(case.nan_out(), 0) as out:
        case.check(case.decode(out=out), normal=h_q >= 8)


@each_call
@each("topk", [1, 63, 65, 192, 2051])
def test_any_topk(sweep_backend, topk, call):
    make_sparse(sweep_backend.device, "v32", call=call, b=2, topk=topk).check()


@each_format()
@each_loop
def test_every_pair_of_lengths_beside_tile_edges(native_backend, h_q, kv_format):
    edges = [0, 1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 191, 193]
    case = make_sparse(native_backend.device, kv_format, b=256, s_q=2, h_q=h_q, topk=193)
    case = case.with_extra(193, page_size=2)
    main, extra = torch.cartesian_prod(*[torch.tensor(edges)] * 2).T.tolist()
    case.but(main=case.main.with_lengths(main), extra=case.extra.with_lengths(extra)).check()


@each_format()
@pytest.mark.parametrize("page_sizes", [(1, 61), (2, 256), (61, 2), (256, 1), (1280, 48)], ids=str)
def test_any_page_sizes(sweep_backend, page_sizes, kv_format):
    case = make_sparse(sweep_backend.device, kv_format, b=2, topk=70, page_size=page_sizes[0])
    case.with_extra(40, page_size=page_sizes[1]).check()


def test_split_pages_without_padding(device):
    """Every other page then starts 8 bytes past a multiple of 16."""
    case = make_sparse(device, "v4", page_size=61)
    case.check(case.decode(k_cache=case.main.cache.data.contiguous()))


@pytest.mark.parametrize("options", range(1, 16), ids="{:04b}".format)
def test_each_combination_of_options(sweep_backend, options):
    case = make_sparse(sweep_backend.device, "v4", s_q=2, b=2, topk=70)
    if options & 1:
        case = case.with_sink()
    if options & 2:
        case = case.but(main=case.main.with_lengths([3, 66]))
    if options & 12:
        case = case.with_extra(50)
    if options & 8:
        case = case.but(extra=case.extra.with_lengths([49, 0] if options & 4 else [0, 1]))
    case.check()


@pytest.mark.parametrize("empty", ["main", "extra"])
def test_one_of_two_lists_has_no_columns(sweep_backend, empty):
    case = make_sparse(sweep_backend.device, "v4", topk=70).with_extra(70)
    selection = getattr(case, empty)
    case.but(**{empty: selection.but(indices=selection.indices[:, :, :0])}).check()


@each_call
def test_no_query_tokens(backend, call):
    out, lse, *_ = make_sparse(backend.device, "v32", call=call, b=0).decode()
    assert (out.shape, lse.shape) == ((0, 1, 16, 512), (0, 16, 1))


def test_prefill_with_several_cache_heads(portable_backend):
    case = make_sparse(portable_backend.device, "bf16", call=Prefill, h_q=36, h_kv=3)
    case.with_every_option().check()


@each_format()
@narrow_and_wide
def test_padded_and_interleaved_pages(sweep_backend, h_q, kv_format):
    case = make_sparse(sweep_backend.device, kv_format, b=2, h_q=h_q, topk=70).with_extra(30)

    def spread(selection):
        data = selection.cache.data
        pages = with_page_stride(data, 3 * data.stride(0) + 576)
        return selection.but(cache=Stored(pages, kv_format))

    assert_same_bits(case.with_each(spread).decode(), case.decode())


@each_call
@pytest.mark.parametrize(
    ("field", "layout"),
    [
        ("q", padded(2, 3, 1)),
        ("q", padded(3, 64, 8)),
        ("q", swapped(0, 2)),
        ("indices", padded(2, 1, 2)),
        ("indices", interleaved(2)),
        ("indices", swapped(0, 2)),
        ("lengths", interleaved(0)),
        ("sink", interleaved(0)),
    ],
    ids="q_heads q_channels q_heads_first columns every_third transposed lengths sink".split(),
)
def test_strided_arguments(sweep_backend, field, layout, call):
    case = make_sparse(sweep_backend.device, "v32", call=call, b=2, topk=70).with_every_option()

    def move(owner):
        return owner.but(**{field: moved(getattr(owner, field), layout)})

    strided = move(case) if hasattr(case, field) else case.with_each(move)
    case.check(strided.decode())
