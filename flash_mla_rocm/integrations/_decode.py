"""The decode keyword that both engines' builds of FlashMLA have, and this library's call lacks."""

from typing import Any

import torch
from torch import Tensor

from .. import checks, decode
from ..params import PLAN_COLUMNS
from ..schedule import FlashMLASchedMeta


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    *args: Any,
    enable_batch_invariant: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`flash_mla_rocm.flash_mla_with_kvcache`, with one more keyword.

    With `enable_batch_invariant` no request is split, whatever the metadata says, so a request gets
    the same bits in any batch. A small batch then leaves most of a GPU idle.
    """
    if checks.flag("enable_batch_invariant", enable_batch_invariant) and isinstance(q, Tensor):
        # A plan of one row says "never split", whatever it holds.
        tile_scheduler_metadata = q.new_empty((1, PLAN_COLUMNS), dtype=torch.int32)
    leading = q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata
    return decode.flash_mla_with_kvcache(*leading, *args, **options)
