"""The kinds of fault that users of other attention libraries hit, ruled out for paged attention."""

import pytest
import torch

from .accuracy import assert_same_bits
from .cases import each, each_mask, random_lengths
from .execution import HOPPER_PROCESSORS, SCRATCH_PER_PROCESSOR, synchronising_forbidden
from .layouts import guarded, interleaved, moved, padded
from .paged_cases import each_call, from_base_2, make_paged, per_head
from .storage import Stored


@pytest.mark.parametrize(
    ("call", "options"),
    [("batch", {}), ("hygon", {}), ("asm", {}), ("asm", {"format": "e4m3fn", "scales": "token"})],
)
def test_nan_in_the_tail_of_a_page(backend, call, options):
    lengths = [1, 13, 63, 65]
    case = make_paged(backend, lengths, **options).averaging(lambda t: 1)
    case.check_means(call, [1] * 4, lengths)


@each_call("batch", "hygon", "asm", "varlen")
def test_padding_requests(backend, call):
    case = make_paged(backend, [5, 0, 0, 70])
    case.table[1:3] = -1
    case.check(call)


def test_a_table_without_columns_and_a_cache_without_pages(backend):
    case = make_paged(backend, [0, 0])
    caches = (Stored(each.data[:0], "bf16") for each in (case.keys, case.values))
    case = case.but(table=case.table[:, :0], **dict(zip(("keys", "values"), caches, strict=True)))
    for call in ("batch", "hygon", "asm", "varlen"):
        case.check_means(call, [0, 0], [0, 0])


@each_call("batch", "hygon")
def test_the_tokens_of_a_negative_page_are_skipped(backend, call):
    case = make_paged(backend, [100, 20])
    case.table[0, :5] = case.table[1, :2] = -1
    case.check(call)


@each_call("batch", "hygon", "asm", "varlen")
def test_causal_rows_with_no_key(backend, call):
    case = make_paged(backend, [2], 4).averaging(lambda t: 2 + 2 * t)
    case.check_means(call, [0, 0, 2, 3], [0, 0, 1, 2])


@each_mask
def test_an_odd_query_length(backend, causal):
    case = make_paged(backend, [5], 3, causal=causal).averaging(lambda t: t)
    case.check_means("batch", *(([1, 1.5, 2], [3, 4, 5]) if causal else ([2] * 3, [5] * 3)))


def test_lengths_around_the_edges_of_tiles(backend):
    on_gpu = backend.device.type == "cuda"
    lengths = (
        list(range(1, 300)) if on_gpu else [edge + i for edge in (64, 128) for i in (-1, 0, 1)]
    )
    case = make_paged(backend, lengths).averaging(lambda t: 1)
    case.check_means("batch", [1] * len(lengths), lengths)


@each("page_size", [1, 2, 48, 61, 1280])
def test_odd_page_sizes(backend, page_size):
    case = make_paged(backend, [300], page_size=page_size)
    case.averaging(lambda t: t % 4).check_means("batch", [1.5], [300])


@each("sign", [1, -1])
@each("capped", [False, True])
def test_extreme_scores(backend, capped, sign):
    device = backend.device
    options = {"cap": 30.0, "sinks": per_head(device, -40, 40), "slopes": per_head(device, 0, 0.1)}
    case = make_paged(backend, [100], 17 if capped else 1, **(options if capped else {}))
    case.q.zero_()[..., 0] = sign * 2.0**14
    case.keys.data[..., 0] = case.keys.data[..., 0].abs() + 100
    case.check(normal=False)


@each("size", [2.0**-80, 2.0**80])
@each("queries", [1, 12])
def test_pieces_of_values_that_float16_cannot_hold(backend, queries, size):
    case = make_paged(backend, [900], queries, heads=(4, 1))
    plain = case.run("batch")
    case.check(plain)
    case.values.data.mul_(size)
    assert torch.equal(case.run("batch")[0], plain[0] * size)


@each("heads", [(3, 1), (12, 4), (20, 1)])
def test_odd_head_counts_leave_guards_and_other_heads_alone(backend, heads):
    case = make_paged(backend, [70, 3], heads=heads)
    case.q[:, 0] = torch.nan
    with guarded(case.new_out(), 1) as guarded_out:
        out, lse = case.run("batch", out=guarded_out)
        exact, exact_lse = case.exact()
        assert out[:, :, 0].isnan().all()
        case.check((out[:, :, 1:], lse[:, 1:]), (exact[:, :, 1:], exact_lse[:, 1:]), normal=False)


def test_strided_tensors(portable_backend):
    case = make_paged(portable_backend.device, [70, 20], [2, 1])
    cache = moved(case.keys.data, interleaved(0)), moved(case.values.data, padded(1, 0, 3))
    strided = case.run("batch", q=moved(case.q, padded(1, 2, 2)), kv_cache=cache)
    assert_same_bits(strided, case.run("batch"))


def test_what_people_really_pass(backend):
    device = backend.device
    case = make_paged(backend, [70, 20], format="e4m3fn", sinks=per_head(device, -1, 1))
    given = case.hygon_arguments()
    loose = {
        "block_tables": given["block_tables"].long(),
        "seq_lens": given["seq_lens"].long(),
        "k_scale": case.k_scale.item(),
        "v_scale": case.v_scale[0],
        "s_aux": torch.nn.Parameter(case.options.sinks),
    }
    arguments = case.plan_arguments()
    arguments |= {name: arguments[name].long() for name in ("qo_indptr", "kv_indices")}
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), device:
            results = case.hygon(**loose), case.batch(attention=case.planned(**arguments))
    finally:
        torch.set_default_dtype(torch.float32)
    for result in results:
        case.check(result)


