"""AITER's `mla_decode_fwd`: ragged queries, CSR page lists, a soft cap, and a result in `o`."""

import random

import pytest
import torch

from flash_mla_rocm import mla_decode_fwd, use_backend

from .accuracy import assert_means, assert_same_bits
from .cases import UNUSED_PAGE, each, each_loop, each_mask, int32, random_lengths
from .execution import (
    Captured,
    assert_repeatable,
    assert_scratch_is_bounded,
    synchronising_forbidden,
)
from .layouts import guarded, moved, padded
from .mistakes import (
    ANY_TENSOR,
    COUNT,
    FEWER_ROWS,
    FLAG,
    NARROWER,
    PLACED,
    REQUIRED,
    assert_refused,
    each_mistake,
)
from .quantized_cases import FNUZ_KINDS, NATIVE_KINDS, RaggedCall, each_kind, make_ragged

BF16, FP8_QUERY = ("bf16", "bf16"), ("e4m3fn", "e4m3fn")
KINDS = [BF16, ("fp16", "fp16"), *NATIVE_KINDS]
LENGTHS, QUERIES = [200, 70, 2, 0, 33], [2, 0, 4, 1, 3]
# With up to four query tokens: 16 rows and 128. Triton compiles these, with pages of 16.
narrow_and_wide = each("h_q", [4, 32])


def small_call(device, kind=BF16, **shape):
    return make_ragged(device, kind, LENGTHS, QUERIES, **{"h_q": 4, "page_size": 16} | shape)


def large_call(device, kind=BF16, most=4, **shape):
    lengths = [9000, *random_lengths(400, 200), 4097, *random_lengths(20, 1500)]
    queries = [most, *random.Random(0).choices(range(most + 1), k=len(lengths) - 1)]
    return make_ragged(device, kind, lengths, queries, **{"h_q": 4, "page_size": 16} | shape)


@each_kind([BF16, FP8_QUERY])
@narrow_and_wide
@each_mask
def test_ragged_queries(backend, causal, h_q, kind):
    small_call(backend.device, kind, h_q=h_q, causal=causal).check()


@each_kind(KINDS)
@each("page_size", [1, 61])
def test_every_kind_of_cache(sweep_backend, page_size, kind):
    small_call(sweep_backend.device, kind, page_size=page_size).check()


@each_kind(FNUZ_KINDS)
def test_fnuz(cpu_backend, kind):
    small_call(cpu_backend.device, kind).check()


