"""Absorbed decode gives the output of transformers' DeepseekV3Attention, which expands K and V."""

import pytest
import torch
from einops import einsum

from .accuracy import unit_roundoff
from .cases import each, each_dtype, prefix_case

TOKENS = 150
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


class Layer:
    """One seeded layer of DeepSeek-V3's widths, run in float32 on one sequence."""

    @torch.no_grad()
    def __init__(self, heads):
        modeling = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
        config = modeling.DeepseekV3Config(
            num_attention_heads=heads,
            num_key_value_heads=heads,
            max_position_embeddings=163_840,
            rope_parameters=dict(YARN),
            attn_implementation="eager",
        )
        with torch.device("meta"):
            module = modeling.DeepseekV3Attention(config, layer_idx=0)
        self.module = module = module.to_empty(device="cpu").eval()
        generator = torch.Generator().manual_seed(0)
        for weight in module.parameters():
            # Matrices keep the variance at 1, so that attention is far from uniform.
            reach = (3 / weight.shape[-1]) ** 0.5
            low, high = (-reach, reach) if weight.ndim == 2 else (0.5, 1.5)
            weight.uniform_(low, high, generator=generator)

        hidden = torch.randn(1, TOKENS, config.hidden_size, generator=generator)
        angles = modeling.DeepseekV3RotaryEmbedding(config)(hidden, torch.arange(TOKENS)[None])
        mask = torch.full((TOKENS, TOKENS), -torch.inf).triu(1)[None, None]
        self.expected = module(hidden, angles, mask)[0][0]

        q = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(hidden)))
        q_nope, q_pe = q.unflatten(2, (heads, 192)).split([128, 64], dim=-1)
        latent, k_pe = module.kv_a_proj_with_mqa(hidden).split([512, 64], dim=-1)
        q_pe, k_pe = modeling.apply_rotary_pos_emb_interleave(
            q_pe, k_pe[:, :, None], *angles, unsqueeze_dim=2
        )
        to_keys, self.to_values = module.kv_b_proj.weight.view(heads, 256, 512).split(128, dim=1)
        absorbed = einsum(q_nope, to_keys, "b t h k, h k c -> b t h c")
        self.queries = torch.cat([absorbed, q_pe], dim=-1)[0]
        self.keys = torch.cat([module.kv_a_layernorm(latent), k_pe[:, :, 0]], dim=-1)[0]

    @torch.no_grad()
    def project(self, out):
        values = einsum(out.cpu().float(), self.to_values, "b s h c, h v c -> b s h v")
        return self.module.o_proj(values.flatten(2))


@pytest.fixture(scope="module", params=[16, 128], ids=["h_q16", "h_q128"])
def layer(request):
    return Layer(request.param)


@each_dtype
@each("s_q", [1, 2])
def test_absorbed_decode_matches_transformers(backend, layer, s_q, dtype):
    queries, keys = (x.to(backend.device, dtype) for x in (layer.queries, layer.keys))
    case, positions = prefix_case(queries, keys, [TOKENS, 65, 3], s_q, layer.module.scaling)
    result = case.decode()
    case.check(result)

    # The layer has q and the cache unrounded. Five roundings of about 0.43 units each reach the
    # output, those of q and K magnified by the scores' deviation of 2: 1.4 units in all.
    expected = layer.expected[positions.cpu()]
    errors = (layer.project(result[0]) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() <= 2 * unit_roundoff(dtype), errors
