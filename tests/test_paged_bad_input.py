"""A paged call names the argument that is wrong, before it writes anything."""

import pytest
import torch

import flash_mla_rocm as mla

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
    elsewhere,
    with_gradient,
)
from .paged_cases import make_paged, per_head

CPU = torch.device("cpu")


def becomes(value, error=ValueError):
    return {repr(value): (error, lambda x: value)}


QUERY = ANY_TENSOR | {"gradient": (ValueError, with_gradient)}
RESULT = LIKE_Q | NARROWER | {"overlapping": (ValueError, lambda x: x[:1].expand(x.shape))}
NUMBER = becomes(torch.nan) | becomes("1", TypeError)
PER_HEAD = FEWER_ROWS | {"device": (ValueError, elsewhere), "int": (TypeError, lambda x: x.int())}
SCALE = NUMBER | {"three": (ValueError, lambda x: torch.ones(3))}
WINDOW = becomes(-2) | becomes(1.5, TypeError)
FALLING = {"falling": (ValueError, lambda x: x[[0, 2, 1]])}
GROWS = {"grows": (ValueError, lambda x: x + 1)}


def with_options(*shape):
    return make_paged(CPU, *shape, slopes=per_head(CPU, 0, 1), sinks=per_head(CPU, 0, 1))


@each_mistake(
    out=RESULT | REQUIRED,
    query=QUERY,
    key_cache=PLACED | {"gradient": (ValueError, with_gradient)} | NARROWER,
    value_cache=LIKE_Q
    | FEWER_ROWS
    | {"not_transposed": (ValueError, lambda x: x.mT)}
    | {"too_wide": (ValueError, lambda x: x.repeat(1, 1, 5, 1))},
    scale=NUMBER,
    block_tables=PLACED | FEWER_ROWS,
    seq_lens=PLACED | MORE_ROWS,
    alibi_slopes=PER_HEAD,
    kv_cache_dtype=becomes("fp8") | becomes("v32") | becomes(8, TypeError),
    q_scale=SCALE,
    k_scale=SCALE,
    v_scale=SCALE,
    s_aux=PER_HEAD,
    layout=becomes(1),
    window_left=WINDOW,
    window_right=WINDOW,
    causal=FLAG,
)
def test_hygons_call(name, error, spoil):
    given = with_options([20, 5], 2).hygon_arguments()
    assert_refused(mla.paged_attention, given, name, error, spoil(given[name]))


def test_caches_that_do_not_fit_the_query():
    given = make_paged(CPU, [20]).hygon_arguments()
    with pytest.raises(ValueError, match="^key_cache .* divide the 7 query heads, got 2"):
        mla.paged_attention(**given | {"query": given["query"][:, :, :7]})
    with pytest.raises(TypeError, match="^key_cache must have query's dtype torch.float16"):
        mla.paged_attention(**given | {"query": given["query"].half()})
    with pytest.raises(ValueError, match="^out must not share memory with query"):
        mla.paged_attention(**given | {"out": given["query"]})


TOKEN_SCALES = FEWER_ROWS | {
    "float16": (TypeError, lambda x: x.half()),
    "device": (ValueError, elsewhere),
}


@each_mistake(
    Q=QUERY,
    K=PLACED | NARROWER,
    V=PLACED | {"not_shuffled": (ValueError, lambda x: x[:, :, 0])},
    block_tables=FEWER_ROWS,
    context_lens=FEWER_ROWS,
    block_tables_stride0=GROWS | REQUIRED,
    max_qlen=COUNT,
    K_QScale=TOKEN_SCALES,
    V_QScale=TOKEN_SCALES,
    out_=RESULT,
    qo_indptr=PLACED | {"empty": (ValueError, lambda x: x[:0])},
)
def test_aiters_call(name, error, spoil):
    given = make_paged(CPU, [20, 5], [2, 1], format="int8", scales="token").asm_arguments()
    assert_refused(mla.pa_fwd_asm, given, name, error, spoil(given[name]))


def test_the_seventh_argument_of_aiters_two_calls_is_not_confused():
    given = make_paged(CPU, [20], format="int8", scales="token").asm_arguments()
    first_six = list(given.values())[:6]
    with pytest.raises(TypeError, match="^max_qlen must be an integer"):
        mla.pa_fwd_asm(*first_six, given["K_QScale"], given["V_QScale"])
    with pytest.raises(ValueError, match="^max_num_blocks must be the row stride"):
        mla.pa_fwd(*first_six[:5], 99)


@each_mistake(
    k_dequant_scales=NARROWER | {"empty": (ValueError, lambda x: x[:0])},
    v_dequant_scales=becomes(None),
    num_kv_heads=GROWS,
    scale_s=NUMBER,
    block_size=GROWS,
    quant_algo=becomes(0) | becomes(3) | becomes(4),
)
def test_the_naive_call(name, error, spoil):
    given = make_paged(CPU, [20, 5], format="int8", scales="token").naive_arguments()
    assert_refused(mla.pa_fwd_naive, given, name, error, spoil(given[name]))


