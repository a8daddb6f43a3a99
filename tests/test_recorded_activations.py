"""Activations of a trained model through MLA decode, against PyTorch's attention in float64.

The model has 9 query heads and 3 heads each of K and V, all of 64 channels. V fills the start of
a latent and K its end. A query is zero outside its own K head, so its scores are the model's.
"""

import os

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from .accuracy import assert_matches
from .cases import each, each_dtype, prefix_case
from .record_activations import LAYERS, MODEL, TOKENS, record

HEADS, GROUP, WIDTH = 9, 3, 64
FIRST_KEY_CHANNEL = 576 - HEADS // GROUP * WIDTH

each_layer = pytest.mark.parametrize("layer", range(len(LAYERS)), ids=[f"layer{n}" for n in LAYERS])


@pytest.fixture(scope="module")
def recording():
    if path := os.environ.get("FLASH_MLA_ROCM_RECORDING"):
        return torch.load(path, weights_only=True)
    pytest.importorskip("transformers", reason="needs transformers or FLASH_MLA_ROCM_RECORDING")
    try:
        return record()
    except OSError as error:
        pytest.skip(f"needs {MODEL} or FLASH_MLA_ROCM_RECORDING: {str(error).splitlines()[0]}")


def check_prefixes(layer, device, dtype, lengths, s_q):
    q, k, v = (layer[name].to(device, dtype) for name in "qkv")
    latents, queries = k.new_zeros(TOKENS, 576), q.new_zeros(TOKENS, HEADS, 576)
    latents[:, : len(v) * WIDTH] = v.transpose(0, 1).flatten(1)
    latents[:, FIRST_KEY_CHANNEL:] = k.transpose(0, 1).flatten(1)
    for head in range(HEADS):
        queries[:, head].narrow(1, FIRST_KEY_CHANNEL + head // GROUP * WIDTH, WIDTH).copy_(q[head])
    case, positions = prefix_case(queries, latents, lengths, s_q, layer["scale"])
    out, lse = case.decode()
    own_values = [out[:, :, head].narrow(2, head // GROUP * WIDTH, WIDTH) for head in range(HEADS)]

    q, k, v = q.double(), *(x.double().repeat_interleave(GROUP, dim=0) for x in (k, v))
    mask = torch.arange(TOKENS, device=device) <= positions[:, :, None]
    q, mask = q[:, positions.flatten()], mask.flatten(0, 1)
    exact = scaled_dot_product_attention(q, k, v, mask, scale=layer["scale"])
    exact_lse = (q @ k.mT * layer["scale"]).masked_fill(~mask, -torch.inf).logsumexp(-1)
    exact, exact_lse = (x.unflatten(1, positions.shape) for x in (exact, exact_lse))
    assert_matches(
        (torch.stack(own_values, dim=2), lse),
        (exact.permute(1, 2, 0, 3), exact_lse.transpose(0, 1)),
        case.lengths,
    )


def test_the_recording_has_sinks_and_outliers(recording):
    layer = recording[1]
    q, k = layer["q"].float(), layer["k"].float().repeat_interleave(GROUP, dim=0)
    weights = (q[:, -1:] @ k.mT * layer["scale"]).softmax(-1)
    assert weights[..., 0].mean() > 100 / TOKENS
    assert k.abs().max() > 6 * k.std()


@each_layer
@each("s_q", [1, 14])
def test_some_steps(backend, recording, s_q, layer):
    check_prefixes(recording[layer], backend.device, torch.bfloat16, [TOKENS, 300, 17], s_q)


@each_layer
@each_dtype
@each("s_q", [1, 3, 7, 14])
def test_every_step(gpu_backend, recording, s_q, dtype, layer):
    check_prefixes(recording[layer], gpu_backend.device, dtype, range(TOKENS, s_q - 1, -s_q), s_q)
