"""Makes Triton compile for an AMD target, and launch on the emulator with CPU tensors."""

import struct
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import triton

from flash_mla_rocm.backends import triton as backend

from ..triton_compiler import AbsentGpu
from . import gpu
from .kernel import LDS_BYTES, Kernel

_CODES = {"i1": "?", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f"}


def _leaves(kinds, values):
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _leaves(kind, value)
        elif kind != "constexpr":
            yield kind, value


def _packed(kind, value):
    if kind.startswith("*"):
        return struct.pack("Q", value.data_ptr())
    return struct.pack(_CODES[kind], value)


class Launcher:
    def __init__(self, source, metadata):
        self.kinds, self.metadata = tuple(source.signature.values()), metadata

    @cached_property
    def kernel(self):
        cache, name = triton.runtime.cache.get_cache_manager(self.metadata.hash), self.metadata.name
        return Kernel(Path(cache.get_file(f"{name}.amdgcn")).read_text(), name)

    def __call__(self, x, y, z, stream, function, packed, described, enter, leave, *values):
        leaves = list(_leaves(self.kinds, values))
        # Triton adds two pointers to scratch memory, which these kernels do not use.
        arguments = [_packed(*leaf) for leaf in leaves] + [bytes(8)] * 2
        tensors = [value for kind, value in leaves if kind.startswith("*")]
        arrays = [gpu.bytes_of(tensor.untyped_storage()) for tensor in tensors]
        waves, lds_bytes = self.metadata.num_warps, self.metadata.shared
        self.kernel.launch((x, y, z), waves, lds_bytes, arguments, arrays)


class EmulatedGpu(AbsentGpu):
    launcher_cls = Launcher

    @property
    def utils(self):
        return self

    def get_device_properties(self, device):
        return {"max_shared_mem": LDS_BYTES[self.target.arch]}

    def load_binary(self, name, binary, shared, device):
        """A module, a function, registers, spills, and the most threads in a workgroup."""
        return name, name, 0, 0, 1024


def install(arch):
    """For the rest of the process, since Triton's lowering keeps state from its first target."""
    assert not triton.knobs.runtime.interpret, "TRITON_INTERPRET must not be set"
    triton.runtime.driver.set_active(EmulatedGpu(arch))
    # The backend takes CPU tensors only under the interpreter, so it alone is told that.
    backend.os = SimpleNamespace(environ={"TRITON_INTERPRET": "1"})
