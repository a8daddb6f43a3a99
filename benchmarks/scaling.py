"""Cases at ten times their batch and length, where time must grow no faster than the work."""

from collections.abc import Sequence
from dataclasses import replace

from .cases import Selection, parse
from .prefill import PrefillCase
from .sparse import SparseCase
from .workload import Case

FACTOR = 10

# Each already fills the GPU, so that no fixed cost can hide a term that grows too fast.
USUAL = [
    parse("h 16, b 64, len ~4096"),
    parse("h 128, b 64, len ~4096"),
    parse("h 128, b 64, len ~4096, fp8"),
    parse("h 128, b 64, top-k 2048"),
    parse("h 64, s_q 1024, s_kv 8192, top-k 1024"),
    parse("h 32/8, b 32, len ~4096"),
]


def _longer(case: Case) -> Case:
    """A sparse call attends to its top-k, so that grows with the length."""
    case = case.resized(case.batch, FACTOR * case.lengths.mean)
    if isinstance(case, SparseCase):
        return replace(case, topks=tuple(FACTOR * topk for topk in case.topks))
    if isinstance(case, PrefillCase):
        return replace(case, topk=FACTOR * case.topk)
    return case


def enlarged(bases: Sequence[Case]) -> Selection:
    """One group for each base: itself, then a larger batch, then longer requests."""
    return [
        (f"{FACTOR} times {base}", case)
        for base in bases
        for case in (base, base.resized(FACTOR * base.batch, base.lengths.mean), _longer(base))
    ]
