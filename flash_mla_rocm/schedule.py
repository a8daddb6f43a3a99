"""Plans: how the tiles of a batch are shared out over the processors of a GPU.

A plan is a hint. Kernels check their row of it against the lengths, and work the row out
themselves where it is wrong.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from . import backends, checks, limits
from .device import hardware
from .params import PLAN_COLUMNS, ScheduleParams, Sharing, sharing
from .tracing import Results, traceable

_INT32 = (torch.int32,)

INVARIANT = object()  # in place of a call's plan: its requests are cut as invariance.py says


@dataclass
class FlashMLASchedMeta:
    """Holds a plan. An empty one is filled by the first decode call that gets it."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


class _OwnPlan(NamedTuple):
    """The `config` of a FlashMLASchedMeta that a decode call filled."""

    plan: Tensor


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
        num_heads_q: `h_q`, from which sparse decode gets `s_q`. If missing, `s_q` is 1.
        is_fp8_kvcache: whether the cache is FP8. Every cache type is shared out alike.
        topk: the width of `indices`, for sparse decode. Only the size of `cache_seqlens` counts.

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

    checks.flag("is_fp8_kvcache", is_fp8_kvcache)
    return _plan_step(
        _lengths("cache_seqlens", cache_seqlens),
        checks.positive_int("num_q_tokens_per_head_k", rows),
        checks.positive_int("num_heads_k", num_heads_k),
        None if num_heads_q is None else checks.positive_int("num_heads_q", num_heads_q),
        topk,
    )


def get_mla_decoding_metadata(
    seqlens_k: Tensor,
    num_q_tokens_per_head_k: int,
    h_k: int,
    h_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    use_legacy: bool = False,
) -> tuple[Tensor, Tensor]:
    """`get_mla_metadata` with SGLang's names. The two flags describe the cache, not its plan."""
    checks.flag("is_fp8_kvcache", is_fp8_kvcache)
    checks.flag("use_legacy", use_legacy)
    return _plan_step(
        _lengths("seqlens_k", seqlens_k),
        checks.positive_int("num_q_tokens_per_head_k", num_q_tokens_per_head_k),
        checks.positive_int("h_k", h_k),
        None if h_q is None else checks.positive_int("h_q", h_q),
        topk,
    )


def get_mla_metadata_dense_fp8(
    cache_seqlens: Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[Tensor, Tensor]:
    """`get_mla_metadata` under vLLM's name for FP8 caches."""
    return get_mla_metadata(cache_seqlens, num_q_tokens_per_head_k, num_heads_k)


def get_mla_decoding_metadata_dense_fp8(
    cache_seqlens: Tensor, num_heads_per_head_k: int, num_heads_k: int
) -> tuple[Tensor, Tensor]:
    """`get_mla_metadata` under Hygon's name for FP8 caches."""
    rows = checks.positive_int("num_heads_per_head_k", num_heads_per_head_k)
    return get_mla_metadata(cache_seqlens, rows, num_heads_k)


def _lengths(name: str, value: object) -> Tensor:
    lengths = checks.indices(name, value, ("b",), None)
    limits.REQUESTS.check(name, lengths.shape[0])
    return lengths


def _step_sharing(
    lengths: Tensor, rows: int, h_kv: int, h_q: int | None, topk: int | None
) -> Sharing:
    processors = hardware(lengths.device).processors
    return sharing(rows if topk is None else h_q or rows, h_kv, processors)


def _empty_plan(call: Any) -> tuple[Tensor, Tensor]:
    lengths, parts = call.lengths, _step_sharing(**vars(call)).parts
    return lengths.new_empty((parts, PLAN_COLUMNS)), lengths.new_empty(lengths.shape[0] + 1)


@traceable(Results(("plan", "num_splits"), _empty_plan))
def _plan_step(
    lengths: Tensor, rows: int, h_kv: int, h_q: int | None, topk: int | None
) -> tuple[Tensor, Tensor]:
    cut = _step_sharing(lengths, rows, h_kv, h_q, topk)
    if topk is None:
        return _make_plan(lengths.contiguous(), 1, cut)

    topk = checks.integer("topk", topk)
    if topk < 0:
        raise ValueError(f"topk must be at least 0, got {topk}")
    limits.TOPK.check("topk", topk)
    if h_kv != 1:
        raise ValueError(f"topk needs a cache of 1 head, as sparse decode does, got {h_kv}")
    # An engine may pad the heads after planning, so `rows` need not be a multiple of them.
    s_q = -(-rows // (h_q or rows))
    limits.QUERY_TOKENS.check("the planned batch", len(lengths) * s_q)
    query_lengths = lengths.new_full((len(lengths) * s_q,), topk)
    return _make_plan(query_lengths, s_q, cut)


def _make_plan(lengths: Tensor, per_entry: int, cut: Sharing) -> tuple[Tensor, Tensor]:
    """`per_entry` consecutive requests make up a batch entry, for which `num_splits` has a sum."""
    plan = lengths.new_empty((cut.parts, PLAN_COLUMNS))
    num_splits = lengths.new_empty(lengths.shape[0] + 1)
    backends.run(ScheduleParams(lengths, cut, plan, num_splits))
    return plan, num_splits if per_entry <= 1 else num_splits[::per_entry].contiguous()


def resolve_plan(
    metadata: Any, requests: Callable[[], tuple[Tensor, int]], cut: Sharing, device: torch.device
) -> tuple[Tensor | None, bool]:
    """Reads a decode call's `tile_scheduler_metadata`, in any of its forms.

    `requests` is called only to fill an empty object, and gives `_make_plan`'s first two arguments.
    Returns the plan if it has the shape that `cut` needs, and whether requests may be split.
    """
    if metadata is INVARIANT:
        return None, False
    # Engines also assign FlashMLASchedMeta's fields on a plan tensor.
    plan = getattr(metadata, "tile_scheduler_metadata", metadata)
    if plan is None and isinstance(metadata, Tensor):
        plan = metadata
    elif plan is None and metadata is not None:
        plan, metadata.num_splits = _make_plan(*requests(), cut)
        metadata.tile_scheduler_metadata = plan
        metadata.config = _OwnPlan(plan)
        metadata.have_initialized = True

    plan = checks.tensor("tile_scheduler_metadata", plan, ("parts", "8"), _INT32, device)
    parts, columns = plan.shape
    if columns != PLAN_COLUMNS:
        raise ValueError(
            f"tile_scheduler_metadata must have shape [parts, 8], got {[parts, columns]}"
        )
    # A caller's plan of one part means "never split". Ours only suited the shape that it was for.
    split = parts != 1 or (cut.parts != 1 and _is_own(metadata, plan))
    return (plan if parts == cut.parts and plan.is_contiguous() else None), split


def _is_own(metadata: object, plan: Tensor) -> bool:
    config = getattr(metadata, "config", None)
    return isinstance(config, _OwnPlan) and config.plan is plan
