"""Random shapes for each call, which find the cliffs that a table of round numbers would miss."""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice

from .cases import Selection
from .dense import DenseCase
from .paged import PagedCase
from .prefill import PrefillCase
from .sparse import SparseCase
from .workload import D_V, Case, D, Lengths

MOST_HEADS, MOST_QUERIES, MOST_BATCH = 128, 8, 512
SHORTEST, LONGEST = 100, 200_000
MOST_PREFILL = 4096

# A shape beyond one of these is drawn again, so that a call takes about a millisecond at most.
MOST_BYTES = 10**9
MOST_OPERATIONS = 5 * 10**11
_MOST_HELD = 1_500_000  # tokens in the cache of a sparse decode, which reads few of them
_MOST_CHOICES = 2**27  # queries x tokens of a prefill, each of which costs a random number
_MOST_ROWS = 2**16  # of a dense q: FlashAttention-3 takes 64 KiB of scratch for each


class _Dice(random.Random):
    def between(self, least: int, most: int) -> int:
        """Every factor of two is as likely as any other."""
        return min(int(math.exp(self.uniform(math.log(least), math.log(most + 1)))), most)

    def heads(self, most: int = MOST_HEADS) -> int:
        """Half are powers of two, as in most models."""
        return self.choice([self.randint(1, most), 2 ** self.randrange(most.bit_length())])

    def queries(self) -> int:
        return self.between(1, MOST_QUERIES)

    def batch(self) -> int:
        return self.between(1, MOST_BATCH)

    def lengths(self) -> Lengths:
        return Lengths(self.between(SHORTEST, LONGEST), self.choice(["", "~", "~", "skew"]))

    def topk(self) -> int:
        """A multiple of 128, or no peer could run it."""
        return 128 * self.between(1, 32)


def _dense(dice: _Dice) -> DenseCase:
    page_size = dice.choice([1, 8, 16, 32, 48, 64, 64, 64, 128, 256])
    return DenseCase(dice.heads(), dice.queries(), dice.batch(), dice.lengths(), page_size)


def _eight_bit(dice: _Dice) -> DenseCase:
    """Most have an FP8 query and pages of 64, the only such call that a peer has."""
    case = _dense(dice)
    if dice.random() < 0.75:
        return replace(case, variant="fp8", page_size=64)
    return replace(case, variant=dice.choice(["fp8", "fp8 cache"]))


def _sparse(dice: _Dice) -> SparseCase:
    v4 = dice.random() < 0.4
    topks = tuple(dice.topk() for _ in range(dice.randint(1, 2) if v4 else 1))
    length = dice.between(max(topks), LONGEST)
    return SparseCase(dice.heads(), dice.queries(), dice.batch(), topks, v4, length)


def _prefill(dice: _Dice) -> PrefillCase:
    s_q, topk = dice.between(MOST_QUERIES, MOST_PREFILL), dice.topk()
    return PrefillCase(dice.heads(), s_q, dice.between(topk, LONGEST), topk, dice.choice([D, D_V]))


def _paged(dice: _Dice) -> PagedCase:
    cache_heads, s_q = dice.choice([1, 2, 4, 8]), dice.queries()
    heads = cache_heads * dice.heads(16)
    d, d_v = dice.choice([(64, 64), (128, 128), (128, 128), (192, 128), (256, 256)])
    page_size = dice.choice([1, 8, 16, 16, 32, 48, 64, 128, 256])
    prefill = dice.between(MOST_QUERIES, MOST_PREFILL) if dice.random() < 0.25 else s_q
    variant = "FP8" if dice.random() < 0.25 else ""
    requests = s_q, dice.batch(), dice.lengths()
    return PagedCase(heads, cache_heads, d, d_v, *requests, page_size, prefill, variant)


CALLS: dict[str, Callable[[_Dice], Case]] = {
    "dense": _dense,
    "8-bit": _eight_bit,
    "sparse decode": _sparse,
    "prefill": _prefill,
    "paged": _paged,
}


def _affordable(case: Case) -> bool:
    cost, tokens = case.cost(), case.batch * case.lengths.mean
    if cost.bytes > MOST_BYTES or cost.operations > MOST_OPERATIONS:
        return False
    if isinstance(case, SparseCase):
        return tokens * len(case.topks) <= _MOST_HELD
    if isinstance(case, PrefillCase):
        return tokens <= _MOST_CHOICES
    if isinstance(case, DenseCase) and case.batch * case.s_q * case.heads > _MOST_ROWS:
        return False
    return max(case.lengths.draw(case.batch)) <= LONGEST


def draw(count: int, seed: int) -> Selection:
    """`count` shapes, for each call in turn. A larger count begins with the same ones."""
    if count < 1:
        raise ValueError(f"--random must be a positive number of shapes, got {count}")
    dice = _Dice(seed)
    chosen: Selection = []
    for call in islice(cycle(CALLS), count):
        case = CALLS[call](dice)
        while not _affordable(case):
            case = CALLS[call](dice)
        chosen.append((call, case))
    return chosen
