"""Few heads average out no rounding of weights, so on Hopper their top weight is exact."""

import torch

from .accuracy import unit_roundoff
from .cases import each, make_case
from .sparse_cases import Prefill, make_sparse, seeded

TILES = 3


def staircase(position):
    """A first channel under which only each tile's first token counts, and more than the last."""
    return torch.where(position % 64 == 0, position // 64, -1000)


def assert_only_the_output_is_rounded(case):
    case.q.zero_()
    case.q[..., 0] = torch.linspace(5, 35, case.q.shape[2])  # steps of 1.4 to 12 times the weight
    out, exact = case.decode()[0], case.exact()[0]
    assert ((out - exact).abs() <= unit_roundoff(out.dtype) * exact.abs() + 1e-5).all()


@each("h_q", [2, 8, 16])
def test_dense_decode(hopper, h_q):
    case = make_case(hopper, [64 * TILES] * 300, h_q=h_q)
    _, position, slots = case.live_tokens()
    case.cache[(*slots, 0, 0)] = staircase(position).to(case.cache)
    assert_only_the_output_is_rounded(case)


@each("h_q", [2, 8])
def test_sparse_prefill(hopper, h_q):
    case = make_sparse(hopper, "bf16", call=Prefill, b=1, h_q=h_q, topk=64 * TILES)
    position = torch.arange(64 * TILES, device=hopper)
    case.main.indices[:] = position
    tokens = case.main.cache.data.flatten(0, 2)
    tokens[position] = torch.randn(tokens[position].shape, generator=seeded()).to(tokens)
    tokens[position, 0] = staircase(position).to(tokens)
    assert_only_the_output_is_rounded(case)
