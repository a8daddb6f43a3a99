"""Reads the report of `ptxas -v` for the faults that make a kernel slow without breaking it."""

import re

_ENTRY = re.compile(r"Compiling entry function '(\S+)'")
_PROPERTIES = re.compile(
    r"Function properties for (\S+)\s+"
    r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
)
_MEASURES = ("stack frame", "spill stores", "spill loads")
_LOSS = re.compile(r"instructions are serialized|setmaxnreg\W* ignored")


def kernels(report: str) -> list[str]:
    """The mangled names of the kernels that were compiled."""
    return _ENTRY.findall(report)


def faults(report: str) -> list[str]:
    """One line for each spill, stack frame, serialised wgmma and ignored setmaxnreg."""
    found = [line.strip() for line in report.splitlines() if _LOSS.search(line)]
    described = set()
    for name, *sizes in _PROPERTIES.findall(report):
        described.add(name)
        used = [f"{n} bytes {what}" for n, what in zip(sizes, _MEASURES, strict=True) if int(n)]
        if used:
            found.append(f"{name}: {', '.join(used)}")
    # A change in the report's wording must not pass for a clean report.
    unread = [name for name in kernels(report) if name not in described]
    return found + [f"{name}: the report gives no stack or spill sizes" for name in unread]
