"""The benchmark's table, inputs and floors, and each contender's call on the CPU."""

import pytest
import torch

from benchmarks import cases, peers
from benchmarks.dense import DenseCase
from benchmarks.gathered import random_positions
from benchmarks.measure import distance, relative_error
from benchmarks.pools import PackedPool
from benchmarks.results import CaseResult, Ceilings
from benchmarks.workload import SCALE, Lengths, Unsupported, cold_layers
from flash_mla_rocm.formats import PACKED

CPU = torch.device("cpu")
H100 = Ceilings(3176, {"bf16": 755, "fp8": 1457})
# Microseconds, in the table's order, worked out apart from this package.
H100_FLOORS = {
    "dense narrow": [206.7, 187.8, 187.8, 187.8],
    "dense wide": [197.6, 379.1, 802.7, 208.1, 106.4, 197.6],
    "dense small": [52.6, 48.7, 16.6, 1.5, 11.9, 47.6, 3.1, 17.2],
    "dense fp8": [101.4, 416.1, 94.2, 6.0, 96.5],
    "sparse wide": [193.4, 48.3, 29.9, 0.8, 51.2],
    "sparse narrow": [27.8, 6.9, 8.2],
    "prefill": [3094.2, 3094.2, 364.0, 386.8],
    "paged": [355.3, 374.8, 40.8, 42.3, 177.8, 352.1, 177.8, 360.6, 355.3, 355.3],
}
SMALL_SHAPES = [
    "h 4, s_q 3, b 5, len ~90",
    "h 3, b 4, len skew 9, page 1",
    "h 2, s_q 4, b 2, len 2",
    "h 4, s_q 2, b 3, len ~90, fp8",
    "h 4, s_q 2, b 3, len ~90, fp8 cache",
    "h 3, s_q 2, b 4, top-k 20, len 150",
    "h 3, s_q 2, b 4, top-k 20 + 90 extra, len 70, V4",
    "h 3, s_q 5, s_kv 90, top-k 20",
    "h 3, s_q 5, s_kv 90, top-k 20, d 512",
    "h 6/2, d 48/32, s_q 2, b 3, len ~90, prefill 40",
    "h 6/2, d 32, b 3, len ~90, FP8",
    "h 6/2, d 32, s_q 2, b 3, len ~90, Hygon",
    "h 6/2, d 32, b 3, len ~90, prefill 5, AITER FP8",
]


@pytest.mark.parametrize("group", H100_FLOORS)
def test_floors_pin_the_shapes_and_the_drawn_lengths(group):
    floors = [H100.floor_us(case.cost()) for case in cases.GROUPS[group]]
    assert floors == pytest.approx(H100_FLOORS[group], abs=0.07, rel=1e-3)


def test_lengths():
    assert Lengths(5).draw(3) == [5, 5, 5]
    assert min(Lengths(16, "~").draw(200)) == 8
    assert Lengths(1024, "skew").draw(64)[0] == 65536


def test_layers_keep_the_cache_cold():
    assert [cold_layers(size) for size in (10**9, 150_000_000, 10**6)] == [2, 3, 48]


def test_labels_are_shapes():
    assert all(cases.parse(str(case)) == case for _, case in cases.select())
    assert cases.parse("dense: h=20,b=37,len=~50") == DenseCase(20, 1, 37, Lengths(50, "~"))


def test_filters_match_whole_words():
    assert len(cases.select(["narrow", "dense wide"])) == 10
    assert len(cases.select(patterns=["b 1"])) == 7
    assert len(cases.select(["small"], ["h 128, b 1", "skew"])) == 2


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("wide", {"dense wide"}),
        ("fp8", {"dense fp8"}),
        ("sparse-narrow", {"sparse narrow"}),
        ("sparse", {"sparse wide", "sparse narrow"}),
        ("prefill", {"prefill"}),
    ],
)
def test_short_group_names(name, groups):
    assert {group for group, _ in cases.select([name])} == groups


def test_every_case_can_be_swept():
    for _, case in cases.select():
        for axis, values in cases.SWEEPS.items():
            groups, rows = zip(*cases.sweep(axis, [case]), strict=True)
            assert len(set(rows)) == len(values) and f"by {axis}" in groups[0]


def test_positions_repeat_only_if_they_must():
    generator = torch.Generator().manual_seed(0)
    rows = random_positions(3, 50, 50, generator).tolist()
    assert all(row != sorted(row) == list(range(50)) for row in rows) and rows[0] != rows[1]
    assert sorted(random_positions(1, 4, 2, generator)[0].tolist()) == [0, 0, 1, 1]


