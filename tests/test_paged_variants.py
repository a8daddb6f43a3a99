"""Custom score and mask functions: the same source on each backend, and what is refused."""

import pytest
import torch

from examples import tree_mask
from flash_mla_rocm import Variant

from .accuracy import RELATIVE_L2
from .paged_cases import make_paged, per_head

LIMIT = 3


def test_the_tree_mask_example(portable_backend):
    assert tree_mask.main(portable_backend.device) <= 2 * RELATIVE_L2[torch.bfloat16]


def test_each_request_has_its_own_tree(portable_backend):
    trees = {7: [-1, 0, 0, 1, 1, 2, -1], 3: [-1, -1, 0]}

    def shown(s_q, length):
        seen = torch.zeros(s_q, length, dtype=torch.bool)
        seen[:, : length - s_q] = True
        for query in range(s_q):
            node = query
            while node >= 0:
                seen[query, length - s_q + node] = True
                node = trees[s_q][node]
        return seen

    variant = tree_mask.tree_variant(list(trees.values()), portable_backend.device)
    options = {"variant": variant, "shown": shown, "causal": False}
    make_paged(portable_backend.device, [130, 3], list(trees), **options).check()


def relative_bias(ops, logit, at, table, reach, gain):
    behind = at.keys - at.queries + at.query - at.key
    bias = ops.load(table, at.head * reach + ops.minimum(ops.abs(behind), reach - 1))
    smooth = ops.tanh(logit) + ops.log(1 + ops.exp(-ops.maximum(logit, -5.0)))
    return ops.where(behind % 2 == 0, logit * gain + bias, smooth)


def every_third_hidden(ops, at, table, reach, gain):
    return at.key % 3 != 1


def test_a_score_and_a_mask_with_extras_follow_the_built_in_options(portable_backend):
    device = portable_backend.device
    table = torch.randn(8, 12, generator=torch.Generator().manual_seed(1)).to(device)

    def rescored(scores, behind):
        bias = table.double()[:, behind[:, 0].abs().clamp(max=11)].transpose(0, 1)
        smooth = scores.tanh() + (-scores.clamp(min=-5)).exp().log1p()
        return torch.where(behind % 2 == 0, scores * 0.75 + bias, smooth)

    case = make_paged(
        device,
        [100, 20],
        [2, 18],
        window_left=70,
        cap=4.0,
        slopes=per_head(device, 0.01, 0.1),
        sinks=per_head(device, -1, 1),
        variant=Variant(relative_bias, every_third_hidden, (table, 12, 0.75)),
        shown=lambda s_q, length: (torch.arange(length) % 3 != 1).expand(s_q, -1),
        rescored=rescored,
    )
    attention = case.planned()
    case.check(case.run("batch", attention=attention))
    table.neg_()  # kept by reference
    case.check(case.run("batch", attention=attention))


def listed(ops, at, flags):
    return ops.load(flags, at.key - 2) != 0


@pytest.mark.parametrize(("count", "mean"), [(3, 3), (0, 0)])
def test_a_load_outside_its_tensor_gives_0(portable_backend, count, mean):
    flags = torch.ones(9, dtype=torch.int32, device=portable_backend.device)[4 : 4 + count]
    case = make_paged(portable_backend.device, [9], variant=Variant(mask=listed, extras=[flags]))
    case.averaging(lambda t: t).check_means("batch", [mean], [count])


def uses_a_global(ops, at):
    return at.key < LIMIT


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, "needs a score function, a mask function or both"),
        ({"mask": lambda ops, at: at.key}, TypeError, "^mask must be a function defined with def"),
        ({"score": "tanh"}, TypeError, "^score must be a function"),
        ({"mask": listed}, TypeError, "^mask must take ops, at and the 0 extras"),
        ({"mask": uses_a_global}, ValueError, "^mask .* uses LIMIT"),
        ({"mask": listed, "extras": torch.ones(1)}, TypeError, "^extras must be a tuple"),
        ({"mask": listed, "extras": ["1"]}, TypeError, r"^extras\[0\] must be a tensor"),
        ({"mask": listed, "extras": [2**31]}, ValueError, r"^extras\[0\] must fit int32"),
        ({"mask": listed, "extras": [torch.ones(4)[::2]]}, ValueError, "must be contiguous"),
        ({"mask": listed, "extras": [torch.ones(4).double()]}, TypeError, "must have dtype"),
    ],
)
def test_what_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        Variant(**arguments)


def test_extras_on_another_device_are_refused():
    variant = Variant(mask=listed, extras=[torch.ones(3, device="meta")])
    with pytest.raises(ValueError, match=r"^variant must have extras\[0\] on cpu"):
        make_paged(torch.device("cpu"), [9], variant=variant).planned()
