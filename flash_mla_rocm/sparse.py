"""Checks a sparse decode call, fills its params struct and runs it."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import backends, caches, checks, invariance, limits
from .caches import Declared
from .dense import OUT_AXES, DecodeCall, check_query
from .device import hardware
from .formats import Cache, Plain
from .params import Selection, SparseDecodeParams, sharing
from .schedule import INVARIANT, resolve_plan


class SelectionArguments(NamedTuple):
    """The unchecked arguments that make up a selection, or their names."""

    cache: object
    indices: object
    lengths: object
    format: object


_MAIN_NAMES = ("k_cache", "indices", "topk_length", "kv_format")
_EXTRA_NAMES = ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length", "extra_kv_format")


def sparse_decode(
    query: object,
    call: DecodeCall,
    main: SelectionArguments,
    extra: SelectionArguments,
    attn_sink: object,
) -> tuple[Tensor, Tensor]:
    d_v = checks.positive_int("head_dim_v", call.head_dim_v)
    q, _, d = check_query((query,), d_v, checks.HALF_DTYPES)
    b, s_q, h_q, _ = q.shape
    device = q.device

    selections: tuple[Selection, ...] = (_check_selection(_MAIN_NAMES, main, q, d_v),)
    if extra.cache is not None:
        selections += (_check_selection(_EXTRA_NAMES, extra, q, d_v),)
    else:
        checks.absent("needs extra_k_cache", **dict(zip(_EXTRA_NAMES, extra, strict=True)))
    sink = checks.per_head("attn_sink", attn_sink, h_q, device)
    scale = checks.softmax_scale("softmax_scale", call.softmax_scale, d)
    if checks.flag("causal", call.causal):
        raise ValueError("causal must be False beside indices, which alone say what a query sees")

    out = checks.output("out", call.out, OUT_AXES, (b, s_q, h_q, d_v), q)
    if call.out is not None:
        first, last = selections[0].cache.data, selections[-1].cache.data
        checks.apart("out", out, q=q, k_cache=first, extra_k_cache=last)
    cut = sharing(h_q, 1, hardware(device).processors)
    checks.num_splits(call.num_splits, b, device)
    plan, split = resolve_plan(
        call.tile_scheduler_metadata, lambda: (_query_lengths(selections), s_q), cut, device
    )

    # As in FlashMLA, a view of [b, s_q, h_q], to which engines permute it back.
    lse = q.new_empty_strided((b, h_q, s_q), (s_q * h_q, 1, h_q), dtype=torch.float32)
    params = SparseDecodeParams(q, selections, sink, scale, cut, plan, split, out, lse)
    if call.tile_scheduler_metadata is INVARIANT:
        listed = sum(each.indices.shape[2] for each in selections)
        cutting = invariance.latent_cutting(
            h_q, selections[0].cache, cut.parts, listed, gathered=True
        )
        params = params._replace(cutting=cutting)
    if b and s_q and h_q:
        backends.run(params)
    return out, lse


def gathered_cache(
    name: str, value: object, option: str, format: object, q: Tensor, d_v: tuple[str, int]
) -> Cache:
    """A cache from which sparse attention can gather: a 16-bit or a packed one."""
    cache = caches.attended(name, value, Declared(option, format, "fp8"), q, q.shape[-1], d_v)
    if isinstance(cache.format, Plain) and cache.format.number.bits == 8:
        raise ValueError(
            f"{name} must be 16-bit or packed for sparse attention, "
            f"got {cache.channels} channels of {cache.format.name}"
        )
    return cache


def _check_selection(
    names: tuple[str, str, str, str], given: SelectionArguments, q: Tensor, d_v: int
) -> Selection:
    cache_name, indices_name, lengths_name, option = names
    b, s_q, _, _ = q.shape
    cache = gathered_cache(cache_name, given.cache, option, given.format, q, ("head_dim_v", d_v))
    caches.one_head(cache_name, cache.data)
    indices = checks.indices(indices_name, given.indices, ("b", "s_q", "topk"), q.device)
    checks.shape(indices_name, indices, (b, s_q, indices.shape[2]))
    limits.TOPK.check(indices_name, indices.shape[2])
    if given.lengths is None:
        return Selection(cache, indices, None)
    return Selection(cache, indices, checks.lengths(lengths_name, given.lengths, "b", b, q.device))


def _query_lengths(selections: tuple[Selection, ...]) -> Tensor:
    """`[b * s_q]`, the list entries of each query token."""
    whole = sum(each.indices.shape[2] for each in selections if each.lengths is None)
    total = selections[0].indices.new_full(selections[0].indices.shape[:2], whole)
    for _, indices, lengths in selections:
        if lengths is not None:
            total += lengths.clamp(0, indices.shape[2]).unsqueeze(1)
    return total.view(-1)
