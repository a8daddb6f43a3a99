"""The main loop over separate keys and values, with all that can happen to a score."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...variant import Place
from . import softmax
from .pages import Layout, Scales, read_pages, scales_at
from .rows import Shape
from .storage import Tokens
from .tokens import Ids, locate_runs, spread
from .variants import unpack_extras

_LEAST_UNIT = tl.constexpr(math.ldexp(1, -100))


class Features(NamedTuple):
    """What the paged kernel is compiled for, beside its `Shape`, whose `rest` follows `front`."""

    front: tl.constexpr  # the channels of a key in the first product
    front_padded: tl.constexpr
    listed: tl.constexpr  # whether there are page ids
    key_scales: tl.constexpr  # whether each token has its own, as for the next
    value_scales: tl.constexpr
    alibi: tl.constexpr


class Span(NamedTuple):
    cache_head: tl.tensor
    start: tl.tensor  # of the first step: a multiple of the tile
    begin: tl.tensor  # earlier tokens are hidden from all rows, so their pages may have been freed
    stop: tl.tensor  # exclusive
    first_visible: tl.tensor  # [rows]
    last_visible: tl.tensor  # [rows]


class Logits(NamedTuple):
    """A logit is `magnitude * score`. It is worked out only where ALiBi or a variant needs it."""

    magnitude: tl.tensor
    slopes: tl.tensor  # [rows, 1], as are head and query
    request: tl.tensor
    head: tl.tensor
    query: tl.tensor
    queries: tl.tensor
    keys: tl.tensor


@triton.jit
def _adjust(
    scores: tl.tensor,
    key: tl.tensor,
    logits: Logits,
    extras: "Any",
    ALIBI: tl.constexpr,
    SCORE: tl.constexpr,
    MASK: tl.constexpr,
) -> tl.tensor:
    at = Place(logits.request, logits.head, logits.query, key, logits.queries, logits.keys)
    if ALIBI or SCORE is not None:
        scores *= logits.magnitude
    if ALIBI:
        scores -= logits.slopes * tl.abs(at.keys - at.queries + at.query - key).to(tl.float32)
    if SCORE is not None:
        changed = tl.cast(SCORE(scores, at, *unpack_extras(extras)), tl.float32)
        scores = tl.broadcast(changed, scores)[0]
    if MASK is not None:
        scores = tl.where(MASK(at, *unpack_extras(extras)) != 0, scores, float("-inf"))
    return scores


@triton.jit
def _rescale(
    weights: tl.tensor, decay: tl.tensor, unit: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Weights times their tokens' scales may not fit float16, so a row's largest is its unit.

    Returns the weights in the new unit, what turns the earlier sum into it, and that unit.
    """
    earlier = unit * decay
    unit = tl.maximum(tl.maximum(earlier, tl.max(tl.abs(weights), 1)), _LEAST_UNIT)
    inverse = 1.0 / unit
    return weights * inverse[:, None], earlier * inverse, unit


@triton.jit
def attend_pages(
    q_front: tl.tensor,
    q_rest: tl.tensor,
    span: Span,
    ids: Ids,
    keys: Layout,
    key_scales: Scales,
    values: Layout,
    value_scales: Scales,
    scale: softmax.Scale,
    logits: Logits,
    extras: "Any",
    shape: Shape,
    features: Features,
    SCORE: tl.constexpr,
    MASK: tl.constexpr,
) -> softmax.State:
    """The state after the tokens of `span`. Its sum is NaN if any showed a caller's error."""
    weighted, peak, mass = softmax.begin(shape.rows, shape.band)
    unit = tl.zeros([shape.rows], tl.float32)
    RUN: tl.constexpr = keys.together
    RUNS: tl.constexpr = shape.tokens // RUN
    faults = tl.zeros([RUNS], tl.int32)
    width = tl.maximum(span.stop - span.begin, 0)
    # All rows see all of a step that begins between these.
    earliest = tl.maximum(tl.max(span.first_visible), span.begin)
    latest = tl.minimum(tl.min(span.last_visible), span.stop - 1) - (shape.tokens - 1)

    for step in range(tl.cdiv(span.stop - span.start, shape.tokens)):
        first = span.start + shape.tokens * step
        numbers = first + tl.arange(0, shape.tokens)
        located, intact = locate_runs(ids, first, span.stop, RUNS, RUN)
        page, place, readable, faulty = located
        lasts = first + tl.arange(0, RUNS) * RUN + (RUN - 1)
        faults |= (faulty & (lasts >= span.begin) & (width > 0)).to(tl.int32)
        reach = spread(tl.where(readable, width, 0), RUN)
        present = (numbers - span.begin).to(tl.uint32) < reach.to(tl.uint32)
        tokens = Tokens(span.cache_head, spread(page, RUN), spread(place, RUN) * RUN, present)
        readable = reach > 0

        front = read_pages(keys, tokens, readable, features.front_padded, 0, shape.dtype)
        scores = tl.dot(q_front, tl.trans(front), tl.zeros([shape.rows, shape.tokens], tl.float32))
        if shape.rest > 0:
            rest = read_pages(
                keys, tokens, readable, shape.rest_padded, features.front, shape.dtype
            )
            scores = tl.dot(q_rest, tl.trans(rest), scores)
        if features.key_scales:
            scores *= tl.load(scales_at(key_scales, tokens, RUN), tokens.present, 0.0)[None, :]
        scores *= scale.factor
        if shape.capped:
            scores = softmax.tanh(scores)
        scores = _adjust(scores, numbers[None, :], logits, extras, features.alibi, SCORE, MASK)
        if RUN == 1 or ~(intact & (first >= earliest) & (first <= latest)):
            shown = tl.where(present, numbers, -1)[None, :]
            scores = tl.where(shown >= span.first_visible[:, None], scores, float("-inf"))
            scores = tl.where(shown <= span.last_visible[:, None], scores, float("-inf"))

        weights, decay, peak = softmax.weigh(scores, peak, scale.gain)
        mass = mass * decay + tl.sum(weights, 1)
        if features.value_scales:
            weights *= tl.load(scales_at(value_scales, tokens, RUN), tokens.present, 0.0)[None, :]
            weights, decay, unit = _rescale(weights, decay, unit)
        vectors = read_pages(values, tokens, readable, shape.band, 0, shape.dtype)
        weighted = tl.dot(weights.to(shape.dtype), vectors, weighted * decay[:, None])

    if features.value_scales:
        weighted *= unit[:, None]
    return softmax.State(weighted, peak, tl.where(tl.max(faults) > 0, float("nan"), mass))
