"""Stands in for `vllm.v1.attention.ops.flashmla` (docs/engines.md)."""

from importlib.util import find_spec
from typing import Any

import torch

from ..decode import flash_mla_with_kvcache
from ..decode_8bit import flash_mla_with_kvcache_fp8
from ..paged import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from ..prefill import flash_mla_sparse_fwd
from ..schedule import FlashMLASchedMeta, get_mla_metadata_dense_fp8

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
    "is_flashmla_dense_supported",
    "is_flashmla_sparse_supported",
]


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """An empty object for any arguments, as vLLM expects. The first decode call plans it."""
    return FlashMLASchedMeta(), None


def is_flashmla_dense_supported() -> tuple[bool, str | None]:
    """Whether every call has a GPU kernel here, and if not, why."""
    if not torch.cuda.is_available():
        return False, "flash_mla_rocm found no GPU"
    if find_spec("triton") is None:
        return False, "flash_mla_rocm needs Triton, which is not installed"
    return True, None


is_flashmla_sparse_supported = is_flashmla_dense_supported
