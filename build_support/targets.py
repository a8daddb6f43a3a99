"""Decides which architectures get native code."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from . import BuildError

CDNA = ("gfx90a", "gfx942", "gfx950")
SUPPORTED = ("sm90a", *CDNA)

_VARIABLE = "FLASH_MLA_ROCM_ARCH"
_TORCH_VARIABLES = ("TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH")
_HOPPER = ("sm90", "sm90a", "9.0", "9.0a", "hopper")


class Targets(NamedTuple):
    archs: tuple[str, ...]
    source: str  # where the choice came from, for messages
    named: bool  # by the user, so that failing to build them is an error


def select(environ: Mapping[str, str], gpus: Iterable[str]) -> Targets:
    """FLASH_MLA_ROCM_ARCH decides, else torch's own lists, else `gpus` ("sm90", "gfx942")."""
    found = sorted(set(gpus))
    if names := _split(environ.get(_VARIABLE, "")):
        if names == ["none"]:
            return Targets((), _VARIABLE, named=True)
        for name in names:
            _check_named(name)
        if len({_canonical(name) in CDNA for name in names}) > 1:
            raise BuildError(f"{_VARIABLE} mixes NVIDIA and AMD targets, and a build is for one")
        return Targets(_supported(names, found), _VARIABLE, named=True)

    # These describe every extension on the machine, so they may list targets that we lack.
    if variables := [name for name in _TORCH_VARIABLES if _split(environ.get(name, ""))]:
        names = [name for variable in variables for name in _split(environ[variable])]
        return Targets(_supported(names, found), " and ".join(variables), named=True)

    source = f"GPUs found: {', '.join(found) or 'none'}"
    return Targets(_supported(found, found), source, named=False)


def _split(text: str) -> list[str]:
    return re.findall(r"[^;,\s]+", text.lower())


def _canonical(name: str) -> str:
    name = name.removesuffix("+ptx").replace("_", "").partition(":")[0]
    return "sm90a" if name in _HOPPER else name


def _supported(names: Iterable[str], gpus: list[str]) -> tuple[str, ...]:
    """Of one vendor. Given both it is NVIDIA, unless the machine's GPUs are all AMD's."""
    wanted = {_canonical(name) for name in names}
    cdna = tuple(arch for arch in CDNA if arch in wanted)
    only_amd = gpus and all(name.startswith("gfx") for name in gpus)
    return ("sm90a",) if "sm90a" in wanted and not (cdna and only_amd) else cdna


def _check_named(name: str) -> None:
    if _canonical(name) in SUPPORTED:
        return
    if name.startswith("gfx"):
        raise BuildError(
            f"{_VARIABLE} names {name}, but there are HIP kernels only for {', '.join(CDNA)}. "
            f"Other AMD GPUs use the Triton backend, which needs no build: set {_VARIABLE}=none."
        )
    raise BuildError(f"{_VARIABLE} must be {', '.join(SUPPORTED)}, or none alone; got {name!r}")
