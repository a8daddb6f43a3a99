"""Checks of what only the device can see. They synchronise, so GPU backends run them on request."""

import torch
from torch import Tensor

from ..params import MlaDecodeParams, Params, Ragged, WriteCacheParams


def check_device_data(params: Params) -> None:
    """Raises a ValueError that names the first request or token whose numbers are impossible.

    A sparse call has none: its indices are skipped, and its lengths clamped, by definition.
    """
    if isinstance(params, WriteCacheParams):
        _check_slots(params)
    elif isinstance(params, MlaDecodeParams):
        if params.ragged is None:
            _check_table(params)
        else:
            _check_ragged(params, params.ragged)


def _first(wrong: Tensor) -> int | None:
    """The first index on axis 0 at which `wrong` holds."""
    found = wrong.nonzero()
    return int(found[0, 0]) if len(found) else None


def _check_slots(params: WriteCacheParams) -> None:
    slots, capacity = params.slots, params.cache.slots
    if slots is not None and (token := _first(slots.long() >= capacity)) is not None:
        raise ValueError(
            f"slot_mapping: token {token} has slot {int(slots[token])}, "
            f"but kv_cache has {capacity} slots"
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


def _check_offsets(name: str, starts: Tensor, target: str, size: int) -> Tensor:
    """Returns how many entries of `target` each request has."""
    first, end = starts[:-1].long(), starts[1:].long()
    if (request := _first((first < 0) | (end < first) | (end > size))) is not None:
        raise ValueError(
            f"{name}: request {request} runs from {int(first[request])} to {int(end[request])}, "
            f"but offsets must not fall, and {target} has {size} entries"
        )
    return end - first


def _check_ragged(params: MlaDecodeParams, ragged: Ragged) -> None:
    pages, page_size = params.cache.data.shape[:2]
    table, last = params.block_table[0], params.lengths
    queries = _check_offsets("qo_indptr", ragged.query_starts, "q", params.out.shape[1])
    if (request := _first(queries > ragged.max_queries)) is not None:
        raise ValueError(
            f"max_seqlen_q: request {request} has {int(queries[request])} query tokens, "
            f"more than {ragged.max_queries}"
        )

    counts = _check_offsets("kv_indptr", ragged.page_starts, "kv_indices", len(table))
    if (request := _first((counts > 0) & ((last < 0) | (last > page_size)))) is not None:
        raise ValueError(
            f"kv_last_page_lens: request {request} has {int(last[request])} tokens in its last "
            f"page, but a page holds 0 to {page_size}"
        )

    listed = table[int(ragged.page_starts[0]) : int(ragged.page_starts[-1])]
    if (entry := _first(listed >= pages)) is not None:
        raise ValueError(
            f"kv_indices: request {_first(counts.cumsum(0) > entry)} uses page "
            f"{int(listed[entry])}, but kv_buffer has {pages} pages"
        )
