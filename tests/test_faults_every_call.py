"""Kinds of fault that attention kernels are known for, in the calls whose own tests lack them."""

import mmap

import pytest
import torch

import flash_mla_rocm as mla

from .accuracy import assert_same_bits
from .any_call import CACHES, CALLS, each_maker
from .cases import each, int32, random_lengths
from .execution import Captured, assert_repeatable, assert_scratch_is_bounded
from .layouts import guarded
from .quantized_cases import each_kind, make_quantized
from .storage import store
from .test_decode_plans import each_plan

UNEVEN = [3000, *random_lengths(40, 500)]
ENCODED = [("e4m3fn", "e4m3fn"), ("v32", "bf16")]
# Those that a graph can hold, but for the 16-bit dense call.
each_captured = each_maker("fp8", "packed", "aiter", "sparse", "prefill", "hygon", "asm", "varlen")


def far_pages(page):
    """An unwritten cache of pages like this one, and ids past 2 ** 16 and 2 ** 32 elements in it.

    On the CPU, only the pages that are touched take memory.
    """
    ids = sorted({2**16 + 1, 2**31 // page.numel() + 1, 2**32 // page.numel() + 1})
    size = (ids[-1] + 1) * page.nbytes
    if page.is_cuda:
        pool = page.new_empty(size, dtype=torch.uint8)
    else:
        try:
            pool = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
        except OSError:
            pytest.skip(f"needs {size >> 30} GiB of address space")
    return pool.view(page.dtype).view(-1, *page.shape), ids


@pytest.fixture
def roomy(backend, request):
    """The device of each backend, with room for `far_pages`."""
    if backend.device.type == "cuda":
        request.getfixturevalue("gpu_memory")
    return backend.device


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("dense", "block_table"),
        ("aiter", "kv_indices"),
        ("batch", "kv_indices"),
        ("hygon", "block_tables"),
        ("asm", "block_tables"),
    ],
)
def test_page_ids_past_16_bits_and_offsets_past_32(roomy, name, table):
    # One byte a number where there are two caches, so that both fit.
    options = {"format": "int8", "page_size": 64} if table == "block_tables" else {}
    call = CALLS[name](roomy, [40] if name == "batch" else [150], **options)
    changes = {table: call.arguments[table].clone()}
    live = changes[table].view(-1)[:3]
    pages = live.long()
    for cache in CACHES.intersection(call.arguments):
        changes[cache], ids = far_pages(call.arguments[cache][0])
        changes[cache][ids] = call.arguments[cache][pages]
    live.copy_(int32(ids, roomy))
    call.check(call.decode(**changes))


def test_writers_reach_past_32_bit_offsets(roomy):
    tokens = torch.randn(3, 512, dtype=torch.bfloat16, device=roomy)
    cache, ids = far_pages(tokens.new_empty(16, 512))
    slots = int32(ids, roomy) * 16 + 5
    mla.concat_and_cache_mla(tokens, tokens[:, :0], cache, slots, "auto", None)
    assert cache[ids, 5].equal(tokens)
    sources, caches = (x.unflatten(-1, (2, 2, 128)).unbind(-3) for x in (tokens, cache))
    mla.reshape_and_cache_flash(*sources, *caches, slots + 1, "auto")
    assert cache[ids, 6].equal(tokens)


@each_maker("fp8", "packed", "aiter")
def test_many_requests(gpu_backend, make):
    make(gpu_backend.device, [*random_lengths(65_535, 3), 130], h_q=1, page_size=1).check()


