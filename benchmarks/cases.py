"""The table of cases, and the ways to choose from it."""

import re
from collections.abc import Callable, Sequence

from .dense import DenseCase
from .workload import Case

Selection = list[tuple[str, Case]]  # (group, case)

# The reader of each kind's labels. `--shape "KIND: ..."` names one.
KINDS: dict[str, Callable[[str], Case]] = {"dense": DenseCase.parse}


def _rows(kind: str, *labels: str) -> list[Case]:
    return [KINDS[kind](label) for label in labels]


GROUPS = {
    "dense narrow": _rows(
        "dense",
        "h 32, s_q 1, b 64, len ~8192",
        "h 16, s_q 1, b 128, len ~4096",
        "h 16, s_q 1, b 128, len ~4096, page 16",
        "h 16, s_q 1, b 128, len ~4096, page 1",
    ),
    "dense wide": _rows(
        "dense",
        "h 128, s_q 1, b 128, len ~4096",
        "h 128, s_q 2, b 128, len ~4096",
        "h 128, s_q 2, b 64, len ~16384",
        "h 64, s_q 1, b 64, len ~8192",
        "h 16, s_q 4, b 32, len ~8192",
        "h 128, s_q 1, b 128, len ~4096, page 1",
    ),
    "dense small": _rows(
        "dense",
        "h 16, s_q 1, b 256, len ~512",
        "h 16, s_q 1, b 64, len skew 1024",
        "h 16, s_q 1, b 8, len ~4096",
        "h 16, s_q 1, b 1, len 4096",
        "h 16, s_q 1, b 1, len 32768",
        "h 16, s_q 1, b 1, len 131072",
        "h 128, s_q 1, b 1, len 8192",
        "h 128, s_q 1, b 8, len ~4096",
    ),
}

SWEEPS = {"batch": [2**n for n in range(9)], "length": [2**n for n in range(8, 18)]}
SWEPT = _rows("dense", "h 16, b 16, len 4096", "h 128, b 16, len 4096")


def select(groups: Sequence[str] = (), patterns: Sequence[str] = ()) -> Selection:
    """The cases whose group matches one of `groups` and whose label matches one of `patterns`.

    A match is of whole words, so `b 1` leaves out `b 128`; a pattern's comma-separated parts
    must all match. An empty sequence matches everything.
    """
    for wanted in groups:
        if not any(_matches(group, [wanted]) for group in GROUPS):
            raise ValueError(f"no group matches {wanted!r}; the groups are {', '.join(GROUPS)}")
    chosen = [
        (group, case)
        for group, rows in GROUPS.items()
        for case in rows
        if _matches(group, groups) and _matches(str(case), patterns)
    ]
    if not chosen:
        raise ValueError(f"no case matches {' or '.join(map(repr, patterns))}; see --list")
    return chosen


def _matches(text: str, patterns: Sequence[str]) -> bool:
    def has(words: str) -> bool:
        return bool(re.search(rf"(?<!\w){re.escape(words.strip())}(?!\w)", text))

    return not patterns or any(all(map(has, pattern.split(","))) for pattern in patterns)


def parse(text: str) -> Case:
    """A case from its label, which is dense unless it starts with another kind and a colon."""
    kind, _, label = text.rpartition(":")
    kind = kind.strip() or "dense"
    if kind not in KINDS:
        raise ValueError(f"the kind of a shape must be one of {', '.join(KINDS)}, got {kind!r}")
    return KINDS[kind](label)


def sweep(axis: str, bases: Sequence[Case]) -> Selection:
    """One group for each base, in which its batch or its length takes every value of the sweep."""
    chosen: Selection = []
    for base in bases:
        group = re.sub(r"\bb \d+" if axis == "batch" else r"\blen [^,]+", f"by {axis}", str(base))
        for value in SWEEPS[axis]:
            size = (value, base.lengths.mean) if axis == "batch" else (base.batch, value)
            chosen.append((group, base.resized(*size)))
    return chosen
