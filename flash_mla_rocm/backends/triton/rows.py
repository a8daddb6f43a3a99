"""Query rows: which token and head each is, and where its query and results lie.

The rows of one cache head of a request are numbered `token * group + head within the group`.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from . import softmax
from .codecs import convert, decode
from .storage import load_channels, load_optional

_LOG2_E = tl.constexpr(math.log2(math.e))


class Strided(NamedTuple):
    data: Tensor  # [entries, tokens, heads, channels]
    entry_stride: int
    token_stride: int
    head_stride: int
    channel_stride: int


class Shape(NamedTuple):
    """What a kernel is compiled for. A key is a value followed by the rest."""

    rows: tl.constexpr  # of a block
    value: tl.constexpr
    band: tl.constexpr  # the channels of the value in one product
    tokens: tl.constexpr = tl.constexpr(0)  # of a step
    rest: tl.constexpr = tl.constexpr(0)
    rest_padded: tl.constexpr = tl.constexpr(0)
    dtype: tl.constexpr = tl.constexpr("")  # the 16-bit type of the products' operands
    query_code: tl.constexpr = tl.constexpr("")
    capped: tl.constexpr = tl.constexpr(False)
    stages: tl.constexpr = tl.constexpr(1)
    fenced: tl.constexpr = tl.constexpr(False)  # see `Tiles`
    parked: tl.constexpr = tl.constexpr(0)  # the channels of a row of `Scratch.queries`
    overlaps: tl.constexpr = tl.constexpr(False)  # see overlap.py
    shortest: tl.constexpr = tl.constexpr(0)  # the fields of a `Cutting`, if there is one
    longest: tl.constexpr = tl.constexpr(0)
    wanted: tl.constexpr = tl.constexpr(0)


class Heads(NamedTuple):
    queries: tl.tensor  # tokens of a request; the most, if it is ragged
    group: tl.tensor  # query heads of a cache head
    blocks: tl.tensor  # programs on a stretch of the line: one for each block, or cache head
    fold: tl.tensor  # requests in an entry of q: more than 1 where each token is a request
    query_starts: tl.tensor  # int32 [requests + 1], read only if ragged
    ragged_queries: tl.tensor  # the tokens of all requests, in one entry; 0 if not ragged


class Rows(NamedTuple):
    entry: tl.tensor
    token: tl.tensor
    head: tl.tensor
    later: tl.tensor  # how many of the request's query tokens follow
    live: tl.tensor


class Statistics(NamedTuple):
    """What is read and written once for each row."""

    lse: tl.tensor
    entry_stride: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor
    sink: tl.tensor  # optional
    sink_stride: tl.tensor
    max_logits: tl.tensor  # with the strides of lse
    wants_max_logits: tl.tensor
    base_2: tl.tensor  # of lse, which is then -inf for a row with no keys


@triton.jit
def cache_head_of(heads: Heads, block: tl.tensor, shape: Shape) -> tl.tensor:
    return block // tl.cdiv(heads.queries * heads.group, shape.rows)


@triton.jit
def queries_of(heads: Heads, request: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A request's first query token and their number: none, if its offsets are impossible."""
    ragged = heads.ragged_queries > 0
    first = tl.load(heads.query_starts + request, mask=ragged, other=0)
    stop = tl.load(heads.query_starts + request + 1, mask=ragged, other=0)
    possible = (first >= 0) & (first <= stop) & (stop <= heads.ragged_queries)
    count = tl.where(ragged, tl.where(possible, stop - first, 0), heads.queries)
    return tl.where(ragged, first, request % heads.fold), count


@triton.jit
def rows_of(
    heads: Heads, request: tl.tensor, block: tl.tensor, within: tl.tensor, shape: Shape
) -> Rows:
    """The rows at the places `within` a block. Blocks are numbered through all cache heads."""
    per_head = tl.cdiv(heads.queries * heads.group, shape.rows)
    row = block % per_head * shape.rows + within
    token = row // heads.group
    head = block // per_head * heads.group + row % heads.group
    first, count = queries_of(heads, request)
    entry = tl.where(heads.ragged_queries > 0, 0, request // heads.fold)
    live = (within < shape.rows) & (token < count)
    return Rows(entry, first + token, head, count - 1 - token, live)


@triton.jit
def _offsets(tensor: "Strided | Statistics", rows: Rows) -> tl.tensor:
    return (
        rows.entry.to(tl.int64) * tensor.entry_stride
        + rows.token.to(tl.int64) * tensor.token_stride
        + rows.head.to(tl.int64) * tensor.head_stride
    )


@triton.jit
def load_query(
    q: Strided,
    rows: Rows,
    CHANNELS: tl.constexpr,
    FIRST: tl.constexpr,
    STOP: tl.constexpr,
    shape: Shape,
) -> tl.tensor:
    starts = q.data + _offsets(q, rows)
    stored = load_channels(starts, q.channel_stride, rows.live, CHANNELS, FIRST, STOP)
    return convert(decode(stored, shape.query_code), shape.dtype)


@triton.jit
def store_results(
    state: softmax.State,
    out: Strided,
    statistics: Statistics,
    rows: Rows,
    channels: tl.tensor,
    leading: tl.tensor,
    gain: tl.tensor,
    shape: Shape,
) -> None:
    """Writes the output's `channels [rows or 1, n]`, and the statistics of the `leading` rows."""
    sink = load_optional(
        statistics.sink, statistics.sink_stride, rows.head, rows.live, float("-inf")
    )
    values, lse, largest = softmax.finish(state, gain, sink)
    pointers = (out.data + _offsets(out, rows))[:, None] + channels.to(
        tl.int64
    ) * out.channel_stride
    mask = rows.live[:, None] & (channels < shape.value)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)
    rebased = tl.where(lse == float("inf"), float("-inf"), lse * _LOG2_E)
    lse = tl.where(statistics.base_2, rebased, lse)
    offsets = _offsets(statistics, rows)
    tl.store(statistics.lse + offsets, lse, mask=leading)
    tl.store(statistics.max_logits + offsets, largest, mask=leading & statistics.wants_max_logits)
