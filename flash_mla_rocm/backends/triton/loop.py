"""The main loop: a block of query rows attends to a run of tokens, wherever and however stored."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import softmax
from .bands import load_queries, read_keys, unit_for
from .rows import Rows, Shape, Strided
from .storage import Stored, Tokens
from .tokens import Ids

_HEADROOM = tl.constexpr(2.0**8)  # of widened bands' weights, so that small ones do not underflow
_CAN_KEEP_IN_LOOP = tl.constexpr(not triton.__version__.startswith("3.4."))


class Run(NamedTuple):
    cache_head: tl.tensor
    begin: tl.tensor
    stop: tl.tensor  # exclusive
    last_visible: tl.tensor  # [rows]: the last token that each sees


class _Sums(NamedTuple):
    weighted: tuple[tl.tensor, ...]
    peak: tl.tensor
    mass: tl.tensor  # by token too, if registers allow: warps must meet to add those up
    unit: tl.tensor  # of the keys; widened bands of `weighted` count this over _HEADROOM
    faults: tl.tensor  # [tokens]


@triton.jit
def begin(shape: Shape) -> softmax.State:
    """The state of rows that have seen no key. Here, `weighted` is a tuple of bands."""
    zeros, peak, mass = softmax.begin(shape.rows, shape.band)
    bands: "tuple[tl.tensor, ...]" = ()
    for _ in tl.static_range(0, shape.value, shape.band):
        bands += (zeros,)
    return softmax.State(bands, peak, mass)


@triton.jit
def scaled(bands: "tuple[tl.tensor, ...]", factor: tl.tensor) -> tuple[tl.tensor, ...]:
    products: "tuple[tl.tensor, ...]" = ()
    for band in tl.static_range(len(bands)):
        products += (bands[band] * factor,)
    return products


@triton.jit
def _recount(
    bands: "tuple[tl.tensor, ...]", factor: tl.tensor, cache: Stored, shape: Shape
) -> tuple[tl.tensor, ...]:
    """Scales the widened bands alone."""
    products: "tuple[tl.tensor, ...]" = ()
    for band in tl.static_range(len(bands)):
        products += (bands[band] * factor if band * shape.band < cache.widened else bands[band],)
    return products


@triton.jit
def _step(
    sums: _Sums,
    step: tl.tensor,
    queries: "tuple[tl.tensor, ...]",
    query_unit: tl.tensor,
    run: Run,
    ids: Ids,
    cache: Stored,
    scale: softmax.Scale,
    shape: Shape,
    LOCATE: tl.constexpr,
) -> _Sums:
    weighted, peak, mass, unit, faults = sums
    first = run.begin + shape.tokens * step
    page, place, present, faulty = LOCATE(ids, first, run.stop, shape.tokens)
    faults |= faulty.to(tl.int32)
    earlier_unit = unit
    keys, owed, unit = read_keys(cache, Tokens(run.cache_head, page, place, present), unit, shape)

    # Where one product visibly feeds another, Triton has both warpgroups repeat the first. The
    # subtraction and the condition hide that from it.
    scores = tl.zeros([shape.rows, shape.tokens], tl.float32)
    for band in tl.static_range(len(keys)):
        factor = -owed[band] if band < len(owed) else -1.0
        scores -= tl.dot(queries[band], tl.trans(keys[band])) * factor
        if band * shape.band < cache.widened:
            if band + 1 == len(keys) or (band + 1) * shape.band >= cache.widened:
                scores *= query_unit[:, None] * unit
    if scale.factor != 1:
        scores *= scale.factor
    if shape.capped:
        scores = softmax.tanh(scores)
    numbers = first + tl.arange(0, shape.tokens)
    visible = present[None, :] & (numbers[None, :] <= run.last_visible[:, None])
    scores = tl.where(visible, scores, float("-inf"))
    weights, decay, peak = softmax.weigh(scores, peak, scale.gain)
    mass *= decay[:, None]
    mass += weights if mass.shape[1] > 1 else tl.sum(weights, 1)[:, None]

    added: "tuple[tl.tensor, ...]" = ()
    for band in tl.static_range(len(weighted)):
        factor, operand = decay, weights
        if band * shape.band < cache.widened:
            factor, operand = decay * (earlier_unit / unit), weights * _HEADROOM
        if band < len(owed):
            operand *= owed[band]
        operand = operand.to(keys[band].dtype)
        added += (tl.dot(operand, keys[band], weighted[band] * factor[:, None]),)
    return _Sums(added, peak, mass, unit, faults)


@triton.jit
def attend(
    state: softmax.State,
    q_value: Strided,
    q_rest: Strided,
    rows: Rows,
    room: tl.tensor,
    run: Run,
    ids: Ids,
    cache: Stored,
    scale: softmax.Scale,
    shape: Shape,
    LOCATE: tl.constexpr,
    CONTINUES: tl.constexpr = False,
) -> softmax.State:
    """Takes more tokens into `state`. Its sum becomes NaN if any showed a caller's error.

    `LOCATE`, one of the functions in tokens.py, finds them from `ids`. Unless it `CONTINUES`, the
    state is empty.
    """
    queries, query_unit = load_queries(q_value, q_rest, rows, room, cache, shape)
    weighted, peak, _ = state
    COLUMNS: tl.constexpr = 1 if cache.scale_code == "float32" else shape.tokens
    mass = tl.where(tl.arange(0, COLUMNS)[None, :] == 0, state.mass[:, None], 0.0)
    unit = unit_for(tl.zeros([], tl.float32)) if cache.group > 0 else tl.full([], 1.0, tl.float32)
    if CONTINUES:
        if cache.group > 0:  # the earlier sums must not overflow in it
            for band in tl.static_range(len(weighted)):
                unit = tl.maximum(unit, unit_for(tl.max(tl.abs(weighted[band])) * 2.0**-60))
        weighted = _recount(weighted, _HEADROOM / unit, cache, shape)

    steps = tl.cdiv(run.stop - run.begin, shape.tokens)
    sums = _Sums(weighted, peak, mass, unit, tl.zeros([shape.tokens], tl.int32))
    if _CAN_KEEP_IN_LOOP:  # what would be hoisted out of it does not fit the registers
        for step in tl.range(steps, num_stages=shape.stages, disable_licm=True):
            sums = _step(sums, step, queries, query_unit, run, ids, cache, scale, shape, LOCATE)
    else:
        for step in tl.range(steps, num_stages=shape.stages):
            sums = _step(sums, step, queries, query_unit, run, ids, cache, scale, shape, LOCATE)

    weighted, peak, mass, unit, faults = sums
    weighted = _recount(weighted, unit / _HEADROOM, cache, shape)
    total = tl.where(tl.max(faults) > 0, float("nan"), tl.sum(mass, 1))
    return softmax.State(weighted, peak, total)
