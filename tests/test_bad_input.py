"""Bad input gets an error that names the argument, before anything is written."""

import pytest
import torch

from flash_mla_rocm import (
    FlashMLASchedMeta,
    flash_mla_with_kvcache,
    flash_mla_with_kvcache_q_nope_pe,
    get_mla_metadata,
)

from .cases import int32, make_case
from .mistakes import (
    ANY_TENSOR,
    COUNT,
    FEWER_ROWS,
    FLAG,
    LIKE_Q,
    MORE_ROWS,
    NARROWER,
    PLACED,
    REQUIRED,
    assert_refused,
    each_mistake,
    with_gradient,
)


@pytest.fixture
def arguments(backend):
    case = make_case(backend.device, [70, 5], h_q=4, s_q=2, h_kv=2)
    return case.arguments() | {"out": case.nan_out()}


@each_mistake(
    q=ANY_TENSOR | REQUIRED | {"gradient": (ValueError, with_gradient)},
    k_cache=LIKE_Q
    | REQUIRED
    | NARROWER
    | {
        "bytes": (TypeError, lambda x: x.view(torch.uint8)),
        "empty_pages": (ValueError, lambda x: x[:, :0]),
        "no_heads": (ValueError, lambda x: x[:, :, :0]),
        "heads_do_not_divide": (ValueError, lambda x: x[:, :, [0, 1, 0]]),
    },
    block_table=PLACED | REQUIRED | FEWER_ROWS | MORE_ROWS,
    cache_seqlens=PLACED | REQUIRED | FEWER_ROWS | MORE_ROWS,
    head_dim_v=COUNT | {"wider_than_q": (ValueError, lambda x: 577)},
    tile_scheduler_metadata=PLACED
    | REQUIRED
    | NARROWER
    | {
        "both_results": (TypeError, lambda x: (x, None)),
        "in_an_object": (ValueError, lambda x: FlashMLASchedMeta(tile_scheduler_metadata=x[0])),
    },
    num_splits=PLACED | FEWER_ROWS,
    softmax_scale={
        "nan": (ValueError, lambda x: torch.nan),
        "infinite": (ValueError, lambda x: torch.inf),
        "text": (TypeError, str),
        "on_a_device": (TypeError, lambda x: torch.tensor(x, device="meta")),
        "several": (TypeError, lambda x: torch.tensor([x, x])),
    },
    causal=FLAG,
    out=LIKE_Q
    | FEWER_ROWS
    | NARROWER
    | {"overlaps_itself": (ValueError, lambda x: x[:1].expand_as(x))},
)
def test_decode(arguments, name, error, spoil):
    assert_refused(flash_mla_with_kvcache, arguments, name, error, spoil(arguments[name]))


@each_mistake(
    q_nope=ANY_TENSOR | REQUIRED | NARROWER,
    q_pe=LIKE_Q | REQUIRED | FEWER_ROWS | {"fewer_heads": (ValueError, lambda x: x[:, :, :2])},
    k_cache=NARROWER,
)
def test_decode_with_a_query_in_two_parts(arguments, name, error, spoil):
    arguments["q_nope"], arguments["q_pe"] = arguments.pop("q").split([512, 64], dim=-1)
    assert_refused(flash_mla_with_kvcache_q_nope_pe, arguments, name, error, spoil(arguments[name]))


@pytest.mark.parametrize("name", ["q", "k_cache"])
def test_out_must_not_be_an_input(arguments, name):
    source, shape = arguments[name], arguments["out"].shape
    before = source.clone()
    aliased = source.flatten()[: shape.numel()].view(shape)
    assert_refused(flash_mla_with_kvcache, arguments, "out", ValueError, aliased)
    torch.testing.assert_close(source, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "name",
    ["attn_sink", "extra_k_cache", "extra_indices_in_kvcache", "topk_length", "extra_topk_length"],
)
def test_a_sparse_option_is_not_ignored_by_a_dense_call(arguments, name):
    assert_refused(flash_mla_with_kvcache, arguments, name, ValueError, arguments["cache_seqlens"])


def test_out_is_keyword_only(arguments):
    *leading, out = arguments.values()
    with pytest.raises(TypeError, match="positional"):
        flash_mla_with_kvcache(*leading, False, *[None] * 6, out)


def test_a_refused_call_leaves_an_empty_plan_empty(arguments):
    metadata, num_splits = get_mla_metadata()
    arguments |= {"tile_scheduler_metadata": metadata, "num_splits": num_splits}
    assert_refused(flash_mla_with_kvcache, arguments, "out", TypeError, arguments["out"].float())
    assert metadata == FlashMLASchedMeta()


@each_mistake(
    cache_seqlens=ANY_TENSOR | REQUIRED,
    num_q_tokens_per_head_k=COUNT,
    num_heads_k=COUNT,
    num_heads_q={"zero": COUNT["zero"]},
    is_fp8_kvcache=FLAG,
)
def test_planning(backend, name, error, spoil):
    arguments = {
        "cache_seqlens": int32([70, 5], backend.device),
        "num_q_tokens_per_head_k": 16,
        "num_heads_k": 1,
        "num_heads_q": 16,
        "is_fp8_kvcache": False,
    }
    with pytest.raises(error, match=rf"^{name}\b"):
        get_mla_metadata(**arguments | {name: spoil(arguments[name])})


def test_planning_with_both_names_of_the_row_count():
    with pytest.raises(TypeError, match="num_heads_per_head_k"):
        get_mla_metadata(int32([5], "cpu"), 16, 1, num_heads_per_head_k=16)
