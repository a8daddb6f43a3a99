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

# The first release with cudaGetDriverEntryPointByVersion, which saves us a link to libcuda.
OLDEST_NVCC = (12, 5)

# Where `make` unpacks NVIDIA's compiler packages, apart from the CUDA libraries that torch uses.
PRIVATE_CUDA = Path(sys.prefix) / "cuda"


class Toolchain(NamedTuple):
    """A compiler driver that takes GCC's -c, -o, -I, -D, -MMD and -MF."""

    archs: tuple[str, ...]
    compiler: Path
    release: tuple[int, int]
    identity: str  # all that shapes its output besides flags and sources
    host_flags: tuple[str, ...]
    device_flags: tuple[str, ...]
    link_flags: tuple[str, ...]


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


def toolchain_for(archs: tuple[str, ...]) -> Toolchain:
    nvcc = find_nvcc()
    if nvcc is None:
        raise BuildError("nvcc was not found: put it on PATH, or set CUDA_HOME")
    version = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    match = re.search(r"release (\d+)\.(\d+)", version)
    if match is None:
        raise BuildError(f"`{nvcc} --version` names no release")
    release = (int(match[1]), int(match[2]))
    if release < OLDEST_NVCC:
        raise BuildError(
            f"{nvcc} is {match[0]}, and {OLDEST_NVCC[0]}.{OLDEST_NVCC[1]} or later is needed"
        )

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
    )
