"""Where a request's tokens are.

A locator is a jit function `(source, first, stop, TOKENS)`. For the `TOKENS` tokens from `first`
it returns their pages, their places within them, whether each is to be read, and whether each
shows an error of the caller's. Tokens from `stop` on are neither.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Ids(NamedTuple):
    """One request's list of pages, or of slots."""

    start: tl.tensor  # points to int32; or is the first page itself, if they are consecutive
    stride: tl.tensor
    limit: tl.tensor  # the pages, or slots, of the cache
    page_size: tl.tensor


@triton.jit
def divide(number: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder of int32 numbers taken as unsigned, which is the cheaper division."""
    quotient = (number.to(tl.uint32) // size.to(tl.uint32)).to(tl.int32)
    return quotient, number - quotient * size


@triton.jit
def _exists(ids: Ids, number: tl.tensor) -> tl.tensor:
    return number.to(tl.uint32) < ids.limit.to(tl.uint32)


@triton.jit
def _judge(table: Ids, page: tl.tensor, place: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, ...]:
    """The tokens of a negative page are skipped; a page beyond the cache is an error."""
    return page, place, live & _exists(table, page), live & (page >= table.limit)


@triton.jit
def locate_in_one_page(
    table: Ids, first: tl.tensor, stop: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """`first` is below `stop`. It and the page size are multiples of `TOKENS`."""
    steps = tl.arange(0, TOKENS)
    column, place = divide(first, table.page_size)
    page = tl.load(table.start + column.to(tl.int64) * table.stride) + tl.zeros([TOKENS], tl.int32)
    return _judge(table, page, place + steps, steps < stop - first)


@triton.jit
def _page_at(table: Ids, column: tl.tensor, live: tl.tensor) -> tl.tensor:
    if table.start.dtype.is_ptr():
        return tl.load(table.start + column.to(tl.int64) * table.stride, mask=live, other=-1)
    else:
        return table.start + column


@triton.jit
def locate_in_pages(
    table: Ids, first: tl.tensor, stop: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    steps = tl.arange(0, TOKENS)
    live = steps < stop - first
    column, place = divide(first + steps, table.page_size)
    return _judge(table, _page_at(table, column, live), place, live)


@triton.jit
def locate_in_own_pages(
    table: Ids, first: tl.tensor, stop: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The page size is 1."""
    steps = tl.arange(0, TOKENS)
    live = steps < stop - first
    return _judge(table, _page_at(table, first + steps, live), tl.zeros([TOKENS], tl.int32), live)


@triton.jit
def locate_runs(
    table: Ids, first: tl.tensor, stop: tl.tensor, RUNS: tl.constexpr, RUN: tl.constexpr
) -> tuple[tuple[tl.tensor, ...], tl.tensor]:
    """The same for runs of `RUN` tokens, which divides `first` and the page size.

    Places count runs. Also returns whether all are known to be read.
    """
    if RUN == 1:
        return locate_in_pages(table, first, stop, RUNS), tl.zeros([], tl.int1)
    else:
        runs, in_page = tl.arange(0, RUNS), table.page_size // RUN
        pages, places = tl.zeros([RUNS], tl.int32), tl.zeros([RUNS], tl.int32)
        column, place = divide(first // RUN, in_page)
        intact = tl.full([], 1, tl.int1)
        # One by one, or Triton would pass the ids through shared memory for each of their uses.
        for run in tl.static_range(RUNS):
            page = _page_at(table, column, run * RUN < stop - first)
            intact &= _exists(table, page)
            pages, places = tl.where(runs == run, page, pages), tl.where(runs == run, place, places)
            ends = place + 1 == in_page
            column, place = column + ends.to(tl.int32), tl.where(ends, 0, place + 1)
        return _judge(table, pages, places, runs * RUN < stop - first), intact


@triton.jit
def spread(by_run: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """For each token, that of its run. A thread then works it out once for all that it has."""
    if RUN == 1:
        return by_run
    else:
        RUNS: tl.constexpr = by_run.shape[0]
        repeated = tl.reshape(tl.broadcast_to(by_run[:, None], [RUNS, RUN]), [RUNS * RUN])
        return tl.max_constancy(repeated, RUN)


@triton.jit
def locate_in_sequence(
    slots: Ids, first: tl.tensor, stop: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """For a cache that is like one long page. A slot outside it is skipped, and is no error."""
    steps = tl.arange(0, TOKENS)
    pointers = slots.start + (first + steps).to(tl.int64) * slots.stride
    slot = tl.load(pointers, mask=steps < stop - first, other=-1)
    return tl.zeros([TOKENS], tl.int32), slot, _exists(slots, slot), tl.zeros([TOKENS], tl.int1)


@triton.jit
def locate_slots(
    slots: Ids, first: tl.tensor, stop: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    _, slot, present, faulty = locate_in_sequence(slots, first, stop, TOKENS)
    page, place = divide(slot, slots.page_size)
    return page, place, present, faulty
