"""The reference backend: every call in plain PyTorch, on any device, in bounded memory."""

from collections.abc import Callable
from typing import Any

import torch

from ...params import (
    MergeParams,
    MlaDecodeParams,
    PagedAttentionParams,
    Params,
    ReadCacheParams,
    ScheduleParams,
    SparseDecodeParams,
    SparsePrefillParams,
    TopkToSlotsParams,
    WriteCacheParams,
    WritePagesParams,
)
from .helpers import read_cache, topk_to_slots, write_cache
from .merge import merge
from .mla import mla_decode
from .paged import paged_attention, write_pages
from .schedule import schedule
from .sparse import sparse_decode, sparse_prefill

_CALLS: dict[type, Callable[[Any], None]] = {
    ScheduleParams: schedule,
    MlaDecodeParams: mla_decode,
    SparseDecodeParams: sparse_decode,
    SparsePrefillParams: sparse_prefill,
    PagedAttentionParams: paged_attention,
    WriteCacheParams: write_cache,
    WritePagesParams: write_pages,
    ReadCacheParams: read_cache,
    TopkToSlotsParams: topk_to_slots,
    MergeParams: merge,
}


def why_not(params: Params) -> str | None:
    return None


def describe(params: Params) -> str:
    return "plain PyTorch, no splits"


def run(params: Params) -> None:
    with torch.no_grad(), torch.autocast(params.device_tensor.device.type, enabled=False):
        _CALLS[type(params)](params)
