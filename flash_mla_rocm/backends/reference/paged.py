"""Paged attention, one request at a time, and the writers of its caches."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from ...formats import Cache, Pages
from ...params import PagedAttentionParams, Scoring, WritePagesParams
from ...variant import Place
from .codec import Where, read_tokens, write_tokens
from .helpers import chunks
from .softmax import CHUNK_ROWS, CHUNK_TOKENS, RunningAttention
from .variant import OPS

_CHUNK_KEYS = 16 * CHUNK_TOKENS  # tokens times heads: 32 MiB of float32 keys of 256 channels


class Request(NamedTuple):
    """Where a request is in the tensors of its call."""

    number: int
    entry: int  # on the batch axis of q and the results
    queries: range
    pages: Tensor
    length: int


def paged_attention(params: PagedAttentionParams) -> None:
    step = max(CHUNK_ROWS // params.out.shape[2], 1)
    for request in _requests(params):
        for first in range(0, len(request.queries), step):
            _attend(params, request, first, min(first + step, len(request.queries)))
    if params.base_2:
        params.lse.mul_(math.log2(math.e)).nan_to_num_(math.nan, -math.inf, -math.inf)


def _requests(params: PagedAttentionParams) -> Iterator[Request]:
    ids = params.table.ids
    query_starts, page_starts, lengths = (
        None if each is None else each.tolist()
        for each in (params.query_starts, params.table.starts, params.table.lengths)
    )
    if ids is None:
        ids = torch.arange(len(params.keys.data), device=params.q.device)[None]
    for number in range(params.requests):
        span = slice(number, number + 2)
        pages = ids[0, slice(*page_starts[span])] if page_starts else ids[number]
        length = lengths[number] if lengths else len(pages) * params.keys.page_size
        if query_starts:
            yield Request(number, 0, range(*query_starts[span]), pages, length)
        else:
            yield Request(number, number, range(params.q.shape[1]), pages, length)


def _attend(params: PagedAttentionParams, request: Request, first: int, end: int) -> None:
    """Writes the results of the request's queries from `first` to `end`."""
    scoring, page_size, h_kv = params.scoring, params.keys.page_size, params.keys.heads
    rows = slice(request.queries[first], request.queries[end - 1] + 1)
    q = rearrange(params.q[request.entry, rows], "s (h g) d -> s h g d", h=h_kv)
    scale = scoring.scale * (1.0 if scoring.q_scale is None else float(scoring.q_scale))
    attention = RunningAttention(q, scale, params.values.channels, scoring.cap)

    # Keys outside every query's window are not read: an engine may have reused their pages.
    earlier = request.length - len(request.queries)
    begin = 0 if scoring.left < 0 else max(earlier + first - scoring.left, 0)
    stop = request.length
    if scoring.right >= 0:
        stop = min(earlier + end + scoring.right, stop)
    step = min(CHUNK_TOKENS, _CHUNK_KEYS // h_kv)
    for start in range(begin, stop, step):
        tokens = torch.arange(start, min(start + step, stop), device=q.device)
        pages = request.pages[tokens // page_size].long()
        tokens, pages = tokens[pages >= 0], pages[pages >= 0]
        if len(tokens):
            keys = _read(params.keys, pages, tokens % page_size)
            values = _read(params.values, pages, tokens % page_size)
            logits = _adjust(attention.logits(keys), scoring, _place(request, q, first, tokens))
            attention.weigh(logits, values)

    out, lse = attention.result(scoring.sink)
    params.out[request.entry, rows] = out
    params.lse[request.entry, :, rows] = lse.T


def _place(request: Request, q: Tensor, first: int, tokens: Tensor) -> Place:
    """Fields that broadcast to the logits, `[queries, h_kv, group, tokens]`."""
    count, h_kv, group, _ = q.shape
    fields = Place(
        request=tokens.new_tensor(request.number),
        head=torch.arange(h_kv * group, device=q.device).view(h_kv, group, 1),
        query=torch.arange(first, first + count, device=q.device).view(-1, 1, 1, 1),
        key=tokens,
        queries=tokens.new_tensor(len(request.queries)),
        keys=tokens.new_tensor(request.length),
    )
    return Place(*(field.int() for field in fields))


def _adjust(logits: Tensor, scoring: Scoring, at: Place) -> Tensor:
    """Applies ALiBi, the variant and the window. A hidden key gets -inf."""
    behind = at.keys - at.queries + at.query - at.key
    if scoring.slopes is not None:
        logits = logits - scoring.slopes[at.head] * behind.abs()
    visible = torch.ones_like(logits, dtype=torch.bool)
    if variant := scoring.variant:
        if variant.score:
            logits = variant.score(OPS, logits, at, *variant.extras)
        if variant.mask:
            visible &= variant.mask(OPS, at, *variant.extras) != 0
    if scoring.left >= 0:
        visible &= behind <= scoring.left
    if scoring.right >= 0:
        visible &= behind >= -scoring.right
    return torch.where(visible, logits, -torch.inf).float()


def _locate(cache: Pages, pages: Tensor, places: Tensor) -> tuple[Cache, Where]:
    """The codec's arguments for tokens `[n, h_kv, channels / C, C]`."""
    run = cache.data.shape[2]
    return Cache(cache.data, cache.format), (pages, places // run, places % run)


def _read(cache: Pages, pages: Tensor, places: Tensor) -> Tensor:
    numbers = read_tokens(*_locate(cache, pages, places)).flatten(-2)
    return numbers if cache.scale is None else numbers * cache.scale[pages, places][..., None]


def write_pages(params: WritePagesParams) -> None:
    page_size = params.keys.page_size
    for tokens in chunks(len(params.slots), params.slots.device):
        slots = params.slots[tokens].long()
        inside = (slots >= 0) & (slots < params.keys.slots)
        tokens, pages, places = (x[inside] for x in (tokens, slots // page_size, slots % page_size))
        if not len(tokens):
            continue
        for source, cache in ((params.key, params.keys), (params.value, params.values)):
            values = source[tokens]
            if cache.scale is not None:
                values = values.float()
                if params.find_scales:
                    cache.scale[pages, places] = _scales_for(values, cache.format.number.largest)
                values = values / cache.scale[pages, places][..., None]
            write_tokens(*_locate(cache, pages, places), values.unflatten(-1, cache.data.shape[4:]))


def _scales_for(values: Tensor, largest: float) -> Tensor:
    # By a tensor, since torch may turn division by a number into an inexact multiplication.
    scales = values.masked_fill(values.isnan(), 0).abs().amax(-1) / values.new_full((1,), largest)
    return scales.masked_fill(scales == 0, 1)
