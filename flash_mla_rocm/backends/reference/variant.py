"""What a custom variant can call, in PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...variant import Ops

Operand = Tensor | int | float


def _load(extra: Tensor, index: Tensor | int) -> Tensor:
    index = torch.as_tensor(index, device=extra.device).long()
    inside = (index >= 0) & (index < extra.numel())
    flat = extra.view(-1) if extra.numel() else extra.new_zeros(1)
    loaded = flat[index * inside].masked_fill(~inside, 0)
    if extra.is_floating_point():
        return loaded.float()
    return loaded if extra.dtype is torch.int64 else loaded.int()


def _tensor(value: Operand) -> Tensor:
    """A number becomes a scalar on the host, which goes with tensors on any device."""
    if isinstance(value, Tensor):
        return value
    dtype = torch.float32 if isinstance(value, float) else torch.int32
    return torch.tensor(value, dtype=dtype, device="cpu")


def _where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    return torch.where(_tensor(condition) != 0, _tensor(a), _tensor(b))


def _of_floats(function: Callable[[Tensor], Tensor]) -> Callable[[Operand], Tensor]:
    return lambda value: function(_tensor(value).float())


OPS = Ops(
    load=_load,
    where=_where,
    minimum=lambda a, b: torch.minimum(_tensor(a), _tensor(b)),
    maximum=lambda a, b: torch.maximum(_tensor(a), _tensor(b)),
    abs=abs,
    exp=_of_floats(torch.exp),
    log=_of_floats(torch.log),
    tanh=_of_floats(torch.tanh),
)
