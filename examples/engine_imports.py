"""One decode through the module that each of SGLang and vLLM imports. Neither engine is needed.

python -m examples.engine_imports
"""

import importlib

import torch

import flash_mla_rocm
from flash_mla_rocm.integrations import vllm

HEADS, PAGE_SIZE = 16, 64


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q = torch.randn(2, 1, HEADS, 576, dtype=torch.bfloat16, device=device)
    cache = q.new_empty(4, PAGE_SIZE, 1, 576).normal_()
    table = torch.tensor([[0, 1], [3, 2]], dtype=torch.int32, device=device)
    lengths = table.new_tensor([100, 70])

    # SGLang imports `flash_mla`, and plans from the lengths.
    flash_mla_rocm.install_as_flash_mla()
    flash_mla = importlib.import_module("flash_mla")
    plan = flash_mla.get_mla_metadata(lengths, HEADS, 1)
    for_sglang, _ = flash_mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, *plan)

    # vLLM takes an empty plan, which its first decode call fills.
    empty, _ = vllm.get_mla_metadata()
    for_vllm, _ = vllm.flash_mla_with_kvcache(q, cache, table, lengths, 512, empty)

    print(f"out {list(for_vllm.shape)}, same for both: {torch.equal(for_sglang, for_vllm)}")


if __name__ == "__main__":
    main()
