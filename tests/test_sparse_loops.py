"""Hopper chooses a loop and its cuts for each sparse decode over packed caches.

Each is forced here, since the small calls of other tests all get the same few.
"""

from contextlib import ExitStack
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from flash_mla_rocm import backends
from flash_mla_rocm.backends.native import loops, ways
from flash_mla_rocm.backends.native.ways import Kernel, sparse_way

from . import test_sparse_values as values
from .cases import each, each_dtype, one_row_plan
from .layouts import guarded
from .loops import EVEN, LINE, LOOPS, WHOLE, forced
from .sparse_cases import Prefill, make_sparse
from .test_sparse_values import each_packed


def way_of(case, arch="sm90a", **overrides):
    """On a GPU of 132 SMs."""
    with mock.patch.object(backends, "run") as run:
        case.decode(**overrides)
    extension = SimpleNamespace(
        ARCH=arch, folded_tiles=lambda rows: rows, block_rows=lambda rows: 16 if rows <= 16 else 64
    )
    with mock.patch.object(ways, "hardware", return_value=SimpleNamespace(processors=132)):
        return sparse_way(extension, run.call_args.args[0])


def on_cpu(name="v32", **shape):
    return make_sparse(torch.device("cpu"), name, **shape)


@pytest.mark.parametrize(
    ("h_q", "b", "topk", "rows", "lockstep"),
    [
        (4, 60, 2048, 8, True),
        (16, 16, 2048, 16, True),
        (128, 1, 256, 8, True),
        (128, 1, 2048, 16, True),
        (28, 60, 2048, 32, False),
        (128, 60, 2048, 64, False),
    ],
)
def test_only_a_short_call_has_narrower_blocks_than_its_heads(h_q, b, topk, rows, lockstep):
    way = way_of(on_cpu(h_q=h_q, b=b, topk=topk))
    assert (way.rows, way.kernel == Kernel.LOCKSTEP) == (rows, lockstep)


def test_lists_with_lengths_keep_their_plan_unless_they_are_short():
    for topk, kernel in ((128, Kernel.LOCKSTEP), (8192, Kernel.MAIN_LOOP)):
        case = on_cpu(b=8, topk=topk)
        assert way_of(case.but(main=case.main.with_lengths([5] * 8))).kernel == kernel


def test_the_usual_loop_has_calls_whose_bits_must_not_depend_on_the_batch():
    case = on_cpu(h_q=128, b=1)
    usual = [way_of(case, enable_batch_invariant=True), way_of(case, plan=one_row_plan(case))]
    usual += [way_of(case, "gfx942"), way_of(on_cpu(h_q=128, b=1, call=Prefill))]
    assert [(way.rows, way.kernel) for way in usual] == [(64, Kernel.MAIN_LOOP)] * 4


def test_no_choice_has_more_blocks_than_processors_or_than_one_part_needs():
    for heads, queries, tiles in product([1, 9, 100, 2000], [1, 7, 66, 500], [1, 3, 40]):
        for choice in loops.choices(loops.Shape("v4", heads, queries, tiles, 132)):
            blocks = -(-heads // choice.loop.rows)
            assert 1 <= choice.sharing.parts <= max(132 // blocks, 1)
            assert choice.time > 0


@pytest.fixture
def force(hopper):
    with ExitStack() as stack:
        yield lambda name, cut: stack.enter_context(forced(name, cut))


@each_dtype
@each_packed
@each("name", LOOPS)
@pytest.mark.parametrize(
    ("cut", "b", "topk"),
    [(WHOLE, 150, 70), (WHOLE, 2, 1300), (EVEN, 2, 128), (EVEN, 3, 2900), (LINE, 37, 700)],
)
def test_every_cut(native_backend, force, cut, b, topk, name, kv_format, dtype):
    """The last block has padding, and the extra list begins within a warp's tokens."""
    force(name, cut)
    shape = {"b": b, "s_q": 2, "h_q": 2 * LOOPS[name].rows - 3, "topk": topk, "tokens": 3000}
    case = make_sparse(native_backend.device, kv_format, dtype=dtype, **shape)
    for each_case in (case, case.with_every_option()):
        with guarded(case.nan_out(), 2) as out:
            each_case.check(each_case.decode(out=out))


@each_packed
@each("name", LOOPS)
@each("cut", [WHOLE, EVEN])
@pytest.mark.parametrize(
    ("check", "options"),
    [
        (values.test_scales_that_vary_between_tokens_and_groups, {}),
        (values.test_a_small_group_of_channels_is_as_exact_as_a_large_one, {}),
        (values.test_a_tiny_or_huge_cache_and_a_query_that_undoes_it, {"size": 3e-12}),
        (values.test_a_tiny_or_huge_cache_and_a_query_that_undoes_it, {"size": 5e11}),
        (values.test_a_huge_head_does_not_blur_the_others, {}),
        (values.test_a_huge_token_without_weight_does_not_blur_the_others, {}),
        (values.test_tokens_of_all_zero_bytes, {}),
        (values.test_peaked_scores_over_a_long_list, {"dtype": torch.float16}),
    ],
    ids="scales groups tiny huge head token zeros peaked".split(),
)
def test_hard_values(native_backend, force, check, options, cut, name, kv_format):
    force(name, cut)
    check(native_backend, h_q=max(LOOPS[name].rows, 16), kv_format=kv_format, **options)


@each_packed
@each("name", LOOPS)
def test_a_query_leaves_nothing_behind_for_the_next(native_backend, force, name, kv_format):
    """Each block has several queries, of which every other names a NaN or a huge token."""
    force(name, WHOLE)
    case = make_sparse(native_backend.device, kv_format, b=600, h_q=LOOPS[name].rows, topk=70)

    def with_outlier(cache):
        cache[0, 0] = 1e12
        return cache

    case = case.with_values(with_outlier)
    case.main.indices[::4, :, 5] = case.main.cache.slots - 1
    case.main.indices[2::4, :, 5] = 0
    out, lse = case.decode()
    assert out[::4].isnan().all()
    case.requests(slice(1, None, 2)).check((out[1::2], lse[1::2]))
