"""Builds the native code that this machine calls for. As a script, it builds into the checkout."""

import os
import sys
from pathlib import Path

from . import ROOT, BuildError, gpus
from .extension import FILE_NAME, ExtensionBuild
from .targets import CDNA, Targets, select
from .toolchain import toolchain_for


def wanted() -> Targets:
    return select(os.environ, gpus.all_gpus())


def build(targets: Targets, destination: Path, root: Path = ROOT) -> None:
    """Targets that were only detected may fail: the library then runs on Triton."""
    if not targets.archs:
        print(f"No native code to build ({targets.source})")
        return
    archs = ", ".join(targets.archs)
    print(f"Native code for {archs} ({targets.source})", flush=True)
    try:
        toolchain = toolchain_for(targets.archs)
        driver = None if targets.named or targets.archs[0] in CDNA else gpus.cuda_driver_major()
        if driver is not None and driver < toolchain.release[0]:
            raise BuildError(
                f"{toolchain.compiler} is from CUDA {toolchain.release[0]}, but the driver only "
                f"runs CUDA {driver}: set CUDA_HOME to a matching toolkit"
            )
        ExtensionBuild(toolchain, root).build(destination)
    except BuildError as error:
        message = f"the native code for {archs} was not built: {error}"
        if targets.named:
            advice = "FLASH_MLA_ROCM_ARCH=none does without native code."
            raise BuildError(f"{message}\n{advice}") from None
        destination.unlink(missing_ok=True)  # it was made from other sources
        print(f"warning: {message}\nThe slower Triton backend will run.", file=sys.stderr)


if __name__ == "__main__":
    try:
        build(wanted(), ROOT / "flash_mla_rocm" / FILE_NAME)
    except BuildError as error:
        sys.exit(f"error: {error}")
