"""The Triton kernels, as compiled for CDNA, give the oracle's results on the emulator.

These are a few of the calls; `make test-rocm` runs them all.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="needs Triton")
pytestmark = pytest.mark.compile

DENSE = {"schedule_kernel", "mla_decode_kernel", "combine_kernel"}
# Each call, and the kernels that it must execute.
EVERYWHERE = {
    "dense-bf16": DENSE,
    "prefill-bf16": {"sparse_kernel"},
    "paged-decode": {"paged_kernel", "combine_kernel"},
    "round-trip-v4": {"write_cache_kernel", "read_cache_kernel"},
    "write-pages-bf16": {"write_pages_kernel"},
    "topk-to-slots": {"topk_to_slots_kernel"},
    "merge": {"merge_kernel"},
    "fault-barriers": {"schedule_kernel", "mla_decode_kernel"},
    "fault-bounds": {"schedule_kernel"},
}


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])
def test_every_kernel_on_the_emulator(arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run(
        [sys.executable, "-m", "tests.cdna", arch, *EVERYWHERE],
        cwd=Path(__file__).parents[1],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr[-4000:]
    passed = re.findall(rf"^{arch} triton (\S+) +ok +\d+ s +(.*)", process.stdout, re.MULTILINE)
    assert {call: set(kernels.split()) for call, kernels in passed} == EVERYWHERE