@each_mistake(
    q=QUERY,
    k=PLACED | NARROWER | {"gradient": (ValueError, with_gradient)},
    v=LIKE_Q | FEWER_ROWS,
    cu_seqlens_qo=PLACED,
    cu_seqlens_kv=PLACED | FEWER_ROWS,
    max_seqlen_qo=COUNT,
    max_seqlen_kv=REQUIRED,
    dropout_p=becomes(0.1),
    softmax_scale=NUMBER,
    causal=FLAG,
)
def test_the_varlen_call(name, error, spoil):
    given = make_paged(CPU, [20, 5], [2, 1]).varlen_arguments()
    with pytest.raises(error, match=rf"^{name}\b"):
        mla.flash_attn_varlen_func(**given | {name: spoil(given[name])})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("cu_seqlens_qo", torch.tensor([0, 2, 4]), "^query offsets: request 1 runs from 2 to 4"),
        ("cu_seqlens_kv", torch.tensor([0, 20, 19]), "^key offsets: request 1 runs from 20 to 19"),
        ("max_seqlen_qo", 1, "^query offsets: request 0 has 2 query tokens"),
    ],
)
def test_the_reference_names_impossible_offsets(name, value, message):
    with pytest.raises(ValueError, match=message):
        make_paged(CPU, [20, 5], [2, 1]).run("varlen", **{name: value})


def test_the_packed_varlen_calls():
    qkv, starts = torch.zeros(4, 2, 96, dtype=torch.bfloat16), torch.tensor([0, 4])
    with pytest.raises(ValueError, match="^head_dim_qk must leave some of qkv's 96 channels"):
        mla.flash_attn_varlen_qkvpacked_func(qkv, starts, 4, 48)
    with pytest.raises(ValueError, match="^kv requires a gradient"):
        mla.flash_attn_varlen_kvpacked_func(qkv, with_gradient(qkv), starts, starts, 4, 4, 32)
    with torch.no_grad():
        out, _ = mla.flash_attn_varlen_qkvpacked_func(with_gradient(qkv), starts, 4, 40)
    assert out.shape == (4, 2, 16)


@each_mistake(
    qo_indptr=ANY_TENSOR | FALLING | GROWS,
    kv_indptr=ANY_TENSOR | FALLING | GROWS | FEWER_ROWS,
    kv_indices=ANY_TENSOR,
    kv_len_arr=MORE_ROWS
    | {"beyond": (ValueError, lambda x: x + 13), "negative": (ValueError, lambda x: -x)},
    num_qo_heads=COUNT,
    num_kv_heads=COUNT | becomes(3),
    head_dim_qk=becomes(264),
    head_dim_vo=becomes(512),
    page_size=COUNT,
    causal=FLAG,
    sm_scale=NUMBER,
    logits_soft_cap=NUMBER | becomes(-1.0),
    q_data_type=becomes(torch.float32, TypeError) | becomes("ones", TypeError),
    kv_data_type=becomes(torch.float16, TypeError) | becomes(torch.uint8, TypeError),
    use_profiler=FLAG,
    window_left=WINDOW,
    alibi_slopes=PER_HEAD,
    variant=becomes("tree", TypeError),
    o_data_type=becomes(torch.float32, TypeError),
    enable_batch_invariant=FLAG,
)
def test_a_refused_plan_leaves_the_last_one(name, error, spoil):
    case = with_options([20, 5], [2, 1])
    attention, given = case.planned(), case.plan_arguments()
    with pytest.raises(error, match=rf"^{name}\b"):
        attention.plan(**given | {name: spoil(given.get(name))})
    case.check(case.batch(attention=attention))


def both(spoil):
    return lambda caches: tuple(map(spoil, caches))


@each_mistake(
    q=LIKE_Q | FEWER_ROWS | NARROWER,
    kv_cache=REQUIRED
    | {
        "keys_alone": (ValueError, lambda x: x[0]),
        "three": (TypeError, lambda x: (*x, x[0])),
        "other_layout": (ValueError, both(lambda x: x.transpose(1, 2))),
        "other_page_size": (ValueError, both(lambda x: x[:, :8])),
        "unplanned_fp8": (TypeError, both(lambda x: x.to(torch.float8_e4m3fn))),
        "narrower_values": (ValueError, lambda x: (x[0], x[1][..., :32])),
    },
    out=RESULT,
    lse=NARROWER | {"bfloat16": (TypeError, lambda x: x.bfloat16())},
    k_scale=SCALE,
    v_scale=SCALE,
    logits_soft_cap=becomes(-1.0),
    profiler_buffer=becomes(1),
    kv_cache_sf=becomes(1),
    sinks=PER_HEAD,
)
def test_a_run(name, error, spoil):
    case = with_options([20, 5], [2, 1])
    given = case.run_arguments() | {"out": case.new_out(), "lse": torch.full((3, 8), torch.nan)}
    assert_refused(case.planned().run, given, name, error, spoil(given.get(name)))
    assert given["lse"].isnan().all()


def test_the_order_of_calls_and_the_layout():
    with pytest.raises(ValueError, match="^kv_layout must be 'NHD' or 'HND'"):
        mla.BatchAttention("nhd", CPU)
    with pytest.raises(RuntimeError, match="call plan first"):
        mla.BatchAttention(device=CPU).run(**make_paged(CPU, [5]).run_arguments())
