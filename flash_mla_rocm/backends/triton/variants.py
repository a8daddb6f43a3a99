"""A user's score and mask functions as jit functions, and their extras as kernel arguments."""

import ast
import hashlib
import inspect
import linecache
import textwrap
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...variant import Extra, Variant
from . import variant_ops

_OPERATORS = {ast.FloorDiv: "floor_divide", ast.Mod: "remainder"}
_BIAS = tl.constexpr(2**61)


class _PythonDivision(ast.NodeTransformer):
    def __init__(self, ops: str) -> None:
        self.ops = ops

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        name = _OPERATORS.get(type(node.op))
        return (
            ast.Call(ast.Name(f"{self.ops}.{name}"), [node.left, node.right], []) if name else node
        )

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        value = self.visit(ast.BinOp(node.target, node.op, node.value))
        return ast.copy_location(ast.Assign([node.target], value), node)


@lru_cache(maxsize=256)
def _jitted(code: CodeType) -> Any:
    """A variant's function uses no outer names, so its code is all of it.

    Its parameter `ops` becomes a global, and its annotations go: Triton would evaluate them.
    """
    function = cast(ast.FunctionDef, ast.parse(textwrap.dedent(inspect.getsource(code))).body[0])
    ops, *parameters = code.co_varnames[: code.co_argcount]
    body = "\n".join(ast.unparse(_PythonDivision(ops).visit(line)) for line in function.body)
    rest = f"({', '.join(parameters)}):\n{textwrap.indent(body, '    ')}\n"
    name = f"{code.co_name}_{hashlib.sha256(rest.encode()).hexdigest()[:12]}"
    source, filename = f"def {name}{rest}", f"<variant {name}>"
    # Triton reads a function's source through linecache.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, ops: variant_ops}
    exec(compile(source, filename, "exec"), scope)
    return triton.jit(scope[name])


def functions(variant: Variant | None) -> tuple[Any, Any]:
    """The score function and the mask function; either may be None."""
    score, mask = (variant.score, variant.mask) if variant else (None, None)
    return score and _jitted(score.__code__), mask and _jitted(mask.__code__)


def why_not(variant: Variant) -> str | None:
    try:
        functions(variant)
    except OSError:
        return "a variant is compiled from its source, but its functions are not in a source file"
    return None


def _disguised(number: int) -> int:
    """Odd and 64-bit: Triton specialises on whether an integer in a tuple is 1, round or small."""
    return 2 * (number + _BIAS.value) + 1


@triton.jit
def _revealed(disguised: tl.tensor) -> tl.tensor:
    return (disguised >> 1) - _BIAS


def pack_extras(extras: Sequence[Extra]) -> tuple[Any, ...]:
    """A flat tuple that is never empty: their number, then each with its size."""
    packed: list[Any] = [tl.constexpr(len(extras))]
    for extra in extras:
        if isinstance(extra, Tensor):
            data = extra.view(torch.uint8) if extra.dtype == torch.bool else extra
            packed += data, _disguised(extra.numel())
        else:
            packed += _disguised(extra) if isinstance(extra, int) else extra, 0
    return tuple(packed)


@triton.jit
def _unpacked(extra: "Any", size: tl.tensor) -> "Any":
    if not isinstance(extra, tl.tensor):  # only the interpreter leaves a float as it is
        return tl.cast(extra, tl.float32)
    elif extra.dtype.is_ptr():
        return extra, _revealed(size)
    elif extra.dtype.is_floating():
        return extra
    else:
        return _revealed(extra).to(tl.int32)


@triton.jit
def unpack_extras(packed: "Any") -> "Any":
    extras = ()  # type: tuple[Any, ...]
    for index in tl.static_range(packed[0]):
        extras += (_unpacked(packed[2 * index + 1], packed[2 * index + 2]),)
    return extras
