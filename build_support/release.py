"""Installs the library as its users do, each time into a new environment outside the checkout.

Arguments choose among the steps `no-compiler`, `native`, `torch-2.8` and `torch-2.14`.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from . import ROOT, BuildError, dependencies, gpus, native
from .toolchain import toolchain_for

_BUILD_SECONDS = 8 * 60  # for one architecture, on two cores or more
_BUSY_CORES = 1.5  # at least, on average: a build that ran one compiler at a time would have 1
_SETTINGS = ("FLASH_MLA_ROCM_", "PYTHONPATH", "TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH")
_ENVIRON = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
_PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check", "--no-cache-dir")
_INSTALLED = """
import pathlib, sys, flash_mla_rocm
from flash_mla_rocm.backends.native import built_for
package = pathlib.Path(flash_mla_rocm.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the new installation"
assert (package / "py.typed").exists(), "py.typed is missing"
assert built_for() == tuple(sys.argv[1:]), f"the native code is for {built_for()}"
"""


def _run(*command: str | Path, cwd: Path, environ: Mapping[str, str] = _ENVIRON) -> None:
    if subprocess.run(command, cwd=cwd, env=environ).returncode:
        raise BuildError(f"this failed: {' '.join(map(str, command))}")


def _make_sdist(folder: Path) -> Path:
    # Not from the checkout, where `build` is a folder.
    arguments = "--sdist", "--quiet", "--outdir", folder, ROOT
    _run(sys.executable, "-m", "build", *arguments, cwd=folder)
    return next(folder.glob("*.tar.gz"))


def _routes(sdist: Path) -> list[str]:
    """pip takes the last commit of a repository, and the sdist holds the working tree."""
    head = "git", "rev-parse", "HEAD"
    has_git = (ROOT / ".git").exists() and shutil.which("git")
    if has_git and not subprocess.run(head, cwd=ROOT, capture_output=True).returncode:
        return ["wheel", str(sdist), f"git+{ROOT.as_uri()}"]
    print("Leaving out the install from git: this is no repository", flush=True)
    return ["wheel", str(sdist)]


def _make_environment(folder: Path, with_torch: bool) -> None:
    venv.create(folder / "env", symlinks=True, with_pip=True)
    if with_torch:
        # As plain lines, which pip hides from a build, unlike those of environment.py.
        lines = [f"{path}\n" for path in sys.path if path.endswith("-packages")]
        (packages,) = folder.glob("env/lib/*/site-packages")
        (packages / "torch.pth").write_text("".join(lines))


def _install(folder: Path, route: str, sdist: Path, environ: Mapping[str, str]) -> None:
    python = folder / "env/bin/python"
    if route == "wheel":
        _run(python, *_PIP, "wheel", "--no-deps", sdist, cwd=folder, environ=environ)
        route = str(next(folder.glob("*.whl")))
    _run(python, *_PIP, "install", route, cwd=folder, environ=environ)


def _try_out(folder: Path, archs: tuple[str, ...]) -> None:
    python = folder / "env/bin/python"
    _run(python, "-c", _INSTALLED, *archs, cwd=folder)
    _run(python, "-m", "flash_mla_rocm", "demo", cwd=folder)


@contextmanager
def _new_folder(title: str) -> Iterator[Path]:
    print(f"\n== {title}", flush=True)
    with tempfile.TemporaryDirectory(prefix="flash_mla_rocm-") as name:
        yield Path(name)


def _without_compilers(folder: Path) -> dict[str, str]:
    """Settings under which the only programs are those that pip itself needs."""
    tools = folder / "tools"
    tools.mkdir()
    for path in filter(None, map(shutil.which, ("git", "sh", "uname"))):
        (tools / Path(path).name).symlink_to(path)
    # For a GPU that is found, the build would look in /usr/local/cuda and /opt/rocm too.
    hidden = {"FLASH_MLA_ROCM_ARCH": "none"} if gpus.all_gpus() else {}
    return _ENVIRON | {"PATH": str(tools), "CC": "no-cc", "CXX": "no-c++"} | hidden


def _no_compiler(sdist: Path) -> None:
    for route in _routes(sdist):
        with _new_folder(f"{route}, with no compiler") as folder:
            _make_environment(folder, with_torch=True)
            _install(folder, route, sdist, _without_compilers(folder))
            _try_out(folder, ())


@contextmanager
def _timed_build() -> Iterator[None]:
    def processor_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    began, spent = time.monotonic(), processor_seconds()
    yield
    seconds = time.monotonic() - began
    busy, cores = (processor_seconds() - spent) / seconds, len(os.sched_getaffinity(0))
    print(f"Built and installed in {seconds:.0f} s, on {busy:.1f} of {cores} cores", flush=True)
    if cores > 1 and (seconds > _BUILD_SECONDS or busy < _BUSY_CORES):
        raise BuildError(f"a build may take {_BUILD_SECONDS} s, and must keep the cores busy")


def _native(sdist: Path) -> None:
    (arch, *_) = native.wanted().archs or ("sm90a",)
    environ = _ENVIRON | {"FLASH_MLA_ROCM_ARCH": arch}
    if arch == "sm90a":  # the new environments would not find an nvcc that lies in this one
        dependencies.provide_nvcc(named=True)
        environ["CUDA_HOME"] = str(toolchain_for((arch,)).compiler.parents[1])
    for route in _routes(sdist):
        with _new_folder(f"{route}, for {arch}") as folder:
            _make_environment(folder, with_torch=True)
            with _timed_build():
                _install(folder, route, sdist, environ)
            _try_out(folder, (arch,))


def _other_torch(release: str, sdist: Path) -> None:
    """This environment sees no other, so the demo also shows that no dependency is undeclared."""
    with _new_folder(f"torch {release}, with the Triton that it brings") as folder:
        _make_environment(folder, with_torch=False)
        python = folder / "env/bin/python"
        _run(python, "-m", "pip", "install", "--quiet", f"torch=={release}.*", cwd=folder)
        on_the_cpu = _ENVIRON | {"FLASH_MLA_ROCM_ARCH": "none", "CUDA_VISIBLE_DEVICES": ""}
        _install(folder, str(sdist), sdist, on_the_cpu)
        _try_out(folder, ())
        _run(python, "-m", "build_support.dependencies", "test", cwd=ROOT, environ=on_the_cpu)
        del on_the_cpu["FLASH_MLA_ROCM_ARCH"]
        _run(python, "-m", "build_support.run_tests", cwd=ROOT, environ=on_the_cpu)


STEPS: dict[str, Callable[[Path], None]] = {
    "no-compiler": _no_compiler,
    "native": _native,
    "torch-2.8": partial(_other_torch, "2.8"),
    "torch-2.14": partial(_other_torch, "2.14"),
}


def main(steps: list[str]) -> None:
    if unknown := [step for step in steps if step not in STEPS]:
        raise BuildError(f"a step must be one of {', '.join(STEPS)}, got {unknown[0]!r}")
    with _new_folder("the source distribution") as folder:
        sdist = _make_sdist(folder)
        for step in steps:
            STEPS[step](sdist)
    print(f"\nPassed: {', '.join(steps)}")


if __name__ == "__main__":
    try:
        main(sys.argv[1:] or list(STEPS))
    except BuildError as error:
        sys.exit(f"error: {error}")