def test_requests_pick_from_pages_of_their_own():
    work = cases.parse("h 1, s_q 2, b 4, top-k 100, len 128").build(CPU, layers=1)
    ((_, slots),) = work.layers[0]
    pages = [page for request in slots for page in (request // 64).unique().tolist()]
    assert pages != sorted(pages) == list(range(8))


@pytest.mark.parametrize("name", ["v32", "v4"])
def test_packed_pools_have_the_published_bytes(name):
    pool = PackedPool(2, PACKED[name], torch.Generator().manual_seed(0))
    page = pool.cache[1].flatten()
    if name == "v32":
        assert pool.cache.stride()[:2] == (64 * 656, 656)
        body, scales, rope = page[5 * 656 : 6 * 656].split([512, 16, 128])
        scales = scales.view(torch.float32).repeat_interleave(128)
    else:
        assert pool.cache.stride()[:2] == (65 * 576, 584)
        body, rope = page[5 * 576 : 6 * 576].split([448, 128])
        scales = 2.0 ** (page[64 * 576 + 5 * 8 :][:7].double() - 127).repeat_interleave(64)
    token = torch.cat([body.view(torch.float8_e4m3fn).double() * scales, rope.view(torch.bfloat16)])
    assert pool.tokens(torch.tensor([69]), torch.float64)[0].equal(token)
    tokens = pool.tokens(torch.arange(128), torch.float64)
    assert tokens.bfloat16().double().equal(tokens)
    assert float(tokens.std()) == pytest.approx(1, abs=0.02)


def test_a_sweep_changes_one_axis():
    base = cases.parse("h 16, b 4, len ~512, page 16")
    by_batch, by_length = cases.sweep("batch", [base]), cases.sweep("length", [base])
    assert str(by_batch[-1][1]) == "h 16, s_q 1, b 256, len ~512, page 16"
    assert str(by_length[-1][1]) == "h 16, s_q 1, b 4, len ~131072, page 16"
    assert {group for group, _ in by_length} == {"h 16, s_q 1, b 4, by length, page 16"}


def test_pages_are_shuffled_and_not_shared():
    work = cases.parse("h 1, b 6, len ~100, page 4").build(CPU, layers=2)
    rows = zip(work.table.tolist(), work.host_lengths, strict=True)
    used = [page for row, length in rows for page in row[: -(-length // 4)]]
    assert used != sorted(used) == list(range(work.caches.shape[1]))


@pytest.mark.parametrize("shape", SMALL_SHAPES)
def test_plain_pytorch_float64_and_the_library_agree(shape):
    work = cases.parse(shape).build(CPU, layers=2)
    first, last = (call() for call in work.ours())
    requests, exact = work.exact()
    assert relative_error(last[requests], exact) < work.error_bar
    assert distance(work.plain()[-1](), last) < work.agreement < distance(first, last)


# The peers' libraries need a GPU, so their operators are played here, under their real schemas.
SCHEMAS = {
    "dense_decode_fwd": """(Tensor q, Tensor kcache, int head_size_v, Tensor seqlens_k,
        Tensor block_table, float softmax_scale, bool is_causal, Tensor(a)? tile_scheduler_metadata,
        Tensor(b)? num_splits, Tensor(c!)? out_) -> (Tensor(c!), Tensor, Tensor(a)?, Tensor(b)?)""",
    "get_scheduler_metadata": """(int batch_size, int max_seqlen_q, int max_seqlen_k, int num_heads,
        int num_heads_k, int headdim, int headdim_v, ScalarType qkv_dtype, Tensor seqused_k,
        Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? cu_seqlens_k_new, Tensor? seqused_q,
        Tensor? leftpad_k, int? page_size, int max_seqlen_k_new, bool is_causal,
        int window_size_left, int window_size_right, bool has_softcap, int num_splits,
        bool? pack_gqa, int sm_margin) -> Tensor""",
    "fwd": """(Tensor! q, Tensor k, Tensor v, Tensor? k_new, Tensor? v_new, Tensor? q_v,
        Tensor!? out, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? cu_seqlens_k_new,
        Tensor? seqused_q, Tensor? seqused_k, int? max_seqlen_q, int? max_seqlen_k,
        Tensor? page_table, Tensor? kv_batch_idx, Tensor? leftpad_k, Tensor? rotary_cos,
        Tensor? rotary_sin, Tensor? seqlens_rotary, Tensor? q_descale, Tensor? k_descale,
        Tensor? v_descale, float softmax_scale, bool is_causal, int window_size_left,
        int window_size_right, float softcap, bool is_rotary_interleaved,
        Tensor? scheduler_metadata, int num_splits, bool? pack_gqa, int sm_margin, Tensor? s_aux,
        int cp_world_size, int cp_rank, Tensor? cp_tot_seqused_k) -> Tensor[]""",
    "sparse_decode_fwd": """(Tensor q, Tensor kv, Tensor indices, Tensor? topk_length,
        Tensor? attn_sink, Tensor(a)? tile_scheduler_metadata, Tensor(b)? num_splits,
        Tensor? extra_kv, Tensor? extra_indices, Tensor? extra_topk_length, int d_v, float sm_scale,
        Tensor(c!)? out_=None, bool enable_batch_invariant=False)
        -> (Tensor(c!), Tensor, Tensor(a)?, Tensor(b)?)""",
    "sparse_prefill_fwd": """(Tensor q, Tensor kv, Tensor indices, float sm_scale, int d_v,
        Tensor? attn_sink, Tensor? topk_length, Tensor(a!)? out_) -> Tensor[]""",
    "fwd_kvcache_mla_fp8": """(Tensor q, Tensor kcache, int head_size_v, Tensor seqlens_k,
        Tensor block_table, float softmax_scale, bool is_causal, Tensor tile_scheduler_metadata,
        Tensor num_splits, Tensor? descale_q, Tensor? descale_k) -> Tensor[]""",
    "get_mla_decoding_metadata_dense_fp8": """(Tensor seqlens_k, int num_heads_per_head_k,
        int num_heads_k) -> Tensor[]""",
}


@pytest.fixture
def played():
    """Peers whose operators record their arguments by name, and the records of each operator."""
    records = {name: [] for name in SCHEMAS}
    results = {
        "dense_decode_fwd": lambda q: (q[..., :512], q[..., 0], torch.ones(2, 8), torch.ones(3)),
        "get_scheduler_metadata": lambda _: torch.ones(7),
        "fwd": lambda q: [q.new_zeros(*q.shape[:2], 512), q[..., 0]],
        "sparse_prefill_fwd": lambda q: [q[..., :512], q[..., 0], q[..., 0]],
        "fwd_kvcache_mla_fp8": lambda q: [q[..., :512].bfloat16(), q[..., 0]],
        "get_mla_decoding_metadata_dense_fp8": lambda _: [torch.ones(2, 8), torch.ones(3)],
    }
    results["sparse_decode_fwd"] = results["dense_decode_fwd"]
    library = torch.library.Library("played_peers", "FRAGMENT")
    ops = torch.ops.played_peers
    for name, schema in SCHEMAS.items():

        def record(*values, name=name):
            names = [argument.name for argument in getattr(ops, name).default._schema.arguments]
            records[name].append(dict(zip(names, values, strict=False)))
            return results[name](values[0])

        library.define(name + " ".join(schema.split()))
        library.impl(name, record, "CPU")
    found = {peers.FLASH_MLA: peers.FlashMlaOps(ops), peers.FA3: peers.Fa3Ops(ops)}
    found[peers.FLASH_MLA_FP8] = peers.FlashMlaFp8Ops(ops)
    yield peers.Peers(found), records
    library._destroy()


def same_view(one, other):
    places = [(each.data_ptr(), each.shape, each.stride()) for each in (one, other)]
    return places[0] == places[1] and one.dtype == other.dtype


def test_flash_mla_plans_once_and_outside_the_timed_calls(played):
    found, records = played
    work = cases.parse("h 4, s_q 3, b 2, len ~90").build(CPU, layers=2)
    assert work.rivals(found)[0].prepare()[1]().shape == (2, 3, 4, 512)
    planning, timed = records["dense_decode_fwd"]
    assert planning["tile_scheduler_metadata"] is planning["num_splits"] is timed["out_"] is None
    assert (timed["tile_scheduler_metadata"].shape, timed["num_splits"].shape) == ((2, 8), (3,))
    assert (timed["head_size_v"], timed["softmax_scale"], timed["is_causal"]) == (512, SCALE, True)
    assert same_view(timed["q"], work.q) and same_view(timed["kcache"], work.caches[1])
    assert same_view(timed["seqlens_k"], work.lengths)
    assert same_view(timed["block_table"], work.table)


def test_flash_mla_fp8_gets_its_own_plan_and_both_scales(played):
    found, records = played
    work = cases.parse("h 4, s_q 3, b 2, len ~90, fp8").build(CPU, layers=2)
    (rival,) = work.rivals(found)
    assert rival.name == peers.FLASH_MLA and rival.prepare()[1]().shape == (2, 3, 4, 512)
    (plan,) = records["get_mla_decoding_metadata_dense_fp8"]
    call = records["fwd_kvcache_mla_fp8"][-1]
    assert (plan["num_heads_per_head_k"], plan["num_heads_k"]) == (12, 1)
    assert (call["tile_scheduler_metadata"].shape, call["num_splits"].shape) == ((2, 8), (3,))
    assert (call["head_size_v"], call["softmax_scale"], call["is_causal"]) == (512, SCALE, True)
    assert call["q"].dtype == call["kcache"].dtype == torch.float8_e4m3fn
    assert same_view(call["q"], work.q) and same_view(call["kcache"], work.caches[1])
    assert same_view(call["seqlens_k"], work.lengths) and same_view(call["block_table"], work.table)
    assert call["descale_q"].tolist() == call["descale_k"].tolist() == [1]


def test_flash_mla_sparse_decode_gets_padded_heads_and_both_caches(played):
    found, records = played
    work = cases.parse("h 4, s_q 3, b 2, top-k 64 + 128 extra, len 128, V4").build(CPU, layers=2)
    assert work.rivals(found)[0].prepare()[1]().equal(work.q)
    planning, call = records["sparse_decode_fwd"]
    assert planning["tile_scheduler_metadata"] is planning["num_splits"] is None
    assert (call["tile_scheduler_metadata"].shape, call["num_splits"].shape) == ((2, 8), (3,))
    assert call["topk_length"] is call["attn_sink"] is call["extra_topk_length"] is None
    assert (call["q"].shape, call["d_v"], call["sm_scale"]) == ((2, 3, 64, 512), 512, SCALE)
    for prefix, (pool, slots) in zip(("", "extra_"), work.layers[1], strict=True):
        assert same_view(call[f"{prefix}kv"], pool.cache)
        assert same_view(call[f"{prefix}indices"], slots) and slots.dtype == torch.int32
    assert (call["indices"].shape, call["extra_indices"].shape) == ((2, 3, 64), (2, 3, 128))


@pytest.mark.parametrize(("heads", "tried"), [(16, [64, 16]), (20, [64, 32]), (65, [128])])
def test_flash_mla_prefill_is_tried_with_each_kernel_that_fits(played, heads, tried):
    found, records = played
    work = cases.parse(f"h {heads}, s_q 3, s_kv 200, top-k 128").build(CPU)
    assert all(rival.prepare()[1]().equal(work.q[..., :512]) for rival in work.rivals(found))
    calls = records["sparse_prefill_fwd"]
    assert [call["q"].shape for call in calls] == [(3, count, 576) for count in tried]
    call = calls[0]
    assert (call["kv"].shape, call["indices"].shape) == ((200, 1, 576), (3, 1, 128))
    assert (call["indices"].dtype, call["d_v"], call["sm_scale"]) == (torch.int32, 512, SCALE)
    assert call["attn_sink"] is call["topk_length"] is call["out_"] is None


@pytest.mark.parametrize(
    ("built", "shape"),
    [
        ("h 1, b 1, len 1", "h 1, b 2, len 9, page 16"),
        ("h 1, b 1, len 1", "h 1, b 16384, len 1"),
        ("h 1, b 1, len 1, fp8", "h 1, b 4096, len 1, fp8"),
        ("h 1, b 1, top-k 1, len 1", "h 1, b 32768, top-k 64"),
        ("h 1, b 1, top-k 1, len 1", "h 129, b 1, top-k 64"),
        ("h 1, b 1, top-k 1, len 1", "h 1, b 1, top-k 100"),
        ("h 1, b 1, top-k 1, len 1", "h 1, b 1, top-k 64 + 64 extra"),
        ("h 1, b 1, top-k 1, len 1", "h 128, s_q 32768, b 1, top-k 64"),
        ("h 1, s_q 1, s_kv 1, top-k 1", "h 1, s_q 1, s_kv 1, top-k 64"),
    ],
)
def test_flash_mla_is_not_called_where_it_would_exit(played, built, shape):
    found, records = played
    work = cases.parse(built).build(CPU, layers=1)
    work.case = cases.parse(shape)
    with pytest.raises(Unsupported):
        work.rivals(found)[0].prepare()
    assert not any(records.values())


@pytest.mark.parametrize(("index", "splits"), [(1, 0), (2, 32)])
def test_fa3_plans_for_the_call_that_it_gets(played, index, splits):
    found, records = played
    work = cases.parse("h 4, s_q 3, b 2, len 90, page 16").build(CPU, layers=2)
    assert work.rivals(found)[index].prepare()[1]().shape == (2, 3, 4, 512)
    (plan,), (call,) = records["get_scheduler_metadata"], records["fwd"]

    def given(arguments):
        tensors = {name for name, value in arguments.items() if torch.is_tensor(value)}
        return tensors, {k: v for k, v in arguments.items() if v is not None and k not in tensors}

    both = {
        "max_seqlen_q": 3,
        "max_seqlen_k": 96,
        "is_causal": True,
        "num_splits": splits,
        "sm_margin": 0,
    }
    both |= {"window_size_left": -1, "window_size_right": -1}
    sizes = {
        "batch_size": 2,
        "num_heads": 4,
        "num_heads_k": 1,
        "headdim": 64,
        "headdim_v": 512,
        "page_size": 16,
    }
    assert given(plan) == (
        {"seqused_k", "cu_seqlens_q"},
        dict(both, **sizes, qkv_dtype=torch.bfloat16, max_seqlen_k_new=0, has_softcap=False),
    )
    plain = {"softcap": 0, "is_rotary_interleaved": True, "cp_world_size": 1, "cp_rank": 0}
    assert given(call) == (
        {"q", "k", "v", "q_v", "seqused_k", "cu_seqlens_q", "page_table", "scheduler_metadata"},
        dict(both, **plain, softmax_scale=SCALE),
    )
    q, cache = work.q.view(6, 4, 576), work.caches[1]
    assert same_view(call["q"], q[..., 512:]) and same_view(call["q_v"], q[..., :512])
    assert same_view(call["k"], cache[..., 512:]) and same_view(call["v"], cache[..., :512])
    assert call["cu_seqlens_q"].tolist() == plan["cu_seqlens_q"].tolist() == [0, 3, 6]
    assert {call[name].dtype for name in ("cu_seqlens_q", "seqused_k", "page_table")} == {
        torch.int32
    }


@pytest.mark.parametrize(
    ("variant", "dtype"), [("", torch.bfloat16), (", FP8", torch.float8_e4m3fn)]
)
def test_fa3_gets_the_ragged_batch_of_a_paged_case(played, variant, dtype):
    found, records = played
    work = cases.parse(f"h 6/2, d 32, b 3, len 90, prefill 40{variant}").build(CPU, layers=2)
    work.rivals(found)[0].prepare()[1]()
    (plan,), (call,) = records["get_scheduler_metadata"], records["fwd"]
    assert (plan["num_heads"], plan["num_heads_k"], plan["qkv_dtype"]) == (6, 2, dtype)
    assert call["cu_seqlens_q"].tolist() == [0, 40, 41, 42]
    assert call["max_seqlen_q"] == plan["max_seqlen_q"] == 40
    assert call["q"].dtype == dtype and call["q"].bfloat16().equal(work.q)
    assert all(map(same_view, (call["k"], call["v"]), work.layers[1]))


@pytest.mark.parametrize("layout", ["Hygon", "AITER"])
def test_other_layouts_race_our_nhd_call(played, layout):
    work = cases.parse(f"h 6/2, d 32, b 3, len ~90, {layout}").build(CPU, layers=1)
    (rival,) = work.rivals(played[0])
    assert rival.name == peers.OUR_NHD and rival.prepare()[0]().equal(work.ours()[0]())
    assert not CaseResult("paged", layout, 3, 90, 1, 1, 1.0, 2.0, {rival.name: 2.0}).counted


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ("h 6/4, b 1, len 9", "cache heads that divide them"),
        ("h 6/, b 1, len 9", "h must be a positive integer"),
        ("h 6/2, b 2, len 9, prefill 4, Hygon", "takes no prefill"),
    ],
)
def test_impossible_paged_shapes(shape, words):
    with pytest.raises(ValueError, match=words):
        cases.parse(shape)


def test_a_library_that_does_not_load_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    (tmp_path / "_flashmla_C.abi3.so").write_text("not a library")
    found = peers.find(tmp_path)
    assert not found.libraries
    assert found.origins[peers.FLASH_MLA].startswith("_flashmla_C.abi3.so did not load: ")
    assert found.origins[peers.FA3] == "not found"
