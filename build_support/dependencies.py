"""Installs what the checkout and the extras named as arguments need into the running Python.

pip is never asked for a torch or a Triton that is there: it could not tell that ROCm's builds
stand for them, and might put others in their place. With nothing missing, no network is needed.
"""

import importlib.metadata
import importlib.util
import re
import subprocess
import sys
from collections.abc import Collection, Sequence
from typing import Any

from . import ROOT, BuildError, gpus, native
from .toolchain import PRIVATE_CUDA, find_nvcc

# For a machine without torch: the release that CI tests. It warns on import without numpy.
DEFAULT_TORCH = ("torch==2.13.0", "numpy")

_NVCC_MAJOR = 13
_NVCC_PACKAGES = (
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
)


def requirements(
    project: dict[str, Any], extras: Sequence[str], keep: Collection[str]
) -> list[str]:
    """Those of pyproject.toml's `project` table and its `extras`, less the names in `keep`."""
    wanted = list(project["dependencies"])
    for extra in extras:
        wanted += project["optional-dependencies"][extra]
    return [line for line in wanted if _name(line) not in keep]


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def _has(module: str) -> bool:
    importlib.invalidate_caches()
    return importlib.util.find_spec(module) is not None


def _pip_install(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.run([*command, *arguments]).returncode:
        raise BuildError(f"pip could not install {' '.join(arguments)}")


def _read_pyproject() -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        if not _has("tomli"):
            _pip_install("tomli")
        import tomli as tomllib
    return tomllib.loads((ROOT / "pyproject.toml").read_text())


def _provide_torch(requirement: str) -> None:
    if _has("torch"):
        version = importlib.metadata.version("torch")
        if _release(version) < _release(requirement):
            raise BuildError(f"{requirement} is needed, and {version} is installed: upgrade it")
        return
    if gpus.amd_gpus():
        print("warning: the default torch cannot use an AMD GPU: install ROCm's first to use it")
    print(f"Installing {DEFAULT_TORCH[0]}, which can take some minutes", flush=True)
    _pip_install(*DEFAULT_TORCH)


def _release(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)[:2]]


def provide_nvcc(named: bool) -> None:
    # What it builds for a GPU found here has to run on this machine's driver.
    if find_nvcc() is None and (named or (gpus.cuda_driver_major() or 0) >= _NVCC_MAJOR):
        print(f"Installing nvcc {_NVCC_MAJOR} into {PRIVATE_CUDA}", flush=True)
        _pip_install("--no-deps", "--upgrade", "--target", str(PRIVATE_CUDA), *_NVCC_PACKAGES)


def install(extras: Sequence[str]) -> None:
    targets = native.wanted()
    pyproject = _read_pyproject()
    project = pyproject["project"]
    _provide_torch(next(line for line in project["dependencies"] if _name(line) == "torch"))

    wanted = requirements(project, extras, keep=[m for m in ("torch", "triton") if _has(m)])
    if targets.archs:
        wanted += [line for line in pyproject["build-system"]["requires"] if "pybind11" in line]
    if "sm90a" in targets.archs:
        provide_nvcc(targets.named)
    print(f"Making sure of {', '.join(dict.fromkeys(map(_name, wanted)))}", flush=True)
    _pip_install(*wanted)


if __name__ == "__main__":
    try:
        install(sys.argv[1:])
    except BuildError as error:
        sys.exit(f"error: {error}")
