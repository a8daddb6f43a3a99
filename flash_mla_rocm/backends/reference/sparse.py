"""Sparse decode and prefill, a few query tokens at a time."""

from collections.abc import Iterator, Sequence

import torch
from einops import rearrange
from torch import Tensor

from ...params import Selection, SparseDecodeParams, SparsePrefillParams
from .codec import read_tokens
from .softmax import CHUNK_ROWS, CHUNK_TOKENS, RunningAttention

_GATHERED_TOKENS = 4 * CHUNK_TOKENS  # 18 MiB of float32 keys of 576 channels


def sparse_decode(params: SparseDecodeParams) -> None:
    b, s_q, h_q, d_v = params.out.shape
    topk = max(each.indices.shape[2] for each in params.selections)
    # A batched product may order its sums by the size of the batch.
    keys = _GATHERED_TOKENS if params.cutting else topk
    for queries in _query_chunks(b * s_q, h_q, keys, params.out.device):
        entry, token = queries // s_q, queries % s_q
        selections = [
            Selection(
                cache, indices[entry, token, None], None if lengths is None else lengths[entry]
            )
            for cache, indices, lengths in params.selections
        ]
        attention = _attend(params.q[entry, token], selections, params.scale, d_v)
        out, lse = _results(attention, params.sink, h_q)
        params.out[entry, token] = out.to(params.out.dtype)
        params.lse[entry, :, token] = lse


def sparse_prefill(params: SparsePrefillParams) -> None:
    s_q, h_q, d_v = params.out.shape
    cache, indices, lengths = params.selection
    _, h_kv, topk = indices.shape
    for queries in _query_chunks(s_q, h_q, h_kv * topk, params.out.device):
        selection = Selection(
            cache, indices[queries], None if lengths is None else lengths[queries]
        )
        attention = _attend(params.q[queries], [selection], params.scale, d_v)
        out, lse = _results(attention, params.sink, h_q)
        params.out[queries] = out.to(params.out.dtype)
        params.lse[queries] = lse
        params.max_logits[queries] = attention.max.reshape(-1, h_q)


def _query_chunks(count: int, h_q: int, keys: int, device: torch.device) -> Iterator[Tensor]:
    step = max(min(CHUNK_ROWS // h_q, _GATHERED_TOKENS // max(keys, 1)), 1)
    yield from torch.arange(count, device=device).split(step)


def _attend(q: Tensor, selections: Sequence[Selection], scale: float, d_v: int) -> RunningAttention:
    """Takes `q [n, h_q, d]`, with indices `[n, h_kv, topk]` and lengths `[n]`.

    Each query token has keys of its own, so to the softmax it is `h_kv` more cache heads.
    """
    h_kv = selections[0].indices.shape[1]
    attention = RunningAttention(rearrange(q, "n (h g) d -> 1 (n h) g d", h=h_kv), scale, d_v)
    for cache, indices, lengths in selections:
        page_size = cache.data.shape[1]
        for start in range(0, indices.shape[2], CHUNK_TOKENS):
            slots = indices[..., start : start + CHUNK_TOKENS].long()
            live = (slots >= 0) & (slots < cache.slots)
            if lengths is not None:
                entries = torch.arange(start, start + slots.shape[2], device=q.device)
                live &= entries < lengths[:, None, None]
            if not live.any():
                continue
            keys = attention.q.new_zeros((*slots.shape, q.shape[2]))
            slots, heads = slots[live], live.nonzero()[:, 1]
            keys[live] = read_tokens(cache, (slots // page_size, slots % page_size, heads))
            attention.absorb(
                rearrange(keys, "n h t d -> t (n h) d"), rearrange(live, "n h t -> 1 (n h) t")
            )
    return attention


def _results(attention: RunningAttention, sink: Tensor | None, h_q: int) -> tuple[Tensor, Tensor]:
    """The output `[n, h_q, d_v]` and lse `[n, h_q]` of what `_attend` returned."""
    n = attention.max.numel() // h_q
    out, lse = attention.result(None if sink is None else sink.repeat(n))
    return out.reshape(n, h_q, -1), lse.reshape(n, h_q)
