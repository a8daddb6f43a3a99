"""Verifies a tree of draft tokens in one call, with a mask that is not built in.

In speculative decoding the last tokens of a request are the nodes of a tree. A node sees the whole
accepted prefix, but of the tree only itself and its ancestors.

    python -m examples.tree_mask
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_mla_rocm import BatchAttention, Variant


def tree_mask(ops: Any, at: Any, ancestors: Any, width: int) -> Any:
    node = at.key - (at.keys - at.queries)  # negative in the prefix
    related = ops.load(ancestors, (at.request * width + at.query) * width + node)
    return (node < 0) | (related != 0)


def tree_variant(trees: Sequence[Sequence[int]], device: torch.device) -> Variant:
    """A tree lists each node's parent, which is an earlier node, or -1 for the prefix."""
    width = max(map(len, trees))
    ancestors = torch.eye(width, dtype=torch.bool, device="cpu").repeat(len(trees), 1, 1)
    for request, parents in enumerate(trees):
        for node, parent in enumerate(parents):
            if parent >= 0:
                ancestors[request, node] |= ancestors[request, parent]
    return Variant(mask=tree_mask, extras=(ancestors.to(device), width))


def branch_by_itself(q: Tensor, keys: Tensor, values: Tensor, parents: Sequence[int]) -> Tensor:
    """PyTorch's attention for the last node, over only the prefix and that node's branch."""
    prefix, node = len(keys) - len(parents), len(parents) - 1
    seen = list(range(prefix))
    while node >= 0:
        seen.append(prefix + node)
        node = parents[node]
    q, k, v = (x.float().transpose(0, 1) for x in (q[-1:], keys[seen], values[seen]))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)[:, 0]


def main(device: torch.device) -> float:
    """Returns the last node's relative distance from its branch attended alone."""
    parents = [-1, 0, 0, 1, 1, 2, 2]
    pages, page_size, h_q, h_kv, d = 2, 16, 8, 2, 64
    length = 20 + len(parents)
    torch.manual_seed(0)
    q = torch.randn(len(parents), h_q, d, dtype=torch.bfloat16, device=device)
    cache = torch.randn(pages, 2, page_size, h_kv, d, dtype=torch.bfloat16, device=device)

    attention = BatchAttention("NHD", device)
    attention.plan(
        qo_indptr=torch.tensor([0, len(parents)]),
        kv_indptr=torch.tensor([0, pages]),
        kv_indices=torch.arange(pages),
        kv_len_arr=torch.tensor([length]),
        num_qo_heads=h_q,
        num_kv_heads=h_kv,
        head_dim_qk=d,
        head_dim_vo=d,
        page_size=page_size,
        variant=tree_variant([parents], device),
    )
    out, _ = attention.run(q, cache)

    keys, values = (each.flatten(0, 1)[:length] for each in cache.unbind(1))
    expected = branch_by_itself(q, keys, values, parents)
    return float((out[-1] - expected).norm() / expected.norm())


if __name__ == "__main__":
    error = main(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    print(f"relative distance of the last node from its branch attended alone: {error:.1e}")
