"""The sparse calls that vLLM and SGLang make, and other forms that arguments really take."""

import math

import torch

from flash_mla_rocm import (
    FlashMLASchedMeta,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
)

from .accuracy import assert_same_bits
from .cases import int32
from .layouts import guarded
from .sparse_cases import Prefill, Selection, each_call, each_format, make_sparse


def test_vllm_packs_all_tokens_into_one_request(backend):
    case = make_sparse(backend.device, "v32", b=1, s_q=5, h_q=128, topk=128)
    case = case.with_each(Selection.with_holes)
    dummy_lengths = int32([128], backend.device)
    metadata, num_splits = get_mla_metadata(
        cache_seqlens=dummy_lengths,
        num_q_tokens_per_head_k=5 * 128,
        topk=128,
        num_heads_q=128,
        num_heads_k=1,
        is_fp8_kvcache=True,
    )
    result = flash_mla_with_kvcache(
        q=case.q,
        k_cache=case.main.cache.data.view(torch.uint8),
        block_table=int32([[2**31 - 1]], backend.device),
        head_dim_v=512,
        cache_seqlens=dummy_lengths,
        tile_scheduler_metadata=metadata,
        num_splits=num_splits,
        is_fp8_kvcache=True,
        indices=case.main.indices,
        softmax_scale=case.scale,
    )
    case.check(result)


def test_vllm_v4_decode_over_a_window_and_a_compressed_cache(sweep_backend):
    case = make_sparse(sweep_backend.device, "v4", h_q=64, topk=128).with_extra(192, page_size=2)
    case = case.with_every_option()
    out = case.nan_out()
    result = flash_mla_with_kvcache(
        q=case.q,
        k_cache=case.main.cache.data,
        block_table=None,
        head_dim_v=512,
        tile_scheduler_metadata=get_mla_metadata()[0],
        cache_seqlens=None,
        is_fp8_kvcache=True,
        indices=case.main.indices,
        topk_length=case.main.lengths,
        softmax_scale=case.scale,
        attn_sink=torch.nn.Parameter(case.sink, requires_grad=False),
        extra_k_cache=case.extra.cache.data,
        extra_indices_in_kvcache=case.extra.indices,
        extra_topk_length=case.extra.lengths,
        out=out,
    )
    assert result[0] is out
    case.check(result)


def test_vllm_prefill_into_a_slice_of_heads_with_uninitialised_padding(sweep_backend):
    case = make_sparse(sweep_backend.device, "bf16", call=Prefill, h_q=64, d=512)
    case = case.with_every_option()
    case.q[:, :, 16:] = torch.nan
    with guarded(case.nan_out()[:, 0], 1) as out:
        result, max_logits, lse = flash_mla_sparse_fwd(**case.arguments(), out=out)
        assert result is out
        real = out[:, None, :16], lse[:, :16, None], max_logits[:, :16, None]
        case.but(q=case.q[:, :, :16], sink=case.sink[:16]).check(real)


def test_sglang_decode(backend):
    assert_sglang_decode_is_right(backend.device, "V32")


def test_sglang_decode_without_rope(portable_backend):
    assert_sglang_decode_is_right(portable_backend.device, "V32_NO_ROPE")


def assert_sglang_decode_is_right(device, kv_format):
    case = make_sparse(device, kv_format.lower(), b=4, topk=128).with_each(Selection.with_holes)
    lengths = int32([128, 70, 1, 1], device)
    made = get_mla_metadata(lengths, 16, 1, 16, True, 128)
    buffers = [torch.empty_like(tensor).copy_(tensor) for tensor in made]
    out, lse = flash_mla_with_kvcache(
        q=case.q,
        k_cache=case.main.cache.data.view(torch.float8_e4m3fn),
        cache_seqlens=lengths,
        head_dim_v=512,
        tile_scheduler_metadata=FlashMLASchedMeta(
            tile_scheduler_metadata=buffers[0], num_splits=buffers[1]
        ),
        softmax_scale=case.scale,
        indices=case.main.indices,
        block_table=lengths.new_empty(4, 0),
        is_fp8_kvcache=True,
        kv_format=kv_format,
    )
    assert out.is_contiguous()
    case.check((out, lse))


def test_sglang_prefill_in_base_two(backend):
    case = make_sparse(backend.device, "bf16", call=Prefill)
    case.main.indices[2] = -1
    arguments = case.q[:, 0], case.main.cache.data.flatten(0, 1), case.main.indices, case.scale
    natural = flash_mla_sparse_fwd(*arguments)
    case.check((natural[0][:, None], natural[2][:, :, None], natural[1][:, :, None]))
    out, max_logits, lse = flash_mla_sparse_fwd(*arguments, return_log2_lse=True)
    assert torch.equal(out, natural[0])
    torch.testing.assert_close(max_logits, natural[1] / math.log(2))
    torch.testing.assert_close(lse[:2], natural[2][:2] / math.log(2))
    assert (lse[2] == -torch.inf).all()


def test_positional_arguments_are_in_flash_mla_s_order(backend):
    case = make_sparse(backend.device, "v4").with_every_option()
    *positional, _, _ = case.arguments().values()
    case.check(flash_mla_with_kvcache(*positional))


@each_format(["v32", "v4"])
def test_the_default_scale_follows_the_query_s_width(backend, kv_format):
    case = make_sparse(backend.device, kv_format)
    case.but(scale=case.q.shape[3] ** -0.5).check(case.decode(softmax_scale=None))


@each_format(["v32", "v4"])
def test_other_views_of_a_packed_cache(backend, kv_format):
    case = make_sparse(backend.device, kv_format, b=2, topk=70)
    expected, data = case.decode(), case.main.cache.data
    for view in (data.view(torch.int8), data.view(torch.float8_e4m3fn), data[:, :, 0]):
        assert_same_bits(case.decode(k_cache=view), expected)
    assert_same_bits(case.decode(kv_format=kv_format.upper()), expected)


@each_format(["bf16", "v32"])
def test_prefill_takes_a_paged_cache(sweep_backend, kv_format):
    case = make_sparse(sweep_backend.device, kv_format, call=Prefill)
    case.check(case.decode(kv=case.main.cache.data))


@each_call
def test_inference_mode_with_other_defaults_and_a_parameter_as_sink(sweep_backend, call):
    case = make_sparse(sweep_backend.device, "v32", call=call).with_sink()
    sink = torch.nn.Parameter(case.sink)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.device(sweep_backend.device):
            result = case.call(attn_sink=sink)
    finally:
        torch.set_default_dtype(torch.float32)
    case.check(result)
