"""Runs every call on each backend that is here, and compares it with the reference."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from .demo import seconds_per_call
from .info import show, show_setup, why_not_here
from .samples import Sample, samples

# Two results are compared, each within 2.5e-3 of the exact one.
ERROR_LIMIT = 5e-3

_TIMED_SECONDS = 0.02
_NAME_WIDTH, _CELL_WIDTH = 52, 25


class Outcome(NamedTuple):
    cell: str
    remark: str = ""
    compared: bool = False
    failed: bool = False


def distance(got: Tensor, expected: Tensor) -> float:
    """Relative for 16-bit numbers, absolute for float32 statistics, and 0 or inf for the rest."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if got.itemsize == 1:
        got, expected = got.view(torch.uint8), expected.view(torch.uint8)
    if torch.equal(got, expected):
        return 0.0
    if not got.is_floating_point():
        return math.inf
    difference = torch.where(got == expected, 0, got.float() - expected.float())
    error = difference.norm() / expected.float().norm() if got.itemsize == 2 else difference.abs()
    return float(error.max().nan_to_num(math.inf, math.inf))


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _run(sample: Sample) -> tuple[Callable[[], object], list[Tensor]]:
    """The call, on copies; and all its tensors afterwards, so that a spoilt input shows too."""
    arguments = [_copied(value) for value in sample.arguments]
    keywords = {name: _copied(value) for name, value in sample.keywords.items()}
    call = partial(sample.function, *arguments, **keywords)
    result = call()
    values = [*arguments, *keywords.values(), *(result if isinstance(result, tuple) else [result])]
    return call, [value for value in values if isinstance(value, Tensor)]


def _outcome(sample: Sample, backend: str, device: torch.device) -> Outcome:
    try:
        with backends.use_backend("reference"):
            expected = _run(sample)[1]
        with backends.use_backend(backend):
            call, got = _run(sample)
            error = max(distance(*pair) for pair in zip(got, expected, strict=True))
            time = f" {seconds_per_call(call, device, _TIMED_SECONDS) * 1e6:>8,.0f} us"
    except Exception as problem:  # the other calls belong in the report too
        refusal = f"the {backend} backend cannot run this call: "
        if isinstance(problem, ValueError) and str(problem).startswith(refusal):
            return Outcome("-", str(problem).removeprefix(refusal))
        return Outcome("FAILED", f"{type(problem).__name__}: {problem}", failed=True)
    if error > ERROR_LIMIT:
        remark = f"an error of {error:.1e}, over the limit of {ERROR_LIMIT:.0e}"
        return Outcome(f"FAILED {time}", remark, compared=True, failed=True)
    if backend == "reference":
        return Outcome(f"{'':7}{time}")
    return Outcome(f"{error:<7.1e}{time}", compared=True)


def _row(name: str, cells: Sequence[str]) -> None:
    line = name.ljust(_NAME_WIDTH) + "".join(cell.ljust(_CELL_WIDTH) for cell in cells)
    print(line.rstrip(), flush=True)


def _backends(device: torch.device, forced: str | None) -> list[str]:
    available = []
    for name in [forced] if forced else backends.NAMES:
        if not (reason := why_not_here(name, device)):
            available.append(name)
        elif forced:
            raise ValueError(f"the {name} backend cannot run here: {reason}")
        else:
            show(name, f"cannot run: {reason}")
    return available


def check(device: torch.device, forced: str | None = None, only: Sequence[str] = ()) -> bool:
    """Prints a table of the calls whose names contain one of `only`. Returns whether all agree."""
    chosen = [each for each in samples(device) if any(x in each[0].name for x in only or [""])]
    if not chosen:
        raise ValueError(f"no call's name contains {' or '.join(map(repr, only))}")
    show_setup(device)
    names = _backends(device, forced)
    print("\nThe error against the reference, and the time of a small eager call:")
    _row("call", names)
    outcomes = {}
    for sample, may_be_native in chosen:
        for name in names:
            runs = may_be_native or name != "native"
            outcomes[sample.name, name] = _outcome(sample, name, device) if runs else Outcome("-")
        _row(sample.name, [outcomes[sample.name, name].cell for name in names])

    print()
    for (call, name), outcome in outcomes.items():
        if outcome.remark:
            print(f"{call}, {name}: {outcome.remark}")
    failures = sum(outcome.failed for outcome in outcomes.values())
    compared = sum(outcome.compared for outcome in outcomes.values())
    if failures:
        print(f"FAILED: {failures} of the calls above")
    elif compared:
        print(f"All {compared} results are within {ERROR_LIMIT:.0e} of the reference.")
    else:
        print("Only the reference ran, so no kernel was checked.")
    return not failures
