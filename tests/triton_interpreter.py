"""Makes Triton's interpreter fit to run our kernels on the CPU.

The repairs reach into private names, and are known to fit Triton 3.4, 3.6 and 3.8.
"""

import functools
import importlib.util
import os
import sys
import warnings
from types import SimpleNamespace

import torch


@functools.cache
def install():
    """Call before anything imports Triton. Does nothing where Triton is not installed."""
    if importlib.util.find_spec("triton") is None:
        return
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("Triton was imported before its interpreter was switched on")
    os.environ["TRITON_INTERPRET"] = "1"

    from triton.runtime import interpreter

    _compute_narrow_floats_with_torch(interpreter)
    _patch_language_once(interpreter)
    _describe_each_type_once(interpreter)
    _silence_float_warnings(interpreter)
    # The check's result is only read in debug mode, but it triples the cost of integer operations.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )


def _compute_narrow_floats_with_torch(interpreter):
    """NumPy has no bfloat16 or FP8: the interpreter computes on their bits, and rounds wrongly."""
    import numpy as np
    import triton.language as tl

    dtypes = {
        "fp32": torch.float32,
        "fp16": torch.float16,
        "bf16": torch.bfloat16,
        "fp8e4nv": torch.float8_e4m3fn,
        "fp8e5": torch.float8_e5m2,
    }
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle

    def convert(data, source, target, rounding=None):
        bits = torch.from_numpy(np.array(data, order="C").reshape(-1).view(np.uint8))
        values = bits.view(dtypes[source.name]).float().to(dtypes[target.name])
        stored = values.view(torch.uint8).numpy().view(interpreter._get_np_dtype(target))
        return stored.reshape(data.shape)

    def widen(operand):
        return convert(operand.data, operand.dtype.scalar, tl.float32)

    def dot(self, left, right, addend, *precision):
        return handle(widen(left) @ widen(right) + addend.data, addend.dtype.scalar)

    plain_binary_op = builder.binary_op

    def binary_op(self, left, right, op):
        if not left.dtype.scalar.is_bf16():
            return plain_binary_op(self, left, right, op)
        result = op(widen(left), widen(right))
        if result.dtype == np.bool_:
            return handle(result, tl.int1)
        return handle(convert(result, tl.float32, tl.bfloat16), tl.bfloat16)

    interpreter._convert_float = convert
    builder.create_dot = dot
    builder.binary_op = binary_op


def _patch_language_once(interpreter):
    """The interpreter rewires triton.language anew at each call of a jit function, in milliseconds.

    This process compiles nothing, so the rewiring can be done once and left in place.
    """
    import triton.language as tl

    patch_language = interpreter._patch_lang

    @functools.cache
    def patch():
        # It rewires the modules that it finds among a function's globals.
        patch_language(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        # Scalars are arrays of one element, which NumPy 2.4 refuses to pass to int().
        tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = lambda function: patch()


def _describe_each_type_once(interpreter):
    """Every operation builds the type and shape of its result anew, in a quarter of its time."""
    import triton.language as tl

    block_init, tensor_init = tl.block_type.__init__, tl.tensor.__init__
    blocks, tensors, numpy_types = {}, {}, {}
    numpy_type = interpreter._get_np_dtype

    def new_block(self, element_ty, shape):
        key = element_ty.name, *map(int, shape)
        if key not in blocks:
            block_init(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def new_tensor(self, handle, type):
        if type.name not in tensors:
            tensor_init(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def known_numpy_type(dtype):
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = numpy_type(dtype)
        return numpy_types[dtype.name]

    tl.block_type.__init__, tl.tensor.__init__ = new_block, new_tensor
    interpreter._get_np_dtype = known_numpy_type


def _silence_float_warnings(interpreter):
    """A GPU makes NaN and infinity quietly, and kernels rely on that in lanes that they discard."""
    launch = interpreter.GridExecutor.__call__

    def quiet_launch(self, *args, **kwargs):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            return launch(self, *args, **kwargs)

    interpreter.GridExecutor.__call__ = quiet_launch
