"""Query rows: which token and head each is, and where its query and results lie.

The rows of one cache head are numbered `token * group + head within the group`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .storage import load_channels


class Strided(NamedTuple):
    data: Tensor  # [requests, s_q, h_q, channels]
    request_stride: int
    token_stride: int
    head_stride: int
    channel_stride: int


class Shape(NamedTuple):
    """The sizes that a kernel is compiled for. A key is a value followed by the rest."""

    rows: tl.constexpr  # of a block
    tokens: tl.constexpr  # of a step
    value: tl.constexpr
    value_padded: tl.constexpr
    rest: tl.constexpr
    rest_padded: tl.constexpr


class Heads(NamedTuple):
    s_q: tl.tensor
    h_q: tl.tensor
    group: tl.tensor  # query heads of a cache head
    blocks: tl.tensor  # blocks of rows, over all cache heads


class Rows(NamedTuple):
    token: tl.tensor
    head: tl.tensor
    live: tl.tensor


@triton.jit
def cache_head_of(heads: Heads, block: tl.tensor, shape: Shape) -> tl.tensor:
    return block // tl.cdiv(heads.s_q * heads.group, shape.rows)


@triton.jit
def rows_of(heads: Heads, block: tl.tensor, within: tl.tensor, shape: Shape) -> Rows:
    """The rows at the places `within` a block. Blocks are numbered through all cache heads."""
    per_head = tl.cdiv(heads.s_q * heads.group, shape.rows)
    row = block % per_head * shape.rows + within
    token = row // heads.group
    head = block // per_head * heads.group + row % heads.group
    return Rows(token, head, (within < shape.rows) & (token < heads.s_q))


@triton.jit
def _starts(tensor: Strided, request: tl.tensor, rows: Rows) -> tl.tensor:
    return (
        tensor.data
        + request.to(tl.int64) * tensor.request_stride
        + rows.token.to(tl.int64) * tensor.token_stride
        + rows.head.to(tl.int64) * tensor.head_stride
    )


@triton.jit
def load_query(
    q: Strided, request: tl.tensor, rows: Rows, CHANNELS: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    return load_channels(_starts(q, request, rows), q.channel_stride, rows.live, CHANNELS, COUNT)


@triton.jit
def store_output(
    out: Strided,
    request: tl.tensor,
    rows: Rows,
    channels: tl.tensor,
    values: tl.tensor,
    shape: Shape,
) -> None:
    """Writes `values [rows, n]` to `channels [rows or 1, n]`."""
    pointers = _starts(out, request, rows)[:, None] + channels.to(tl.int64) * out.channel_stride
    mask = rows.live[:, None] & (channels < shape.value)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)


@triton.jit
def store_lse(
    lse: tl.tensor, heads: Heads, request: tl.tensor, rows: Rows, values: tl.tensor, mask: tl.tensor
) -> None:
    offsets = (request.to(tl.int64) * heads.h_q + rows.head) * heads.s_q + rows.token
    tl.store(lse + offsets, values, mask=mask)
