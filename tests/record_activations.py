"""Records q, K and V of a trained model, which have outliers and sink tokens that noise lacks.

python -m tests.record_activations recording.pt
FLASH_MLA_ROCM_RECORDING=recording.pt pytest tests/test_recorded_activations.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (0, 14, 29)
TOKENS = 1024


def record(model_name=MODEL):
    """For each of LAYERS, the scale and bfloat16 `q`, `k`, `v` `[heads, TOKENS, 64]` after RoPE."""
    from transformers import AttentionInterface, AutoModel, AutoTokenizer
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    layers = []

    def recording_attention(module, q, k, v, *args, **kwargs):
        if module.layer_idx in LAYERS:
            tensors = {"q": q, "k": k, "v": v}
            layer = {name: x[0].bfloat16().contiguous() for name, x in tensors.items()}
            layers.append(layer | {"scale": module.scaling})
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    AttentionInterface.register("recording", recording_attention)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModel.from_pretrained(
        model_name, dtype=torch.float32, attn_implementation="recording"
    )
    prose = topics["execmodel"] + topics["objects"]  # from the manual that comes with Python
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": prose}], tokenize=False)
    tokens = tokenizer(prompt, return_tensors="pt").input_ids[:, :TOKENS]
    with torch.no_grad():
        model(tokens, use_cache=False)
    return layers


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path, help="where to write the recording")
    parser.add_argument("--model", default=MODEL, help="a folder that holds a copy of the model")
    arguments = parser.parse_args()
    if not arguments.path.parent.is_dir():
        parser.error(f"there is no folder {arguments.path.parent}")
    partial = arguments.path.with_name(arguments.path.name + ".partial")
    torch.save(record(arguments.model), partial)
    partial.replace(arguments.path)
    print(f"wrote {arguments.path} ({arguments.path.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    main()
