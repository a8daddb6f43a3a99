"""Paged attention for GQA models: adapters from other libraries' calls onto one params struct."""

from .aiter import pa_fwd, pa_fwd_asm, pa_fwd_naive
from .batch import BatchAttention
from .hygon import paged_attention
from .varlen import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from .writers import (
    reshape_and_cache,
    reshape_and_cache_flash,
    reshape_and_cache_with_pertoken_quant,
)

__all__ = [
    "BatchAttention",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "pa_fwd",
    "pa_fwd_asm",
    "pa_fwd_naive",
    "paged_attention",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "reshape_and_cache_with_pertoken_quant",
]
