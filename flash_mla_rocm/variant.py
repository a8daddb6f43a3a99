"""Custom attention variants: small functions on scores, written once for every backend."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import checks

_EXTRA_DTYPES = (torch.bool, torch.uint8, *checks.INDEX_DTYPES, *checks.HALF_DTYPES, torch.float32)

Extra = Tensor | int | float


class Place(NamedTuple):
    """Which score a variant is asked about. The fields are int32 and broadcast together.

    A kernel also asks about the padding of its tiles, and discards the answers.
    """

    request: Any
    head: Any  # the query head
    query: Any  # from 0 within the request; its position among the keys is keys - queries + query
    key: Any  # from 0 within the request
    queries: Any  # how many the request has
    keys: Any


class Ops(NamedTuple):
    """What a variant can call. Each backend passes its own; all work element by element."""

    # load(extra, index): element `index` of the flattened tensor, or 0 if there is none. Floats
    # come as float32; int64 stays, and other integers and bool come as int32.
    load: Callable[..., Any]
    where: Callable[..., Any]  # where(condition, a, b)
    minimum: Callable[..., Any]
    maximum: Callable[..., Any]
    abs: Callable[..., Any]
    exp: Callable[..., Any]  # this and the rest take integers too, and give float32
    log: Callable[..., Any]
    tanh: Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Variant:
    """A change to attention's scores, for `BatchAttention.plan`. See docs/paged.md.

    The functions are plain `def`s in a source file. They use their arguments, literal numbers,
    assignments, arithmetic, comparisons and `& | ~ << >>`: no branches, and no global names.

    Args:
        score: `score(ops, logit, at, *extras)` returns the new float32 logit. The logit that it
            gets is in natural units, after the scale, the soft cap and ALiBi.
        mask: `mask(ops, at, *extras)` returns whether the key is seen. It cannot show a key that
            `causal` or the window hides.
        extras: contiguous tensors, to read with `ops.load`, and int32 or float32 numbers. Tensors
            are kept by reference, so that their contents may change between runs.
    """

    score: Callable[..., Any] | None = None
    mask: Callable[..., Any] | None = None
    extras: Sequence[Extra] = ()

    def __post_init__(self) -> None:
        if self.score is None and self.mask is None:
            raise ValueError("a Variant needs a score function, a mask function or both")
        if not isinstance(self.extras, tuple | list):
            raise TypeError(f"extras must be a tuple, got {type(self.extras).__name__}")
        extras = tuple(_extra(f"extras[{i}]", each) for i, each in enumerate(self.extras))
        object.__setattr__(self, "extras", extras)
        _check_function("score", self.score, ("ops", "logit", "at"), len(extras))
        _check_function("mask", self.mask, ("ops", "at"), len(extras))


def _extra(name: str, value: object) -> Extra:
    if isinstance(value, Tensor):
        checks.tensor(name, value, ("any",) * value.ndim, _EXTRA_DTYPES)
        if not value.is_contiguous():
            raise ValueError(f"{name} must be contiguous, got strides {list(value.stride())}")
        return value.detach()
    if isinstance(value, int):
        if abs(value) > checks.INT32_MAX:
            raise ValueError(f"{name} must fit int32, got {value}")
        return int(value)
    if isinstance(value, float):
        return float(value)
    raise TypeError(f"{name} must be a tensor, an int or a float, got {type(value).__name__}")


def _check_function(name: str, function: object, leading: tuple[str, ...], extras: int) -> None:
    """Refuses on every backend what only some could run."""
    if function is None:
        return
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        raise TypeError(f"{name} must be a function defined with def, got {function!r}")
    code = function.__code__
    if code.co_argcount != len(leading) + extras:
        raise TypeError(
            f"{name} must take {', '.join(leading)} and the {extras} extras, "
            f"but takes {code.co_argcount} arguments"
        )
    outer = {*code.co_freevars, *code.co_names} - {*Place._fields, *Ops._fields}
    if outer:
        raise ValueError(
            f"{name} may use only its arguments and the fields of ops and at, "
            f"but uses {', '.join(sorted(outer))}: pass values as extras"
        )
