"""The oracle agrees with PyTorch's attention, and the comparisons notice small faults."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from .accuracy import assert_matches, assert_means, assert_same_bits
from .cases import each_mask, make_case
from .poison import poisoned_allocations


@each_mask
def test_the_oracle_agrees_with_pytorch(causal):
    case = make_case("cpu", [70, 3, 33], h_q=6, s_q=3, h_kv=2, page_size=16, causal=causal)
    out, lse = case.exact()
    for request, length in enumerate(case.lengths.tolist()):
        pages = case.table[request, : -(-length // 16)]
        keys = case.cache[pages].flatten(0, 1)[:length].repeat_interleave(3, dim=1)
        q, keys = (x.transpose(0, 1).double() for x in (case.q[request], keys))
        mask = torch.ones(3, length, dtype=torch.bool).tril(length - 3 if causal else length)
        expected = scaled_dot_product_attention(q, keys, keys[..., :512], mask, scale=case.scale)
        torch.testing.assert_close(out[request], expected.transpose(0, 1))
        torch.testing.assert_close(
            lse[request], ((q @ keys.mT * case.scale).exp() * mask).sum(-1).log()
        )


@pytest.mark.parametrize(
    ("part", "index", "factor", "message"),
    [
        (0, (2, 0, 5, 7), torch.nan, r"request \(1 of 4\): 2\n.*\[90\](.|\n)*channel .*: 7\n"),
        (0, (2, 0, 5), 1.012, r"head \(1 of 16\): 5\n"),
        (0, ..., 1.003, "relative L2"),
        (1, (1, 3), 1.0002, r"lse: 1 of 64"),
    ],
    ids=["element", "row", "whole", "lse"],
)
def test_a_small_fault_is_found_and_located(part, index, factor, message):
    exact = make_case("cpu", [5, 200, 90, 0]).exact()
    result = [exact[0].clone(), exact[1].clone()]
    assert_matches((result[0].bfloat16(), result[1].float()), exact)
    result[part][index] *= factor
    with pytest.raises(AssertionError, match=message):
        lengths = torch.tensor([5, 200, 90, 0])
        assert_matches((result[0].bfloat16(), result[1].float()), exact, lengths)


def test_one_wrong_element_fails_the_exact_comparisons():
    out, lse = torch.ones(2, 1, 4, 8, dtype=torch.bfloat16), torch.zeros(2, 4, 1)
    assert_means((out, lse), 1, 1)
    wrong = out.clone()
    wrong[1, 0, 2, 3] += 2**-7
    with pytest.raises(AssertionError, match="1 of 64"):
        assert_means((wrong, lse), 1, 1)
    with pytest.raises(AssertionError, match="1 of 64"):
        assert_same_bits((wrong, lse), (out, lse))


def test_new_memory_is_poisoned(device):
    with poisoned_allocations(device):
        assert torch.empty(1000, device=device).isnan().all()
        assert torch.zeros(1, device=device).new_empty(1000).isnan().all()
