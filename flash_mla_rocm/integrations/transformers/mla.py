"""The attention of DeepSeek-V2, V3 and V3.2, over a paged latent cache."""

import sys
from typing import Any

import torch
from torch import Tensor

from ...decode import flash_mla_with_kvcache, flash_mla_with_kvcache_q_nope_pe
from ...paged import flash_attn_varlen_func
from ...prefill import flash_mla_sparse_fwd
from ...writers import concat_and_cache_mla
from .indexer import selected_slots
from .step import Step

PACKED_WIDTHS = (512, 64)  # the latent and RoPE channels of the FP8 format
_PACKED_FORMAT, _PACKED_BYTES = "v32", 656


def forward(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: Any,
    *,
    paged_step: Step,
    **unused: object,
) -> tuple[Tensor, None]:
    """Stands in for the `forward` of a model's attention."""
    step, rope = paged_step, module.qk_rope_head_dim
    if module.q_lora_rank is None:
        q = module.q_proj(hidden_states)
    else:
        q_latent = module.q_a_layernorm(module.q_a_proj(hidden_states))
        q = module.q_b_proj(q_latent)
    q = q.unflatten(2, (-1, module.qk_head_dim))  # [b, s, h, nope + rope]
    compressed = module.kv_a_proj_with_mqa(hidden_states)
    latent = module.kv_a_layernorm(compressed[..., :-rope])  # [b, s, rank]
    q_nope = q[..., :-rope]
    q_pe, k_pe = _rotate(module, q[..., -rope:], compressed[..., -rope:], position_embeddings)
    pages = store(module, step, latent, k_pe)

    slots = None
    if hasattr(module, "indexer"):
        slots = selected_slots(module.indexer, step, (hidden_states, q_latent, position_embeddings))
    if slots is None and not step.past:
        out = _expanded(module, step, torch.cat([q_nope, q_pe], dim=3), latent, k_pe)
    else:
        out = absorbed(module, step, q_nope, q_pe, pages, slots)
    return module.o_proj(out.flatten(2)), None


def _rotate(module: Any, q: Tensor, k: Tensor, angles: Any) -> tuple[Tensor, Tensor]:
    """The model's own RoPE, on `q [b, s, h, rope]` and `k [b, s, rope]`."""
    modeling = sys.modules[type(module).__module__]
    q, k = q.transpose(1, 2), k[:, None]
    if module.config.model_type == "deepseek_v2":
        q, k = modeling.apply_rotary_emb(q, k, angles)
    elif module.config.model_type == "deepseek_v32" or module.config.rope_interleave:
        q, k = modeling.apply_rotary_pos_emb_interleave(q, k, *angles)
    else:
        q, k = modeling.apply_rotary_pos_emb(q, k, *angles)
    return q.transpose(1, 2), k[:, 0]


def store(module: Any, step: Step, latent: Tensor, k_pe: Tensor) -> Tensor:
    """Writes the step's tokens, and returns the layer's pages."""
    packed = _packed_format(step)
    width = _PACKED_BYTES if packed else latent.shape[2] + k_pe.shape[2]
    dtype = torch.uint8 if packed else latent.dtype
    pages = step.pages(module.layer_idx, "latents", (1, width), dtype)
    tokens = latent.flatten(0, 1), k_pe.flatten(0, 1)
    concat_and_cache_mla(*tokens, pages, step.slots, packed or "auto", None)
    return pages


def _packed_format(step: Step) -> str | None:
    return _PACKED_FORMAT if step.storage.kv_format == "fp8" else None


def _expanded(module: Any, step: Step, q: Tensor, latent: Tensor, k_pe: Tensor) -> Tensor:
    """A first prompt, for which keys and values per head take far fewer operations."""
    expanded = module.kv_b_proj(latent).unflatten(2, (q.shape[2], -1))
    k_nope, v = expanded.split([module.qk_nope_head_dim, module.v_head_dim], dim=3)
    k = torch.cat([k_nope, k_pe[:, :, None].expand(-1, -1, q.shape[2], -1)], dim=3)
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    starts = step.run_starts
    out, _ = flash_attn_varlen_func(
        q, k, v, starts, starts, step.s, step.s, softmax_scale=module.scaling, causal=True
    )
    return out.unflatten(0, (step.b, step.s))


def absorbed(
    module: Any, step: Step, q_nope: Tensor, q_pe: Tensor, pages: Tensor, slots: Tensor | None
) -> Tensor:
    """Attends in the latent space, to every cached token or to `slots [b, s, topk]`."""
    weight = module.kv_b_proj.weight.unflatten(0, (q_nope.shape[2], -1))  # [h, nope + d_v, rank]
    to_keys, to_values = weight.split([module.qk_nope_head_dim, module.v_head_dim], dim=1)
    out = attend(step, _per_head(q_nope, to_keys), q_pe, pages, slots, module.scaling)
    return _per_head(out, to_values.mT)


def attend(
    step: Step, q_latent: Tensor, q_pe: Tensor, pages: Tensor, slots: Tensor | None, scale: float
) -> Tensor:
    rank, packed = q_latent.shape[3], _packed_format(step)
    rest = pages, step.block_table, step.lengths, rank, step.plan, None, scale, slots is None
    if slots is None and not packed:
        return flash_mla_with_kvcache_q_nope_pe(q_latent, q_pe, *rest)[0]
    q = torch.cat([q_latent, q_pe], dim=3)
    if slots is None or step.s == 1:
        return flash_mla_with_kvcache(q, *rest, indices=slots, kv_format=packed)[0]
    listed = slots.flatten(0, 1)[:, None]
    out = flash_mla_sparse_fwd(q.flatten(0, 1), pages, listed, scale, rank, kv_format=packed)[0]
    return out.unflatten(0, (step.b, step.s))


def _per_head(x: Tensor, weight: Tensor) -> Tensor:
    """`[b, s, h, m]` times `[h, m, n]`."""
    product = torch.bmm(x.flatten(0, 1).transpose(0, 1), weight)
    return product.transpose(0, 1).unflatten(0, x.shape[:2])
