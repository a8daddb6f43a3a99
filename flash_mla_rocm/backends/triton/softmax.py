"""The running softmax, shared by the main loop and the combine.

A weight is `2 ** ((score - max) * gain)`, with unscaled scores. Scaling after the subtraction
cannot overflow, and the largest weight is exactly 1 however large the scores. For the same reason a
partial result keeps its maximum and sum apart: their log-sum-exp would round the sum away.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

_LN_2 = tl.constexpr(math.log(2))
_FLOAT32 = torch.finfo(torch.float32)


class Scale(NamedTuple):
    """A logit is `factor * score * gain * ln 2`; a cap takes tanh of the first two."""

    factor: float  # without a cap or scales of the inputs: 1, -1 or 0
    gain: float  # positive, so that a masked score of -inf stays so


class State(NamedTuple):
    weighted: tl.tensor  # [rows, channels]: the sum of values times weights
    peak: tl.tensor  # [rows]: the largest score
    mass: tl.tensor  # [rows]: the sum of weights


def factor_scale(scale: float, cap: float = 0.0) -> Scale:
    if scale == 0:
        return Scale(0.0, 1.0)
    gain = min(max((cap or abs(scale)) / math.log(2), _FLOAT32.tiny), _FLOAT32.max)
    return Scale(scale / cap if cap else math.copysign(1.0, scale), gain)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Cannot overflow, and stays accurate near 0, where a large cap puts all scores."""
    decayed = tl.exp(-2.0 * tl.abs(x))
    far = tl.where(x < 0, decayed - 1.0, 1.0 - decayed) / (1.0 + decayed)
    square = x * x
    series = 1.0 + square * (
        -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    )
    return tl.where(square < 0.0625, x * series, far)


@triton.jit
def begin(ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> State:
    """The state of rows that have seen no key."""
    return State(
        tl.zeros([ROWS, CHANNELS], tl.float32),
        tl.full([ROWS], float("-inf"), tl.float32),
        tl.zeros([ROWS], tl.float32),
    )


@triton.jit
def weigh(
    scores: tl.tensor, peak: tl.tensor, gain: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weights of `scores [rows, n]`, the decay of all earlier ones, and the new maximum."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    return tl.exp2((scores - shift[:, None]) * gain), tl.exp2((peak - shift) * gain), new_peak


@triton.jit
def finish(
    state: State, gain: tl.tensor, sink: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The output, natural log-sum-exp and largest logit. The logit `sink` enters only the output.

    With no keys they are 0, +inf and -inf. The first two are NaN where `mass` is.
    """
    weighted, peak, mass = state
    empty = mass == 0
    largest = peak * (gain * _LN_2)
    sunk = tl.where(sink == float("-inf"), 0.0, tl.exp(sink - largest))
    out = weighted * (1.0 / tl.where(empty, 1.0, mass + sunk))[:, None]
    return out, tl.where(empty, float("inf"), largest + tl.log(mass)), largest
