"""Where a request's tokens are.

A locator is a jit function `(source, request, first, stop, TOKENS)`. For the `TOKENS` tokens from
`first` it returns their pages, their places within them, whether each is to be read, and whether
each shows an error of the caller's. Tokens from `stop` on are neither.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class PageTable(NamedTuple):
    ids: tl.tensor  # int32 [requests, columns]
    request_stride: tl.tensor
    column_stride: tl.tensor
    pages: tl.tensor  # in the cache
    page_size: tl.constexpr


@triton.jit
def locate_paged(
    table: PageTable, request: tl.tensor, first: tl.tensor, stop: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`first` is a multiple of `TOKENS` below `stop`. The tokens of a negative id are skipped."""
    steps = tl.arange(0, TOKENS)
    live = steps < stop - first
    ids = table.ids + request.to(tl.int64) * table.request_stride
    if table.page_size % TOKENS == 0:
        column = (first // table.page_size).to(tl.int64)
        page = tl.load(ids + column * table.column_stride) + tl.zeros([TOKENS], tl.int32)
        place = first % table.page_size + steps
    else:
        columns = ((first + steps) // table.page_size).to(tl.int64)
        page = tl.load(ids + columns * table.column_stride, mask=live, other=-1)
        place = (first + steps) % table.page_size
    return page, place, live & (page >= 0) & (page < table.pages), live & (page >= table.pages)
