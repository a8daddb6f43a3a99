"""Runs the tests on all cores, then the `timing` tests alone. Arguments are passed to pytest."""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

_NONE_SELECTED = 5  # an exit status of pytest

# Every worker holds a context and its tensors on the one GPU.
_PARALLEL = ("-m", "not timing", "--numprocesses=auto", "--maxprocesses=16", "--dist=worksteal")
_ALONE = ("-m", "timing")


def main(arguments: list[str]) -> int:
    counts: Counter[str] = Counter()
    broken = False
    for options, environ in ((_PARALLEL, {"OMP_NUM_THREADS": "1"}), (_ALONE, {})):
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "report.xml")
            command = [sys.executable, "-m", "pytest", *options, f"--junitxml={report}", *arguments]
            status = subprocess.run(command, env=environ | dict(os.environ)).returncode
            broken |= status not in (0, _NONE_SELECTED)
            if report.exists():
                counts.update(map(_outcome, ElementTree.parse(report).iter("testcase")))
    print(
        f"total: {counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped"
    )
    return int(broken or not counts)


def _outcome(case: ElementTree.Element) -> str:
    tags = {child.tag for child in case}
    if tags & {"failure", "error"}:
        return "failed"
    return "skipped" if "skipped" in tags else "passed"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
