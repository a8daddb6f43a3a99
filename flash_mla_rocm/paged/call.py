"""The checks and the launch that all paged-attention adapters share."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends, checks, invariance, limits
from ..caches import Declared
from ..device import hardware
from ..formats import Pages
from ..memo import Memo
from ..params import PagedAttentionParams, PageTable, Scoring
from . import layouts
from .layouts import Given

TOKEN_AXES = ("tokens", "h_q", "d")
_WIDEST_WINDOW = 2**30  # leaves a kernel room to add a position in int32


class Queries(NamedTuple):
    """`q [b, s_q, h_q, d]`; or `[tokens, h_q, d]`, with one token a request unless `starts` say."""

    name: str
    q: Tensor
    starts: Tensor | None = None
    most: int = 1  # of a request, where there are `starts`

    @property
    def requests(self) -> int:
        return len(self.q) if self.starts is None else len(self.starts) - 1


def queries(name: str, value: object, axes: tuple[str, ...]) -> Queries:
    return Queries(name, checks.query(name, value, axes, checks.HALF_DTYPES))


def attended(query: Queries, key: Given, value: Given, declared: Declared) -> tuple[Pages, Pages]:
    """The keys and values to which `query` attends."""
    q = query.q
    keys, values = layouts.pair(key, value, declared, q.device)
    limits.SLOTS.check(key.name, keys.slots)
    h_q, d = q.shape[-2:]
    if keys.data.dtype not in (q.dtype, torch.uint8):
        raise TypeError(
            f"{key.name} must have {query.name}'s dtype {q.dtype}, got {keys.data.dtype}"
        )
    described = f"{key.name} [{', '.join(key.layout.axes)}]"
    if keys.channels != d:
        raise ValueError(f"{described} must have {query.name}'s width {d}, got {keys.channels}")
    if h_q % keys.heads:
        raise ValueError(
            f"{described} must have heads that divide the {h_q} query heads, got {keys.heads}"
        )
    return keys, values


def block_table(
    query: Queries, keys: Pages, ids: object, lengths_name: str, lengths: object
) -> PageTable:
    """A row of `block_tables` and a length for each request."""
    b, device = query.requests, query.q.device
    rows = checks.table("block_tables", ids, b, keys.page_size, device)
    return PageTable(rows, None, checks.lengths(lengths_name, lengths, "b", b, device))


def window(name: str, value: object) -> int:
    tokens = checks.integer(name, value)
    if tokens < -1:
        raise ValueError(f"{name} must be at least 0, or -1 for no window, got {tokens}")
    return min(tokens, _WIDEST_WINDOW)


def output(
    name: str, value: object, query: Queries, kv: tuple[Pages, Pages], dtype: torch.dtype
) -> Tensor:
    """The caller's result tensor, checked, or a new one that is 0 where no request writes."""
    q, (keys, values) = query.q, kv
    shape = (*q.shape[:-1], values.channels)
    if value is None:
        return (q.new_empty if query.starts is None else q.new_zeros)(shape, dtype=dtype)
    axes = ("b", "s_q", "h_q", "d_v") if q.ndim == 4 else ("tokens", "h_q", "d_v")
    out = checks.result(name, value, axes, shape, (dtype,), q.device)
    checks.apart(name, out, **{query.name: q, "the keys": keys.data, "the values": values.data})
    return out


def attend(
    query: Queries,
    kv: tuple[Pages, Pages],
    table: PageTable,
    scoring: Scoring,
    out: Tensor,
    lse: Tensor | None = None,
    split: bool = True,
    base_2: bool = False,
    longest: int = 0,
    memo: Memo | None = None,
) -> None:
    """Runs a checked call. `out` and `lse` have the token and head axes of `query.q`."""
    if not (query.requests and out.numel()):
        return
    q, starts = query.q, query.starts
    if lse is None:
        lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    if q.ndim == 3:
        axis = 1 if starts is None else 0
        q, out, lse = q.unsqueeze(axis), out.unsqueeze(axis), lse.unsqueeze(axis)
    # No request has more queries than q, and a loose bound would only add idle blocks.
    most = q.shape[1] if starts is None else min(query.most, q.shape[1])
    params = PagedAttentionParams(
        q, starts, most, *kv, table, scoring, split, out, lse.mT, base_2, None, longest, memo
    )
    # A variant is told its request's number, which a call in several launches would change.
    if not (split or table.ids is None or scoring.variant):
        keys, processors = params.keys, hardware(q.device).processors
        tokens = table.ids.shape[1] * keys.page_size
        params = params._replace(cutting=invariance.paged_cutting(keys.heads, processors, tokens))
    backends.run(params)
