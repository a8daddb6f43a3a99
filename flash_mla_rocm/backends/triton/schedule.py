"""The line of requests that reference/schedule.py defines: the scheduler, and a program's share.

Positions on the line are 64-bit. How long the requests are is told by a jit function
`LENGTH(batch, requests, live)`, which reads nothing for a request that is not live.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...params import PLAN_COLUMNS, TILE_TOKENS

TILE = tl.constexpr(TILE_TOKENS)
_COLUMNS = tl.constexpr(PLAN_COLUMNS)
_SCAN = tl.constexpr(1024)  # lengths read in one step
ANY_LENGTH = tl.constexpr(2**31 - 1)


class Line(NamedTuple):
    requests: tl.tensor
    request_cost: tl.tensor
    capacity: tl.tensor  # a longer request is an error, and takes one tile like an empty one


class Share(NamedTuple):
    """The stretch of the line that one program takes. Stretches are numbered along the line."""

    number: tl.tensor
    begin: tl.tensor
    end: tl.tensor  # exclusive
    part_units: tl.tensor  # the length of a part
    slices: tl.tensor  # the stretches in a part


@triton.jit
def listed_length(lengths: tl.tensor, requests: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(lengths + requests, mask=live, other=0)


@triton.jit
def tiles_of(line: Line, length: tl.tensor) -> tl.tensor:
    counted = (length > 0) & (length <= line.capacity)
    return (tl.where(counted, length, 1) - 1) // TILE + 1


@triton.jit
def _costs(
    line: Line,
    batch: "Any",  # quoted, since Triton evaluates annotations and knows only its own names
    requests: tl.tensor,
    LENGTH: tl.constexpr,
) -> tl.tensor:
    """The units that each of `requests` takes; none beyond the batch."""
    live = requests < line.requests
    lengths = LENGTH(batch, requests, live)
    return tl.where(live, tiles_of(line, lengths) + line.request_cost, 0).to(tl.int64)


@triton.jit
def _measure(
    line: Line, batch: "Any", request: tl.tensor, LENGTH: tl.constexpr, SCAN: tl.constexpr = _SCAN
) -> tuple[tl.tensor, tl.tensor]:
    """The length of the line, and where `request` starts on it."""
    total = tl.zeros([SCAN], tl.int64)
    before = tl.zeros([SCAN], tl.int64)
    for first in range(0, line.requests, SCAN):
        requests = first + tl.arange(0, SCAN)
        costs = _costs(line, batch, requests, LENGTH)
        total += costs
        before += tl.where(requests < request, costs, 0)
    return tl.sum(total), tl.sum(before)


@triton.jit
def _seek(
    line: Line,
    batch: "Any",
    request: tl.tensor,
    start: tl.tensor,
    position: tl.tensor,
    LENGTH: tl.constexpr,
    SCAN: tl.constexpr = _SCAN,
) -> tuple[tl.tensor, tl.tensor]:
    """Moves on from `request`, at `start`, to the request that holds `position`, and its start."""
    while (request < line.requests) & (start + _costs(line, batch, request, LENGTH) <= position):
        costs = _costs(line, batch, request + tl.arange(0, SCAN), LENGTH)
        passed = (costs > 0) & (start + tl.cumsum(costs, 0) <= position)
        request += tl.sum(passed.to(tl.int32))
        start += tl.sum(tl.where(passed, costs, 0))
    return request, start


@triton.jit
def _part_units(total: tl.tensor, parts: tl.tensor) -> tl.tensor:
    return tl.maximum((total + parts - 1) // parts, 1)


@triton.jit
def place_in_grid(blocks: tl.tensor, parts: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's block of rows, part and slice. Readers of the same tokens are adjacent."""
    program = tl.program_id(0)
    return program % blocks, program // blocks % parts, program // blocks // parts


@triton.jit
def planned_request(plan: tl.tensor, part: tl.tensor, planned: tl.tensor) -> tl.tensor:
    """The request at which the plan says that `part` begins. It may be any integer."""
    return tl.load(plan + part * _COLUMNS, mask=planned != 0, other=0)


