"""The launches of paged attention, and of the writer of its caches."""

import math
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...checks import INT32_MAX
from ...device import Hardware
from ...formats import Pages
from ...params import PagedAttentionParams, PageTable, WritePagesParams
from . import variants
from .arguments import Launch, code_of, optional, strides
from .launch_attention import MAX_LENGTH, RowTensors, attention, decode_lse, shape_of
from .launch_caches import source_of
from .paged import paged_kernel
from .paged_loop import Features
from .pages import Layout
from .softmax import Scale, factor_scale
from .tiles import Keys, copied_tokens, front_channels, padded
from .work import Work, paged_work
from .write_pages import write_pages_kernel

_TOGETHER = 16  # tokens: enough for the widest load, where it runs along them
# Earlier releases fail to compile a pipelined load that runs along tokens.
_PIPELINES_TOKEN_RUNS = not triton.__version__.startswith(("3.4.", "3.5."))


def attend(params: PagedAttentionParams, gpu: Hardware) -> list[Launch]:
    work = paged_work(params, gpu)
    q, keys, values, scoring, lse = params.q, params.keys, params.values, params.scoring, params.lse
    variant, front = scoring.variant, front_channels(keys.channels)
    any_ints = next(tensor for tensor in params.table if tensor is not None)
    starts = params.query_starts
    query_starts = (any_ints, 0) if starts is None else (starts, q.shape[1])
    q_parts = q[..., :front], q[..., front:]
    rows = RowTensors(
        q_parts, params.out, decode_lse(lse), scoring.sink, 1, query_starts, params.base_2
    )

    scale = factor_scale(scoring.scale, scoring.cap)
    magnitude = scale.gain * math.log(2)
    if scoring.slopes is not None or (variant and variant.score):
        scale = Scale(scale.factor, 1 / math.log(2))
    features = _features(
        front,
        padded(front),
        params.table.ids is not None,
        *map(_has_token_scales, (keys, values)),
        scoring.slopes is not None,
    )
    together = 1 if keys.page_size % _TOGETHER else _TOGETHER
    arguments = (
        *_pages(keys, together, lse, gpu.arch),
        *_pages(values, together, lse, gpu.arch),
        *_table(params.table, keys, any_ints),
        *(*query_starts, _search(work, starts is not None)),
        *(INT32_MAX if reach < 0 else reach for reach in (scoring.left, scoring.right)),
        *optional(scoring.q_scale, lse),
        *optional(scoring.sink, lse),
        *(optional(scoring.slopes, lse)[0], magnitude, int(params.base_2)),
        variants.pack_extras(variant.extras if variant else ()),
        features,
        *variants.functions(variant),
    )
    layouts = (each for each in arguments if isinstance(each, Layout))
    if not _PIPELINES_TOKEN_RUNS and any(layout.along_tokens.value for layout in layouts):
        work = work._replace(tiles=work.tiles._replace(stages=1))
    widths = Keys(values.channels + keys.channels - front, values.channels)
    shape = shape_of(work.tiles, widths, padded(values.channels), q.dtype, q.dtype, scoring.cap > 0)
    return attention(paged_kernel, work, rows, scale, shape, arguments)


def write(params: WritePagesParams, gpu: Hardware) -> Launch:
    key, value, slots, keys, values, find_scales = params
    count, heads, _ = key.shape
    vectors = copied_tokens(max(keys.channels, values.channels), gpu.arch)
    any_floats = key.new_empty(0, dtype=torch.float32)
    arguments = (
        *(source_of(key, 0, keys.channels), source_of(value, 0, values.channels)),
        *_pages(keys, 1, any_floats),
        *_pages(values, 1, any_floats),
        *(count, heads, slots, keys.slots, keys.page_size),
        *(vectors, padded(keys.channels), padded(values.channels)),
        keys.format.number.largest if find_scales else 0,
    )
    return Launch(write_pages_kernel, -(-count * heads // vectors), arguments)


@lru_cache(maxsize=256)
def _features(*fields: int) -> Features:
    return Features(*map(tl.constexpr, fields))


def _search(work: Work, ragged: bool) -> int:
    """See items.py. Where a request has only one item there is nothing to search for."""
    if not ragged or work.queries * work.group <= work.tiles.rows:
        return 0
    return 1 << (work.requests.bit_length() - 1)


def _table(table: PageTable, keys: Pages, any_ints: Tensor) -> tuple[Any, ...]:
    ids, starts, lengths = table
    pages = len(keys.data)
    return (
        *((any_ints, 0, 0) if ids is None else (ids, *strides(ids))),
        *optional(starts, any_ints),
        *optional(lengths, any_ints),
        min(pages if ids is None else ids.shape[1], INT32_MAX),
        *(min(pages, INT32_MAX), keys.page_size, MAX_LENGTH),
    )


def _has_token_scales(pages: Pages) -> bool:
    return pages.scale is not None and any(strides(pages.scale)[:2])


def _pages(pages: Pages, together: int, any_floats: Tensor, arch: str = "") -> tuple[Any, ...]:
    """A `Layout`, and the fields of `Scales`."""
    data, form, scale = pages
    layout = Layout(
        data,
        *_layout(
            data.shape[2], *data.shape[4:], together, code_of(form.number, arch), *strides(data)
        ),
    )
    if scale is None or not scale.numel():
        return layout, any_floats, 0, 0, -1
    return layout, scale, *strides(scale)


@lru_cache(maxsize=256)
def _layout(
    token_pack: int, channel_packs: int, channel_pack: int, together: int, code: str, *steps: int
) -> tuple[Any, ...]:
    """The fields of `Layout` after `data`."""
    alignment = math.gcd(16, *(step for step in steps if step != 1))
    along_tokens = together > 1 and steps[2 if token_pack > 1 else 1] == 1
    channels = channel_packs * channel_pack
    constants = (token_pack, channel_pack, alignment, together, along_tokens, code, channels)
    return *(tl.constexpr(1) if step == 1 else step for step in steps), *map(
        tl.constexpr, constants
    )
