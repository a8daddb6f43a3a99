"""The line of paged attention. What stands on it is an item: one block of a request's query rows.

An item is as long as the tokens that its rows can see, so a prefill is shared out as evenly as a
decode, and tiles that causality or the window hide are on nobody's stretch.

Every request has as many items as the longest needs, unless that would leave most of them without
rows. Then request `r` begins at item `its first row // rows of a block + r`, which wastes at most
one item a request, and which a binary search of the offsets inverts without any table.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .rows import Heads, queries_of
from .schedule import TILE
from .storage import load_optional

SCAN = tl.constexpr(256)  # items measured in one step: few, since each takes a search


class Table(NamedTuple):
    """See `params.PageTable`."""

    starts: tl.tensor  # optional
    starts_stride: tl.tensor
    lengths: tl.tensor  # optional
    lengths_stride: tl.tensor
    columns: tl.tensor
    page_size: tl.tensor
    capacity: tl.tensor  # the most tokens that the kernel can count


class Window(NamedTuple):
    """How far a query sees before and after its own position. 2 ** 31 - 1 is no limit."""

    left: tl.tensor
    right: tl.tensor


class Batch(NamedTuple):
    heads: Heads
    table: Table
    window: Window
    requests: tl.tensor
    rows: tl.tensor  # of a block
    search: tl.tensor  # the first step of the binary search, or 0 if all have as many items


class Item(NamedTuple):
    request: tl.tensor
    block: tl.tensor  # among the request's blocks for one cache head
    used: tl.tensor  # whether it has rows
    valid: tl.tensor  # if not, the caller erred, and it has no tokens
    queries: tl.tensor  # of the request
    keys: tl.tensor  # likewise
    begin: tl.tensor  # the first token that any of its rows sees
    base: tl.tensor  # the start of that token's tile
    length: tl.tensor  # from `base` to the last token that any sees


@triton.jit
def visible_from(window: Window, keys: tl.tensor, later: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first and the last token seen by the query that `later` others follow."""
    position = keys - 1 - later
    behind = tl.maximum(position, 0)
    return behind - tl.minimum(behind, window.left), position + tl.minimum(later, window.right)


@triton.jit
def blocks_of_a_head(batch: Batch) -> tl.tensor:
    return tl.cdiv(batch.heads.queries * batch.heads.group, batch.rows)


@triton.jit
def _first_item(batch: Batch, requests: tl.tensor, live: tl.tensor) -> tl.tensor:
    first = tl.load(batch.heads.query_starts + requests, mask=live, other=0)
    first = tl.minimum(tl.maximum(first, 0), batch.heads.ragged_queries)
    return first * batch.heads.group // batch.rows + requests


@triton.jit
def count_items(batch: Batch) -> tl.tensor:
    searched = batch.search > 0
    alike = batch.requests * blocks_of_a_head(batch)
    return tl.where(searched, _first_item(batch, batch.requests, searched), alike)


@triton.jit
def _owner(batch: Batch, items: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The request and block of each. The request exists, whatever the item and the offsets."""
    if batch.search > 0:
        request = tl.zeros_like(items)
        step = batch.search
        while step > 0:
            probe = tl.minimum(request + step, batch.requests - 1)
            request = tl.where(_first_item(batch, probe, True) <= items, probe, request)
            step //= 2
        block = items - _first_item(batch, request, True)
    else:
        request = tl.minimum(items // blocks_of_a_head(batch), batch.requests - 1)
        block = items - request * blocks_of_a_head(batch)
    return request, block


@triton.jit
def _keys_of(table: Table, requests: tl.tensor) -> tl.tensor:
    """-1 for a request whose offsets or length are impossible."""
    first = load_optional(table.starts, table.starts_stride, requests, True, 0)
    stop = load_optional(table.starts, table.starts_stride, requests + 1, True, table.columns)
    room = (stop - first).to(tl.int64) * table.page_size
    listed = load_optional(table.lengths, table.lengths_stride, requests, True, 0)
    keys = tl.where(table.lengths_stride >= 0, listed, room)
    possible = (first >= 0) & (first <= stop) & (stop <= table.columns)
    possible &= (keys >= 0) & (keys <= tl.minimum(room, table.capacity))
    return tl.where(possible, keys, -1).to(tl.int32)


@triton.jit
def item_at(batch: Batch, items: tl.tensor) -> Item:
    request, block = _owner(batch, items)
    queries = queries_of(batch.heads, request)[1]
    keys = _keys_of(batch.table, request)
    first_query = block * batch.rows // batch.heads.group
    last_query = tl.minimum(((block + 1) * batch.rows - 1) // batch.heads.group, queries - 1)
    used = (block >= 0) & (block < blocks_of_a_head(batch)) & (first_query < queries)
    valid = (keys >= 0) & (queries <= batch.heads.queries)
    begin = visible_from(batch.window, keys, queries - 1 - first_query)[0]
    last = visible_from(batch.window, keys, queries - 1 - last_query)[1]
    base = begin // TILE * TILE
    length = tl.where(used & valid, tl.maximum(last + 1 - base, 0), 0)
    return Item(request, block, used, valid, queries, keys, begin, base, length)


@triton.jit
def item_length(batch: Batch, items: tl.tensor, live: tl.tensor) -> tl.tensor:
    return item_at(batch, tl.where(live, items, 0)).length