@triton.jit
def find_share(
    line: Line,
    batch: "Any",
    hint: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    cut: tl.tensor,
    cuts: tl.tensor,
    LENGTH: tl.constexpr,
    SCAN: tl.constexpr = _SCAN,
) -> tuple[Share, tl.tensor, tl.tensor]:
    """Slice `cut` of the `cuts` of a part, with the first request in it and that request's start.

    The pass that measures the line also finds where the plan's request `hint` starts. If that is
    right there is nothing to search for; if it is early, the search goes on from there.
    """
    hint = tl.minimum(tl.maximum(hint, 0), line.requests)
    total, hint_start = _measure(line, batch, hint, LENGTH, SCAN)
    units = _part_units(total, parts)
    # No stretch may be empty before the line ends, so that a request's stretches are consecutive.
    slices = tl.minimum(units, cuts).to(tl.int32)
    number = part * slices + cut
    begin = tl.minimum(number * units // slices, total)
    end = tl.minimum((number + 1) * units // slices, total)
    usable = hint_start <= begin
    request, start = tl.where(usable, hint, 0), tl.where(usable, hint_start, 0)
    request, start = _seek(line, batch, request, start, begin, LENGTH, SCAN)
    return Share(number, begin, tl.where(cut < slices, end, 0), units, slices), request, start


@triton.jit
def tokens_in(
    share: Share, origin: tl.tensor, tiles: tl.tensor, length: tl.tensor, split: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first token that `share` takes of the request at `origin`, and the one after its last."""
    first_tile = tl.maximum(share.begin - origin, 0)
    stop_tile = tl.where(split != 0, tl.minimum(share.end - origin, tiles), tiles)
    return first_tile.to(tl.int32) * TILE, tl.minimum(stop_tile * TILE, length).to(tl.int32)


@triton.jit
def stretch_at(share: Share, position: tl.tensor) -> tl.tensor:
    """The number of the stretch that holds `position`."""
    return (((position + 1) * share.slices - 1) // share.part_units).to(tl.int32)


@triton.jit
def _write_row(
    line: Line,
    lengths: tl.tensor,
    plan: tl.tensor,
    part: tl.tensor,
    units: tl.tensor,
    total: tl.tensor,
) -> None:
    columns = tl.arange(0, _COLUMNS)
    row = tl.zeros([_COLUMNS], tl.int32)
    request = tl.zeros([], tl.int32)
    start = tl.zeros([], tl.int64)
    for side in tl.static_range(2):
        position = tl.minimum((part + side) * units, total)
        request, start = _seek(line, lengths, request, start, position, listed_length)
        tile = tl.maximum(position - start - line.request_cost, 0).to(tl.int32)
        row = tl.where(columns == 2 * side, request, tl.where(columns == 2 * side + 1, tile, row))
    tl.store(plan + part * _COLUMNS + columns, row)


@triton.jit
def _write_num_splits(
    line: Line, lengths: tl.tensor, num_splits: tl.tensor, units: tl.tensor
) -> None:
    tl.store(num_splits, 0)
    start = tl.zeros([], tl.int64)
    earlier = tl.zeros([], tl.int32)
    for first in range(0, line.requests, _SCAN):
        requests = first + tl.arange(0, _SCAN)
        live = requests < line.requests
        costs = _costs(line, lengths, requests, listed_length)
        ends = start + tl.cumsum(costs, 0)
        crossed = (ends - 1) // units - (ends - costs + line.request_cost) // units
        splits = tl.where(live, crossed + 1, 0).to(tl.int32)
        tl.store(num_splits + 1 + requests, earlier + tl.cumsum(splits, 0), mask=live)
        start += tl.sum(costs)
        earlier += tl.sum(splits)


@triton.jit(do_not_specialize=["lengths", "plan", "num_splits", "requests", "request_cost"])
def schedule_kernel(
    lengths: tl.tensor,
    plan: tl.tensor,
    num_splits: tl.tensor,
    requests: tl.int32,
    request_cost: tl.int32,
) -> None:
    """One program for each row of the plan, and a last one for `num_splits`."""
    line = Line(requests, request_cost, ANY_LENGTH)
    part = tl.program_id(0)
    parts = tl.num_programs(0) - 1
    total, _ = _measure(line, lengths, requests, listed_length)
    units = _part_units(total, parts)
    if part < parts:
        _write_row(line, lengths, plan, part, units, total)
    else:
        _write_num_splits(line, lengths, num_splits, units)
