"""Every paged call and layout against the oracle, PyTorch and each other."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import flash_mla_rocm as mla

from .accuracy import assert_same_bits
from .cases import each, each_mask
from .paged_cases import each_call, from_base_2, make_paged, offsets, per_head
from .storage import BYTES

DECODE = [150, 1, 37]
MIXED = {"lengths": [90, 21, 5, 70, 9], "queries": [1, 21, 0, 18, 2]}


def test_decode_agrees_through_every_call_and_layout(backend):
    case = make_paged(backend, DECODE)
    first = case.run("batch")
    case.check(first)
    for call in ("batch_hnd", "hygon", "asm", "early", "naive", "varlen"):
        result = case.run(call)
        case.check(result)
        # Each is within one rounding of the weights and one of the output.
        assert (result[0] - first[0]).float().norm() <= 2 * 2.5e-3 * first[0].float().norm()


@each_call("batch", "asm", "varlen")
def test_prefill_mixed_with_decode(backend, call):
    make_paged(backend, **MIXED).check(call)


@each_mask
def test_pytorch_agrees_with_the_oracle_and_the_call(backend, causal):
    case = make_paged(backend, [40, 19], [7, 19], causal=causal, scale=0.21)
    outs = []
    for q, keys, values, _ in case.tokens():
        mask = q.new_ones((len(q), len(keys)), dtype=torch.bool).tril(len(keys) - len(q))
        inputs = (each.double().transpose(0, 1) for each in (q, keys, values))
        out = scaled_dot_product_attention(
            *inputs, attn_mask=mask if causal else None, scale=0.21, enable_gqa=True
        )
        outs.append(out.transpose(0, 1))
    exact, lse = case.exact()
    torch.testing.assert_close(torch.cat(outs)[None], exact)
    case.check("batch", (torch.cat(outs)[None], lse))


@pytest.mark.parametrize(
    ("call", "format", "scales"),
    [("batch", "e4m3fn", "head"), ("asm", "int8", "token"), ("early", "e4m3fn", "token")],
)
def test_8_bit_caches(backend, call, format, scales):
    make_paged(backend, DECODE, format=format, scales=scales).check(call)


@each("format", list(BYTES))
@pytest.mark.parametrize(("call", "scales"), [("batch_hnd", "tensor"), ("asm", "token")])
def test_every_8_bit_format_under_a_float16_query(cpu_backend, call, scales, format):
    options = {"format": format, "scales": scales, "dtype": torch.float16}
    make_paged(cpu_backend.device, [40], 2, **options).check(call)


@each("scales", ["tensor", "head", "token"])
def test_the_naive_call_takes_each_scale_shape_on_any_device(device, scales):
    case = make_paged(device, DECODE, widths=(48, 40), format="int8", scales=scales, scale=0.2)
    with mla.use_backend("native"):
        case.check("naive")
        if scales == "head":
            case.check(case.run("naive", k_dequant_scales=case.k_scale[:, None], quant_algo=2))


def test_aiter_reads_uint8_as_int8(backend):
    case = make_paged(backend, DECODE, format="int8", scales="token")
    given = case.asm_arguments()
    views = {name: given[name].view(torch.uint8) for name in ("K", "V")}
    case.check(case.run("asm", **views, K_QScale=given["K_QScale"][..., 0], out_=None))


def test_the_plan_says_what_bytes_hold(backend):
    case = make_paged(backend, DECODE, format="e4m3fn")
    cache = case.keys.data.view(torch.uint8), case.values.data.view(torch.int8)
    case.check(case.run("batch", kv_cache=cache, k_scale=case.k_scale.item()))


def test_the_prefill_of_an_mla_model_and_its_packed_forms(backend):
    options = {"heads": (2, 2), "widths": (192, 128), "dtype": torch.float16}
    case = make_paged(backend, [35, 0, 6], [35, 0, 6], **options)
    expected = case.run("varlen")
    case.check(expected)
    q, k, v, starts, _, most, *_ = case.varlen_arguments().values()
    for out, lse in (
        mla.flash_attn_varlen_qkvpacked_func(
            torch.cat([q, k, v], 2), starts, most, 192, causal=True
        ),
        mla.flash_attn_varlen_kvpacked_func(
            q, torch.cat([k, v], 2), starts, starts, most, most, 192, causal=True
        ),
    ):
        assert lse.T.is_contiguous()
        assert_same_bits((out[None], lse.T[None]), expected)


@pytest.mark.parametrize(
    ("heads", "widths"),
    [((1, 1), (8, 8)), ((6, 2), (72, 40)), ((7, 1), (256, 256)), ((64, 1), (128, 192))],
    ids=str,
)
def test_group_sizes_and_widths(cpu_backend, heads, widths):
    make_paged(cpu_backend.device, [70, 20], [1, 3], heads=heads, widths=widths).check()


def all_options(device):
    return {
        "window_left": 30,
        "cap": 2.5,
        "slopes": per_head(device, 0.01, 0.3),
        "sinks": per_head(device, -1, 3),
    }


@each("option", ["window_left", "cap", "slopes", "sinks"])
def test_each_option_alone(sweep_backend, option):
    chosen = {option: all_options(sweep_backend.device)[option]}
    make_paged(sweep_backend, [100, 9], [3, 2], **chosen).check()


@each_mask
def test_all_options_together(backend, causal):
    device = backend.device
    make_paged(backend, **MIXED, causal=causal, **all_options(device)).check()


@pytest.mark.parametrize(
    ("left", "right", "causal", "means", "counts"),
    [
        (0, -1, True, [3, 4, 5], [1, 1, 1]),
        (2, 5, True, [2, 3, 4], [3, 3, 3]),
        (1, 1, False, [3, 4, 4.5], [3, 3, 2]),
        (-1, -1, False, [2.5] * 3, [6] * 3),
        (2**40, 2**40, False, [2.5] * 3, [6] * 3),
    ],
)
def test_the_edges_of_a_window(backend, left, right, causal, means, counts):
    window = {"window_left": left, "window_right": right, "causal": causal}
    case = make_paged(backend, [6], 3, **window)
    case.averaging(lambda t: t).check_means("hygon", means, counts)


def test_keys_before_the_window_may_hold_anything(backend):
    case = make_paged(backend, [200], 2, window_left=20)
    exact = case.exact()
    evicted = tuple(index[:178] for index in case.places(0))
    case.keys.data[evicted] = case.values.data[evicted] = torch.nan
    case.check("batch", exact)


def test_the_cap_of_a_run_replaces_that_of_the_plan(backend):
    device = backend.device
    case = make_paged(backend, [20], 17, **all_options(device))
    for planned in (None, 50.0):
        attention = case.planned(logits_soft_cap=planned)
        case.check(case.run("batch", attention=attention, logits_soft_cap=2.5))


def test_one_tensor_of_keys_and_values_and_the_callers_results(backend):
    case = make_paged(backend, DECODE)
    cache = torch.stack([case.keys.data, case.values.data], 1)
    out, lse = case.new_out(), case.q.new_full((8, 3), torch.nan, dtype=torch.float32).T
    result = case.planned().run(case.q, cache, out, lse)
    assert result[0] is out and result[1] is lse
    case.check(from_base_2(out, lse))


def test_an_output_of_the_other_dtype(sweep_backend):
    case = make_paged(sweep_backend, DECODE)
    attention = case.planned(q_data_type="bfloat16", o_data_type=torch.float16)
    result = case.run("batch", attention=attention)
    assert result[0].dtype is torch.float16
    case.check(result)


def test_tokens_of_no_request(backend):
    case = make_paged(backend, [20, 9], [2, 1])
    padded = torch.cat([case.q, torch.full_like(case.q, torch.nan)])
    for call in ("batch", "varlen"):
        out, lse = case.run(call, q=padded)
        case.check((out[:, :3], lse[..., :3]))
        assert not out[:, 3:].any() and (lse[..., 3:] == torch.inf).all()
    out, _ = case.run("asm", Q=padded, out_=torch.full_like(padded, 7))
    case.check((out[:, :3], None))
    assert (out[:, 3:] == 7).all()


def test_a_plan_copies_its_lengths_but_follows_its_page_ids(backend):
    case = make_paged(backend, [16, 16])
    arguments = case.plan_arguments()
    attention = case.planned(**arguments)
    arguments["kv_len_arr"].fill_(1)
    arguments["kv_indices"].copy_(arguments["kv_indices"].flip(0))
    case.but(table=case.table.flip(0)).check(case.run("batch", attention=attention))


def test_shards_merge_by_their_base_2_lse(backend):
    case = make_paged(backend, [2, 8]).averaging(lambda t: len(t) == 8)
    out, lse = case.planned().run(**case.run_arguments())
    weights = lse.exp2() / lse.exp2().sum(0)
    merged = (out * weights[..., None]).sum(0)
    torch.testing.assert_close(merged, torch.full_like(merged, 0.8))
    torch.testing.assert_close(lse[1], torch.full_like(lse[1], math.log2(8)))


def test_batches_with_nothing_in_them(backend):
    device = backend.device
    case = make_paged(backend, [5])
    none = case.but(q=case.q[:0], queries=[], lengths=[], table=case.table[:0])
    d = case.q.shape[2]
    assert [each.shape for each in none.run("batch")] == [(1, 0, 8, d), (1, 8, 0)]
    k, starts = case.keys.data[0, :0], offsets([], device)
    out, lse = mla.flash_attn_varlen_func(none.q, k, k, starts, starts, 0, 0)
    assert (out.shape, lse.shape) == ((0, 8, d), (0, 8))
    given = case.hygon_arguments()
    rows = {name: given[name][:0] for name in ("out", "query", "block_tables", "seq_lens")}
    assert case.run("hygon", **rows)[0].shape == (1, 0, 8, d)
