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
def _judge(table: Ids, page: tl.tensor, place: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, ...]:
    """The tokens of a negative page are skipped; a page beyond the cache is an error."""
    return page, place, live & (page >= 0) & (page < table.limit), live & (page >= table.limit)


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
def locate_in_pages(
    table: Ids, first: tl.tensor, stop: tl.tensor, TOKENS: tl.constexpr, RUN: tl.constexpr = 1
) -> tuple[tl.tensor, ...]:
    """`first` and the page size are multiples of `RUN`, and `stop` is rounded up to one.

    Put this way, Triton can tell that the tokens of a run are adjacent and alike.
    """
    steps = tl.arange(0, TOKENS)
    live = steps // RUN * RUN < stop - first
    column, run = divide(first // RUN + steps // RUN, table.page_size // RUN)
    if table.start.dtype.is_ptr():
        page = tl.load(table.start + column.to(tl.int64) * table.stride, mask=live, other=-1)
    else:
        page = table.start + column
    return _judge(table, page, run * RUN + steps % RUN, live)


@triton.jit
def locate_slots(
    slots: Ids, first: tl.tensor, stop: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A slot outside the cache is skipped, and is no error."""
    steps = tl.arange(0, TOKENS)
    pointers = slots.start + (first + steps).to(tl.int64) * slots.stride
    slot = tl.load(pointers, mask=steps < stop - first, other=-1)
    page, place = divide(slot, slots.page_size)
    return page, place, (slot >= 0) & (slot < slots.limit), tl.zeros([TOKENS], tl.int1)
