"""Each request of a batch gets the bits that it gets alone.

python -m examples.invariant_decode
"""

import torch
from torch import Tensor

import flash_mla_rocm as mla

HEADS, PAGE_SIZE, PAGES_EACH = 16, 64, 64
LENGTHS = (4000, 70, 1500)


def decode(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    plan = mla.get_mla_metadata(lengths, HEADS, 1)
    return mla.flash_mla_with_kvcache(
        q, cache, table, lengths, 512, *plan, enable_batch_invariant=True
    )[0]


def main() -> None:
    device, b = "cuda" if torch.cuda.is_available() else "cpu", len(LENGTHS)
    q = torch.randn(b, 1, HEADS, 576, dtype=torch.bfloat16, device=device)
    cache = q.new_empty(b * PAGES_EACH, PAGE_SIZE, 1, 576).normal_()
    table = torch.randperm(len(cache), device=device).view(b, -1).int()
    lengths = table.new_tensor(LENGTHS)

    together = decode(q, cache, table, lengths)
    for i, length in enumerate(LENGTHS):
        one = slice(i, i + 1)
        alone = decode(q[one], cache, table[one], lengths[one])
        print(f"{length} tokens, same bits alone: {torch.equal(alone, together[one])}")


if __name__ == "__main__":
    main()