def test_a_batch_invariant_request_has_the_same_bits_anywhere(backend):
    others = 255 if backend.device.type == "cuda" else 2
    lengths = [300, *random_lengths(others, 100)]
    case = make_paged(backend, lengths, [1, 20, *[1] * (others - 1)])
    results = []
    for numbers in ([0], [2, 0], [*range(1, others + 1), 0]):
        batch = case.requests(numbers)
        out, lse = batch.run("batch", attention=batch.planned(enable_batch_invariant=True))
        results.append((out[:, -1:], lse[..., -1:]))
    case.requests([0]).check(results[0], normal=False)
    for result in results[1:]:
        assert_same_bits(result, results[0])


@pytest.mark.parametrize("mistake", ["page", "length", "negative_length"])
def test_an_impossible_request(backend, monkeypatch, mistake):
    case = make_paged(backend, [70, 20, 5])
    given = case.hygon_arguments()
    table, lengths = given["block_tables"].clone(), given["seq_lens"]
    if mistake == "page":
        table[1, 1] = len(case.keys.data)
    else:
        lengths[1] = 10**6 if mistake == "length" else -3
    if backend.name != "reference":
        out, _ = case.run("hygon", block_tables=table, seq_lens=lengths)
        assert out[:, 1].isnan().all()
        case.requests([0, 2]).check((out[:, ::2], None))
        monkeypatch.setenv("FLASH_MLA_ROCM_CHECK", "1")
    with pytest.raises(ValueError, match="request 1 (uses page|has length)"):
        case.run("hygon", block_tables=table, seq_lens=lengths, out=given["out"])
    assert given["out"].isnan().all()


def test_pages_past_32_bit_offsets(gpu_backend):
    """Each page is one layer of a pool that has a gigabyte of others."""
    case = make_paged(gpu_backend, [40])
    case.table[0, :3] = torch.tensor([4, 0, 2])
    for stored in (case.keys, case.values):
        stored.data.normal_()
    pages, *sizes = case.keys.data.shape
    page = 2 * case.keys.data[0].numel()
    pool = case.q.new_empty((pages, 2**29 + page))
    assert pool.stride(0) * 4 > 2**31
    cache = pool[:, :page].view(pages, 2, *sizes)
    cache[:, 0], cache[:, 1] = case.keys.data, case.values.data
    case.check(case.run("batch", kv_cache=cache))


def test_many_requests(gpu_backend):
    case = make_paged(gpu_backend, [3, 16, 1, 40])
    many = case.requests([0, 1, 2, 3] * 16_400)
    out, lse = case.exact()
    for call in ("batch", "hygon"):
        many.check(call, (out.repeat(1, 16_400, 1, 1), lse.repeat(1, 1, 16_400)))


def test_many_query_tokens(gpu_backend):
    counts = list(range(1, 65_601))
    case = make_paged(gpu_backend, [len(counts)], len(counts)).averaging(lambda t: t % 2)
    case.check_means("batch", [count // 2 / count for count in counts], counts)


def test_a_long_context(gpu_backend):
    case = make_paged(gpu_backend, [262_144]).averaging(lambda t: t >= 131_072)
    case.check_means("batch", [0.5], [262_144])


@each("scale", [0.01, 0.5])
def test_a_long_fp8_context_with_flat_and_peaked_scores(gpu_backend, scale):
    case = make_paged(gpu_backend, [131_072], format="e4m3fn", scale=scale).but(v_scale=None)
    case = case.but(values=case.values.changed(lambda values: 1 + values.abs() % 1))
    torch.testing.assert_close(case.run("batch")[0].double(), case.exact()[0], rtol=5e-3, atol=0)


def test_a_run_does_not_synchronise_repeats_its_bits_and_bounds_its_scratch(gpu_backend):
    device = gpu_backend.device
    case = make_paged(gpu_backend, [100_000, 3000, *random_lengths(60, 700)], [1, 2000, *[1] * 60])
    attention, arguments = case.planned(), case.run_arguments() | {"k_scale": 1.0}
    first = attention.run(**arguments)
    case.check(from_base_2(*first))
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    with synchronising_forbidden():
        attention.run(**arguments)
    peak = torch.cuda.memory_stats(device)["requested_bytes.all.peak"]
    processors = max(
        torch.cuda.get_device_properties(device).multi_processor_count, HOPPER_PROCESSORS
    )
    assert peak - before - sum(each.nbytes for each in first) <= SCRATCH_PER_PROCESSOR * processors
    for _ in range(20):
        assert_same_bits(case.run("batch", attention=attention), from_base_2(*first))


def test_a_graph_follows_a_later_plan(gpu_backend):
    case = make_paged(gpu_backend, [65, 4000]).averaging(lambda t: t >= 64)
    planned, arguments = case.plan_arguments(), case.run_arguments()
    attention = case.planned(**planned | {"kv_len_arr": torch.tensor([1, 1])})
    attention.run(**arguments)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = attention.run(**arguments)
    attention.plan(**planned)
    other = make_paged(gpu_backend, [9, 9, 9])
    attention.plan(**other.plan_arguments())  # which that graph cannot follow
    other.check(other.run("batch", attention=attention))
    graph.replay()
    case.check(from_base_2(*result), normal=False)
