"""Turns the code objects in a linked library back into assembly text, a kernel at a time."""

import re
import struct
import subprocess
import tempfile
from functools import cached_property
from pathlib import Path

from .toolchain import llvm_tool

BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
_LINE = re.compile(r"^\t(\S.*?) *// ([0-9A-F]+):", re.MULTILINE)
_BRANCH = re.compile(r"(s_c?branch\w*) (\d+)")


def _bundled(library, start, arch):
    """After its magic, a bundle lists an offset, a size and a target's name for each entry."""
    place = start + len(BUNDLE_MAGIC) + 8
    for _ in range(struct.unpack_from("Q", library, place - 8)[0]):
        offset, size, length = struct.unpack_from("3Q", library, place)
        place += 24 + length
        if re.search(rf"-{arch}(:|$)", library[place - length : place].decode()):
            yield library[start + offset : start + offset + size]


def code_objects(path, arch):
    """The code object of each kernel in a library, by the kernel's symbol."""
    library = Path(path).read_bytes()
    starts = [match.start() for match in re.finditer(BUNDLE_MAGIC, library)]
    objects = [CodeObject(image) for start in starts for image in _bundled(library, start, arch)]
    return {symbol: each for each in objects for symbol in each.metadata}


def demangled(symbol):
    """Such as `combine_kernel<float>`: without namespaces, parameters and the type returned."""
    name = subprocess.check_output([llvm_tool("llvm-cxxfilt"), "-p", symbol], text=True)
    return re.sub(r"(\w+|\(anonymous namespace\))::", "", name.strip())


def _labelled(listing):
    """A branch counts words from the next instruction. Each instruction gets a label."""
    for text, address in _LINE.findall(listing):
        yield f".L{int(address, 16)}:"
        if branch := _BRANCH.fullmatch(text):
            words = (int(branch[2]) + 2**15) % 2**16 - 2**15
            text = f"{branch[1]} .L{int(address, 16) + 4 + 4 * words}"
        yield text


class CodeObject:
    def __init__(self, image):
        self.image = image

    def _read(self, tool, *options):
        with tempfile.NamedTemporaryFile() as file:
            file.write(self.image)
            file.flush()
            return subprocess.check_output([llvm_tool(tool), *options, file.name], text=True)

    @cached_property
    def metadata(self):
        """The compiler's note on each kernel, by its symbol."""
        kernels, _, rest = self._read("llvm-readelf", "--notes").partition("amdhsa.target:")
        return {
            re.search(r"\.symbol: +(\S+)\.kd", note)[1]: note + rest
            for note in re.split(r"\n  - ", kernels)[1:]
        }

    def assembly(self, symbol):
        """As a compiler would write it: instructions, the kernel's descriptor, and its note."""
        listing = self._read("llvm-objdump", "-D", f"--disassemble-symbols={symbol},{symbol}.kd")
        descriptor = re.search(r"\.amdhsa_kernel.*\.end_amdhsa_kernel", listing, re.DOTALL)[0]
        return "\n".join([*_labelled(listing), descriptor, self.metadata[symbol]])
