"""What a run measured, and its JSON form. Times are microseconds for one call."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .peers import OUR_OWN
from .workload import Cost

OURS = "ours"
RANDOM, NEARBY, SCALING = "random", "nearby", "scaling"
DRAWN = RANDOM, NEARBY
CLIFF = 0.95  # a lead below this is more than noise
MOST_GROWTH = 1.25  # of the time for a token: a long call runs at lower clocks, and with less L2


@dataclass
class Ceilings:
    gb_per_s: float
    tflops: dict[str, float]  # by precision

    def floor_us(self, cost: Cost) -> float:
        return max(
            cost.bytes / self.gb_per_s / 1e3, cost.operations / self.tflops[cost.precision] / 1e6
        )


@dataclass
class CaseResult:
    group: str
    case: str
    batch: int
    length: int
    bytes: int
    operations: int
    floor_us: float
    us: float | None = None  # None where we failed or our answer was wrong
    peer_us: dict[str, float] = field(default_factory=dict)  # only peers whose answer is right
    errors: dict[str, float] = field(default_factory=dict)  # relative L2 against float64
    left_out: dict[str, str] = field(default_factory=dict)  # why each missing peer is missing
    fault: str | None = None  # what is wrong on our side

    @property
    def counted(self) -> bool:
        """Whether it belongs in a mean lead: a race against ourselves does not."""
        return {*self.peer_us, *self.left_out}.isdisjoint(OUR_OWN)

    @property
    def lead(self) -> float | None:
        return min(self.peer_us.values()) / self.us if self.us and self.peer_us else None


@dataclass
class Overhead:
    what: str
    unit: str
    values: dict[str, float] = field(default_factory=dict)  # by contender
    left_out: dict[str, str] = field(default_factory=dict)


@dataclass
class Run:
    device: str
    software: str
    backend: str
    peers: dict[str, str]  # where each came from
    ceilings: Ceilings
    sweep: str | None = None  # the field of CaseResult that varies within a group
    cases: list[CaseResult] = field(default_factory=list)
    overheads: list[Overhead] = field(default_factory=list)
    survey: str | None = None  # RANDOM, NEARBY or SCALING

    def groups(self) -> dict[str, list[CaseResult]]:
        groups: dict[str, list[CaseResult]] = {}
        for result in self.cases:
            groups.setdefault(result.group, []).append(result)
        return groups

    def peer_names(self) -> list[str]:
        return list(dict.fromkeys(name for result in self.cases for name in result.peer_us))

    def cliffs(self) -> list[CaseResult]:
        """The cases in which a peer is clearly faster, the worst first."""
        behind = [r for r in self.cases if r.counted and r.lead and r.lead < CLIFF]
        return sorted(behind, key=lambda result: result.lead or 0)

    def growths(self) -> list[tuple[CaseResult, float]]:
        """Each enlarged case, and its time for a token attended over that of its base."""
        return [
            (result, result.us / base.us * base.operations / result.operations)
            for base, *enlarged in (self.groups().values() if self.survey == SCALING else ())
            for result in enlarged
            if base.us and result.us
        ]

    def sound(self) -> bool:
        """Whether all our calls ran and gave accurate answers, in no more than linear time."""
        if any(growth > MOST_GROWTH for _, growth in self.growths()):
            return False
        return not any(result.fault for result in self.cases) and all(
            OURS in overhead.values for overhead in self.overheads
        )


def mean_lead(results: list[CaseResult]) -> float | None:
    """The geometric mean; None unless every case has a lead, since the rest could flatter us."""
    results = [result for result in results if result.counted]
    leads = [result.lead for result in results if result.lead]
    return statistics.geometric_mean(leads) if leads and len(leads) == len(results) else None


def save(run: Run, path: Path) -> None:
    """Replaces `path` in one step, so that it always holds a whole document."""
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(asdict(run), indent=1, allow_nan=False) + "\n")
    draft.replace(path)


def load(path: Path) -> Run:
    try:
        fields = json.loads(path.read_text())
        fields["ceilings"] = Ceilings(**fields["ceilings"])
        fields["cases"] = [CaseResult(**case) for case in fields["cases"]]
        fields["overheads"] = [Overhead(**overhead) for overhead in fields["overheads"]]
        return Run(**fields)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a file that --json wrote: {error!r}") from None
