"""Checks of what only the device can see. They synchronise, so GPU backends run them on request."""

import torch
from torch import Tensor

from ..limits import LENGTH
from ..params import (
    MlaDecodeParams,
    PagedAttentionParams,
    Params,
    Ragged,
    WriteCacheParams,
    WritePagesParams,
)


def check_device_data(params: Params) -> None:
    """Raises a ValueError that names the first request or token whose numbers are impossible.

    A sparse call has none: its indices are skipped, and its lengths clamped, by definition.
    """
    if isinstance(params, WriteCacheParams):
        _check_slots(params.slots, "kv_cache", params.cache.slots)
    elif isinstance(params, WritePagesParams):
        _check_slots(params.slots, "key_cache", params.keys.slots)
    elif isinstance(params, PagedAttentionParams):
        _check_paged(params)
    elif isinstance(params, MlaDecodeParams):
        if params.ragged is None:
            _check_table(params)
        else:
            _check_ragged(params, params.ragged)


def _first(wrong: Tensor) -> int | None:
    """The first index on axis 0 at which `wrong` holds."""
    found = wrong.nonzero()
    return int(found[0, 0]) if len(found) else None


def _check_slots(slots: Tensor | None, cache: str, capacity: int) -> None:
    if slots is not None and (token := _first(slots.long() >= capacity)) is not None:
        raise ValueError(
            f"slot_mapping: token {token} has slot {int(slots[token])}, "
            f"but {cache} has {capacity} slots"
        )


def _check_table(params: MlaDecodeParams) -> None:
    pages, page_size = params.cache.data.shape[:2]
    table, lengths = params.block_table, params.lengths.long()
    capacity = table.shape[1] * page_size
    if (request := _first((lengths < 0) | (lengths > capacity))) is not None:
        raise ValueError(
            f"cache_seqlens: request {request} has length {int(lengths[request])}, "
            f"but its row of block_table holds 0 to {capacity} tokens"
        )

    live = torch.arange(table.shape[1], device=table.device) * page_size < lengths[:, None]
    outside = live & (table >= pages)
    if (request := _first(outside)) is not None:
        page = int(table[request][outside[request]][0])
        raise ValueError(
            f"block_table: request {request} uses page {page}, but k_cache has {pages} pages"
        )


def check_offsets(name: str, starts: Tensor, target: str, size: int | None) -> Tensor:
    """Returns how many entries of `target` each request has."""
    first, end = starts[:-1].long(), starts[1:].long()
    wrong = (first < 0) | (end < first)
    if (request := _first(wrong if size is None else wrong | (end > size))) is not None:
        bound = "or be negative" if size is None else f"and {target} has {size} entries"
        raise ValueError(
            f"{name}: request {request} runs from {int(first[request])} to {int(end[request])}, "
            f"but offsets must not fall, {bound}"
        )
    return end - first


def _check_ragged(params: MlaDecodeParams, ragged: Ragged) -> None:
    pages, page_size = params.cache.data.shape[:2]
    table, last = params.block_table[0], params.lengths
    queries = check_offsets("qo_indptr", ragged.query_starts, "q", params.out.shape[1])
    if (request := _first(queries > ragged.max_queries)) is not None:
        raise ValueError(
            f"max_seqlen_q: request {request} has {int(queries[request])} query tokens, "
            f"more than {ragged.max_queries}"
        )

    counts = check_offsets("kv_indptr", ragged.page_starts, "kv_indices", len(table))
    if (request := _first((counts > 0) & ((last < 0) | (last > page_size)))) is not None:
        raise ValueError(
            f"kv_last_page_lens: request {request} has {int(last[request])} tokens in its last "
            f"page, but a page holds 0 to {page_size}"
        )

    _check_longest("kv_indptr", (counts - 1) * page_size + last)

    listed = table[int(ragged.page_starts[0]) : int(ragged.page_starts[-1])]
    if (entry := _first(listed >= pages)) is not None:
        raise ValueError(
            f"kv_indices: request {_first(counts.cumsum(0) > entry)} uses page "
            f"{int(listed[entry])}, but kv_buffer has {pages} pages"
        )


def check_lengths(name: str, lengths: Tensor, capacities: Tensor) -> None:
    if (request := _first((lengths < 0) | (lengths > capacities))) is not None:
        raise ValueError(
            f"{name}: request {request} has length {int(lengths[request])}, "
            f"but its pages hold 0 to {int(capacities[request])} tokens"
        )
    _check_longest(name, lengths)


def _check_longest(name: str, lengths: Tensor) -> None:
    if (request := _first(lengths > LENGTH.most)) is not None:
        LENGTH.check(f"{name}: request {request}", int(lengths[request]))


def _check_paged(params: PagedAttentionParams) -> None:
    """The adapters have several names for each tensor, so these errors describe it."""
    if params.query_starts is not None:
        queries = check_offsets("query offsets", params.query_starts, "q", params.q.shape[1])
        if (request := _first(queries > params.max_queries)) is not None:
            raise ValueError(
                f"query offsets: request {request} has {int(queries[request])} query tokens, "
                f"more than the stated maximum of {params.max_queries}"
            )

    ids, starts, lengths = params.table
    pages, page_size = len(params.keys.data), params.keys.page_size
    if ids is None:
        assert starts is not None
        first, counts = starts[:-1], check_offsets("key offsets", starts, "k", pages)
    elif starts is None:
        counts = torch.full((len(ids),), ids.shape[1], device=ids.device)
        first = counts.cumsum(0) - counts
    else:
        first = starts[:-1]
        counts = check_offsets("page offsets", starts, "the page table", ids.shape[1])
    if lengths is not None:
        check_lengths("lengths", lengths, counts * page_size)
        counts = (lengths.long() + page_size - 1) // page_size
    else:
        _check_longest("key offsets", counts * page_size)
    if ids is None:
        return

    # How many ids before each entry are past the cache; a request's live stretch must add none.
    flat = ids.flatten()
    before = torch.nn.functional.pad((flat >= pages).cumsum(0), (1, 0))
    if (request := _first(before[first + counts] > before[first])) is not None:
        own = flat[int(first[request]) :]
        raise ValueError(
            f"page table: request {request} uses page {int(own[own >= pages][0])}, "
            f"but the cache has {pages} pages"
        )
