"""Merging results of attention over different keys."""

import math

import torch

from ...params import MergeParams
from .softmax import CHUNK_ROWS


def merge(params: MergeParams) -> None:
    tokens, heads, _ = params.out.shape
    step = max(CHUNK_ROWS // heads, 1)
    for first in range(0, tokens, step):
        _merge_tokens(params, slice(first, first + step))


def _merge_tokens(params: MergeParams, tokens: slice) -> None:
    both = params.first, params.second
    outs = [out for states in both for out in states.out[tokens].unbind(1)]
    lses = [lse for states in both for lse in states.lse[tokens].unbind(1)]
    lses = [lse.masked_fill(lse.isinf(), -torch.inf) for lse in lses]
    ln_base = math.log(2) if params.base_2 else 1.0

    top = torch.full_like(params.lse[tokens], -torch.inf)
    for lse in lses:
        top = torch.maximum(top, lse)
    top.masked_fill_(top == -torch.inf, 0)
    total = torch.zeros_like(top)
    weighted = torch.zeros_like(params.out[tokens], dtype=torch.float32)
    for out, lse in zip(outs, lses, strict=True):
        weight = ((lse - top) * ln_base).exp()
        total += weight
        weighted += weight[..., None] * out.masked_fill(lse.isinf()[..., None], 0)

    empty = total == 0
    lse = (top + total.log() / ln_base).masked_fill(empty, params.empty_lse)
    if params.sink is not None:
        total += ((params.sink - top) * ln_base).exp()
    out = (weighted / total[..., None]).masked_fill(empty[..., None], 0).to(params.out.dtype)
    written = slice(None) if params.mask is None else params.mask[tokens]
    params.out[tokens][written] = out[written]
    params.lse[tokens][written] = lse[written]
