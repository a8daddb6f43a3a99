"""The HIP compiler of the build, and the LLVM tools that read what it makes."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

from build_support import ROOT, BuildError
from build_support.extension import FILE_NAME, ExtensionBuild
from build_support.toolchain import toolchain_for


@cache
def compiler(arch="gfx942"):
    """Raises a BuildError if there is none."""
    return toolchain_for((arch,)).compiler


@cache
def llvm_tool(name):
    """The compiler's own, since an older one does not know the newer targets."""
    path = subprocess.check_output([compiler(), f"-print-prog-name={name}"], text=True).strip()
    if not shutil.which(path):
        raise BuildError(f"{name} was not found beside {compiler()}: install LLVM's tools")
    return Path(path)


def why_no_tools():
    """The first release that knows gfx950 is 20."""
    try:
        if toolchain_for(("gfx950",)).release < (20,):
            return f"{compiler()} is too old for gfx950"
        for name in ("llvm-objdump", "llvm-readelf", "llvm-cxxfilt"):
            llvm_tool(name)
    except BuildError as error:
        return str(error)
    return None


def built_extension(arch):
    """The path of the extension for one target. The checkout's own module stays as it is."""
    path = ROOT / "build" / "emulated" / arch / FILE_NAME
    ExtensionBuild(toolchain_for((arch,))).build(path)
    return path
