"""The ways in which code written for FlashMLA, and the engines, call dense decode."""

import pytest
import torch

import flash_mla_rocm
from flash_mla_rocm import (
    FlashMLASchedMeta,
    flash_mla_interface,
    flash_mla_with_kvcache,
    flash_mla_with_kvcache_q_nope_pe,
    get_mla_metadata,
)

from .accuracy import assert_same_bits
from .cases import each_loop, each_width, make_case, narrow_and_wide

LENGTHS = [130, 7]


@pytest.fixture
def case(backend):
    return make_case(backend.device, LENGTHS, h_q=8, s_q=2, causal=True)


def leading(case):
    return case.q, case.cache, case.table, case.lengths, 512


def test_first_generation(case):
    plan = get_mla_metadata(case.lengths, num_heads_per_head_k=16, num_heads_k=1)
    case.check(flash_mla_with_kvcache(*leading(case), *plan, case.scale, True))


def test_second_generation(case):
    plan = get_mla_metadata(case.lengths, 16, 1, 8, False, None)
    named = get_mla_metadata(
        cache_seqlens=case.lengths,
        num_q_tokens_per_head_k=16,
        num_heads_k=1,
        num_heads_q=8,
        is_fp8_kvcache=False,
        topk=None,
    )
    assert all(map(torch.equal, plan, named))
    case.check(flash_mla_with_kvcache(*leading(case), *plan, case.scale, True, False, None))


def test_third_generation(case):
    metadata, num_splits = get_mla_metadata()
    assert (metadata, num_splits) == (FlashMLASchedMeta(), None)
    rest = (case.scale, True, False, None, None, None, None, None, None)
    first = flash_mla_with_kvcache(*leading(case), metadata, num_splits, *rest)
    case.check(first)

    plan = metadata.tile_scheduler_metadata
    assert metadata.have_initialized
    assert all(map(torch.equal, (plan, metadata.num_splits), case.plan()))
    again = flash_mla_with_kvcache(*leading(case), metadata, softmax_scale=case.scale, causal=True)
    assert_same_bits(again, first)
    assert metadata.tile_scheduler_metadata is plan


@each_width
def test_the_defaults_are_no_mask_and_the_scale_of_the_width(backend, d):
    case = make_case(backend.device, LENGTHS, h_q=8, s_q=2, d=d, scale=d**-0.5)
    case.check(flash_mla_with_kvcache(*leading(case), *case.plan()))


def test_a_plan_in_every_wrapping(case):
    plan, num_splits = case.plan()
    expected = case.decode((plan, num_splits))
    built = FlashMLASchedMeta(tile_scheduler_metadata=plan, num_splits=num_splits)
    annotated = plan.clone()
    annotated.tile_scheduler_metadata, annotated.num_splits = plan, num_splits
    plan_buffer, splits_buffer = plan.new_full((512, 8), -1), plan.new_full((100,), -1)
    copied = (plan_buffer[: len(plan)].copy_(plan), splits_buffer[:3].copy_(num_splits))
    for form in ((plan, None), (built, None), (built, num_splits), (annotated, None), copied):
        assert_same_bits(case.decode(form), expected)


def test_the_results_are_contiguous_and_the_inputs_unchanged(case):
    arguments = case.arguments()
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    before = [tensor.clone() for tensor in tensors]
    out, lse = flash_mla_with_kvcache(**arguments)
    assert out.is_contiguous() and lse.is_contiguous()
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)


@each_width
@each_loop
def test_a_query_in_two_parts(backend, h_q, d):
    case = make_case(backend.device, LENGTHS, h_q=h_q // 2, s_q=2, d=d, causal=True)
    q_nope = case.q[..., :512].permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)  # from a bmm
    q_pe = case.q.new_full((*case.q.shape[:3], 192), torch.nan)[..., 128 : 128 + d - 512]
    q_pe.copy_(case.q[..., 512:])
    out = case.nan_out()
    result = flash_mla_with_kvcache_q_nope_pe(
        q_nope, q_pe, *leading(case)[1:], *case.plan(), case.scale, True, out=out
    )
    assert result[0] is out
    case.check(result)


def test_the_default_scale_of_a_query_in_two_parts_counts_both(case):
    q_nope, q_pe = case.q.split([512, 64], dim=-1)
    result = flash_mla_with_kvcache_q_nope_pe(q_nope, q_pe, *leading(case)[1:], *get_mla_metadata())
    case.but(scale=576**-0.5, causal=False).check(result)


@narrow_and_wide
def test_out_is_filled_and_returned(backend, h_q):
    case = make_case(backend.device, [130, 0, 7], h_q=h_q)
    out = case.nan_out()
    result = case.decode(out=out)
    assert result[0] is out
    assert_same_bits(result, case.decode())


def test_int64_tables_and_lengths(case):
    wide = case.but(table=case.table.long(), lengths=case.lengths.long())
    wide.table[:, -1] = 2**40
    assert_same_bits(wide.decode(), case.decode())


def test_a_cache_without_its_head_axis(case):
    assert_same_bits(case.decode(k_cache=case.cache[:, :, 0]), case.decode())


def test_numbers_of_other_types(case):
    numpy = pytest.importorskip("numpy")
    expected = case.decode(softmax_scale=0.125)
    for scale in (numpy.float32(0.125), torch.tensor(0.125)):
        result = case.decode(softmax_scale=scale, head_dim_v=numpy.int64(512), causal=1)
        assert_same_bits(result, expected)


def test_another_default_dtype(case):
    expected = case.decode()
    torch.set_default_dtype(torch.bfloat16)
    try:
        result = case.decode()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(result, expected)


def test_another_default_device(case):
    expected = case.decode()
    with torch.device("cuda" if torch.cuda.is_available() else "meta"):
        result = case.decode()
    assert_same_bits(result, expected)


def test_autocast(case):
    expected = case.decode()
    with torch.autocast(case.q.device.type, torch.float16):
        result = case.decode()
    assert_same_bits(result, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_without_gradient_mode(case, mode):
    expected = case.decode()
    q = torch.nn.Parameter(case.q)
    with mode():
        result = case.decode(q=q, k_cache=case.cache.clone())
    assert_same_bits(result, expected)
    assert not result[0].requires_grad


def test_the_interface_submodule_has_the_public_names():
    for name in flash_mla_rocm.__all__:
        assert getattr(flash_mla_interface, name) is getattr(flash_mla_rocm, name)
