"""A short cut for eager dense decode, whose time on the host can exceed its time on the GPU.

An engine makes the same call for every layer, with other tensors. The checks and the choice of
kernel depend only on a call's signature (shapes, strides, types and options), so a signature that
has passed once needs only its results allocated and its pointers filled in.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from . import backends
from .params import MlaDecodeParams

_MOST_KEYS = 1024
_MOST_ALIKE = 8  # signatures under one key, which are tried in turn
_OPTION_TYPES = {(int, float, bool), (int, type(None), bool)}
# Compares the types, devices, shapes and strides of tensors in a fifth of Python's time.
_GUARDS = getattr(torch._C._dynamo.guards, "TensorGuards", None)

_prepared: dict[Hashable, list[tuple[Callable[..., bool], backends.Repeat]]] = {}

# q, q_pe, k_cache, block_table, cache_seqlens, the plan, num_splits and out, as they were passed.
Tensors = tuple[Any, ...]
Options = tuple[Hashable, Any, Any, Any]  # the encoding, head_dim_v, softmax_scale and causal


def _signature(tensors: Tensors, options: Options) -> tuple[Hashable, Tensors] | None:
    """A key, and the tensors that are left to compare; None for an unusual call."""
    _, d_v, scale, causal = options
    q, q_pe, cache, table, lengths, plan, num_splits, out = tensors
    usual = type(q) is Tensor and (type(d_v), type(scale), type(causal)) in _OPTION_TYPES
    if not usual or backends.overridden():
        return None
    given: Tensors = q, cache, table, lengths, plan
    for optional in (q_pe, num_splits, out):
        if optional is not None:
            given += (optional,)
    return (options, q.numel(), q_pe is None, num_splits is None, out is None), given


def repeat(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor] | None:
    """Runs the call and returns `(out, lse)`, or returns None if it must go the long way."""
    if signature := _signature(tensors, options):
        key, given = signature
        for alike, prepared in _prepared.get(key, ()):
            if alike(*given):
                return prepared(*tensors)
    return None


def remember(tensors: Tensors, options: Options, params: MlaDecodeParams) -> None:
    """Keeps a call that has run, unless one of its tensors had to be converted."""
    _, _, _, table, lengths, plan, _, _ = tensors
    as_passed = params.block_table is table and params.lengths is lengths and params.plan is plan
    if not (as_passed and _GUARDS and (signature := _signature(tensors, options))):
        return
    key, given = signature
    plain = all(type(tensor) is Tensor and not tensor.requires_grad for tensor in given)
    if plain and (prepared := backends.prepare(params)):
        if len(_prepared) >= _MOST_KEYS:
            _prepared.clear()
        guards = _GUARDS(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        _prepared[key] = [(guards.check, prepared), *_prepared.get(key, ())][:_MOST_ALIKE]
