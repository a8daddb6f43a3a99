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
    """The softmax scale is `sign * gain * ln 2`."""

    sign: float  # 1, -1 or 0
    gain: float  # positive, so that a masked score of -inf stays so


class State(NamedTuple):
    weighted: tl.tensor  # [rows, channels]: the sum of values times weights
    peak: tl.tensor  # [rows]: the largest score
    mass: tl.tensor  # [rows]: the sum of weights


def factor_scale(scale: float) -> Scale:
    if scale == 0:
        return Scale(0.0, 1.0)
    gain = min(max(abs(scale) / math.log(2), _FLOAT32.tiny), _FLOAT32.max)
    return Scale(math.copysign(1.0, scale), gain)


@triton.jit
def begin(ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The fields of the state of rows that have seen no key."""
    return (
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
def finish(state: State, gain: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The output and natural log-sum-exp: 0 and +inf with no keys, NaN where `mass` is NaN."""
    weighted, peak, mass = state
    empty = mass == 0
    out = weighted * (1.0 / tl.where(empty, 1.0, mass))[:, None]
    return out, tl.where(empty, float("inf"), peak * (gain * _LN_2) + tl.log(mass))
