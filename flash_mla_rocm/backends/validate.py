"""Checks of what only the device can see. They synchronise, so GPU backends run them on request."""

import torch

from ..params import MlaDecodeParams, Params


def check_device_data(params: Params) -> None:
    """Raises a ValueError that names the first request whose length or pages are impossible."""
    if not isinstance(params, MlaDecodeParams):
        return
    pages, page_size = params.cache.data.shape[:2]
    table, lengths = params.block_table, params.lengths.long()
    capacity = table.shape[1] * page_size

    bad_lengths = ((lengths < 0) | (lengths > capacity)).nonzero()
    if len(bad_lengths):
        request = int(bad_lengths[0])
        raise ValueError(
            f"cache_seqlens: request {request} has length {int(lengths[request])}, "
            f"but its row of block_table holds 0 to {capacity} tokens"
        )

    live = torch.arange(table.shape[1], device=table.device) * page_size < lengths[:, None]
    bad_pages = (live & (table >= pages)).nonzero()
    if len(bad_pages):
        request, column = bad_pages[0].tolist()
        raise ValueError(
            f"block_table: request {request} uses page {int(table[request, column])}, "
            f"but k_cache has {pages} pages"
        )
