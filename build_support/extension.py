"""Compiles csrc/ into the extension module, in parallel, and only as far as it has changed.

Beside each object lie the compiler's report (.log) and what it was made from (.json). Inputs are
compared by content, so a checkout can be copied or moved without a rebuild.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from . import ROOT, BuildError
from .toolchain import Toolchain

FILE_NAME = f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"


class Unit(NamedTuple):
    """One run of the compiler. Paths are relative to the project's root."""

    source: Path
    output: Path
    flags: tuple[str, ...]


class ExtensionBuild:
    def __init__(self, toolchain: Toolchain, root: Path = ROOT) -> None:
        self.toolchain = toolchain
        self.root = root
        self.folder = Path("build", "native", "-".join(toolchain.archs))

    def build(self, destination: Path) -> None:
        """Brings the module at `destination` up to date. A failure leaves it as it was."""
        units = [*self._kernel_units(), self._bindings_unit()]
        with self._lock():
            self._compile_stale(units)
            module = self._link(units)
            if destination.exists() and _digest(destination) == _digest(module):
                return
            # A rename, since a running process may have the old file mapped.
            destination.parent.mkdir(parents=True, exist_ok=True)
            partial = destination.with_suffix(".partial")
            shutil.copy(module, partial)
            partial.replace(destination)

    def kernel_reports(self) -> dict[Path, str]:
        """What the compiler said about each kernel source. Compiles those that are stale."""
        units = self._kernel_units()
        with self._lock():
            self._compile_stale(units)
            return {unit.source: self._beside(unit.output, ".log").read_text() for unit in units}

    def _kernel_units(self) -> list[Unit]:
        flags = (*self.toolchain.device_flags, "-Icsrc")
        found = (self.root.glob(f"csrc/{pattern}") for pattern in self.toolchain.sources)
        sources = sorted(path.relative_to(self.root) for paths in found for path in paths)
        return [Unit(source, self.folder / source.with_suffix(".o"), flags) for source in sources]

    def _bindings_unit(self) -> Unit:
        import pybind11

        headers = Path(sysconfig.get_path("include"))
        if not (headers / "Python.h").exists():
            raise BuildError(f"Python.h is not in {headers}: install Python's development package")
        flags = (
            *self.toolchain.host_flags,
            "-Icsrc",
            f"-I{headers}",
            f"-I{pybind11.get_include()}",
            f'-DFLASH_MLA_ROCM_ARCH="{";".join(self.toolchain.archs)}"',
            # Unused by the code: an upgrade in place must change the flags.
            f"-DBUILT_WITH_PYBIND11={pybind11.__version__}",
        )
        # The only object that depends on the version of Python.
        return Unit(Path("csrc", "bindings.cpp"), self.folder / f"{FILE_NAME}.o", flags)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        (self.root / self.folder).mkdir(parents=True, exist_ok=True)
        with open(self.root / self.folder / "lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _compile_stale(self, units: list[Unit]) -> None:
        # Taken before compiling, so that a file edited meanwhile counts as changed next time.
        digests = self._digests([path for path in self.root.glob("csrc/**/*") if path.is_file()])
        stale = [unit for unit in units if not self._is_current(unit.output, unit.flags, digests)]
        pool = ThreadPoolExecutor(_job_count())
        try:
            jobs = {pool.submit(self._compile, unit, digests): unit for unit in stale}
            for done, job in enumerate(as_completed(jobs), 1):
                print(f"[{done}/{len(jobs)}] {jobs[job].source}: {job.result():.0f} s", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)

    def _compile(self, unit: Unit, digests: dict[str, str]) -> float:
        """Returns the seconds that it took."""
        start = time.monotonic()
        depfile = Path(f"{unit.output}.d")
        self._run(unit.output, [*unit.flags, "-MMD", "-MF", str(depfile), "-c", str(unit.source)])
        # A make rule: names apart by white space, a space within a name escaped.
        words = re.findall(r"(?:\\ |[^\s\\])+", (self.root / depfile).read_text())
        names = {
            os.path.relpath(self.root / word.replace("\\ ", " "), self.root) for word in words
        } | {str(unit.source)}
        self._record(unit.output, unit.flags, {n: digests[n] for n in names if n in digests})
        return time.monotonic() - start

    def _link(self, units: list[Unit]) -> Path:
        module = self.folder / FILE_NAME
        digests = self._digests([self.root / unit.output for unit in units])
        flags = (*self.toolchain.link_flags, *digests)
        if not self._is_current(module, flags, digests):
            self._run(module, list(flags))
            self._record(module, flags, digests)
        return self.root / module

    def _run(self, output: Path, arguments: list[str]) -> None:
        (self.root / output).parent.mkdir(parents=True, exist_ok=True)
        self._beside(output, ".json").unlink(missing_ok=True)
        command = [str(self.toolchain.compiler), *arguments, "-o", str(output)]
        result = subprocess.run(
            command, cwd=self.root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        if result.returncode:
            raise BuildError(f"`{' '.join(command)}` failed:\n{result.stdout}")
        self._beside(output, ".log").write_text(result.stdout)

    def _record(self, output: Path, flags: tuple[str, ...], inputs: dict[str, str]) -> None:
        record = {"command": [self.toolchain.identity, *flags], "inputs": inputs}
        self._beside(output, ".json").write_text(json.dumps(record, indent=1))

    def _is_current(self, output: Path, flags: tuple[str, ...], digests: dict[str, str]) -> bool:
        try:
            record = json.loads(self._beside(output, ".json").read_text())
        except (FileNotFoundError, json.JSONDecodeError):
            return False
        return (
            (self.root / output).exists()
            and record["command"] == [self.toolchain.identity, *flags]
            and record["inputs"].items() <= digests.items()
        )

    def _beside(self, output: Path, suffix: str) -> Path:
        return self.root / f"{output}{suffix}"

    def _digests(self, paths: list[Path]) -> dict[str, str]:
        return {str(path.relative_to(self.root)): _digest(path) for path in paths}


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _job_count() -> int:
    limit = os.environ.get("MAX_JOBS")
    if not limit:
        return len(os.sched_getaffinity(0))
    if not limit.isdecimal() or int(limit) < 1:
        raise BuildError(f"MAX_JOBS must be a positive integer, got {limit!r}")
    return int(limit)
