"""Runs the native extension, as built for an AMD target, on the emulator with CPU tensors."""

import ctypes
import importlib.util
import subprocess
import sys
import tempfile
from functools import cache, wraps
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import torch

from . import binary, gpu
from .kernel import Kernel
from .memory import Fault
from .toolchain import built_extension, compiler

# Tensors claim a device that is not the current one, and a stream that is not the default.
DEVICE, STREAM = 1, 0x5EA
_SOURCE = Path(__file__).with_suffix(".cpp")


class Launch(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("shared_bytes", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("device", ctypes.c_int),
    ]


class Runtime:
    """A kernel may touch the tensors that its arguments point into, if they are still alive."""

    def __init__(self, library, arch):
        self.objects = binary.code_objects(library, arch)
        self.storages = WeakValueDictionary()
        self.error = None
        self.callback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.POINTER(Launch))(self._execute)
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/runtime.so"
            # Under ROCm's name, so that an extension which was linked to ROCm takes it too.
            options = "-std=c++20", "-shared", "-fPIC", "-Wl,-soname,libamdhip64.so.7"
            subprocess.run([compiler(arch), "-xc++", *options, _SOURCE, "-o", path], check=True)
            self.stand_in = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        hook = ctypes.c_void_p.in_dll(self.stand_in, "execute")
        hook.value = ctypes.cast(self.callback, ctypes.c_void_p).value

    def note_address(self, tensor):
        storage = tensor.untyped_storage()
        self.storages[storage.data_ptr()] = storage
        return torch._C.TensorBase.data_ptr(tensor)

    def _reachable(self, arguments):
        wide = [np.frombuffer(each, np.uint64, len(each) // 8) for each in arguments]
        words = np.concatenate(wide)
        return [
            gpu.bytes_of(storage)
            for start, storage in list(self.storages.items())
            if ((start <= words) & (words <= start + storage.nbytes())).any()
        ]

    def _execute(self, pointer):
        try:
            self._launch(pointer.contents)
        except BaseException as error:  # it cannot pass through C++: see `raising`
            self.error = error
        return self.error is None

    def _launch(self, launch):
        if (launch.device, launch.stream) != (DEVICE, STREAM):
            raise Fault("the launch is not on the tensors' device, in its current stream")
        if 0 in (*launch.grid, *launch.block):
            raise Fault("HIP refuses an empty launch")
        threads, *others = launch.block
        if threads % 64 or others != [1, 1]:
            raise NotImplementedError(f"the emulator lacks: workgroups of {list(launch.block)}")
        symbol = launch.name.decode()
        kernel = _kernel(self.objects[symbol], symbol)
        sizes = enumerate(kernel.argument_sizes)
        arguments = [ctypes.string_at(launch.arguments[index], size) for index, size in sizes]
        memory = self._reachable(arguments)
        kernel.launch(tuple(launch.grid), threads // 64, launch.shared_bytes, arguments, memory)

    def raising(self, function):
        """The extension reports a failed launch; this raises what made it fail instead."""

        @wraps(function)
        def call(*arguments):
            try:
                result = function(*arguments)
            except RuntimeError as reported:
                error, self.error = self.error, None
                raise error or reported from None
            assert self.error is None, f"the extension ignored a failed launch: {self.error}"
            return self.raising(result) if callable(result) else result

        return call


@cache
def _kernel(code_object, symbol):
    return Kernel(code_object.assembly(symbol), binary.demangled(symbol))


def install(arch):
    """For the rest of the process. Builds the extension, as far as its sources have changed."""
    library = built_extension(arch)
    runtime = Runtime(library, arch)
    spec = importlib.util.spec_from_file_location("flash_mla_rocm._native", library)
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    for name, value in list(vars(extension).items()):
        if callable(value):
            setattr(extension, name, runtime.raising(value))
    sys.modules[spec.name] = extension
    importlib.reload(importlib.import_module("flash_mla_rocm.backends.native"))

    torch.Tensor.data_ptr = lambda tensor: runtime.note_address(tensor)
    torch.Tensor.get_device = lambda tensor: DEVICE
    torch._C._cuda_getCurrentRawStream = {DEVICE: STREAM}.get
