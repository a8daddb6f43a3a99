"""A short cut for eager dense decode, whose time on the host can exceed its time on the GPU.

An engine makes the same call for every layer, with other tensors. The checks and the choice of
kernel depend only on a call's signature (shapes, strides, types and options), so a signature that
has passed once needs only its results allocated and its pointers filled in.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from . import backends
from .params import MlaDecodeParams

_MOST_SIGNATURES = 1024
_OPTION_TYPES = {(int, float, bool), (int, type(None), bool)}

_prepared: dict[Hashable, backends.Repeat] = {}

# q, q_pe, k_cache, block_table, cache_seqlens, the plan, num_splits and out, as they were passed.
Tensors = tuple[Any, ...]


def signature(
    tensors: Tensors, encoding: Hashable, head_dim_v: Any, scale: Any, causal: Any
) -> Hashable | None:
    """All that the checks would look at except addresses; None for an unusual call."""
    if (type(head_dim_v), type(scale), type(causal)) not in _OPTION_TYPES or backends.overridden():
        return None
    key = [encoding, head_dim_v, scale, causal]
    for tensor in tensors:
        if tensor is None:
            key.append(None)
        elif type(tensor) is Tensor and not tensor.requires_grad:
            key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device())
        else:
            return None
    return tuple(key)


def repeat(key: Hashable, tensors: Tensors) -> tuple[Tensor, Tensor] | None:
    """Runs the call and returns `(out, lse)`, or returns None if it must go the long way."""
    prepared = _prepared.get(key)
    return prepared(*tensors) if prepared else None


def remember(key: Hashable, tensors: Tensors, params: MlaDecodeParams) -> None:
    """Keeps a call that has run, unless one of its tensors had to be converted."""
    _, _, _, table, lengths, plan, _, _ = tensors
    as_passed = params.block_table is table and params.lengths is lengths and params.plan is plan
    if as_passed and (prepared := backends.prepare(params)):
        if len(_prepared) >= _MOST_SIGNATURES:
            _prepared.clear()
        _prepared[key] = prepared
