"""The HIP and Triton kernels, as compiled for CDNA, give the oracle's results on the emulator.

These are one case of each family; `make test-rocm` runs them all.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from .cdna.toolchain import why_no_tools
from .triton_compiler import is_pinned

pytestmark = pytest.mark.compile
needs_triton = pytest.mark.skipif(not is_pinned(), reason="needs Triton 3.6")
each_arch = pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])

# Each case, and the kernels that it must execute.
UNSPLIT, PAGED = {"schedule_kernel", "attention_kernel"}, {"paged_kernel", "combine_kernel"}
NATIVE = {
    "dense-bf16": UNSPLIT | {"combine_kernel"},
    "dense-e4m3fn": UNSPLIT | {"combine_kernel"},
    "ragged-e4m3fnuz": {"attention_kernel", "combine_kernel"},
    "sparse-v32": UNSPLIT | {"combine_kernel"},
    "prefill-bf16": {"attention_kernel"},
    "paged-decode": PAGED,
    "paged-aiter": PAGED,
    "count-dense-bf16-16": UNSPLIT,
    "count-dense-e4m3fn-32": UNSPLIT,
    "count-sparse-v4-64": UNSPLIT,
    "count-batch-bf16-128-64": PAGED,
    "count-asm-e4m3fnuz-128-16": PAGED,
    "fault-barriers": UNSPLIT,
    "fault-bounds": {"schedule_kernel"},
}
TRITON = {
    "dense-bf16": {"schedule_kernel", "mla_decode_kernel", "combine_kernel"},
    "prefill-bf16": {"sparse_kernel"},
    "paged-decode": {"paged_kernel", "combine_kernel"},
    "round-trip-v4": {"write_cache_kernel", "read_cache_kernel"},
    "write-pages-bf16": {"write_pages_kernel"},
    "topk-to-slots": {"topk_to_slots_kernel"},
    "merge": {"merge_kernel"},
    "fault-barriers": {"schedule_kernel", "mla_decode_kernel"},
    "fault-bounds": {"schedule_kernel"},
    "fault-budget": {"schedule_kernel", "mla_decode_kernel"},
}


def emulate(*arguments, **settings):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run(
        [sys.executable, "-m", "tests.cdna", *arguments],
        cwd=Path(__file__).parents[1],
        env=environment | settings,
        capture_output=True,
        text=True,
    )


def assert_cases_pass(arch, backend, cases):
    process = emulate(arch, "--backend", backend, *cases)
    assert process.returncode == 0, process.stdout + process.stderr[-4000:]
    passed = re.findall(rf"^{arch} {backend} (\S+) +ok +\d+ s +(.*)", process.stdout, re.MULTILINE)
    assert {case: set(kernels.split()) for case, kernels in passed} == cases


@each_arch
def test_each_family_of_hip_kernels(arch):
    if reason := why_no_tools():
        pytest.skip(reason)
    assert_cases_pass(arch, "native", NATIVE)


@each_arch
@needs_triton
def test_every_triton_kernel(arch):
    assert_cases_pass(arch, "triton", TRITON)


@needs_triton
def test_the_listed_tests_of_faults_exist_and_one_runs():
    process = emulate("gfx942", "--suite", "-k", "test_padding_requests_are_written_as_empty")
    assert process.returncode == 0, process.stdout + process.stderr[-4000:]
    assert "1 passed" in process.stdout


def test_a_compiler_that_does_not_work_is_an_error(tmp_path):
    (tmp_path / "clang++").touch(0o755)
    (tmp_path / "clang++").write_text("#!/bin/sh\nexit 1\n")
    process = emulate("gfx942", "--backend", "native", HIP_CLANG_PATH=str(tmp_path))
    assert process.returncode == 1
    assert re.search(r"^error: .*clang\+\+", process.stderr, re.MULTILINE)
