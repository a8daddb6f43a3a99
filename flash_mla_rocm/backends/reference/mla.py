"""Dense MLA decode, one request at a time."""

import torch
from einops import rearrange

from ...params import MlaDecodeParams
from .softmax import CHUNK_ROWS, CHUNK_TOKENS, RunningAttention


def mla_decode(params: MlaDecodeParams) -> None:
    _, s_q, h_q, _ = params.out.shape
    step = max(CHUNK_ROWS // h_q, 1)
    for request, length in enumerate(params.lengths.tolist()):
        for first in range(0, s_q, step):
            _attend(params, request, length, slice(first, first + step))


def _attend(params: MlaDecodeParams, request: int, length: int, queries: slice) -> None:
    _, s_q, _, d_v = params.out.shape
    _, page_size, h_kv, _ = params.cache.data.shape
    q = torch.cat([part[request, queries] for part in params.q_parts()], dim=-1)
    attention = RunningAttention(rearrange(q, "s (h g) d -> s h g d", h=h_kv), params.scale, d_v)
    last_visible = torch.arange(length - s_q, length, device=q.device)[queries]
    if not params.causal:
        last_visible = torch.full_like(last_visible, length - 1)

    for start in range(0, length, CHUNK_TOKENS):
        tokens = torch.arange(start, min(start + CHUNK_TOKENS, length), device=q.device)
        pages = params.block_table[request, tokens // page_size]
        tokens, pages = tokens[pages >= 0], pages[pages >= 0]
        if len(tokens):
            keys = params.cache.data[pages.long(), tokens % page_size]
            attention.absorb(keys, tokens <= last_visible[:, None])

    out, lse = attention.result()
    params.out[request, queries] = out
    params.lse[request, :, queries] = lse.T
