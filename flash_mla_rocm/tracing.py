"""torch.compile: a call that is traced becomes one operator, and an eager one stays as it is.

`traceable` derives `torch.ops.flash_mla_rocm.<name>` from a call's signature. The operator runs the
eager call, checks and dispatch included, so a compiler needs to know only the results' shapes.

An operator has a fixed number of results, none of them an argument. Where the call returns None, or
a tensor that it was given, the operator returns an empty one of five axes instead.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast, get_args

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import checks
from .params import PLAN_COLUMNS

Call = TypeVar("Call", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("flash_mla_rocm", "DEF")
_PLAN = "tile_scheduler_metadata"  # the parameter, and the field of a FlashMLASchedMeta
_NO_RESULT = (0,) * 5
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
}


class Results(NamedTuple):
    """What a call returns."""

    # A result that is named like an argument is that argument, if it was given.
    names: tuple[str, ...] = ()
    # Takes the arguments as attributes, and returns empty tensors with the results' strides.
    like: Callable[[Any], Any] = lambda call: None


class _Slot(NamedTuple):
    """An argument of an operator. A parameter that is a tensor or a number has one for each."""

    parameter: str
    is_tensor: bool
    shared: bool  # whether the parameter has another slot


def traceable(
    results: Results | None = None, writes: Sequence[str] = (), tags: Sequence[torch.Tag] = ()
) -> Callable[[Call], Call]:
    """Makes a call trace as one operator.

    Args:
        results: None for a call that returns nothing.
        writes: the parameters that it writes to, besides those that `results` names.
        tags: of the operator.
    """
    names, like = results or Results()

    def decorate(function: Call) -> Call:
        parameters = inspect.signature(function).parameters
        slots, schema = _schema(parameters, {*writes, *names})
        name = function.__name__.lstrip("_")
        returns = ", ".join(["Tensor"] * len(names))
        _LIBRARY.define(
            f"{name}({schema}) -> ({returns})", tags=(torch.Tag.pt2_compliant_tag, *tags)
        )
        run = functools.partial(_run, slots, names)
        _LIBRARY.impl(name, functools.partial(run, function), "CompositeExplicitAutograd")
        fake = functools.partial(run, lambda **given: like(SimpleNamespace(**given)))
        torch.library.register_fake(f"{_LIBRARY.ns}::{name}", fake, lib=_LIBRARY)
        operator = getattr(getattr(torch.ops, _LIBRARY.ns), name).default
        bind = _binder(function)

        def call(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                return function(*args, **kwargs)
            given = bind(*args, **kwargs)
            found = operator(*[_encode(slot, given[slot.parameter]) for slot in slots])
            returned = [
                given.get(names[i]) if result.ndim == len(_NO_RESULT) else result
                for i, result in enumerate(_listed(found, len(names)))
            ]
            return _unlisted(returned)

        # torch.compile keeps its graphs, and counts them, by code object.
        call.__code__ = call.__code__.replace(co_name=name)
        return cast(Call, functools.wraps(function)(call))

    return decorate


def _schema(
    parameters: Mapping[str, inspect.Parameter], written: set[str]
) -> tuple[tuple[_Slot, ...], str]:
    """Every argument is optional, so that the eager checks say what is missing."""
    slots: list[_Slot] = []
    arguments = []
    for name, parameter in parameters.items():
        options = get_args(parameter.annotation) or (parameter.annotation,)
        kinds = [kind for kind in _SCHEMA_TYPES if kind in options]
        if not kinds:
            raise TypeError(f"an operator cannot take {parameter}")
        for kind in kinds:
            alias = f"(a{len(slots)}!)" if name in written else ""
            suffix = "" if kind is kinds[0] else f"_{kind.__name__}"
            arguments.append(f"{_SCHEMA_TYPES[kind]}{alias}? {name}{suffix}")
            slots.append(_Slot(name, kind is Tensor, len(kinds) > 1))
    return tuple(slots), ", ".join(arguments)


def _binder(function: Callable[..., Any]) -> Callable[..., dict[str, Any]]:
    """`Signature.bind`, with the defaults, in a form that torch.compile can follow."""
    parameters = inspect.signature(function).parameters.values()
    names = tuple(each.name for each in parameters)
    positional = tuple(each.name for each in parameters if each.kind is not each.KEYWORD_ONLY)
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    usage = f"{function.__name__} takes {', '.join(names)}"

    def bind(*args: Any, **kwargs: Any) -> dict[str, Any]:
        given = {name: args[i] for i, name in enumerate(positional[: len(args)])} | kwargs
        bound = {**defaults, **given}
        known = all(name in names for name in kwargs)
        if len(given) != len(args) + len(kwargs) or len(bound) != len(names) or not known:
            raise TypeError(usage)
        return bound

    return bind


def _encode(slot: _Slot, value: Any) -> Any:
    if slot.shared and slot.is_tensor != isinstance(value, Tensor):
        return None
    if isinstance(value, Enum):
        return value.value
    if not isinstance(value, Tensor):
        return getattr(value, _PLAN, value) if slot.parameter == _PLAN else value
    if value.ndim > 1:
        checks.no_gradient(slot.parameter, value)
    return value.detach() if value.requires_grad else value  # sinks and scales may be Parameters


def _run(
    slots: Sequence[_Slot],
    names: Sequence[str],
    function: Callable[..., Any],
    *values: Any,
) -> Any:
    """The operator, on real tensors or on fake ones."""
    given: dict[str, Any] = {}
    for slot, value in zip(slots, values, strict=True):
        if value is not None or slot.parameter not in given:
            given[slot.parameter] = value
    first = next(value for value in values if isinstance(value, Tensor))
    if _PLAN in given and given[_PLAN] is None:
        # An empty FlashMLASchedMeta. Given no rows, blocks work out their own.
        given[_PLAN] = first.new_empty((0, PLAN_COLUMNS), dtype=torch.int32)

    found = _listed(function(**given), len(names))
    fresh = [
        first.new_empty(_NO_RESULT) if result is None or given.get(name) is not None else result
        for name, result in zip(names, found, strict=True)
    ]
    return _unlisted(fresh)


def _listed(returned: Any, count: int) -> Sequence[Any]:
    return returned if count > 1 else [returned] * count


def _unlisted(results: list[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0] if results else None
