"""The compiler's report on the sm90a kernels is clean. The build's objects are reused."""

import subprocess
import sys

import pytest

from build_support import ptxas
from build_support.extension import FILE_NAME, ExtensionBuild
from build_support.toolchain import find_nvcc, toolchain_for

REPORT = """\
ptxas info    : 0 bytes gmem
ptxas info    : Compiling entry function '_Z4goodPf' for 'sm_90a'
ptxas info    : Function properties for _Z4goodPf
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 10 registers, used 0 barriers
ptxas info    : Compiling entry function '_Z5otherPf' for 'sm_90a'
ptxas info    : Function properties for _Z5otherPf
    {} bytes stack frame, {} bytes spill stores, {} bytes spill loads
ptxas info    : Used 168 registers, used 1 barriers
"""

FAULTY_KERNELS = r"""
extern "C" __global__ void stack(float* x, int* index) {
  float local[64];
  for (int i = 0; i < 64; ++i) local[index[i]] = x[i];
  x[0] = local[index[64]];
}

extern "C" __global__ void __launch_bounds__(1024, 2) spill(volatile float* x) {
  float live[64];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) live[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = live[63 - i];
}

// Without launch bounds, the number of registers at entry is unknown.
extern "C" __global__ void registers(float* x) {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  x[0] = 1;
}

// Reads an accumulator while its product is in flight.
extern "C" __global__ void serial(volatile float* x, unsigned long long tile) {
  float d[4] = {x[0], x[1], x[2], x[3]};
  asm volatile("wgmma.fence.sync.aligned;");
  _Pragma("unroll") for (int i = 0; i < 2; ++i) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16"
                 " {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(tile));
    d[0] *= x[4];
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  x[0] = d[0] + d[1] + d[2] + d[3];
}
"""


@pytest.fixture
def toolchain():
    if find_nvcc() is None:
        pytest.skip("needs nvcc")
    return toolchain_for(("sm90a",))


@pytest.mark.compile
def test_no_kernel_spills_uses_the_stack_or_is_serialised(toolchain):
    reports = ExtensionBuild(toolchain).kernel_reports()
    assert any(map(ptxas.kernels, reports.values())), "no kernel was compiled"
    faults = [f"{path}: {fault}" for path, text in reports.items() for fault in ptxas.faults(text)]
    assert not faults, "\n".join(faults)


@pytest.mark.compile
def test_the_module_imports_without_torch_or_a_driver(toolchain, tmp_path):
    ExtensionBuild(toolchain).build(tmp_path / FILE_NAME)
    script = "import _native; print(open('/proc/self/maps').read())"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert FILE_NAME in loaded
    assert not [name for name in ("libtorch", "libcuda.", "libcudart") if name in loaded]


@pytest.mark.compile
def test_each_fault_is_found_in_this_compilers_own_words(toolchain, tmp_path):
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc" / "faulty.cu").write_text(FAULTY_KERNELS)
    (report,) = ExtensionBuild(toolchain, tmp_path).kernel_reports().values()
    faults = ptxas.faults(report)
    for words in (
        ("stack:", "stack frame"),
        ("spill:", "spill stores"),
        ("setmaxnreg", "ignored"),
        ("wgmma", "serialized", "'serial'"),
    ):
        assert any(all(word in fault for word in words) for fault in faults), (words, report)


def test_a_clean_report_has_kernels_and_no_faults():
    report = REPORT.format(0, 0, 0)
    assert ptxas.kernels(report) == ["_Z4goodPf", "_Z5otherPf"]
    assert ptxas.faults(report) == []


@pytest.mark.parametrize(
    ("sizes", "fault"),
    [
        ((40, 0, 0), "40 bytes stack frame"),
        ((0, 100, 8), "100 bytes spill stores, 8 bytes spill loads"),
        (("some", 0, 0), "the report gives no stack or spill sizes"),
    ],
)
def test_a_fault_names_its_kernel(sizes, fault):
    assert ptxas.faults(REPORT.format(*sizes)) == [f"_Z5otherPf: {fault}"]


@pytest.mark.parametrize(
    "loss",
    [
        "wgmma.mma_async instructions are serialized due to insufficient register resources",
        "'setmaxnreg' ignored to maintain minimum register requirements.",
    ],
)
def test_a_performance_loss_is_a_fault(loss):
    line = f"ptxas info    : Potential Performance Loss: {loss}"
    assert ptxas.faults(f"{line}\n{REPORT.format(0, 0, 0)}") == [line]
