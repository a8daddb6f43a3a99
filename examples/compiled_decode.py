"""A decode step (plan, write the new token, attend) as one compiled graph for any batch.

python -m examples.compiled_decode
"""

import torch
from torch import Tensor

import flash_mla_rocm as mla

HEADS, PAGE_SIZE, PAGES_EACH = 16, 64, 4


def step(q: Tensor, token: Tensor, cache: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    """Appends `token [b, 576]` to requests of `lengths` tokens, and attends to them all."""
    slots = mla.topk_to_slots(lengths[:, None, None], table, PAGE_SIZE).flatten()
    mla.concat_and_cache_mla(token[:, :512], token[:, 512:], cache, slots, "auto", None)
    lengths = lengths + 1
    plan = mla.get_mla_metadata(lengths, HEADS, 1)
    return mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, *plan)[0]


def main() -> None:
    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    cache = normal(32, PAGE_SIZE, 1, 576)
    for b in (3, 5, 8):
        table = torch.randperm(32, device=device)[: b * PAGES_EACH].view(b, -1).int()
        lengths = torch.randint(PAGES_EACH * PAGE_SIZE, (b,), dtype=torch.int32, device=device)
        q, token, eager_cache = normal(b, 1, HEADS, 576), normal(b, 576), cache.clone()
        out = compiled(q, token, cache, table, lengths)
        expected = step(q, token, eager_cache, table, lengths)
        same = torch.equal(out, expected) and torch.equal(cache, eager_cache)
        print(f"batch {b}: out {list(out.shape)}, same as eager: {same}")


if __name__ == "__main__":
    main()
