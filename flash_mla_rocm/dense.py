"""Checks a dense decode call, fills its params struct and runs it."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import backends, caches, checks, invariance, repeats
from .caches import Declared
from .device import hardware
from .formats import Cache, Packed
from .params import MlaDecodeParams, sharing
from .schedule import INVARIANT, resolve_plan

Q_AXES = ("b", "s_q", "h_q", "d")
OUT_AXES = ("b", "s_q", "h_q", "head_dim_v")
Q_DTYPES = (*checks.HALF_DTYPES, torch.float8_e4m3fn, torch.float8_e4m3fnuz)


class DecodeCall(NamedTuple):
    """The unchecked arguments that all of FlashMLA's decode calls share, in their order."""

    k_cache: object
    block_table: object
    cache_seqlens: object
    head_dim_v: object
    tile_scheduler_metadata: object
    num_splits: object
    softmax_scale: object
    causal: object
    out: object


class Scale(NamedTuple):
    """An unchecked scale, and what the call names it."""

    name: str
    value: object


class Encoding(NamedTuple):
    """What a call says about how its query and cache are stored."""

    declared: Declared
    q_scale: Scale | None = None
    k_scale: Scale | None = None
    q_dtypes: tuple[torch.dtype, ...] = Q_DTYPES


def dense_decode(
    query: tuple[object] | tuple[object, object], call: DecodeCall, encoding: Encoding
) -> tuple[Tensor, Tensor]:
    """`query` is `(q,)` or `(q_nope, q_pe)`."""
    if encoding.q_scale or encoding.k_scale:
        return _check_and_run(query, call, encoding)[:2]
    cache, table, lengths, d_v, metadata, num_splits, scale, causal, out = call
    plan = getattr(metadata, "tile_scheduler_metadata", metadata)
    q_pe = query[1] if len(query) > 1 else None
    tensors = query[0], q_pe, cache, table, lengths, plan, num_splits, out
    options = encoding, d_v, scale, causal
    if results := repeats.repeat(tensors, options):
        return results
    out, lse, params = _check_and_run(query, call, encoding)
    if params:
        repeats.remember(tensors, options, params)
    return out, lse


def _check_and_run(
    query: tuple[object, ...], call: DecodeCall, encoding: Encoding
) -> tuple[Tensor, Tensor, MlaDecodeParams | None]:
    """Returns `out`, `lse`, and the call that ran if they are not empty."""
    d_v = checks.positive_int("head_dim_v", call.head_dim_v)
    q, q_pe, d = check_query(query, d_v, encoding.q_dtypes)
    b, s_q, h_q, _ = q.shape
    device = q.device

    cache = caches.attended("k_cache", call.k_cache, encoding.declared, q, d, ("head_dim_v", d_v))
    q_scale = encoding.q_scale and _byte_cache_scale(encoding.q_scale, cache, b)
    k_scale = encoding.k_scale and _byte_cache_scale(encoding.k_scale, cache, b)
    table = checks.table("block_table", call.block_table, b, cache.data.shape[1], device)
    lengths = checks.lengths("cache_seqlens", call.cache_seqlens, "b", b, device)
    scale = checks.softmax_scale("softmax_scale", call.softmax_scale, d)
    causal = checks.flag("causal", call.causal)

    out = checks.output("out", call.out, OUT_AXES, (b, s_q, h_q, d_v), q)
    if call.out is not None:
        checks.apart("out", out, q=q, q_pe=q_pe, k_cache=cache.data)
    h_kv = cache.data.shape[2]
    rows = s_q * h_q // h_kv
    cut = sharing(rows, h_kv, hardware(device).processors)
    checks.num_splits(call.num_splits, b, device)
    plan, split = resolve_plan(call.tile_scheduler_metadata, lambda: (lengths, 1), cut, device)

    lse = q.new_empty((b, h_q, s_q), dtype=torch.float32)
    if not (b and s_q and h_q):
        return out, lse, None
    inputs = q, q_pe, cache, table, lengths, scale, causal
    params = MlaDecodeParams(*inputs, cut, plan, split, out, lse, q_scale, k_scale)
    if call.tile_scheduler_metadata is INVARIANT:
        capacity = table.shape[1] * cache.data.shape[1]
        cutting = invariance.latent_cutting(rows, cache, cut.parts, capacity)
        params = params._replace(cutting=cutting)
    backends.run(params)
    return out, lse, params


def check_query(
    query: tuple[object, ...], d_v: int, dtypes: tuple[torch.dtype, ...]
) -> tuple[Tensor, Tensor | None, int]:
    """Returns the first part of the query, the second if there is one, and their total width."""
    name = "q" if len(query) == 1 else "q_nope"
    q = checks.query(name, query[0], Q_AXES, dtypes)
    width = q.shape[3]
    if len(query) == 1:
        if d_v > width:
            raise ValueError(f"head_dim_v must be at most q's width {width}, got {d_v}")
        return q, None, width

    if width != d_v:
        raise ValueError(f"q_nope must have head_dim_v = {d_v} channels, got {width}")
    q_pe = checks.tensor("q_pe", query[1], Q_AXES, (q.dtype,), q.device)
    checks.no_gradient("q_pe", q_pe)
    rest = q_pe.shape[3]
    checks.shape("q_pe", q_pe, (*q.shape[:3], rest))
    return q, q_pe, width + rest


def check_scale(scale: Scale, cache: Cache, b: int) -> Tensor | None:
    """The device form of a scale for the whole batch or for each of its `b` requests."""
    if scale.value is not None and isinstance(cache.format, Packed):
        raise ValueError(
            f"{scale.name} must be None: the {cache.format.name} format holds its own scales"
        )
    return checks.scale(*scale, b, cache.data.device)


def _byte_cache_scale(scale: Scale, cache: Cache, b: int) -> Tensor | None:
    if scale.value is not None and cache.data.dtype is not torch.uint8:
        raise ValueError(f"{scale.name} needs an 8-bit cache, but k_cache is {cache.format.name}")
    return check_scale(scale, cache, b)
