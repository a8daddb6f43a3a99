"""Attention kernels for serving DeepSeek-style models."""

from .backends import use_backend
from .decode import flash_mla_with_kvcache, flash_mla_with_kvcache_q_nope_pe
from .schedule import FlashMLASchedMeta, get_mla_metadata

__version__ = "0.1.0"

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_q_nope_pe",
    "get_mla_metadata",
    "use_backend",
]
