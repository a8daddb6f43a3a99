"""Native sparse decode cuts queries of one length at the same places, where that is quicker."""

from unittest import mock

import pytest
import torch

from flash_mla_rocm import backends
from flash_mla_rocm.backends.native.even import evened
from flash_mla_rocm.device import hardware
from flash_mla_rocm.params import sharing

from .cases import each, narrow_and_wide
from .sparse_cases import make_sparse


def params_of(case, processors=132):
    with mock.patch.object(backends, "run") as run:
        case.decode()
    cut = sharing(case.q.shape[2], 1, processors)
    return run.call_args.args[0]._replace(sharing=cut, split=True)


def sparse(b, topk=2048):
    return make_sparse(torch.device("cpu"), "bf16", b=b, h_q=1, topk=topk)


@each("b", [126, 132, 260])
def test_queries_that_nearly_fill_the_processors_stay_whole(b):
    assert not evened(params_of(sparse(b))).split


@pytest.mark.parametrize(("b", "topk", "pieces"), [(64, 2048, 2), (43, 2048, 3), (33, 2200, 4)])
def test_fewer_queries_take_whole_numbers_of_parts(b, topk, pieces):
    params = evened(params_of(sparse(b, topk)))
    parts, request_cost = params.sharing
    assert params.split and params.plan is None and parts == b * pieces
    assert (request_cost + -(-topk // 64)) % pieces == 0


def test_the_plan_stands_where_processors_would_idle_or_lengths_differ():
    uneven = sparse(132)
    uneven = uneven.but(main=uneven.main.with_lengths([5] * 132))
    for case in (sparse(1), sparse(80), sparse(150), uneven):
        params = params_of(case)
        assert evened(params) is params


@pytest.mark.parametrize(
    ("b", "topk", "split"), [(8, 128, False), (85, 190, False), (3, 190, True)]
)
def test_queries_of_a_few_tiles_stay_whole(b, topk, split):
    assert evened(params_of(sparse(b, topk))).split == split


@narrow_and_wide
@each("pieces", [1, 2, 3, 4])
@each("topk", [1100, 2048])
def test_results(native_backend, h_q, pieces, topk):
    device = native_backend.device
    b = sharing(h_q, 1, hardware(device).processors).parts // pieces
    case = make_sparse(device, "v32", b=b, h_q=h_q, topk=topk, tokens=3000).with_sink()
    case.but(main=case.main.with_holes()).check()
