"""The main loop: a block of query rows attends to a run of tokens, wherever and however stored."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import softmax
from .rows import Shape


class Queries(NamedTuple):
    value: tl.tensor  # [rows, value_padded]: the channels that meet the value
    rest: tl.tensor  # [rows, rest_padded]; unused if a key has no more channels
    last_visible: tl.tensor  # [rows]: the last token that each sees


class Run(NamedTuple):
    request: tl.tensor
    cache_head: tl.tensor
    begin: tl.tensor  # a multiple of the tokens in a step
    stop: tl.tensor  # exclusive


@triton.jit
def attend(
    queries: Queries,
    run: Run,
    source: "Any",  # quoted, since Triton evaluates annotations and knows only its own names
    cache: "Any",
    scale: softmax.Scale,
    shape: Shape,
    LOCATE: tl.constexpr,
    READ: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the state of the softmax. Its sum is NaN if any token showed a caller's error.

    `LOCATE` finds tokens in `source` (tokens.py), and `READ` gets them from `cache` (storage.py).
    """
    head = run.cache_head
    weighted, peak, mass = softmax.begin(shape.rows, shape.value_padded)
    faults = tl.zeros([shape.tokens], tl.int32)

    for step in range(tl.cdiv(run.stop - run.begin, shape.tokens)):
        first = run.begin + shape.tokens * step
        page, place, present, faulty = LOCATE(source, run.request, first, run.stop, shape.tokens)
        faults |= faulty.to(tl.int32)
        values = READ(cache, head, page, place, present, shape.value_padded, shape.value, 0)
        scores = tl.dot(queries.value, tl.trans(values))
        if shape.rest > 0:
            rest = READ(
                cache, head, page, place, present, shape.rest_padded, shape.rest, shape.value
            )
            scores = tl.dot(queries.rest, tl.trans(rest), scores)

        tokens = first + tl.arange(0, shape.tokens)
        visible = present[None, :] & (tokens[None, :] <= queries.last_visible[:, None])
        scores = tl.where(visible, scores * scale.sign, float("-inf"))
        weights, decay, peak = softmax.weigh(scores, peak, scale.gain)
        mass = mass * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None])

    return weighted, peak, tl.where(tl.max(faults) > 0, float("nan"), mass)
