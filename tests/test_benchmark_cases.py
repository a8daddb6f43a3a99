"""The benchmark's table, inputs and floors, and each contender's call on the CPU."""

import pytest
import torch

from benchmarks import cases, peers
from benchmarks.dense import DenseCase
from benchmarks.measure import distance, relative_error
from benchmarks.results import Ceilings
from benchmarks.workload import SCALE, Lengths, Unsupported, cold_layers

CPU = torch.device("cpu")
H100 = Ceilings(3176, {"bf16": 755})
# Microseconds, in the table's order, worked out apart from this package.
H100_FLOORS = {
    "dense narrow": [206.7, 187.8, 187.8, 187.8],
    "dense wide": [197.6, 379.1, 802.7, 208.1, 106.4, 197.6],
    "dense small": [52.6, 48.7, 16.6, 1.5, 11.9, 47.6, 3.1, 17.2],
}
SMALL_SHAPES = [
    "h 4, s_q 3, b 5, len ~90",
    "h 3, b 4, len skew 9, page 1",
    "h 2, s_q 4, b 2, len 2",
]


@pytest.mark.parametrize("group", H100_FLOORS)
def test_floors_pin_the_shapes_and_the_drawn_lengths(group):
    floors = [H100.floor_us(case.cost()) for case in cases.GROUPS[group]]
    assert floors == pytest.approx(H100_FLOORS[group], abs=0.07)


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
    assert len(cases.select(patterns=["b 1"])) == 4
    assert len(cases.select(["small"], ["h 128, b 1", "skew"])) == 2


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
}


@pytest.fixture
def played():
    """Peers whose operators record their arguments by name, and the records of each operator."""
    records = {name: [] for name in SCHEMAS}
    results = {
        "dense_decode_fwd": lambda q: (q[..., :512], q[..., 0], torch.ones(2, 8), torch.ones(3)),
        "get_scheduler_metadata": lambda _: torch.ones(7),
        "fwd": lambda q: [q.new_zeros(*q.shape[:2], 512), q[..., 0]],
    }
    library = torch.library.Library("played_peers", "FRAGMENT")
    ops = torch.ops.played_peers
    for name, schema in SCHEMAS.items():

        def record(*values, name=name):
            names = [argument.name for argument in getattr(ops, name).default._schema.arguments]
            records[name].append(dict(zip(names, values, strict=True)))
            return results[name](values[0])

        library.define(name + " ".join(schema.split()))
        library.impl(name, record, "CPU")
    found = {peers.FLASH_MLA: peers.FlashMlaOps(ops), peers.FA3: peers.Fa3Ops(ops)}
    yield peers.Peers(found), records
    library._destroy()


def same_view(one, other):
    return (one.data_ptr(), one.shape) == (other.data_ptr(), other.shape) and one.equal(other)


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


@pytest.mark.parametrize("shape", ["h 1, b 2, len 9, page 16", "h 1, b 16384, len 1"])
def test_flash_mla_is_not_called_where_it_would_exit(played, shape):
    found, records = played
    work = cases.parse("h 1, b 1, len 1").build(CPU, layers=1)
    work.case = cases.parse(shape)
    with pytest.raises(Unsupported):
        work.rivals(found)[0].prepare()
    assert not records["dense_decode_fwd"]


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


def test_a_library_that_does_not_load_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    (tmp_path / "_flashmla_C.abi3.so").write_text("not a library")
    found = peers.find(tmp_path)
    assert not found.libraries
    assert found.origins[peers.FLASH_MLA].startswith("_flashmla_C.abi3.so did not load: ")
    assert found.origins[peers.FA3] == "not found"
