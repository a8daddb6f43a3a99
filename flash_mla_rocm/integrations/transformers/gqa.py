"""The attention of Llama-style models, over paged keys and values."""

import sys
from typing import Any

from torch import Tensor

from ...paged import paged_attention, reshape_and_cache_flash
from .step import Step


def forward(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    *,
    paged_step: Step,
    **unused: object,
) -> tuple[Tensor, None]:
    """Stands in for the `forward` of a model's attention."""
    q, k, v = (
        module.get_submodule(name)(hidden_states).unflatten(2, (-1, module.head_dim))
        for name in ("q_proj", "k_proj", "v_proj")
    )  # [b, s, heads, d]
    if hasattr(module, "q_norm"):
        q, k = module.q_norm(q), module.k_norm(k)
    rotate = sys.modules[type(module).__module__].apply_rotary_pos_emb
    q, k = rotate(q, k, *position_embeddings, unsqueeze_dim=2)

    step = paged_step
    keys = step.pages(module.layer_idx, "keys", k.shape[2:], k.dtype)
    values = step.pages(module.layer_idx, "values", v.shape[2:], v.dtype)
    reshape_and_cache_flash(k.flatten(0, 1), v.flatten(0, 1), keys, values, step.slots, "auto")

    out = q.new_empty(q.shape)
    views = keys.transpose(1, 2), values.permute(0, 2, 3, 1)
    paged_attention(out, q, *views, module.scaling, step.block_table, step.lengths)
    return module.o_proj(out.flatten(2)), None
