"""A run as a picture: us, the peers and the floor, with a panel for each group."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .peers import AITER, FA3, FLASH_MLA, OUR_BF16, OUR_NHD, PLAIN
from .results import OURS, CaseResult, Run, mean_lead

_COLOURS = {
    OURS: "#0072b2",
    FLASH_MLA: "#e69f00",
    FA3: "#009e73",
    AITER: "#d55e00",
    PLAIN: "#999999",
    OUR_BF16: "#56b4e9",
    OUR_NHD: "#cc79a7",
}
_NAMES = {OURS: "flash_mla_rocm", FA3: "FlashAttention-3"}


def draw(run: Run) -> Figure:
    groups = run.groups()
    if not groups:
        raise ValueError("there are no cases to plot")
    inches = [3.0 if run.sweep else 0.6 + 0.45 * len(results) for results in groups.values()]
    figure = Figure(figsize=(9, sum(inches) + 1.2), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=inches)[:, 0]
    legend = {}
    for panel, (group, results) in zip(panels, groups.items(), strict=True):
        names = [OURS, *dict.fromkeys(name for result in results for name in result.peer_us)]
        if run.sweep:
            _lines(panel, results, names, run.sweep)
        else:
            _bars(panel, results, names)
        legend.update({line.get_label(): line for line in panel.get_legend_handles_labels()[0]})
        lead = mean_lead(results)
        panel.set_title(f"{group}: lead {lead:.2f}x" if lead else group, loc="left")
        panel.spines[["top", "right"]].set_visible(False)
    if not run.sweep:
        panels[-1].set_xlabel("speed as a share of the floor's, % (longer is faster)")
    figure.suptitle(run.device)
    entries = list(legend.values())
    figure.legend(handles=entries, loc="outside lower center", ncols=len(legend), frameon=False)
    return figure


def save(run: Run, path: Path) -> None:
    draw(run).savefig(path, dpi=130)


def _times(results: list[CaseResult], name: str) -> list[float]:
    return [(r.us if name == OURS else r.peer_us.get(name)) or math.nan for r in results]


def _bars(panel: Axes, results: list[CaseResult], names: list[str]) -> None:
    """Shares of the floor, since the times in a group differ tenfold; each bar bears its time."""
    height = 0.84 / len(names)
    for index, name in enumerate(names):
        times = _times(results, name)
        bars = panel.barh(
            [row + (index - (len(names) - 1) / 2) * height for row in range(len(results))],
            [100 * result.floor_us / us for result, us in zip(results, times, strict=True)],
            height,
            color=_COLOURS.get(name),
            label=_NAMES.get(name, name),
        )
        panel.bar_label(bars, [f"{us:.1f} µs" for us in times], padding=2, fontsize=7)
    panel.axvline(100, color="black", linestyle="--", linewidth=1, label="floor")
    panel.set_yticks(range(len(results)), [result.case for result in results], fontsize=9)
    panel.set_xlim(0, max(panel.get_xlim()[1], 110))
    panel.set_ylim(len(results) - 0.5, -0.5)


def _lines(panel: Axes, results: list[CaseResult], names: list[str], axis: str) -> None:
    sizes = [getattr(result, axis) for result in results]
    for name in names:
        label = _NAMES.get(name, name)
        panel.loglog(sizes, _times(results, name), "o-", color=_COLOURS.get(name), label=label)
    panel.loglog(sizes, [result.floor_us for result in results], "k--", label="floor")
    panel.set_xticks(sizes, [f"{size:,}" for size in sizes])
    panel.set_xticks([], minor=True)
    panel.set_xlabel(axis)
    panel.set_ylabel("µs (lower is faster)")
    panel.grid(alpha=0.3)
