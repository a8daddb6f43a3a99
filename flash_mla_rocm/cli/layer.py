"""DeepSeek-V3's attention layer with seeded weights, in its absorbed and its plain form.

Everything but the cache and the decode call is float32, so that the two forms differ only by
what that call does.
"""

from typing import NamedTuple

import torch
from einops import einsum, rearrange
from torch import Tensor
from torch.nn.functional import linear, rms_norm

HIDDEN, HEADS, Q_RANK, LATENT = 7168, 128, 1536, 512
NOPE, ROPE, VALUE = 128, 64, 128  # channels of one head
SCALE = (NOPE + ROPE) ** -0.5
PAGE_SIZE = 64

_PLAIN_HEADS = 16  # expanded at a time, which bounds the memory of plain attention


class Query(NamedTuple):
    nope: Tensor  # [b, HEADS, NOPE]
    rope: Tensor  # [b, HEADS, ROPE]


class AttentionLayer:
    def __init__(self, generator: torch.Generator) -> None:
        def weight(*shape: int) -> Tensor:
            bound = (3 / shape[-1]) ** 0.5  # keeps the variance of the input
            values = torch.empty(shape, device=generator.device)
            return values.uniform_(-bound, bound, generator=generator)

        self.q_down = weight(Q_RANK, HIDDEN)
        self.q_up = weight(HEADS * (NOPE + ROPE), Q_RANK)
        self.kv_down = weight(LATENT + ROPE, HIDDEN)
        self.k_up = weight(HEADS, NOPE, LATENT)
        self.v_up = weight(HEADS, VALUE, LATENT)
        self.out = weight(HIDDEN, HEADS * VALUE)

    def cache_entries(self, hidden: Tensor) -> Tensor:
        """`[tokens, LATENT + ROPE]` for a request's hidden states `[tokens, HIDDEN]`."""
        latent, rope = linear(hidden, self.kv_down).split([LATENT, ROPE], dim=-1)
        positions = torch.arange(len(hidden), device=hidden.device)
        return torch.cat([rms_norm(latent, [LATENT]), _rotate(rope, positions)], dim=-1)

    def query(self, hidden: Tensor, positions: Tensor) -> Query:
        """For one new token of each request: `hidden [b, HIDDEN]` at `positions [b]`."""
        q = linear(rms_norm(linear(hidden, self.q_down), [Q_RANK]), self.q_up)
        nope, rope = q.view(-1, HEADS, NOPE + ROPE).split([NOPE, ROPE], dim=-1)
        return Query(nope, _rotate(rope, positions[:, None]))

    def absorb(self, query: Query) -> Tensor:
        """Moves the query into the cache's space, so no key is expanded: `[b, 1, HEADS, 576]`."""
        latent = einsum(query.nope, self.k_up, "b h n, h n c -> b h c")
        return torch.cat([latent, query.rope], dim=-1).unsqueeze(1)

    def absorbed_output(self, attended: Tensor) -> Tensor:
        """The layer's output `[b, HIDDEN]` from the attended latents `[b, 1, HEADS, LATENT]`."""
        values = einsum(attended[:, 0].float(), self.v_up, "b h c, h v c -> b h v")
        return linear(values.flatten(1), self.out)

    def plain_output(self, query: Query, entries: list[Tensor]) -> Tensor:
        """The same by ordinary attention: each request's entries become every head's K and V."""
        values = query.nope.new_empty((len(entries), HEADS, VALUE))
        for request, tokens in enumerate(entries):
            latent, rope = tokens.float().split([LATENT, ROPE], dim=-1)
            for first in range(0, HEADS, _PLAIN_HEADS):
                heads = slice(first, first + _PLAIN_HEADS)
                k = linear(latent, self.k_up[heads].flatten(0, 1)).unflatten(1, (-1, NOPE))
                v = linear(latent, self.v_up[heads].flatten(0, 1)).unflatten(1, (-1, VALUE))
                scores = einsum(query.nope[request, heads], k, "h n, t h n -> h t")
                scores += query.rope[request, heads] @ rope.T
                weights = (scores * SCALE).softmax(dim=-1)
                values[request, heads] = einsum(weights, v, "h t, t h v -> h v")
        return linear(values.flatten(1), self.out)


def _rotate(x: Tensor, positions: Tensor) -> Tensor:
    """RoPE on neighbouring pairs of channels; `positions` broadcasts against `x[..., 0]`."""
    angles = positions[..., None] * 10000 ** (-torch.arange(0, ROPE, 2, device=x.device) / ROPE)
    even, odd = rearrange(x, "... (pair two) -> two ... pair", two=2)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)
