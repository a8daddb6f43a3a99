"""The main loop: a block of query rows attends to a run of tokens, wherever and however stored."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import softmax
from .rows import Rows, Shape, Strided, load_query
from .storage import Stored, Tokens, read
from .tokens import Ids


class Queries(NamedTuple):
    value: tl.tensor  # [rows, value_padded]: the channels that meet the value
    rest: tl.tensor  # [rows, rest_padded]; unused if a key has no more channels


class Run(NamedTuple):
    cache_head: tl.tensor
    begin: tl.tensor
    stop: tl.tensor  # exclusive
    last_visible: tl.tensor  # [rows]: the last token that each sees


@triton.jit
def load_queries(q_value: Strided, q_rest: Strided, rows: Rows, shape: Shape) -> Queries:
    value = load_query(q_value, rows, shape.value_padded, shape.value, shape)
    rest = value
    if shape.rest > 0:
        rest = load_query(q_rest, rows, shape.rest_padded, shape.rest, shape)
    return Queries(value, rest)


@triton.jit
def _operand(term: tl.tensor, shape: Shape) -> tl.tensor:
    """The same numbers. Triton repeats elementwise work in each warp that needs its result, but
    not past a reduction, even of one element."""
    if shape.split_once:
        bits = term.to(tl.int16, bitcast=True)
        term = tl.xor_sum(bits[:, :, None], 2).to(term.dtype, bitcast=True)
    return term


@triton.jit
def _accumulate(
    left: tl.tensor, right: tl.tensor, total: tl.tensor, shape: Shape, TRANSPOSE: tl.constexpr
) -> tl.tensor:
    """Adds the product of a 16-bit `left` and of `right`, or its transpose, to `total`.

    A float32 `right` is taken as two 16-bit terms. One bfloat16 would lose more than the output's
    own rounding does.
    """
    high = right.to(left.dtype)
    term = _operand(high, shape) if right.dtype == tl.float32 else high
    total = tl.dot(left, tl.trans(term) if TRANSPOSE else term, total)
    if right.dtype == tl.float32:
        low = _operand((right - high.to(tl.float32)).to(left.dtype), shape)
        total = tl.dot(left, tl.trans(low) if TRANSPOSE else low, total)
    return total


@triton.jit
def attend(
    state: softmax.State,
    queries: Queries,
    run: Run,
    ids: Ids,
    cache: Stored,
    scale: softmax.Scale,
    shape: Shape,
    LOCATE: tl.constexpr,
) -> softmax.State:
    """Takes more tokens into `state`. Its sum becomes NaN if any showed a caller's error.

    `LOCATE`, one of the functions in tokens.py, finds them from `ids`.
    """
    weighted, peak, mass = state
    faults = tl.zeros([shape.tokens], tl.int32)

    for step in range(tl.cdiv(run.stop - run.begin, shape.tokens)):
        first = run.begin + shape.tokens * step
        page, place, present, faulty = LOCATE(ids, first, run.stop, shape.tokens)
        faults |= faulty.to(tl.int32)
        tokens = Tokens(run.cache_head, page, place, present)
        values = read(cache, tokens, shape.value_padded, 0, shape.value, shape.dtype)
        scores = tl.zeros([shape.rows, shape.tokens], tl.float32)
        scores = _accumulate(queries.value, values, scores, shape, True)
        if shape.rest > 0:
            rest = read(
                cache, tokens, shape.rest_padded, shape.value, shape.value + shape.rest, shape.dtype
            )
            scores = _accumulate(queries.rest, rest, scores, shape, True)

        scores *= scale.factor
        if shape.capped:
            scores = softmax.tanh(scores)
        numbers = first + tl.arange(0, shape.tokens)
        visible = present[None, :] & (numbers[None, :] <= run.last_visible[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        weights, decay, peak = softmax.weigh(scores, peak, scale.gain)
        mass = mass * decay + tl.sum(weights, 1)
        weights = weights.to(shape.dtype)
        weighted = _accumulate(weights, values, weighted * decay[:, None], shape, False)

    return softmax.State(weighted, peak, tl.where(tl.max(faults) > 0, float("nan"), mass))
