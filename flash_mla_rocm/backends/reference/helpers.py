"""Writing and reading a cache, and finding slots in it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...checks import INT32_MAX
from ...params import ReadCacheParams, TopkToSlotsParams, WriteCacheParams
from .codec import read_tokens, write_tokens
from .softmax import CHUNK_TOKENS


def chunks(count: int, device: torch.device) -> Iterator[Tensor]:
    for start in range(0, count, CHUNK_TOKENS):
        yield torch.arange(start, min(start + CHUNK_TOKENS, count), device=device)


def write_cache(params: WriteCacheParams) -> None:
    n, m, _ = params.source.shape
    page_size = params.cache.data.shape[1]
    sources = [part for part in (params.source, params.source_pe) if part is not None]
    for tokens in chunks(n * m, params.source.device):
        slots = tokens if params.slots is None else params.slots[tokens].long()
        inside = (slots >= 0) & (slots < params.cache.slots)
        tokens, slots = tokens[inside], slots[inside]
        if not len(tokens):
            continue
        values = torch.cat([part[tokens // m, tokens % m] for part in sources], dim=-1)
        if params.scale is not None:
            values = values.float() / params.scale
        write_tokens(params.cache, (slots // page_size, slots % page_size), values[:, None])


def read_cache(params: ReadCacheParams) -> None:
    page_size = params.out.shape[1]
    for slots in chunks(params.cache.slots, params.out.device):
        where = slots // page_size, slots % page_size
        params.out[where] = read_tokens(params.cache, where).to(params.out.dtype)


def topk_to_slots(params: TopkToSlotsParams) -> None:
    table, page_size = params.block_table, params.page_size
    params.out.fill_(-1)
    for request, positions in enumerate(params.positions):
        inside = (positions >= 0) & ((positions // page_size) < table.shape[1])
        positions = positions[inside]
        slots = table[request, positions // page_size].long() * page_size + positions % page_size
        params.out[request][inside] = slots.masked_fill((slots < 0) | (slots > INT32_MAX), -1).int()
