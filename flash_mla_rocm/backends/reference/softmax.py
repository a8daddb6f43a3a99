"""Attention over tokens that arrive a chunk at a time."""

import torch
from einops import einsum
from torch import Tensor

# A chunk of float32 scores takes at most 4096 x 2048 x 4 bytes = 32 MiB.
CHUNK_ROWS = 4096
CHUNK_TOKENS = 2048


class RunningAttention:
    """The softmax of queries `[s_q, h_kv, group, d]` over the tokens absorbed so far."""

    def __init__(self, q: Tensor, scale: float, d_v: int, cap: float = 0.0) -> None:
        self.q = q.float()
        self.scale = scale
        self.cap = cap
        self.max = self.q.new_full(q.shape[:3], -torch.inf)
        self.sum = self.q.new_zeros(q.shape[:3])
        self.weighted = self.q.new_zeros((*q.shape[:3], d_v))

    def absorb(self, keys: Tensor, visible: Tensor) -> None:
        """Takes in float32 `keys [tokens, h_kv, d]`, masked by `visible [s_q, h_kv, tokens]`."""
        scores = self.logits(keys).masked_fill_(~visible[:, :, None], -torch.inf)
        self.weigh(scores, keys[..., : self.weighted.shape[-1]])

    def logits(self, keys: Tensor) -> Tensor:
        """The scaled and capped scores, `[s_q, h_kv, group, tokens]`."""
        scores = einsum(self.q, keys, "s h g d, t h d -> s h g t") * self.scale
        return self.cap * (scores / self.cap).tanh() if self.cap else scores

    def weigh(self, scores: Tensor, values: Tensor) -> None:
        """Takes in float32 `values [tokens, h_kv, d_v]`, whose hidden scores are -inf."""
        new_max = torch.maximum(self.max, scores.amax(-1))
        shift = new_max.masked_fill(new_max == -torch.inf, 0)
        weights = (scores - shift[..., None]).exp()
        decay = (self.max - shift).exp()
        self.weighted *= decay[..., None]
        self.weighted += einsum(weights, values, "s h g t, t h d -> s h g d")
        self.sum = self.sum * decay + weights.sum(-1)
        self.max = new_max

    def result(self, sink: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output `[s_q, h_q, d_v]` and base-e lse `[s_q, h_q]`; 0 and +inf for no keys."""
        empty = self.sum == 0
        total = self.sum
        if sink is not None:  # [h_q]; it weighs as a key whose value is zero
            total = total + (sink.view(total.shape[1:]) - self.max).exp()
        out = (self.weighted / total[..., None]).masked_fill(empty[..., None], 0)
        lse = (self.max + self.sum.log()).masked_fill(empty, torch.inf)
        return out.flatten(1, 2), lse.flatten(1, 2)
