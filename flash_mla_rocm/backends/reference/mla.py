"""Dense MLA decode, one request at a time."""

from collections.abc import Iterator

import torch
from einops import rearrange
from torch import Tensor

from ...params import MlaDecodeParams
from .codec import read_tokens
from .paged import Request
from .softmax import CHUNK_ROWS, CHUNK_TOKENS, RunningAttention


def mla_decode(params: MlaDecodeParams) -> None:
    step = max(CHUNK_ROWS // params.out.shape[2], 1)
    for request in _requests(params):
        for first in request.queries[::step]:
            _attend(params, request, first, min(first + step, request.queries.stop))


def _requests(params: MlaDecodeParams) -> Iterator[Request]:
    table, lengths = params.block_table, params.lengths.tolist()
    if params.ragged is None:
        for number, length in enumerate(lengths):
            yield Request(number, number, range(params.out.shape[1]), table[number], length)
        return
    query_starts = params.ragged.query_starts.tolist()
    page_starts = params.ragged.page_starts.tolist()
    for number, last_page in enumerate(lengths):
        pages = table[0, page_starts[number] : page_starts[number + 1]]
        length = (len(pages) - 1) * params.cache.data.shape[1] + last_page if len(pages) else 0
        yield Request(number, 0, range(*query_starts[number : number + 2]), pages, length)


def _scale_of(scales: Tensor | None, request: Request) -> float:
    return 1.0 if scales is None else float(scales[request.number % len(scales)])


def _attend(params: MlaDecodeParams, request: Request, first: int, end: int) -> None:
    _, page_size, h_kv, _ = params.cache.data.shape
    entry, length = request.entry, request.length
    q = torch.cat([part[entry, first:end].float() for part in params.q_parts()], dim=-1)
    k_scale = _scale_of(params.k_scale, request)
    attention = RunningAttention(
        rearrange(q, "s (h g) d -> s h g d", h=h_kv),
        params.scale * _scale_of(params.q_scale, request) * k_scale,
        params.out.shape[3],
        params.logit_cap,
    )
    last_visible = torch.arange(first, end, device=q.device) + length - request.queries.stop
    if not params.causal:
        last_visible = torch.full_like(last_visible, length - 1)

    for start in range(0, length, CHUNK_TOKENS):
        tokens = torch.arange(start, min(start + CHUNK_TOKENS, length), device=q.device)
        pages = request.pages[tokens // page_size]
        tokens, pages = tokens[pages >= 0], pages[pages >= 0]
        if len(tokens):
            keys = read_tokens(params.cache, (pages.long(), tokens % page_size))
            attention.absorb(keys, tokens <= last_visible[:, None, None])

    out, lse = attention.result()
    params.out[entry, first:end] = out * k_scale
    params.lse[entry, :, first:end] = lse.T
