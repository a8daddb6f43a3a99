"""The kernel that merges results of attention over different keys, and its launch."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...device import Hardware
from ...params import MergeParams
from .arguments import Launch, optional, strides
from .caches import numbered
from .codecs import convert
from .tiles import copied_tokens, padded


class Outputs(NamedTuple):
    data: Tensor  # [tokens, states, heads, d]
    token_stride: int
    state_stride: int
    head_stride: int
    channel_stride: int


@triton.jit
def _pointers(outputs: Outputs, token: tl.tensor, head: tl.tensor, channel: tl.tensor) -> tl.tensor:
    """`[rows, channels]`, of the first state."""
    rows = outputs.data + token * outputs.token_stride + head * outputs.head_stride
    return rows[:, None] + channel[None, :] * outputs.channel_stride


@triton.jit
def _load_lse(pointers: tl.tensor, present: tl.tensor) -> tl.tensor:
    lse = tl.load(pointers, present, float("-inf"))
    return tl.where(lse == float("inf"), float("-inf"), lse)


@triton.jit
def _largest(
    top: tl.tensor, lses: tl.tensor, lse_stride: tl.tensor, count: tl.tensor, present: tl.tensor
) -> tl.tensor:
    for _ in range(count):
        top = tl.maximum(top, _load_lse(lses, present))
        lses += lse_stride
    return top


@triton.jit
def _add(
    weighted: tl.tensor,
    total: tl.tensor,
    outs: tl.tensor,
    out_stride: tl.tensor,
    lses: tl.tensor,
    lse_stride: tl.tensor,
    count: tl.tensor,
    top: tl.tensor,
    log2_base: tl.tensor,
    present: tl.tensor,
    inside: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    for _ in range(count):
        lse = _load_lse(lses, present)
        weight = tl.exp2((lse - top) * log2_base)
        out = tl.load(outs, inside & (lse != float("-inf"))[:, None], 0.0)
        weighted += weight[:, None] * out.to(tl.float32)
        total += weight
        outs += out_stride
        lses += lse_stride
    return weighted, total


@triton.jit(
    do_not_specialize=(
        "a_lse a_token_stride a_state_stride a_head_stride a_count "
        "b_lse b_token_stride b_state_stride b_head_stride b_count "
        "lse lse_token_stride lse_head_stride sink sink_stride mask mask_stride rows heads"
    ).split()
)
def merge_kernel(
    a: Outputs,
    a_lse: tl.tensor,
    a_token_stride: tl.int64,
    a_state_stride: tl.int64,
    a_head_stride: tl.int64,
    a_count: tl.int32,
    b: Outputs,
    b_lse: tl.tensor,
    b_token_stride: tl.int64,
    b_state_stride: tl.int64,
    b_head_stride: tl.int64,
    b_count: tl.int32,
    out: Outputs,
    lse: tl.tensor,
    lse_token_stride: tl.int64,
    lse_head_stride: tl.int64,
    sink: tl.tensor,
    sink_stride: tl.int32,
    mask: tl.tensor,
    mask_stride: tl.int32,
    rows: tl.int64,
    heads: tl.int64,
    log2_base: tl.float32,
    empty_lse: tl.float32,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A program takes `ROWS` pairs of token and head. `CHANNELS` is `D`, padded."""
    row = numbered(ROWS)
    token, head = row // heads, row % heads
    present = row < rows
    present &= tl.load(mask + token * mask_stride, present & (mask_stride >= 0), 1) != 0
    channel = tl.arange(0, CHANNELS).to(tl.int64)
    inside = present[:, None] & (channel < D)[None, :]
    a_lses = a_lse + token * a_token_stride + head * a_head_stride
    b_lses = b_lse + token * b_token_stride + head * b_head_stride

    top = tl.full([ROWS], float("-inf"), tl.float32)
    top = _largest(top, a_lses, a_state_stride, a_count, present)
    top = _largest(top, b_lses, b_state_stride, b_count, present)
    top = tl.where(top == float("-inf"), 0.0, top)

    weighted, total = tl.zeros([ROWS, CHANNELS], tl.float32), tl.zeros([ROWS], tl.float32)
    a_outs, b_outs = _pointers(a, token, head, channel), _pointers(b, token, head, channel)
    weighted, total = _add(
        weighted,
        total,
        a_outs,
        a.state_stride,
        a_lses,
        a_state_stride,
        a_count,
        top,
        log2_base,
        present,
        inside,
    )
    weighted, total = _add(
        weighted,
        total,
        b_outs,
        b.state_stride,
        b_lses,
        b_state_stride,
        b_count,
        top,
        log2_base,
        present,
        inside,
    )

    empty = total == 0
    merged_lse = tl.where(empty, empty_lse, top + tl.log2(total) / log2_base)
    sinks = tl.load(sink + head * sink_stride, present & (sink_stride >= 0), float("-inf"))
    total += tl.exp2((sinks - top) * log2_base)
    merged = weighted / tl.where(empty, 1.0, total)[:, None]
    # In a merge in place, one warp would otherwise overwrite an lse that another has yet to read.
    tl.debug_barrier()
    results = _pointers(out, token, head, channel)
    tl.store(results, convert(merged, results.dtype.element_ty), inside)
    tl.store(lse + token * lse_token_stride + head * lse_head_stride, merged_lse, present)


def launch(params: MergeParams, gpu: Hardware) -> Launch:
    first, second, out, lse, base_2, empty_lse, sink, mask = params
    tokens, heads, d = out.shape
    rows = copied_tokens(d, gpu.arch)
    arguments = (
        *(_outputs(first.out), first.lse, *first.lse.stride(), first.lse.shape[1]),
        *(_outputs(second.out), second.lse, *second.lse.stride(), second.lse.shape[1]),
        *(_outputs(out[:, None]), lse, *lse.stride()),
        *optional(sink, lse),
        *optional(
            None if mask is None else mask.view(torch.uint8), lse.new_empty(0, dtype=torch.uint8)
        ),
        *(tokens * heads, heads, 1.0 if base_2 else math.log2(math.e), empty_lse),
        *(d, rows, padded(d)),
    )
    return Launch(merge_kernel, -(-tokens * heads // rows), arguments)


def _outputs(tensor: Tensor) -> Outputs:
    return Outputs(tensor, *strides(tensor))
