"""The signatures that lead to 8-bit dense decode, and what they refuse."""

import pytest
import torch

from flash_mla_rocm import (
    flash_mla_with_kvcache,
    flash_mla_with_kvcache_fp8,
    flash_mla_with_kvcache_fp8_with_cat,
    flash_mla_with_kvcache_quantization,
    flash_mla_with_kvcache_quantization_q_nope_pe,
    get_mla_decoding_metadata_dense_fp8,
    get_mla_metadata_dense_fp8,
)

from .accuracy import assert_same_bits
from .cases import make_case
from .mistakes import (
    FEWER_ROWS,
    MORE_ROWS,
    NARROWER,
    REFUSALS,
    assert_refused,
    each_mistake,
    elsewhere,
)
from .quantized_cases import ENCODING_NAMES, each_kind, make_quantized

FP8_QUERY = ("e4m3fn", "e4m3fn")
LENGTHS = [130, 7, 70]


def small_case(device, kind):
    return make_quantized(device, kind, LENGTHS, h_q=8, s_q=2, causal=True)


def in_two_parts(q):
    """With strides of their own."""
    return [part.contiguous() for part in q.split([512, 64], dim=-1)]


@each_kind([FP8_QUERY, ("e4m3fn", "bf16"), ("e5m2", "bf16")])
def test_the_fp8_calls_by_position(backend, kind):
    case = small_case(backend.device, kind)
    plan = get_mla_decoding_metadata_dense_fp8(case.lengths, 16, 1)
    q, *rest = *case.arguments(plan).values(), case.q_scale, case.k_scale
    result = flash_mla_with_kvcache_fp8(q, *rest)
    case.check(result)
    assert_same_bits(flash_mla_with_kvcache_fp8_with_cat(*in_two_parts(q), *rest), result)


def assert_the_string_names_the_encoding(device, encoding):
    case = small_case(device, (encoding, "bf16"))
    q, cache, *rest = *case.arguments().values(), case.k_scale, ENCODING_NAMES[encoding]
    result = flash_mla_with_kvcache_quantization(q, cache, *rest)
    case.check(result)
    for view in (cache.view(torch.uint8), cache.view(torch.int8)[:, :, 0]):
        parts = flash_mla_with_kvcache_quantization_q_nope_pe(*in_two_parts(q), view, *rest)
        assert_same_bits(parts, result)


@pytest.mark.parametrize("encoding", ["e4m3fn", "e5m2", "int8"])
def test_the_quantization_calls_by_position(backend, encoding):
    assert_the_string_names_the_encoding(backend.device, encoding)


def test_the_quantization_calls_over_fnuz(portable_backend):
    assert_the_string_names_the_encoding(portable_backend.device, "e4m3fnuz")


def test_vllm_copies_its_plan_into_graph_buffers(backend):
    case = small_case(backend.device, FP8_QUERY)
    made = get_mla_metadata_dense_fp8(case.lengths, num_q_tokens_per_head_k=16, num_heads_k=1)
    buffers = made[0].new_zeros(400, 8), made[1].new_zeros(257)
    plan = [buffer[: len(x)].copy_(x) for buffer, x in zip(buffers, made, strict=True)]
    scales = {"descale_q": case.q_scale, "descale_k": case.k_scale}
    case.check(flash_mla_with_kvcache_fp8(**case.arguments(plan), **scales))


def test_sglang_uses_one_scale_for_both(backend):
    case = small_case(backend.device, FP8_QUERY)
    case = case.but(q_scale=case.k_scale)
    case.check()
    case.check(case.decode(is_fp8_kvcache=False))


def test_other_forms_of_a_scale_and_a_cache(backend):
    case = small_case(backend.device, FP8_QUERY)
    expected = case.decode()
    for form in (torch.Tensor.item, torch.Tensor.squeeze, lambda x: x.expand(len(LENGTHS))):
        scales = {"descale_q": form(case.q_scale), "descale_k": form(case.k_scale)}
        assert_same_bits(case.decode(**scales), expected)
    assert_same_bits(case.decode(k_cache=case.cache.view(torch.uint8)), expected)


def test_the_width_tells_a_packed_cache_from_a_plain_one(backend):
    case = small_case(backend.device, ("v32", "bf16"))
    case.check(case.decode(k_cache=case.cache.view(torch.float8_e4m3fn)))


SCALE = (
    FEWER_ROWS
    | MORE_ROWS
    | {
        "text": (TypeError, lambda x: "1"),
        "integers": (TypeError, lambda x: x.int()),
        "device": (ValueError, elsewhere),
        "nan": (ValueError, lambda x: torch.nan),
    }
)


@each_mistake(
    q={"e5m2": (TypeError, lambda x: x.view(torch.float8_e5m2))},
    k_cache=NARROWER | {"float32": (TypeError, lambda x: x.float())},
    descale_q=SCALE,
    descale_k=SCALE,
    out={"fp8": (TypeError, lambda x: x.to(torch.float8_e4m3fn))},
)
def test_bad_input(device, name, error, spoil):
    case = small_case(device, FP8_QUERY)
    scales = {"descale_q": case.q_scale.repeat(3), "descale_k": case.k_scale.repeat(3)}
    arguments = case.arguments() | scales | {"out": case.nan_out()}
    assert_refused(flash_mla_with_kvcache_fp8, arguments, name, error, spoil(arguments[name]))


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("e4m3fn", "fp8_e5m2"),
        ("e4m3fn", "fp8_e4m3fnuz"),
        ("e4m3fnuz", "fp8_e4m3"),
        ("e5m2", "int8"),
        ("int8", "fp4"),
    ],
)
def test_an_encoding_that_is_contradicted_or_unknown(encoding, name):
    case = small_case("cpu", (encoding, "bf16"))
    arguments = case.arguments() | {"k_scale": case.k_scale, "out": case.nan_out()}
    assert_refused(
        flash_mla_with_kvcache_quantization, arguments, "kv_cache_dtype", ValueError, name
    )


def test_bytes_of_no_declared_encoding():
    case = small_case("cpu", ("e5m2", "bf16"))
    arguments = case.arguments() | {"k_cache": case.cache.view(torch.uint8)}
    with pytest.raises(REFUSALS, match="kv_cache_dtype"):
        flash_mla_with_kvcache_quantization(**arguments, k_scale=case.k_scale)


@pytest.mark.parametrize("cache", ["e4m3fnuz", "bf16"])
def test_an_fp8_query_over_a_cache_of_another_encoding(cache):
    with pytest.raises(REFUSALS, match="k_cache"):
        small_case("cpu", (cache, "e4m3fn")).decode()


def test_a_scale_is_not_ignored_by_a_packed_cache():
    with pytest.raises(ValueError, match=r"^descale_k\b"):
        small_case("cpu", ("v32", "bf16")).decode(descale_k=torch.full((1,), 2.0))


def test_a_16_bit_cache_that_is_said_to_be_fp8():
    with pytest.raises(REFUSALS, match="k_cache"):
        flash_mla_with_kvcache(**make_case("cpu", LENGTHS).arguments(), is_fp8_kvcache=True)
