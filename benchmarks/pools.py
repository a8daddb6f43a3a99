"""Caches of random normal tokens, written and read in plain PyTorch, apart from the library."""

from typing import Protocol

import torch
from torch import Tensor

from flash_mla_rocm.formats import UE8M0, Packed

from .workload import DTYPE

PAGE_SIZE = 64


class Pool(Protocol):
    cache: Tensor  # as the calls take it

    def tokens(self, slots: Tensor, dtype: torch.dtype) -> Tensor:
        """`[*slots.shape, channels]`: what the slots hold."""


def _normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=DTYPE, device=generator.device, generator=generator)


class PlainPool:
    """`cache [slots, 1, channels]` in bf16."""

    def __init__(self, slots: int, channels: int, generator: torch.Generator) -> None:
        self.cache = _normal(generator, slots, 1, channels)

    def tokens(self, slots: Tensor, dtype: torch.dtype) -> Tensor:
        return self.cache[slots, 0].to(dtype)


class PackedPool:
    """`cache [pages, 64, 1, bytes]`, in a format with e4m3 numbers and bf16 RoPE channels.

    Its scales are powers of two. FlashMLA rounds float32 scales, and then each product, to bf16;
    with these neither changes anything, so all contenders attend to the same values.
    """

    def __init__(self, pages: int, layout: Packed, generator: torch.Generator) -> None:
        assert layout.rope is not None
        used, data_bytes = PAGE_SIZE * layout.token_bytes, PAGE_SIZE * layout.data_row_bytes
        padded = -(-used // layout.page_multiple) * layout.page_multiple
        memory = torch.zeros(pages, padded, dtype=torch.uint8, device=generator.device)
        self.cache = memory[:, :used].unflatten(1, (PAGE_SIZE, 1, layout.token_bytes))

        rows = memory[:, :data_bytes].unflatten(1, (PAGE_SIZE, -1))
        tails = memory[:, data_bytes:used].unflatten(1, (PAGE_SIZE, -1)) if layout.split else rows
        # Each is [pages, 64, bytes].
        self._body = rows[..., layout.body.offset : layout.body.end]
        self._rope = rows[..., layout.rope.offset : layout.rope.end]
        self._scales = tails[..., layout.scales.offset : layout.scales.end]
        self._exponents_only = layout.scales.number is UE8M0

        groups = _normal(generator, pages, PAGE_SIZE, layout.scales.size, layout.group)
        least = groups.abs().amax(-1).float() / layout.body.number.largest
        biased = (least.log2().ceil() + 127).int()
        scales = (biased << 23).view(torch.float32)
        numbers = groups.div_(scales[..., None].to(DTYPE)).to(torch.float8_e4m3fn)
        self._body.copy_(numbers.view(torch.uint8).flatten(2))
        self._rope.copy_(_normal(generator, pages, PAGE_SIZE, layout.rope.size).view(torch.uint8))
        self._scales.copy_(biased if self._exponents_only else scales.view(torch.uint8))

    def tokens(self, slots: Tensor, dtype: torch.dtype) -> Tensor:
        where = slots // PAGE_SIZE, slots % PAGE_SIZE
        stored = self._scales[where]
        scales = (stored.int() << 23 if self._exponents_only else stored).view(torch.float32)
        numbers = self._body[where].view(torch.float8_e4m3fn).to(dtype)
        body = numbers.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None].to(dtype)
        return torch.cat([body.flatten(-2), self._rope[where].view(DTYPE).to(dtype)], dim=-1)
