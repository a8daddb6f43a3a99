"""Shapes near the cases, which show whether a group's lead holds between its round numbers."""

import random
from dataclasses import replace

from .cases import Selection
from .dense import DenseCase
from .paged import PagedCase
from .prefill import PrefillCase
from .sparse import SparseCase
from .workload import Case

_MOST_QUERIES = 3
_TOPK_STEP = 128  # or no peer could run it


def _near(case: Case, dice: random.Random) -> Case:
    def scaled(count: int, step: int = 1) -> int:
        return max(round(count * 2 ** dice.uniform(-1, 1) / step), 1) * step

    def fewer(heads: int) -> int:
        return dice.randint(heads // 2 + 1, heads)

    def queries(count: int) -> int:
        return dice.randint(1, max(count, _MOST_QUERIES))

    case = case.resized(scaled(case.batch), scaled(case.lengths.mean))
    if isinstance(case, PagedCase):
        heads, s_q = case.cache_heads * fewer(case.heads // case.cache_heads), queries(case.s_q)
        prefill = s_q if case.prefill == case.s_q else scaled(case.prefill)
        return replace(case, heads=heads, s_q=s_q, prefill=prefill)
    if isinstance(case, SparseCase):
        topks = tuple(scaled(topk, _TOPK_STEP) for topk in case.topks)
        return replace(case, heads=fewer(case.heads), s_q=queries(case.s_q), topks=topks)
    if isinstance(case, PrefillCase):
        return replace(case, heads=fewer(case.heads), topk=scaled(case.topk, _TOPK_STEP))
    assert isinstance(case, DenseCase)
    return replace(case, heads=fewer(case.heads))  # more queries would make it another group's


def around(chosen: Selection, count: int, seed: int) -> Selection:
    """`count` shapes for each case, in its group. They do not depend on the other cases."""
    if count < 1:
        raise ValueError(f"--nearby must be a positive number of shapes, got {count}")
    shapes: Selection = []
    for group, case in chosen:
        dice = random.Random(f"{seed} {case}")
        shapes += [(group, _near(case, dice)) for _ in range(count)]
    return shapes
