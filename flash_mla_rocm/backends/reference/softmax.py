"""Attention over tokens that arrive a chunk at a time."""

import torch
from einops import einsum
from torch import Tensor

# A chunk of float32 scores takes at most 4096 x 2048 x 4 bytes = 32 MiB.
CHUNK_ROWS = 4096
CHUNK_TOKENS = 2048


class RunningAttention:
    """The softmax of queries `[s_q, h_kv, group, d]` over the tokens absorbed so far."""

    def __init__(self, q: Tensor, scale: float, d_v: int) -> None:
        self.q = q.float()
        self.scale = scale
        self.max = self.q.new_full(q.shape[:3], -torch.inf)
        self.sum = self.q.new_zeros(q.shape[:3])
        self.weighted = self.q.new_zeros((*q.shape[:3], d_v))

    def absorb(self, keys: Tensor, visible: Tensor) -> None:
        """Takes in `keys [tokens, h_kv, d]`, of which each query sees `visible [s_q, tokens]`."""
        keys = keys.float()
        scores = einsum(self.q, keys, "s h g d, t h d -> s h g t") * self.scale
        scores.masked_fill_(~visible[:, None, None], -torch.inf)
        new_max = torch.maximum(self.max, scores.amax(-1))
        shift = new_max.masked_fill(new_max == -torch.inf, 0)
        weights = (scores - shift[..., None]).exp()
        decay = (self.max - shift).exp()
        values = keys[..., : self.weighted.shape[-1]]
        self.weighted *= decay[..., None]
        self.weighted += einsum(weights, values, "s h g t, t h d -> s h g d")
        self.sum = self.sum * decay + weights.sum(-1)
        self.max = new_max

    def result(self) -> tuple[Tensor, Tensor]:
        """The output `[s_q, h_q, d_v]` and base-e lse `[s_q, h_q]`; 0 and +inf for no keys."""
        empty = self.sum == 0
        out = (self.weighted / self.sum[..., None]).masked_fill(empty[..., None], 0)
        lse = (self.max + self.sum.log()).masked_fill(empty, torch.inf)
        return out.flatten(1, 2), lse.flatten(1, 2)
