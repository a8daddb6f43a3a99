"""Writes the table of what each AMD kernel uses, or with `--check` fails if it is out of date."""

import argparse
import difflib
import sys
from collections import defaultdict

import triton

from build_support import ROOT, BuildError, amdgpu
from build_support.extension import ExtensionBuild
from build_support.toolchain import toolchain_for

from ..triton_compiler import compiled
from .binary import demangled
from .kernel import LDS_BYTES

PAGE = ROOT / "docs" / "rocm-kernels.md"
RDNA = ("gfx1100", "gfx1201")
_RDNA_LDS_BYTES = 128 * 1024  # for the four SIMDs of two CUs
_INTRODUCTION = """\
# What the AMD kernels use

Written by `python -m tests.cdna.resources`, from the reports of {compilers}.

A cell holds the vector registers of a lane, the KiB of LDS of a workgroup, and the waves that fit a
SIMD. On CDNA a lane has 512 registers, and no kernel spills to memory.
"""
_HIP = """
## HIP

`attention_kernel` takes the storage, the query rows of a workgroup, and dense or sparse tokens.
`paged_kernel` takes the products' type, the bytes of a cached number, the two widths, and whether
values run along channels or tokens.
"""
_TRITON = """
## Triton

One usual variant of each: 16 query rows, over bfloat16 for dense and paged attention and `v32` for
sparse. On RDNA a lane has 256 registers, and a fourth figure is the bytes that it spills.
"""


def _cell(registers, lds_bytes, waves, spilled):
    return f"{registers}, {lds_bytes / 1024:.1f}, {waves}" + (f", {spilled}" if spilled else "")


def _hip_cells(arch):
    for report in ExtensionBuild(toolchain_for((arch,))).kernel_reports().values():
        for each in amdgpu.kernels(report):
            figures = each.vector_registers, each.lds_bytes, each.occupancy, each.scratch_bytes
            yield demangled(each.name), _cell(*figures)


def _triton_cells(arch):
    """The compiler's occupancy knows nothing of Triton's LDS, which is given at the launch."""
    for each in compiled(arch, "usual"):
        groups = LDS_BYTES.get(arch, _RDNA_LDS_BYTES) // max(each["shared"], 1)
        waves = min(each["occupancy"], groups * each["warps"] // 4)
        yield each["kernel"], _cell(each["registers"], each["shared"], waves, each["spilled"])


def _table(cells_of, archs):
    rows = defaultdict(dict)
    for arch in archs:
        for name, cell in cells_of(arch):
            rows[name][arch] = cell
    lines = [("Kernel", *archs), ["---"] * (1 + len(archs))]
    lines += [(f"`{name}`", *map(rows[name].get, archs)) for name in sorted(rows)]
    return "\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main():
    parser = argparse.ArgumentParser("python -m tests.cdna.resources", description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    clang = "{}.{}".format(*toolchain_for(("gfx942",)).release)
    compilers = f"clang {clang} and Triton {triton.__version__}"
    if check and compilers not in PAGE.read_text():
        return print(f"{PAGE.name} is not checked: it is not about {compilers}")
    text = _INTRODUCTION.format(compilers=compilers) + _HIP + _table(_hip_cells, [*LDS_BYTES])
    text += _TRITON + _table(_triton_cells, [*LDS_BYTES, *RDNA])
    if not check:
        PAGE.write_text(text)
    elif changes := [*difflib.unified_diff(PAGE.read_text().split("\n"), text.split("\n"), n=0)]:
        return "\n".join([*changes[2:], f"error: {PAGE.name} is stale: run `{parser.prog}`"])
    return None


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BuildError as error:
        sys.exit(f"error: {error}")
