"""The build for AMD targets, by the real compiler. The build's objects are reused."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest

from build_support import ROOT, amdgpu
from build_support.extension import ExtensionBuild
from build_support.targets import CDNA
from build_support.toolchain import find_clang, toolchain_for
from flash_mla_rocm import device

pytestmark = [pytest.mark.compile, pytest.mark.skipif(find_clang() is None, reason="needs clang")]

FAULTY_KERNELS = r"""
#include "common/cdna/language.cuh"
#include "common/cdna/runtime.h"
#define KERNEL extern "C" __global__

KERNEL void clean(float* x) { x[0] = 1; }

KERNEL void stack(float* x, int* index) {
  volatile float local[64];
  for (int i = 0; i < 64; ++i) local[index[i]] = x[i];
  x[0] = local[index[64]];
}

// Blocks of 1,024 threads leave 128 registers to each.
KERNEL __launch_bounds__(1024) void spill(volatile float* x) {
  float live[200];
  _Pragma("unroll") for (int i = 0; i < 200; ++i) live[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 200; ++i) x[i] = live[199 - i];
}
"""

# Redeclaring a C function with other types is an error. Only an enumeration cannot be said twice.
SAME_DECLARATIONS = r"""
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
static_assert(hipSuccess == 0 && sizeof(hipError_t) == sizeof(unsigned));
static_assert(sizeof(dim3) == 3 * sizeof(uint32_t));
"""


def test_the_build_and_the_library_know_the_same_targets():
    assert CDNA == device.CDNA


@pytest.mark.parametrize("arch", CDNA)
def test_no_kernel_spills_or_uses_the_stack(arch):
    reports = ExtensionBuild(toolchain_for((arch,))).kernel_reports()
    assert all(map(amdgpu.kernels, reports.values())), "a source has no kernel"
    faults = [f"{path}: {fault}" for path, text in reports.items() for fault in amdgpu.faults(text)]
    assert not faults, "\n".join(faults)


def test_each_fault_is_found_in_this_compilers_own_words(tmp_path):
    shutil.copytree(ROOT / "csrc/common/cdna", tmp_path / "csrc/common/cdna")
    (tmp_path / "csrc" / "faulty.hip").write_text(FAULTY_KERNELS)
    (report,) = ExtensionBuild(toolchain_for(("gfx942",)), tmp_path).kernel_reports().values()
    kernels = {kernel.name: kernel for kernel in amdgpu.kernels(report)}
    assert kernels.keys() == {"clean", "stack", "spill"}
    assert kernels["stack"].scratch_bytes >= 256 and kernels["spill"].spills > 0
    assert {fault.partition(":")[0] for fault in amdgpu.faults(report)} == {"stack", "spill"}


def test_the_runtime_is_declared_as_in_rocms_own_header(tmp_path):
    triton = importlib.util.find_spec("triton")
    headers = Path(triton.origin).parent / "backends/amd/include" if triton else tmp_path
    if not (headers / "hip" / "hip_runtime_api.h").exists():
        pytest.skip("needs the HIP headers that come with Triton")
    ours = (ROOT / "csrc/common/cdna/runtime.h").read_text().splitlines()
    source = tmp_path / "both.cpp"
    source.write_text(SAME_DECLARATIONS + "\n".join(x for x in ours if not x.startswith("enum")))
    done = subprocess.run(
        [find_clang(), "-std=c++20", "-fsyntax-only", f"-I{headers}", source],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
