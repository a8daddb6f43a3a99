"""On Hopper a dense call with a short table has narrower blocks than its rows, and fewer parts.

The backend fixtures turn that off, or no small case would reach the wider loops.
"""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from flash_mla_rocm import backends
from flash_mla_rocm.backends.native import ways
from flash_mla_rocm.device import hardware
from flash_mla_rocm.params import sharing

from . import any_call
from .accuracy import assert_same_bits
from .cases import each, make_case
from .quantized_cases import FP16_KINDS, NATIVE_KINDS, each_kind


def way_of(lengths, h_q, arch="sm90a", **changes):
    """The rows of a block and the parts, on a GPU of 132 SMs."""
    with mock.patch.object(backends, "run") as run:
        make_case(torch.device("cpu"), lengths, h_q=h_q).call()
    params = run.call_args.args[0]._replace(sharing=sharing(h_q, 1, 132), split=True)
    extension = SimpleNamespace(ARCH=arch, block_rows=lambda rows: min(rows, 64))
    with mock.patch.object(ways, "hardware", return_value=SimpleNamespace(processors=132)):
        params, rows = ways.dense_way(extension, params._replace(**changes))
    return rows, params.sharing.parts


@pytest.mark.parametrize(
    ("lengths", "h_q", "rows", "parts"),
    [
        ([1000], 16, 16, 18),
        ([1000], 128, 16, 16),
        ([3000, 5], 128, 32, 33),
        ([9000], 128, 64, 66),
        ([9000], 32, 16, 66),
        ([5] * 33, 32, 32, 132),
    ],
)
def test_blocks_are_narrow_while_each_has_a_few_tiles(lengths, h_q, rows, parts):
    assert way_of(lengths, h_q) == (rows, parts)


def test_the_usual_loop_has_calls_that_must_not_split_and_those_on_cdna():
    assert way_of([1000], 128, split=False) == way_of([1000], 128, "gfx942") == (64, 66)


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """No backend is forced, so that a repeated call skips to its launch."""
    if hardware(torch.device("cuda", 0)).arch != "sm90":
        pytest.skip("needs a Hopper GPU")
    return torch.device(request.param, 0)


@each_kind([("bf16", "bf16"), ("fp16", "fp16"), *NATIVE_KINDS, *FP16_KINDS])
@each("lengths", [[1], [70, 0, 129], [1500], [3000, 200], [6000], [40] * 20])
@pytest.mark.parametrize(("h_q", "s_q"), [(5, 1), (20, 1), (23, 3), (128, 1), (128, 2)])
def test_results_also_of_a_repeated_call(device, kind, lengths, h_q, s_q):
    call = any_call.dense_call(device, lengths, kind, h_q=h_q, s_q=s_q, causal=True)
    first = call.decode()
    call.check(first)
    assert_same_bits(call.decode(), first)


@each("h_kv", [2, 5, 70])
def test_several_cache_heads(device, h_kv):
    make_case(device, [700, 30], h_q=20 * h_kv, h_kv=h_kv, s_q=2, page_size=16).check()


@each("h_q", [16, 40, 128])
def test_ragged_queries(device, h_q):
    any_call.aiter_call(device, [600, 3, 200], s_q=[2, 0, 1], h_q=h_q).check()
