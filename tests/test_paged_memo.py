"""The runs of one plan share a memo, which only a run behind one that fills it may read."""

import copy
import pickle
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from flash_mla_rocm import memo
from flash_mla_rocm.backends import native
from flash_mla_rocm.backends.native import paged

from .accuracy import assert_same_bits
from .paged_cases import from_base_2, laid_out, make_paged, on_the_line

each_sharing = pytest.mark.parametrize("sharing", [on_the_line, nullcontext])
SHAPE = {"heads": (16, 4), "widths": (128, 128)}


def told(held, calls):
    """What each call `(stream, graph, tiling)` hears: whether the memo is filled, or None."""
    heard = []
    for stream, graph, tiling in calls:
        extension = SimpleNamespace(
            paged_tiling=lambda _, tiling=tiling: tiling,
            capture_id=lambda _, graph=graph: graph,
            paged=lambda struct, _: heard.append(struct[-1] and struct[-1][1]),
        )
        paged._launch(extension, (), held, (0, stream))
    return heard


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([(1, 0, b"a")] * 3, [False, True, True]),
        ([(1, 0, b"a"), (2, 0, b"a"), (2, 0, b"a")], [False, False, True]),
        ([(1, 0, b"a"), (1, 7, b"a"), (1, 7, b"a"), (1, 8, b"a")], [False, False, True, False]),
        ([(1, 7, b"a"), (1, 0, b"a")], [False, False]),
        ([(1, 0, b"a"), (1, 0, b"b"), (1, 0, b"b"), (1, 0, b"a")], [False, None, None, True]),
    ],
    ids=["one stream", "two streams", "two graphs", "a graph that never ran", "two tilings"],
)
def test_which_calls_read_it(calls, expected):
    assert told(memo.Memo(torch.device("cpu")), calls) == expected


def test_a_launch_that_fails_fills_nothing():
    held = memo.Memo(torch.device("cpu"))
    failing = SimpleNamespace(
        paged_tiling=lambda _: b"a", capture_id=lambda _: 0, paged=lambda *_: 1 // 0
    )
    with pytest.raises(ZeroDivisionError):
        paged._launch(failing, (), held, (0, 1))
    assert told(held, [(1, 0, b"a")]) == [False]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_starts_empty(clone):
    held = memo.Memo(torch.device("cpu"))
    told(held, [(1, 0, b"a")])
    assert told(clone(held), [(1, 0, b"b")]) == [False]


def test_it_has_the_size_that_the_kernels_expect(native_backend):
    assert native._extension.MEMO_BYTES == memo.BYTES


def with_room_of(case, first):
    """`case`'s plan and tensors, put into the buffers that a graph of `first` reads."""
    planned, given = first
    arguments, run = case.plan_arguments(), case.run_arguments()
    pairs = [(planned["kv_indices"], arguments["kv_indices"]), (given["q"], run["q"])]
    for target, source in [*pairs, *zip(given["kv_cache"], run["kv_cache"], strict=True)]:
        target[: len(source)] = source
    return arguments | {"kv_indices": planned["kv_indices"]}


@each_sharing
@pytest.mark.parametrize(
    ("lengths", "queries"),
    [
        ([90, 400, 17, 260, 333, 64], [1, 1, 1, 70, 1, 1]),
        ([1500, 1, 0, 30, 2, 9], [3, 1, 0, 30, 2, 9]),
        ([0] * 6, [0, 0, 1, 0, 0, 0]),
    ],
    ids=["moved", "one long", "empty"],
)
def test_a_graph_of_three_layers_follows_later_plans(hopper, sharing, lengths, queries):
    first = make_paged(hopper, [300] * 6, [80, 2, 2, 2, 2, 2], **SHAPE)
    planned, given = first.plan_arguments(), first.run_arguments()
    given["q"] = given["q"].clone()
    with sharing():
        attention = first.planned(**planned)
    attention.run(**given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [attention.run(**given) for _ in range(3)]
    for case in (first, make_paged(hopper, lengths, queries, **SHAPE), first):
        attention.plan(**with_room_of(case, (planned, given)))
        for out, _ in results:
            out.fill_(torch.nan)
        graph.replay()
        for out, lse in results:
            case.check(from_base_2(out[: len(case.q)], lse[: len(case.q)]))


@each_sharing
def test_a_run_after_a_graph_that_never_ran(hopper, sharing):
    case = make_paged(hopper, [700, 40, 300], [1, 40, 3], **SHAPE)
    case.check()  # kernels cannot be loaded in a capture
    with sharing():
        attention, given = case.planned(), case.run_arguments()
    attention._plan.memo.room.zero_()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        attention.run(**given)
    with torch.cuda.stream(stream):
        case.check(case.batch(attention=attention))


@each_sharing
def test_two_streams_at_once(hopper, sharing):
    case = make_paged(hopper, [300, 40, 200] * 15, [1, 40, 3] * 15, **SHAPE)
    with sharing():
        attention, given = case.planned(), case.run_arguments()
    torch.cuda.synchronize()
    results = []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 10:
        with torch.cuda.stream(stream):
            results += [attention.run(**given) for _ in range(3)]
    torch.cuda.synchronize()
    case.check(first := from_base_2(*results[0]))
    for result in results:
        assert_same_bits(from_base_2(*result), first)


@each_sharing
def test_layers_whose_caches_lie_differently(hopper, sharing):
    """Only heads that lie side by side are joined in an item."""
    case = make_paged(hopper, [500] * 70, **SHAPE)
    by_head = tuple(laid_out(x.data, "HND").transpose(1, 2) for x in (case.keys, case.values))
    with sharing():
        attention, exact = case.planned(), case.exact()
    for changes in ({}, {"kv_cache": by_head}) * 2:
        case.check(case.batch(attention=attention, **changes), exact)


@each_sharing
def test_later_runs_follow_changed_page_ids(hopper, sharing):
    case = make_paged(hopper, [320] * 4, **SHAPE)
    ids = case.plan_arguments()["kv_indices"]
    with sharing():
        attention = case.planned(kv_indices=ids)
    case.check(case.batch(attention=attention))
    moved = case.but(table=case.table.roll(1, 0))
    ids.copy_(moved.plan_arguments()["kv_indices"])
    moved.check(moved.batch(attention=attention))


def test_a_copy_of_an_attention_that_has_run(backend):
    case = make_paged(backend, [300, 40], [1, 40])
    attention = case.planned()
    case.batch(attention=attention)
    case.check(case.batch(attention=copy.deepcopy(attention)))
