"""Which architectures get native code, and which compiler builds them."""

import pytest

from build_support import BuildError, gpus, native, toolchain
from build_support.targets import Targets, select

HOPPER = ("sm90a",)
BOTH_LISTS = {"PYTORCH_ROCM_ARCH": "gfx942", "TORCH_CUDA_ARCH_LIST": "9.0"}


@pytest.mark.parametrize(
    ("environ", "found", "archs", "named"),
    [
        ({}, [], (), False),
        ({}, ["sm90", "sm90"], HOPPER, False),
        ({}, ["sm80", "sm90"], HOPPER, False),
        ({}, ["sm100"], (), False),
        ({}, ["gfx90a", "gfx942"], ("gfx90a", "gfx942"), False),
        ({}, ["gfx1100", "gfx950"], ("gfx950",), False),
        ({}, ["gfx1100"], (), False),
        ({"FLASH_MLA_ROCM_ARCH": "gfx950;gfx942:xnack-"}, ["sm90"], ("gfx942", "gfx950"), True),
        ({"FLASH_MLA_ROCM_ARCH": ""}, ["sm90"], HOPPER, False),
        ({"FLASH_MLA_ROCM_ARCH": "sm90a"}, [], HOPPER, True),
        ({"FLASH_MLA_ROCM_ARCH": " SM_90a; sm90;"}, ["gfx942"], HOPPER, True),
        ({"FLASH_MLA_ROCM_ARCH": "none", "TORCH_CUDA_ARCH_LIST": "9.0"}, ["sm90"], (), True),
        ({"FLASH_MLA_ROCM_ARCH": "sm90a", "TORCH_CUDA_ARCH_LIST": "8.0"}, [], HOPPER, True),
        ({"TORCH_CUDA_ARCH_LIST": "8.0 8.6 9.0+PTX"}, [], HOPPER, True),
        ({"TORCH_CUDA_ARCH_LIST": "9.0a;10.0a"}, [], HOPPER, True),
        ({"TORCH_CUDA_ARCH_LIST": "Hopper"}, [], HOPPER, True),
        ({"TORCH_CUDA_ARCH_LIST": "8.0;12.0"}, ["sm90"], (), True),
        ({"TORCH_CUDA_ARCH_LIST": " "}, ["sm90"], HOPPER, False),
        ({"PYTORCH_ROCM_ARCH": "gfx908;gfx90a;gfx942:xnack-"}, [], ("gfx90a", "gfx942"), True),
        (BOTH_LISTS, [], HOPPER, True),
        (BOTH_LISTS, ["gfx942"], ("gfx942",), True),
    ],
)
def test_selection(environ, found, archs, named):
    targets = select(environ, found)
    assert (targets.archs, targets.named) == (archs, named)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("gfx1100", "names gfx1100, but there are HIP kernels only for gfx90a, gfx942, gfx950"),
        ("sm90a;gfx950", "mixes NVIDIA and AMD targets"),
        ("sm80", "must be sm90a.*got 'sm80'"),
        ("none;sm90a", "none alone"),
    ],
)
def test_a_named_target_without_kernels_is_an_error(value, message):
    with pytest.raises(BuildError, match=f"FLASH_MLA_ROCM_ARCH .*{message}"):
        select({"FLASH_MLA_ROCM_ARCH": value}, ["sm90"])


def test_amd_gpus_are_read_from_the_topology(tmp_path):
    for node, version in enumerate([0, 90010, 90402, 110000]):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(
            f"simd_count 4\ngfx_target_version {version}\n"
        )
    assert gpus.amd_gpus(tmp_path) == ["gfx90a", "gfx942", "gfx1100"]
    assert gpus.amd_gpus(tmp_path / "absent") == []


@pytest.mark.gpu
def test_the_drivers_report_the_gpu_that_torch_sees():
    import torch

    from flash_mla_rocm.device import hardware

    assert hardware(torch.device("cuda", 0)).arch in gpus.all_gpus()
    assert torch.version.hip or gpus.cuda_driver_major() >= int(torch.version.cuda.split(".")[0])


def fake_toolkit(home, release):
    says = f"Cuda compilation tools, release {release}, V{release}.0"
    return fake_program(home / "bin" / "nvcc", says).resolve()


def test_cuda_home_comes_before_the_path(tmp_path):
    home, on_path = fake_toolkit(tmp_path / "a", "13.0"), fake_toolkit(tmp_path / "b", "13.0")
    environ = {"PATH": str(on_path.parent)}
    assert toolchain.find_nvcc(environ) == on_path
    assert toolchain.find_nvcc(environ | {"CUDA_HOME": str(tmp_path / "a")}) == home


def fake_program(path, says=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{says}'\n")
    path.chmod(0o755)
    return path


def test_rocms_clang_comes_before_any_other(tmp_path, monkeypatch):
    tmp_path = tmp_path.resolve()
    monkeypatch.setattr(toolchain, "DEFAULT_ROCM", tmp_path / "default")
    environ = {"PATH": str(tmp_path / "links"), "ROCM_PATH": str(tmp_path / "named")}
    assert toolchain.find_clang(environ) is None
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "hipcc").symlink_to(fake_program(tmp_path / "rocm-7/bin/hipcc"))
    for better in (
        "links/clang++",
        "links/clang++-9",
        "links/clang++-22",
        "default/llvm/bin/clang++",
        "rocm-7/lib/llvm/bin/amdclang++",
        "named/bin/amdclang++",
    ):
        made = fake_program(tmp_path / better)
        assert toolchain.find_clang(environ) == made


def test_an_amd_target_needs_a_recent_clang(tmp_path, monkeypatch, capsys):
    def build(named):
        native.build(Targets(("gfx942",), "test", named), tmp_path / "module.so", tmp_path)

    fake_program(tmp_path / "clang++", "AMD clang version 17.0.0 (roc-6.0.0)")
    monkeypatch.setenv("HIP_CLANG_PATH", str(tmp_path))
    build(named=False)
    assert "is clang version 17.0, and 18.0 or later is needed" in capsys.readouterr().err
    monkeypatch.setattr(toolchain, "find_clang", lambda: None)
    with pytest.raises(BuildError, match=r"gfx942 was not built: no hipcc, amdclang\+\+ or clang"):
        build(named=True)


def test_a_named_target_needs_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "find_nvcc", lambda: None)
    with pytest.raises(BuildError, match="sm90a was not built: nvcc was not found"):
        native.build(Targets(HOPPER, "test", named=True), tmp_path / "module.so", tmp_path)


@pytest.mark.parametrize(
    ("release", "reason"),
    [("12.1", "12.5 or later is needed"), ("13.0", "the driver only runs CUDA 12")],
)
def test_a_detected_target_with_an_unfit_compiler_is_a_warning(
    release, reason, tmp_path, monkeypatch, capsys
):
    fake_toolkit(tmp_path, release)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(gpus, "cuda_driver_major", lambda: 12)
    native.build(Targets(HOPPER, "test", named=False), tmp_path / "module.so", tmp_path)
    assert reason in capsys.readouterr().err
    assert not (tmp_path / "module.so").exists()
