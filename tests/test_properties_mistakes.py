"""A drawn call with one argument spoilt: it is still right, or is refused and writes nothing."""

import math
import re

import torch

from .any_call import CACHES, QUERIES
from .mistakes import elsewhere, with_gradient
from .strategies import draw_call, each_family, one

# None of these may turn a call into another valid one, whose result the oracle would not know.
ANY_VALUE = {
    "text": lambda x: "text",
    "list": lambda x: [1, 2],
    "object": lambda x: object(),
    "complex": lambda x: 1j,
    "nan": lambda x: math.nan,
    "infinity": lambda x: math.inf,
    "matrix": lambda x: torch.ones(7, 11, dtype=torch.int16),
}
TENSORS = {
    "float64": lambda x: x.double(),
    "int16": lambda x: torch.zeros_like(x, dtype=torch.int16),
    "bool": lambda x: torch.zeros_like(x, dtype=torch.bool),
    "array": lambda x: torch.zeros(*x.shape, 2).numpy(),
    "extra_axes": lambda x: x[None, None],
    "gradient": lambda x: with_gradient(x) if x.is_floating_point() else x[None, None],
}
# These may as well be blamed on an argument that no longer fits.
MISMATCHES = {
    "device": elsewhere,
    "longer": lambda x: x[:1].expand(len(x) + 7, *x.shape[1:]),
    "wider": lambda x: x.new_zeros(()).expand(*x.shape[:-1], x.shape[-1] + 7),
}
# Arguments whose size on an axis is free, so that another size is another call.
ANY_LENGTH = CACHES | {"kv_indices"}
ANY_WIDTH = {"block_table", "block_tables", "indices", "extra_indices_in_kvcache", "kv_indices"}


def mistakes_in(name, call):
    if not isinstance(call.arguments[name], torch.Tensor):
        return ANY_VALUE
    mistakes = ANY_VALUE | TENSORS | MISMATCHES
    is_varlen = "cu_seqlens_qo" in call.arguments
    if name in ANY_LENGTH or (is_varlen and name in QUERIES):
        del mistakes["longer"]
    if name in ANY_WIDTH or (is_varlen and name == "v"):
        del mistakes["wider"]
    if "kv_len_arr" in call.arguments and name in call.lists():  # a plan takes them from anywhere
        del mistakes["device"]
    return mistakes


def bytes_of(tensors):
    return [tensor.contiguous().view(torch.uint8).clone() for tensor in tensors.values()]


def assert_right_or_refused(call, name, mistake, spoil):
    tensors = call.tensors() | call.new_results()
    before = bytes_of(tensors)
    try:
        result = call.call(**tensors | {name: spoil((call.arguments | tensors)[name])})
    except (TypeError, ValueError) as error:
        names = "|".join(call.arguments) if mistake in MISMATCHES else name
        assert re.match(rf"({names})\b", str(error)), f"{name} as {mistake}: {error}"
        assert all(map(torch.equal, bytes_of(tensors), before)), f"{name} as {mistake}"
    else:
        call.check(result)


@each_family
def test_a_drawn_call(sweep_backend, examples, family):
    @examples(sweep_backend, share=0.5)
    def run(draw):
        call = draw_call(draw, family, sweep_backend)
        call.check()  # so that the short cut for repeated calls is on trial too
        name = draw(one(*call.arguments), "argument")
        for mistake, spoil in mistakes_in(name, call).items():
            assert_right_or_refused(call, name, mistake, spoil)
