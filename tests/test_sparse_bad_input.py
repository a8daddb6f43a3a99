"""A bad sparse call gets an error that names the argument, before anything is written."""

import pytest
import torch

from flash_mla_rocm import flash_mla_sparse_fwd, flash_mla_with_kvcache

from .mistakes import (
    ANY_TENSOR,
    COUNT,
    FEWER_ROWS,
    FLAG,
    LIKE_Q,
    MORE_ROWS,
    NARROWER,
    PLACED,
    REFUSALS,
    REQUIRED,
    assert_refused,
    each_mistake,
    elsewhere,
)
from .sparse_cases import Prefill, each_call, make_sparse

PER_REQUEST = PLACED | FEWER_ROWS | MORE_ROWS
SINK = FEWER_ROWS | {
    "list": ANY_TENSOR["list"],
    "integers": (TypeError, lambda x: x.int()),
    "per_query": (ValueError, lambda x: x.expand(2, -1)),
    "device": (ValueError, elsewhere),
}
PACKED_CACHE = NARROWER | {
    "list": ANY_TENSOR["list"],
    "float32": (REFUSALS, lambda x: x.float()),
    "extra_axis": ANY_TENSOR["extra_axis"],
    "device": (ValueError, elsewhere),
}
SPLIT_CACHE = PACKED_CACHE | {
    "two_heads": (ValueError, lambda x: x.repeat(1, 1, 2, 1)),
    "gaps_in_a_page": (ValueError, lambda x: x[:, ::2]),
}
FORMAT = {"unknown": (ValueError, lambda x: "v5"), "number": (REFUSALS, lambda x: 4)}
OUT = LIKE_Q | FEWER_ROWS | NARROWER | {"overlaps": (ValueError, lambda x: x[:1].expand_as(x))}
FP8 = {"fp8": (TypeError, lambda x: x.to(torch.float8_e4m3fn))}


def decode_arguments(device, name="v4"):
    case = make_sparse(device, name, s_q=2, h_q=4, topk=8, tokens=9).with_every_option()
    return case.arguments() | {"out": case.nan_out()}


@each_mistake(
    q=ANY_TENSOR | REQUIRED | FP8,
    k_cache=SPLIT_CACHE | REQUIRED,
    head_dim_v=COUNT,
    causal=FLAG | {"true": (ValueError, lambda x: True)},
    is_fp8_kvcache=FLAG,
    indices=PER_REQUEST | {"fewer_queries": (ValueError, lambda x: x[:, :1])},
    attn_sink=SINK,
    extra_k_cache=SPLIT_CACHE,
    extra_indices_in_kvcache=PER_REQUEST,
    topk_length=PER_REQUEST,
    extra_topk_length=PER_REQUEST,
    kv_format=FORMAT,
    extra_kv_format=FORMAT,
    out=OUT,
)
def test_decode(device, name, error, spoil):
    arguments = decode_arguments(device)
    assert_refused(flash_mla_with_kvcache, arguments, name, error, spoil(arguments[name]))


@each_mistake(
    q=ANY_TENSOR | REQUIRED | FP8,
    kv=LIKE_Q | REQUIRED | NARROWER | {"extra_axis": (ValueError, lambda x: x[None, None])},
    indices=PER_REQUEST | REQUIRED | {"more_heads": (ValueError, lambda x: x.repeat(1, 2, 1))},
    sm_scale={"nan": (ValueError, lambda x: torch.nan), "text": (TypeError, str)},
    d_v=COUNT | {"wider_than_q": (ValueError, lambda x: 577)},
    attn_sink=SINK,
    topk_length=PER_REQUEST,
    kv_format=FORMAT,
    return_log2_lse=FLAG,
    out=OUT,
)
def test_prefill(device, name, error, spoil):
    case = make_sparse(device, "bf16", call=Prefill, h_q=4, topk=8, tokens=9).with_every_option()
    arguments = case.arguments() | {"out": case.nan_out()[:, 0], "return_log2_lse": None}
    assert_refused(flash_mla_sparse_fwd, arguments, name, error, spoil(arguments[name]))


def assert_error_says(arguments, *words):
    with pytest.raises(REFUSALS) as error:
        flash_mla_with_kvcache(**arguments)
    assert [word for word in words if word not in str(error.value)] == []
    assert arguments["out"].isnan().all()


@pytest.mark.parametrize("missing", ["extra_k_cache", "extra_indices_in_kvcache"])
def test_half_of_an_extra_cache(missing):
    assert_error_says(decode_arguments("cpu") | {missing: None}, missing)


@pytest.mark.parametrize("name", ["extra_topk_length", "extra_kv_format"])
def test_an_option_of_an_extra_cache_that_is_not_there(name):
    arguments = decode_arguments("cpu") | {"extra_kv_format": "v4"}
    absent = dict.fromkeys(key for key in arguments if key.startswith("extra") and key != name)
    assert_error_says(arguments | absent, name)


@pytest.mark.parametrize("name", ["descale_q", "descale_k"])
def test_a_scale_for_the_whole_tensor_is_not_ignored(name):
    assert_error_says(decode_arguments("cpu") | {name: torch.full((1,), 2.0)}, name)


@pytest.mark.parametrize("argument", ["kv_format", "extra_kv_format"])
@pytest.mark.parametrize(
    "candidates", [("v41", "v41_split", "v32_no_rope"), ("v41_fp4", "v41_fp4_split")], ids=str
)
def test_an_ambiguous_width_lists_the_candidates(candidates, argument):
    arguments = decode_arguments("cpu", candidates[0])
    assert_error_says(arguments | {argument: None}, argument, *candidates)


def test_a_format_that_contradicts_the_cache():
    assert_error_says(decode_arguments("cpu") | {"kv_format": "v41"}, "v41", "584")


def test_a_query_of_another_model_s_width():
    arguments = decode_arguments("cpu")
    assert_error_says(
        arguments | {"q": decode_arguments("cpu", "v32")["q"]}, "k_cache", "576", "584"
    )


def test_a_value_width_that_is_not_the_format_s():
    arguments = decode_arguments("cpu")
    narrower = {"head_dim_v": 448, "out": arguments["out"][..., :448]}
    assert_error_says(arguments | narrower, "v4", "448", "512")


def test_a_16_bit_cache_that_is_said_to_be_fp8():
    assert_error_says(decode_arguments("cpu", "bf16") | {"is_fp8_kvcache": True}, "k_cache")


@each_call
def test_out_must_not_be_the_query(call):
    case = make_sparse("cpu", "v4", call=call)
    before = case.q.clone()
    with pytest.raises(ValueError, match=r"^out\b"):
        case.decode(out=case.q)
    assert torch.equal(case.q, before)
