"""A run as text."""

from .peers import FLASH_MLA
from .results import CLIFF, DRAWN, MOST_GROWTH, OURS, CaseResult, Run, mean_lead


def heading(run: Run) -> str:
    rates = ", ".join(f"{rate:,.0f} {name} TFLOPS" for name, rate in run.ceilings.tflops.items())
    peers = "; ".join(f"{name}: {origin}" for name, origin in run.peers.items())
    return (
        f"{run.device}; {run.software}; backend: {run.backend}\n"
        f"measured ceilings: {run.ceilings.gb_per_s:,.0f} GB/s, {rates}\n{peers}"
    )


def progress(result: CaseResult) -> str:
    if result.us is None:
        return f"FAILED: {result.fault}"
    return f"{result.us:.1f} us, lead {_cell(result.lead, '{:.2f}x')}"


def render(run: Run) -> str:
    sections = [
        heading(run),
        _cases(run),
        _overheads(run),
        _notes(run),
        _cliffs(run),
        _growths(run),
    ]
    return "\n\n".join(section for section in sections if section)


def _cell(value: float | None, form: str = "{:.1f}") -> str:
    return "-" if value is None else form.format(value)


def _table(rows: list[list[str]]) -> str:
    """The first column is set left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )


def _cases(run: Run) -> str:
    if not run.cases:
        return ""
    peers = run.peer_names()
    errors = {OURS: "error"}
    if any(FLASH_MLA in result.errors for result in run.cases):
        errors[FLASH_MLA] = f"{FLASH_MLA}'s"
    rows = [["", "us", "GB/s", "TFLOPS", "of floor", *errors.values(), *peers, "lead"]]

    def summary(name: str, results: list[CaseResult]) -> list[str]:
        return [name, *[""] * (len(rows[0]) - 2), _cell(mean_lead(results), "{:.2f}x")]

    for group, results in run.groups().items():
        rows.append(summary(group, results))
        rows += [_case_row(result, list(errors), peers) for result in results]
    if len(run.groups()) > 1:
        rows.append(summary(f"all {sum(r.counted for r in run.cases)} cases", run.cases))
    aside = (
        "" if all(r.counted for r in run.cases) else "\n(): over our own bf16 or NHD; in no mean."
    )
    return (
        f"{_table(rows)}\n"
        "lead: the fastest peer's time / ours; for a group, the geometric mean. "
        f"error: relative L2 against float64.{aside}"
    )


def _case_row(result: CaseResult, errors: list[str], peers: list[str]) -> list[str]:
    ours = ["FAILED", "-", "-", "-"]
    if us := result.us:
        ours = [
            f"{us:.1f}",
            f"{result.bytes / us / 1e3:.0f}",
            f"{result.operations / us / 1e6:.0f}",
            f"{result.floor_us / us:.0%}",
        ]
    return [
        f"  {result.case}",
        *ours,
        *(_cell(result.errors.get(name), "{:.1e}") for name in errors),
        *(_cell(result.peer_us.get(name)) for name in peers),
        _cell(result.lead, "{:.2f}x" if result.counted else "({:.2f}x)"),
    ]


def _overheads(run: Run) -> str:
    if not run.overheads:
        return ""
    rows = [["overheads", OURS, FLASH_MLA, "ratio"]]
    for overhead in run.overheads:
        ours, theirs = overhead.values.get(OURS), overhead.values.get(FLASH_MLA)
        ratio = _cell(ours / theirs if ours is not None and theirs else None, "{:.2f}")
        rows.append([f"  {overhead.what} ({overhead.unit})", _cell(ours), _cell(theirs), ratio])
    return _table(rows)


def _cliffs(run: Run) -> str:
    if run.survey not in DRAWN:
        return ""
    raced = sum(bool(result.counted and result.lead) for result in run.cases)
    rows = [
        [f"  {result.case}", f"{result.us:.1f} us", f"{result.lead:.2f}x"]
        + [min(result.peer_us, key=result.peer_us.__getitem__)]
        for result in run.cliffs()
    ]
    verdict = f"{len(rows)} of the {raced} shapes with a lead are below {CLIFF}x a peer"
    return f"{verdict}:\n{_table(rows)}" if rows else verdict


def _growths(run: Run) -> str:
    rows = [
        [f"  {result.case}", f"{growth:.2f}x", "NOT LINEAR" if growth > MOST_GROWTH else "ok"]
        for result, growth in run.growths()
    ]
    title = f"time for a token attended, over that at the usual size (at most {MOST_GROWTH}x)"
    return f"{title}:\n{_table(rows)}" if rows else ""


def _notes(run: Run) -> str:
    """Each reason for leaving a contender out, once, and then each fault of ours."""
    places: dict[tuple[str, str], list[str]] = {}
    missing = [(result.case, result.left_out) for result in run.cases]
    missing += [(overhead.what, overhead.left_out) for overhead in run.overheads]
    for place, left_out in missing:
        for name, reason in left_out.items():
            places.setdefault((name, reason), []).append(place)
    lines = [
        f"{name} left out of {where[0] if len(where) == 1 else f'{len(where)} rows'}: {reason}"
        for (name, reason), where in places.items()
    ]
    lines += [f"FAULT in {result.case}: {result.fault}" for result in run.cases if result.fault]
    return "\n".join(lines)