@each_kind(KINDS)
@each_loop
def test_every_native_kernel(native_backend, h_q, kind):
    for page_size, most, cap in ((1, 1, 0.0), (64, 4, 0.0), (61, 2, 3.0)):
        shape = {"h_q": h_q // most, "page_size": page_size, "logit_cap": cap}
        large_call(native_backend.device, kind, most, **shape).check()


@each_kind([BF16, FP8_QUERY])
@narrow_and_wide
def test_a_large_uneven_batch(gpu_backend, h_q, kind):
    call = large_call(gpu_backend.device, kind, h_q=h_q)
    assert_repeatable(call, 20)
    assert_scratch_is_bounded(call)


def test_one_request_prefills_beside_others_that_decode(sweep_backend):
    make_ragged(sweep_backend.device, BF16, [70, 130, 9], [1, 37, 1], h_q=6).check()


def test_a_causal_mask_is_the_default(backend):
    call = make_ragged(backend.device, BF16, [5, 2], [3, 4], h_q=4, page_size=16)
    call = RaggedCall(call.dense.averaging(lambda t: t), [3, 4])
    arguments = call.arguments()
    del arguments["causal"]
    _, lse = mla_decode_fwd(**arguments)
    result = arguments["o"][:, None], lse[:, :, None]
    assert_means(result, [1, 1.5, 2, 0, 0, 0, 0.5], [3, 4, 5, 0, 0, 1, 2])


def test_the_shortest_call(backend):
    """Pages of one token, the default scale, no lse; and a slot may be listed twice."""
    call = make_ragged(backend.device, BF16, [70, 5], [1, 1], page_size=1, scale=576**-0.5)
    call.dense.table[0, 1] = call.dense.table[0, 0]
    call = RaggedCall(call.dense, [1, 1])
    arguments = list(call.arguments().values())[:8]
    assert mla_decode_fwd(*arguments)[1] is None
    call.check((arguments[2][:, None], call.decode()[1]))


@each_kind([BF16, FP8_QUERY])
@narrow_and_wide
@each("cap", [0.7, 30.0, 1e4])
def test_a_soft_cap(sweep_backend, cap, h_q, kind):
    small_call(sweep_backend.device, kind, h_q=h_q, logit_cap=cap).check()


@each("scale", [0.07, 1e4, -1e30])
def test_a_soft_cap_on_any_scores(backend, scale):
    """Scores far past the cap saturate; masked tokens stay masked rather than becoming -cap."""
    call = small_call(backend.device, logit_cap=2.0, scale=scale)
    call.dense.q[..., :-1] = 0  # one exact product, since the sign of a huge score decides
    RaggedCall(call.dense, QUERIES).check(normal=False)


def test_a_scale_for_each_request(sweep_backend):
    dense = small_call(sweep_backend.device, FP8_QUERY).dense
    factors = torch.tensor([0.37, 9, 1.9, 5, -0.8], device=sweep_backend.device)
    dense = dense.but(q_scale=dense.q_scale / factors.abs(), k_scale=dense.k_scale * factors)
    RaggedCall(dense, QUERIES).check()


def test_o_chooses_the_output_s_dtype_for_an_fp8_query(sweep_backend):
    call = small_call(sweep_backend.device, FP8_QUERY)
    call.check(call.decode(o=call.nan_out()[:, 0].half()))


def test_bytes_are_int8(sweep_backend):
    call = small_call(sweep_backend.device, ("int8", "bf16"))
    assert_same_bits(call.decode(kv_buffer=call.dense.cache.view(torch.uint8)), call.decode())


@each("axis", [0, 1])
def test_strided_queries_and_results(sweep_backend, axis):
    call = small_call(sweep_backend.device, h_q=6)
    with guarded(call.nan_out()[:, 0], axis) as o:
        call.check(call.decode(q=moved(call.q[:, 0], padded(1, 1, 2)), o=o))


def test_query_tokens_of_no_request_are_left_alone(backend):
    """Engines pad q and o to a graph's size, and give an upper bound for `max_seqlen_q`."""
    call = make_ragged(backend.device, BF16, [200, 70], [2, 1], h_q=4, page_size=16)
    q = torch.cat([call.q[:, 0], torch.full_like(call.q[:, 0], torch.nan)])
    out, lse = call.decode(q=q, o=q.new_full((6, 4, 512), 7), max_seqlen_q=4)
    call.check((out[:3], lse[:3]))
    assert (out[3:] == 7).all()


def test_int64_lists_and_unused_scheduling_buffers(backend):
    call = small_call(backend.device)
    lists = {name: tensor.long() for name, tensor in call.lists.items()}
    names = "num_kv_splits_indptr work_meta_data work_indptr work_info_set reduce_indptr"
    names += " reduce_final_map reduce_partial_map"
    buffers = dict.fromkeys(names.split(), int32([-5, UNUSED_PAGE], backend.device))
    assert_same_bits(call.decode(**lists, **buffers, num_kv_splits=16), call.decode())


def test_no_requests(backend):
    call = RaggedCall(small_call(backend.device).dense.requests(slice(0)), [])
    out, lse = call.decode()
    assert (out.shape, lse.shape) == ((0, 1, 4, 512), (0, 4, 1))


@narrow_and_wide
def test_a_graph_follows_changed_lists(gpu_backend, h_q):
    dense = make_ragged(
        gpu_backend.device, FP8_QUERY, [4000] * 4, [4] * 4, h_q=h_q, page_size=16
    ).dense
    captured = RaggedCall(dense, [2, 2, 2, 2])
    graph = Captured(captured, captured.plan)
    for lengths, queries in (([1] * 4, [2] * 4), ([65, 4000, 0, 700], [4, 1, 3, 0])):
        step = RaggedCall(dense.with_lengths(lengths), queries)
        captured.q.copy_(step.q)
        for name, tensor in step.lists.items():
            captured.lists[name][: len(tensor)] = tensor
        step.check(graph.replay())


def test_nothing_synchronises(gpu_backend):
    call = large_call(gpu_backend.device, FP8_QUERY)
    expected = call.call()  # compiles
    with synchronising_forbidden():
        result = call.call()
    assert_same_bits(result, expected)


# Each spoils the last request, whose query tokens are the last three.
IMPOSSIBLE = [
    ("qo_indptr", -1, 11),
    ("qo_indptr", -1, 2**31 - 1),
    ("qo_indptr", -1, -(2**31)),
    ("kv_indptr", -1, 26),
    ("kv_indptr", -1, 2**31 - 1),
    ("kv_indptr", -1, -3),
    ("kv_last_page_lens", -1, 17),
    ("kv_last_page_lens", -1, 2**31 - 1),
    ("kv_indices", -4, UNUSED_PAGE),
]
each_impossible_entry = pytest.mark.parametrize(("name", "index", "value"), IMPOSSIBLE)


@each_impossible_entry
@narrow_and_wide
def test_an_impossible_request_leaves_the_others_right(kernel_backend, h_q, name, index, value):
    call = small_call(kernel_backend.device, h_q=h_q)
    call.lists[name][index] = value
    with guarded(call.nan_out()[:, 0].fill_(7), 0) as o:
        call.check(call.decode(o=o), tokens=slice(-3))
        # With impossible query offsets, no rows are the request's own.
        assert o[-3:].isnan().all() or (name == "qo_indptr" and (o[-3:] == 7).all())


@each_impossible_entry
def test_the_reference_names_an_impossible_request(name, index, value):
    call = small_call("cpu")
    call.lists[name][index] = value
    arguments = call.arguments()
    with use_backend("reference"), pytest.raises(ValueError, match=rf"^{name}\b.*request 4\b"):
        mla_decode_fwd(**arguments)
    assert arguments["o"].isnan().all()


@narrow_and_wide
@each("bound", [30, 2**31])
@pytest.mark.parametrize("name", ["qo_indptr", "kv_indptr", "kv_indices", "kv_last_page_lens"])
def test_garbage_lists_stay_in_bounds(kernel_backend, name, bound, h_q):
    call = small_call(kernel_backend.device, h_q=h_q)
    good, generator = call.lists[name], torch.Generator().manual_seed(0)
    for _ in range(20 if good.is_cuda else 1):
        garbage = torch.randint(-bound // 3, bound, good.shape, generator=generator).to(good)
        with guarded(call.nan_out()[:, 0], 0) as o:
            call.decode(o=o, **{name: garbage})


OFFSETS = PLACED | REQUIRED


@each_mistake(
    q=ANY_TENSOR | REQUIRED,
    kv_buffer=PLACED | REQUIRED | NARROWER,
    o=PLACED | REQUIRED | FEWER_ROWS | {"other_half": (TypeError, lambda x: x.half())},
    qo_indptr=OFFSETS,
    kv_indptr=OFFSETS | FEWER_ROWS,
    kv_indices=OFFSETS,
    kv_last_page_lens=OFFSETS | FEWER_ROWS,
    max_seqlen_q=COUNT,
    page_size={"not_the_cache_s": (ValueError, lambda x: 64)},
    nhead_kv={"not_the_cache_s": (ValueError, lambda x: 2)},
    sm_scale={"nan": (ValueError, lambda x: torch.nan)},
    logit_cap={"negative": (ValueError, lambda x: -1.0), "nan": (ValueError, lambda x: torch.nan)},
    return_lse=FLAG,
    causal=FLAG,
)
def test_bad_input(device, name, error, spoil):
    arguments = small_call(device).arguments()
    assert_refused(mla_decode_fwd, arguments, name, error, spoil(arguments[name]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("return_logits", True),
        ("cp_world_size", 2),
        ("cp_rank", 1),
        ("g_kv_indptr", int32(range(6), "cpu")),
    ],
)
def test_an_option_that_would_change_the_result_is_refused(name, value):
    errors = (ValueError, NotImplementedError)
    assert_refused(mla_decode_fwd, small_call("cpu").arguments(), name, errors, value)
