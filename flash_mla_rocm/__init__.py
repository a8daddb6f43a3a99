"""Attention kernels for serving DeepSeek-style models."""

from .aiter import mla_decode_fwd
from .alias import install_as_flash_mla
from .backends import use_backend
from .decode import flash_mla_with_kvcache, flash_mla_with_kvcache_q_nope_pe
from .decode_8bit import (
    flash_mla_with_kvcache_fp8,
    flash_mla_with_kvcache_fp8_with_cat,
    flash_mla_with_kvcache_quantization,
    flash_mla_with_kvcache_quantization_q_nope_pe,
)
from .formats import KVFormat
from .merge import merge_attn_states, merge_state, merge_state_in_place, merge_states
from .paged import (
    BatchAttention,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    pa_fwd,
    pa_fwd_asm,
    pa_fwd_naive,
    paged_attention,
    reshape_and_cache,
    reshape_and_cache_flash,
    reshape_and_cache_with_pertoken_quant,
)
from .prefill import flash_mla_sparse_fwd
from .schedule import (
    FlashMLASchedMeta,
    get_mla_decoding_metadata,
    get_mla_decoding_metadata_dense_fp8,
    get_mla_metadata,
    get_mla_metadata_dense_fp8,
)
from .timeline import read_timeline, record_timeline, save_timeline
from .variant import Variant
from .writers import concat_and_cache_mla, dequantize_k_cache, quantize_k_cache, topk_to_slots

__version__ = "0.1.0"

__all__ = [
    "BatchAttention",
    "FlashMLASchedMeta",
    "KVFormat",
    "Variant",
    "concat_and_cache_mla",
    "dequantize_k_cache",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "flash_mla_with_kvcache_fp8_with_cat",
    "flash_mla_with_kvcache_q_nope_pe",
    "flash_mla_with_kvcache_quantization",
    "flash_mla_with_kvcache_quantization_q_nope_pe",
    "get_mla_decoding_metadata",
    "get_mla_decoding_metadata_dense_fp8",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
    "install_as_flash_mla",
    "merge_attn_states",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "mla_decode_fwd",
    "pa_fwd",
    "pa_fwd_asm",
    "pa_fwd_naive",
    "paged_attention",
    "quantize_k_cache",
    "read_timeline",
    "record_timeline",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "reshape_and_cache_with_pertoken_quant",
    "save_timeline",
    "topk_to_slots",
    "use_backend",
]
