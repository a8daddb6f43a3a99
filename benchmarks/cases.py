"""The table of cases, and the ways to choose from it."""

import re
from collections.abc import Callable, Sequence

from .dense import DenseCase
from .paged import PagedCase
from .prefill import PrefillCase
from .sparse import SparseCase
from .workload import Case

Selection = list[tuple[str, Case]]  # (group, case)

# The reader of each kind's labels. `--shape "KIND: ..."` names one.
KINDS: dict[str, Callable[[str], Case]] = {
    "dense": DenseCase.parse,
    "sparse": SparseCase.parse,
    "prefill": PrefillCase.parse,
    "paged": PagedCase.parse,
}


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
    "dense fp8": _rows(
        "dense",
        "h 128, s_q 1, b 128, len ~4096, fp8",
        "h 128, s_q 2, b 64, len ~16384, fp8",
        "h 16, s_q 1, b 128, len ~4096, fp8",
        "h 16, s_q 1, b 1, len 32768, fp8",
        "h 16, s_q 1, b 128, len 4096, fp8 cache",
    ),
    "sparse wide": _rows(
        "sparse",
        "h 128, s_q 2, b 128, top-k 2048",
        "h 128, s_q 1, b 64, top-k 2048",
        "h 64, s_q 1, b 64, top-k 2048",
        "h 128, s_q 1, b 1, top-k 2048",
        "h 128, s_q 2, b 64, top-k 128 + 1024 extra, V4",
    ),
    "sparse narrow": _rows(
        "sparse",
        "h 16, s_q 1, b 64, top-k 2048",
        "h 16, s_q 2, b 8, top-k 2048",
        "h 16, s_q 1, b 64, top-k 128 + 512 extra, V4",
    ),
    "prefill": _rows(
        "prefill",
        "h 128, s_q 4096, s_kv 8192, top-k 2048",
        "h 128, s_q 4096, s_kv 65536, top-k 2048",
        "h 64, s_q 4096, s_kv 32768, top-k 512, d 512",
        "h 16, s_q 4096, s_kv 32768, top-k 2048",
    ),
    "paged": _rows(
        "paged",
        "h 32/8, d 128, s_q 1, b 64, len ~4096, page 16",
        "h 64/8, d 128, s_q 4, b 32, len ~8192, page 64",
        "h 8/1, d 128, s_q 1, b 128, len ~2048, page 16",
        "h 32/8, d 128, s_q 1, b 1, len 32768, page 16",
        "h 64/8, d 64, s_q 1, b 64, len ~4096, page 16",
        "h 16/8, d 256, s_q 1, b 32, len ~4096, page 64",
        "h 32/8, d 128, s_q 1, b 64, len ~4096, page 16, FP8",
        "h 32/8, d 128, s_q 1, b 64, len ~4096, page 16, prefill 1024",
        "h 32/8, d 128, s_q 1, b 64, len ~4096, page 64, Hygon",
        "h 32/8, d 128, s_q 1, b 64, len ~4096, page 16, AITER",
    ),
}

SWEEPS = {"batch": [2**n for n in range(9)], "length": [2**n for n in range(8, 18)]}
SWEPT = _rows("dense", "h 16, b 16, len 4096", "h 128, b 16, len 4096")


def select(groups: Sequence[str] = (), patterns: Sequence[str] = ()) -> Selection:
    """The cases of the `groups` whose label matches one of `patterns`.

    A match is of whole words, so `b 1` leaves out `b 128`; a pattern's comma-separated parts
    must all match. An empty sequence matches everything.
    """
    named = {group for name in groups for group in _groups_named(name)} or GROUPS
    chosen = [
        (group, case)
        for group, rows in GROUPS.items()
        for case in rows
        if group in named and _matches(str(case), patterns)
    ]
    if not chosen:
        raise ValueError(f"no case matches {' or '.join(map(repr, patterns))}; see --list")
    return chosen


def _groups_named(name: str) -> list[str]:
    """`wide` is `dense wide`, `sparse-wide` is `sparse wide`, and `sparse` is all such groups."""
    words = name.strip().replace("-", " ")
    groups = [group for group in GROUPS if group in (words, f"dense {words}")]
    groups = groups or [group for group in GROUPS if group.startswith(f"{words} ")]
    if not groups:
        raise ValueError(f"no group matches {name!r}; the groups are {', '.join(GROUPS)}")
    return groups


def _matches(text: str, patterns: Sequence[str]) -> bool:
    def has(words: str) -> bool:
        return bool(re.search(rf"(?<!\w){re.escape(words.strip())}(?!\w)", text))

    return not patterns or any(all(map(has, pattern.split(","))) for pattern in patterns)


def parse(text: str) -> Case:
    """A case from its label, whose keys tell its kind unless a kind and a colon come first."""
    kind, _, label = text.rpartition(":")
    marks = {"s_kv": "prefill", "top-k": "sparse", "/": "paged"}
    implied = next((marked for mark, marked in marks.items() if mark in label), "dense")
    kind = kind.strip() or implied
    if kind not in KINDS:
        raise ValueError(f"the kind of a shape must be one of {', '.join(KINDS)}, got {kind!r}")
    return KINDS[kind](label)


def sweep(axis: str, bases: Sequence[Case]) -> Selection:
    """One group for each base, in which its batch or its length takes every value of the sweep."""
    chosen: Selection = []
    for base in bases:
        rows = [
            base.resized(*((n, base.lengths.mean) if axis == "batch" else (base.batch, n)))
            for n in SWEEPS[axis]
        ]
        ends = zip(str(rows[0]).split(", "), str(rows[-1]).split(", "), strict=True)
        group = ", ".join(first if first == last else f"by {axis}" for first, last in ends)
        chosen += [(group, row) for row in rows]
    return chosen
