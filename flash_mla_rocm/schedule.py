"""Plans: how the tiles of a batch are shared out over the processors of a GPU.

A plan is a hint. Kernels check their row of it against the lengths, and work the row out
themselves where it is wrong.
"""

from dataclasses import dataclass
from typing import Any, overload

import torch
from torch import Tensor

from . import backends, checks
from .device import hardware
from .params import PLAN_COLUMNS, ScheduleParams, Sharing, sharing

_INT32 = (torch.int32,)


@dataclass
class FlashMLASchedMeta:
    """Holds a plan. An empty one is filled by the first decode call that gets it."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


@overload
def get_mla_metadata() -> tuple[FlashMLASchedMeta, None]: ...


@overload
def get_mla_metadata(
    cache_seqlens: Tensor,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int | None = None,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    *,
    num_heads_per_head_k: int | None = None,
) -> tuple[Tensor, Tensor]: ...


def get_mla_metadata(
    cache_seqlens: Tensor | None = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int | None = None,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    *,
    num_heads_per_head_k: int | None = None,
) -> tuple[FlashMLASchedMeta, None] | tuple[Tensor, Tensor]:
    """Plans a decode step on the device of `cache_seqlens`, without synchronising.

    Args:
        cache_seqlens: `[b]`, the tokens in each request's cache.
        num_q_tokens_per_head_k: `s_q * h_q // h_kv`; also accepted as `num_heads_per_head_k`.
        num_heads_k: `h_kv`.
        num_heads_q: `h_q`.
        is_fp8_kvcache: whether the cache is FP8. Every cache type is shared out alike.
        topk: the width of `indices`, for sparse decode.

    Returns:
        `(tile_scheduler_metadata, num_splits)`, int32 `[parts, 8]` and `[b + 1]`. With no
        arguments, `(FlashMLASchedMeta(), None)`, which is planned on first use.
    """
    rows = num_q_tokens_per_head_k
    if num_heads_per_head_k is not None:
        if rows is not None:
            raise TypeError("num_heads_per_head_k and num_q_tokens_per_head_k are one argument")
        rows = num_heads_per_head_k
    if cache_seqlens is None and rows is None and num_heads_k is None:
        return FlashMLASchedMeta(), None

    lengths = checks.indices("cache_seqlens", cache_seqlens, ("b",), None).contiguous()
    rows = checks.positive_int("num_q_tokens_per_head_k", rows)
    cache_heads = checks.positive_int("num_heads_k", num_heads_k)
    if num_heads_q is not None:
        checks.positive_int("num_heads_q", num_heads_q)
    checks.flag("is_fp8_kvcache", is_fp8_kvcache)
    if topk is not None:
        raise NotImplementedError("topk: sparse decode is not supported")
    return _make_plan(lengths, sharing(rows, cache_heads, hardware(lengths.device).processors))


def _make_plan(lengths: Tensor, cut: Sharing) -> tuple[Tensor, Tensor]:
    plan = lengths.new_empty((cut.parts, PLAN_COLUMNS))
    num_splits = lengths.new_empty(lengths.shape[0] + 1)
    backends.run(ScheduleParams(lengths, cut, plan, num_splits))
    return plan, num_splits


def resolve_plan(
    metadata: Any, num_splits: object, lengths: Tensor, cut: Sharing
) -> tuple[Tensor | None, bool]:
    """Reads a decode call's two plan arguments, in any of their forms.

    Returns the plan if it has the shape that `cut` needs, and whether requests may be split.
    """
    device = lengths.device
    if num_splits is not None:
        entries = checks.tensor("num_splits", num_splits, ("b + 1",), _INT32, device).shape[0]
        if entries <= lengths.shape[0]:
            raise ValueError(
                f"num_splits must have b + 1 = {lengths.shape[0] + 1} entries, got {entries}"
            )

    # Engines also assign FlashMLASchedMeta's fields on a plan tensor.
    plan = getattr(metadata, "tile_scheduler_metadata", metadata)
    if plan is None and isinstance(metadata, Tensor):
        plan = metadata
    elif plan is None and metadata is not None:
        plan, metadata.num_splits = _make_plan(lengths, cut)
        metadata.tile_scheduler_metadata = plan
        metadata.have_initialized = True

    plan = checks.tensor("tile_scheduler_metadata", plan, ("parts", "8"), _INT32, device)
    parts, columns = plan.shape
    if columns != PLAN_COLUMNS:
        raise ValueError(
            f"tile_scheduler_metadata must have shape [parts, 8], got {[parts, columns]}"
        )
    return (plan if parts == cut.parts and plan.is_contiguous() else None), parts != 1