def test_many_tokens_to_write_and_merge(device):
    count = 65_600
    tokens = torch.randn(count, 2, 64, dtype=torch.bfloat16, device=device)
    slots = torch.arange(count, device=device).flip(0)
    latents, keys, values = tokens.new_zeros(3, count // 16, 16, 2, 64)
    mla.concat_and_cache_mla(*tokens.unbind(1), latents.flatten(2), slots, "auto", None)
    mla.reshape_and_cache_flash(tokens, tokens, keys, values, slots, "auto")
    for cache in (latents, keys, values):
        assert cache.flatten(0, 1)[slots].equal(tokens)
    lse = torch.zeros(count, 2, device=device)
    merged, merged_lse = mla.merge_state(tokens, lse, torch.zeros_like(tokens), lse)
    assert merged.equal(tokens / 2)
    torch.testing.assert_close(merged_lse, lse + 1)


@each_maker("fp8", "packed", "aiter", "sparse", "hygon", "varlen")
def test_a_long_context_in_bounded_scratch(gpu_backend, make):
    call = make(gpu_backend.device, [262_144])
    call.check()
    assert_scratch_is_bounded(call)


@each_maker("fp8", "packed", "aiter")
def test_padding_requests_and_causal_rows_with_no_key(sweep_backend, make):
    make(sweep_backend.device, [2, 0, 0, 5], s_q=4, h_q=4, causal=True).check()


@each_kind([("int8", "bf16"), *ENCODED])
@each("sign", [1, -1])
def test_extreme_scores_over_an_encoded_cache(sweep_backend, kind, sign):
    """Scores of about 10,000, which differ by whole numbers of hundreds."""
    case = make_quantized(sweep_backend.device, kind, [100], scale=1.0)
    values, q = case.values(), torch.zeros_like(case.q, dtype=torch.float32)
    values[..., -1], q[..., -1] = values[..., -1].sign() * 8 + 96, sign * 128
    query = store(q, kind[1]).data
    case.with_values(values, exact=True).but(q=query, q_scale=None, k_scale=None).check(
        normal=False
    )


@each_plan
@each_kind(ENCODED)
def test_any_plan_over_an_encoded_cache(native_backend, kind, make_plan):
    case = make_quantized(native_backend.device, kind, [400, 0, 70, 3])
    case.check(case.decode(make_plan(case)))


@each_maker("fp8", "packed", "aiter", "sparse", "prefill", "hygon", "asm")
@each("h_q", [1, 6, 20, 96])
def test_odd_head_counts_leave_guards_alone(native_backend, make, h_q):
    call = make(native_backend.device, [70, 3], h_q=h_q)
    ((name, blank),) = call.new_results().items()
    with guarded(blank, blank.ndim - 2) as out:
        call.check(call.decode(**{name: out}))


@each_maker("aiter", "prefill", "hygon", "asm", "varlen")
def test_the_same_call_gives_the_same_bits(gpu_backend, make):
    assert_repeatable(make(gpu_backend.device, UNEVEN), 200)


@each_captured
def test_a_graph_a_larger_call_and_another_stream_share_no_scratch(gpu_backend, make):
    calls = [make(gpu_backend.device, lengths) for lengths in ([3000, 70], UNEVEN)]
    alone = [call.decode()[:2] for call in calls]
    graph = Captured(calls[0], calls[0].plan)
    calls[1].call()
    results = [(graph.replay(), alone[0])]
    streams = [torch.cuda.Stream() for _ in calls]
    torch.cuda.synchronize()
    for call, stream, expected in zip(calls, streams, alone, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)  # cycles; calls queue up behind it, then run together
            results += [(call.call(), expected) for _ in range(10)]
    torch.cuda.synchronize()
    for result, expected in results:
        assert_same_bits(result[:2], expected)


@each_maker()
def test_tensors_on_a_device_that_is_not_current(gpu_backend, make):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        make(torch.device("cuda", 1), [300, 70]).check()
        assert torch.cuda.current_device() == 0


@each_maker()
def test_other_defaults_and_inference_mode(sweep_backend, make):
    call = make(sweep_backend.device, [70, 3])
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.device("meta"):
            result = call.call()
    finally:
        torch.set_default_dtype(torch.float32)
    call.check(result)
