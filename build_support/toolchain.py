"""Finds the compiler for a set of architectures, and knows its flags."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from . import BuildError
from .targets import CDNA

# The first release with cudaGetDriverEntryPointByVersion, which saves us a link to libcuda.
OLDEST_NVCC = (12, 5)
OLDEST_CLANG = (18, 0)  # that of ROCm 6.2

# Where `make` unpacks NVIDIA's compiler packages, apart from the CUDA libraries that torch uses.
PRIVATE_CUDA = Path(sys.prefix) / "cuda"
DEFAULT_ROCM = Path("/opt/rocm")


class Toolchain(NamedTuple):
    """A compiler driver that takes GCC's -c, -o, -I, -D, -MMD and -MF."""

    archs: tuple[str, ...]
    compiler: Path
    release: tuple[int, int]
    identity: str  # all that shapes its output besides flags and sources
    host_flags: tuple[str, ...]
    device_flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    sources: tuple[str, ...]  # patterns for the kernels' files, within csrc/


def find_nvcc(environ: Mapping[str, str] = os.environ) -> Path | None:
    homes = [environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if environ.get(name)]
    folders = [
        *(f"{home}/bin" for home in homes),
        environ.get("PATH", ""),
        "/usr/local/cuda/bin",
        *map(str, PRIVATE_CUDA.glob("nvidia/*/bin")),
    ]
    found = shutil.which("nvcc", path=os.pathsep.join(filter(None, folders)))
    return Path(found).resolve() if found else None


def find_clang(environ: Mapping[str, str] = os.environ) -> Path | None:
    """ROCm's own compiler, which is what hipcc runs, or else the newest clang on PATH."""
    path = environ.get("PATH", "")
    homes = [environ[name] for name in ("ROCM_PATH", "ROCM_HOME", "HIP_PATH") if environ.get(name)]
    drivers = (shutil.which(name, path=path) for name in ("amdclang++", "hipcc"))
    homes += [str(Path(driver).resolve().parent.parent) for driver in drivers if driver]
    places = [environ.get("HIP_CLANG_PATH", "")]
    for home in (*homes, str(DEFAULT_ROCM)):
        places += [f"{home}/llvm/bin", f"{home}/lib/llvm/bin", f"{home}/bin"]

    numbered = (
        file for folder in path.split(os.pathsep) for file in Path(folder).glob("clang++-*")
    )
    releases = {int(n) for file in numbered if (n := file.name.partition("-")[2]).isdecimal()}
    candidates = [
        *((name, place) for place in places if place for name in ("amdclang++", "clang++")),
        *((f"clang++-{release}", path) for release in sorted(releases, reverse=True)),
        ("clang++", path),
    ]
    # Not resolved: the name of the link makes it a C++ driver.
    found = filter(None, (shutil.which(name, path=place) for name, place in candidates))
    return next(map(Path, found), None)


def toolchain_for(archs: tuple[str, ...]) -> Toolchain:
    return _clang_toolchain(archs) if archs[0] in CDNA else _nvcc_toolchain(archs)


def _version(compiler: Path, label: str, oldest: tuple[int, int]) -> tuple[str, tuple[int, int]]:
    """What a compiler says of itself, and the release that follows `label` there."""
    version = subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout
    match = re.search(rf"{label} (\d+)\.(\d+)", version)
    if match is None:
        raise BuildError(f"`{compiler} --version` names no release")
    release = (int(match[1]), int(match[2]))
    if release < oldest:
        raise BuildError(
            f"{compiler} is {match[0]}, and {oldest[0]}.{oldest[1]} or later is needed"
        )
    return version, release


def _clang_toolchain(archs: tuple[str, ...]) -> Toolchain:
    clang = find_clang()
    if clang is None:
        raise BuildError(
            "no hipcc, amdclang++ or clang++ was found: put one on PATH, or set ROCM_PATH"
        )
    version, release = _version(clang, "clang version", OLDEST_CLANG)
    host = ("-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden")
    device = (
        *("-x", "hip", "-nogpuinc", "-nogpulib", "-mcode-object-version=5"),
        *(f"--offload-arch={arch}" for arch in archs),
        *("-Rpass-analysis=kernel-resource-usage", "-fno-caret-diagnostics"),
    )
    return Toolchain(
        archs,
        clang,
        release,
        identity=version,
        host_flags=host,
        device_flags=(*host, *device),
        link_flags=("-shared",),  # without a HIP runtime: it must be the one that torch has loaded
        sources=("common/*.cu", "**/*.hip"),
    )


def _nvcc_toolchain(archs: tuple[str, ...]) -> Toolchain:
    nvcc = find_nvcc()
    if nvcc is None:
        raise BuildError("nvcc was not found: put it on PATH, or set CUDA_HOME")
    version, release = _version(nvcc, "release", OLDEST_NVCC)
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NVCC_"))
    host = ("-std=c++20", "-O3", "-Xcompiler", "-fPIC,-fvisibility=hidden")
    gencode = tuple(f"-gencode=arch=compute_{arch[2:]},code=sm_{arch[2:]}" for arch in archs)
    # nvcc looks in lib64, but NVIDIA's Python packages have lib.
    libraries = f"-L{nvcc.parent.parent / 'lib'}"
    return Toolchain(
        archs,
        nvcc,
        release,
        identity=f"{version}{settings}",
        host_flags=host,
        device_flags=(*host, "--expt-relaxed-constexpr", *gencode, "-Xptxas", "-v"),
        link_flags=("-shared", "--cudart=static", *gencode, libraries),
        sources=("**/*.cu",),
    )
