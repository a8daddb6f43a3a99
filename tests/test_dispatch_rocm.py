"""ROCm's torch calls its GPUs "cuda" and gives them Hopper's capability. Dispatch is not misled."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from build_support import ROOT
from build_support.toolchain import find_clang
from flash_mla_rocm import backends, device, get_mla_metadata, use_backend
from flash_mla_rocm.backends import native
from flash_mla_rocm.backends.native import paged

from .cases import int32, make_case
from .paged_cases import make_paged
from .quantized_cases import make_quantized
from .sparse_cases import make_sparse

CPU = torch.device("cpu")
# What torch reports: the HIP version, `gcnArchName`, the capability and the processors.
GPUS = {
    "sm90": (None, "NVIDIA H100", 9, 0, 132),
    "gfx90a": ("7.0", "gfx90a:sramecc+:xnack-", 9, 0, 104),
    "gfx942": ("7.0", "gfx942:sramecc+:xnack-", 9, 4, 304),
    "gfx950": ("7.0", "gfx950:sramecc+:xnack-", 9, 5, 256),
    "gfx908": ("7.0", "gfx908:sramecc+:xnack-", 9, 0, 120),
    "gfx1100": ("7.0", "gfx1100", 11, 0, 48),
}


@pytest.fixture
def machine(monkeypatch):
    """Makes the CPU pass for a GPU of GPUS, with an extension that was built for `built`."""

    def pretend(arch, built):
        hip, name, major, minor, processors = GPUS[arch]
        properties = SimpleNamespace(
            name="a GPU",
            gcnArchName=name,
            major=major,
            minor=minor,
            multi_processor_count=processors,
        )
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        found = device.hardware.__wrapped__(torch.device("cuda", 0))
        for module in (native, paged, sys.modules[get_mla_metadata.__module__]):
            monkeypatch.setattr(module, "hardware", lambda _: found)
        monkeypatch.setattr(native, "_extension", SimpleNamespace(ARCH=built))
        native._why_not_on.cache_clear()
        return found

    yield pretend
    native._why_not_on.cache_clear()


@pytest.fixture
def refusal(monkeypatch):
    """Gives what the native backend says to the last struct of a call, which is not run."""

    def of(call):
        structs = []
        monkeypatch.setattr(backends, "run", structs.append)
        call()
        return native.why_not(structs[-1])

    return of


def dense():
    make_case(CPU, [70]).decode()


@pytest.mark.parametrize("arch", GPUS)
def test_the_architecture_and_processors_are_the_gpus_own(machine, arch):
    assert machine(arch, "") == ("a GPU", arch, GPUS[arch][-1])
    with use_backend("reference"):
        plan, _ = get_mla_metadata(int32([5], "cpu"), 128, 1)
    assert len(plan) == GPUS[arch][-1] // 2


@pytest.mark.parametrize("arch", device.CDNA)
def test_cdna_takes_the_kernels_that_were_built_for_it(machine, refusal, arch):
    machine(arch, "gfx90a;gfx942;gfx950")
    assert refusal(dense) is None


@pytest.mark.parametrize(
    ("arch", "built", "advice"),
    [
        ("gfx90a", "sm90a", "hipcc on PATH and run `FLASH_MLA_ROCM_ARCH=gfx90a "),
        ("gfx942", "gfx950", "hipcc on PATH and run `FLASH_MLA_ROCM_ARCH=gfx942 "),
        ("sm90", "gfx90a", "nvcc on PATH and run `FLASH_MLA_ROCM_ARCH=sm90a "),
    ],
)
def test_no_gpu_takes_the_kernels_of_another(machine, refusal, arch, built, advice):
    machine(arch, built)
    with pytest.warns(UserWarning, match=advice):
        assert f"kernels for {arch} were not built" in refusal(dense)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("arch", ["gfx908", "gfx1100"])
def test_other_amd_gpus_are_left_to_triton_in_silence(machine, refusal, arch):
    machine(arch, "sm90a;gfx90a")
    assert refusal(dense) == f"there are no native kernels for {arch}"


@pytest.mark.parametrize(
    "call",
    [
        lambda: make_quantized(CPU, ("e4m3fnuz", "e4m3fnuz"), [70]).decode(),
        lambda: make_sparse(CPU, "v32_fnuz").decode(kv_format="v32_fnuz"),
        lambda: make_sparse(CPU, "v4_fnuz").decode(kv_format="v4_fnuz"),
        lambda: make_paged(CPU, [70], widths=(128, 128), format="e4m3fnuz").run("batch"),
    ],
    ids=["dense", "v32", "v4", "paged"],
)
def test_only_cdna_has_native_kernels_for_fnuz(machine, refusal, call):
    machine("gfx90a", "gfx90a")
    assert refusal(call) is None
    machine("sm90", "sm90a")
    assert "fnuz format" in refusal(call)


@pytest.mark.compile
@pytest.mark.skipif(
    find_clang() is None or torch.version.hip is not None,
    reason="needs clang, and no real HIP runtime",
)
def test_the_extension_can_reach_a_runtime_that_torch_loaded_privately(tmp_path):
    source, library = tmp_path / "runtime.cpp", tmp_path / "a folder" / "libamdhip64.so.7"
    source.write_text('extern "C" int hipGetLastError() { return 41; }')
    library.parent.mkdir()
    subprocess.run([find_clang(), "-shared", "-fPIC", source, "-o", library], check=True)
    script = (
        "import ctypes, sys, torch\n"
        "ctypes.CDLL(sys.argv[1], ctypes.RTLD_LOCAL)\n"
        "assert not hasattr(ctypes.CDLL(None), 'hipGetLastError')\n"
        "torch.version.hip = '7.0'\n"
        "import flash_mla_rocm.backends.native\n"
        "assert ctypes.CDLL(None).hipGetLastError() == 41\n"
    )
    subprocess.run([sys.executable, "-c", script, library], cwd=ROOT, check=True)
