"""Dense MLA decode over a 16-bit cache: its shapes, its inputs, and each contender's call."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import flash_mla_rocm
from flash_mla_rocm.device import hardware

from .peers import FA3, FLASH_MLA, Peers
from .workload import SCALE, Calls, Cost, Lengths, Rival, Unsupported, cold_layers, shuffled_pages

D, D_V = 576, 512
DTYPE = torch.bfloat16
_PLAIN_TOKENS = 2**18  # what plain PyTorch gathers at once, padding included: 300 MB
# FlashMLA's planner keeps 20 bytes a request in 227 KiB of shared memory, and exits beyond that.
_FLASH_MLA_BATCH = 11_000


@dataclass(frozen=True)
class DenseCase:
    heads: int
    s_q: int
    batch: int
    lengths: Lengths
    page_size: int = 64

    @classmethod
    def parse(cls, text: str) -> "DenseCase":
        """Reads a label, such as `h 16, s_q 1, b 8, len ~4096, page 16`, or `h=16,b=8,len=99`."""
        given = {"s_q": "1", "page": "64"}
        for item in text.split(","):
            match = re.fullmatch(r"(h|s_q|b|len|page)[\s=]+(.+)", item.strip())
            if not match:
                raise ValueError(f"expected h, s_q, b, len or page and a value, got {item!r}")
            given[match[1]] = match[2]
        if missing := [key for key in ("h", "b", "len") if key not in given]:
            raise ValueError(f"a shape needs h, b and len, but {text!r} has no {missing[0]}")
        lengths = Lengths.parse(given.pop("len"))
        for key, value in given.items():
            if not value.isdecimal() or int(value) < 1:
                raise ValueError(f"{key} must be a positive integer, got {value!r}")
        return cls(int(given["h"]), int(given["s_q"]), int(given["b"]), lengths, int(given["page"]))

    def __str__(self) -> str:
        page = "" if self.page_size == 64 else f", page {self.page_size}"
        return f"h {self.heads}, s_q {self.s_q}, b {self.batch}, len {self.lengths}{page}"

    def resized(self, batch: int, length: int) -> "DenseCase":
        return replace(self, batch=batch, lengths=replace(self.lengths, mean=length))

    def cost(self) -> Cost:
        lengths = self.lengths.draw(self.batch)
        elements = sum(lengths) * D + self.batch * self.s_q * self.heads * (D + D_V)
        visible = sum(max(n - hidden, 0) for n in lengths for hidden in range(self.s_q))
        return Cost(elements * DTYPE.itemsize, 2 * visible * self.heads * (D + D_V), "bf16")

    def build(self, device: torch.device, layers: int | None = None) -> "DenseWorkload":
        return DenseWorkload(self, device, layers)


class DenseWorkload:
    """`q [b, s_q, h, 576]`, `caches [layers, pages, page_size, 1, 576]`, `table` and `lengths`."""

    error_bar = 2.5e-3
    agreement = 3e-2  # plain PyTorch rounds its scores to bf16, which can cost it 1e-2

    def __init__(self, case: DenseCase, device: torch.device, layers: int | None = None) -> None:
        generator = torch.Generator(device).manual_seed(0)
        normal = partial(torch.randn, dtype=DTYPE, device=device, generator=generator)
        self.case = case
        self.host_lengths = case.lengths.draw(case.batch)
        self.lengths = torch.tensor(self.host_lengths, dtype=torch.int32, device=device)
        self.table, pages = shuffled_pages(self.lengths, case.page_size, generator)
        layers = layers or cold_layers(sum(self.host_lengths) * D * DTYPE.itemsize)
        self.q = normal((case.batch, case.s_q, case.heads, D))
        self.caches = normal((layers, pages, case.page_size, 1, D))

    # `library` is flash_mla_rocm or FlashMLA: the two have one interface.

    def plan(self, library: Any) -> tuple[Any, Any]:
        return library.get_mla_metadata(self.lengths, self.case.s_q * self.case.heads, 1)

    def decode(self, library: Any, plan: tuple[Any, Any], cache: Tensor) -> tuple[Tensor, Tensor]:
        return library.flash_mla_with_kvcache(
            self.q, cache, self.table, self.lengths, D_V, *plan, softmax_scale=SCALE, causal=True
        )

    def planned(self, library: Any) -> tuple[Any, Any]:
        """A finished plan. FlashMLA only makes it during the first decode call."""
        if library is not flash_mla_rocm:
            self._require_hopper()
            if self.case.page_size != 64:
                raise Unsupported("needs pages of 64 tokens")
            if self.case.batch > _FLASH_MLA_BATCH:
                raise Unsupported(f"cannot plan more than {_FLASH_MLA_BATCH:,} requests")
        plan = self.plan(library)
        self.decode(library, plan, self.caches[0])
        return plan

    def _require_hopper(self) -> None:
        if self.q.is_cuda and hardware(self.q.device).arch != "sm90":
            raise Unsupported("needs a Hopper GPU")

    def _calls(self, library: Any) -> Calls:
        plan = self.planned(library)

        def attend(cache: Tensor) -> Tensor:
            return self.decode(library, plan, cache)[0]

        return [partial(attend, cache) for cache in self.caches]

    def ours(self) -> Calls:
        return self._calls(flash_mla_rocm)

    def rivals(self, peers: Peers) -> list[Rival]:
        rivals = []
        if flash_mla := peers.libraries.get(FLASH_MLA):
            rivals.append(Rival(FLASH_MLA, "", partial(self._calls, flash_mla)))
        if fa3 := peers.libraries.get(FA3):
            # With 0 it chooses the number of splits itself; 32 is what vLLM gives it in graphs.
            rivals += [Rival(FA3, f"splits {n}", partial(self._fa3, fa3, n)) for n in (0, 32)]
        return rivals

    def _fa3(self, library: Any, splits: int) -> Calls:
        """Its q and k are the RoPE channels, and its qv and v the latent ones."""
        self._require_hopper()
        b, s_q, heads, _ = self.q.shape
        q_latent, q_rope = self.q.flatten(0, 1).split([D_V, D - D_V], dim=-1)
        common = {
            "cache_seqlens": self.lengths,
            "cu_seqlens_q": torch.arange(b + 1, dtype=torch.int32, device=self.q.device) * s_q,
            "max_seqlen_q": s_q,
            "causal": True,
            "num_splits": splits,
        }
        plan = library.get_scheduler_metadata(
            batch_size=b,
            max_seqlen_k=self.table.shape[1] * self.case.page_size,
            num_heads_q=heads,
            num_heads_kv=1,
            headdim=D - D_V,
            headdim_v=D_V,
            qkv_dtype=DTYPE,
            page_size=self.case.page_size,
            **common,
        )

        def attend(cache: Tensor) -> Tensor:
            return library.flash_attn_with_kvcache(
                q_rope,
                cache[..., D_V:],
                cache[..., :D_V],
                qv=q_latent,
                page_table=self.table,
                softmax_scale=SCALE,
                scheduler_metadata=plan,
                **common,
            ).unflatten(0, (b, s_q))

        return [partial(attend, cache) for cache in self.caches]

    def plain(self) -> Calls:
        step = max(_PLAIN_TOKENS // max(self.host_lengths), 1)
        chunks = [slice(first, first + step) for first in range(0, self.case.batch, step)]

        def attend(cache: Tensor) -> Tensor:
            return torch.cat([self._attend(cache, chunk, DTYPE) for chunk in chunks])

        return [partial(attend, cache) for cache in self.caches]

    def exact(self) -> tuple[list[int], Tensor]:
        by_length = sorted(range(self.case.batch), key=self.host_lengths.__getitem__)
        requests = sorted({by_length[0], by_length[len(by_length) // 2], by_length[-1]})
        outputs = [self._attend(self.caches[-1], slice(r, r + 1), torch.float64) for r in requests]
        return requests, torch.cat(outputs)

    def _attend(self, cache: Tensor, requests: slice, dtype: torch.dtype) -> Tensor:
        """Gathers the requests' pages, padded to the longest, and attends to them in `dtype`."""
        _, s_q, heads, _ = self.q.shape
        pages = -(-max(self.host_lengths[requests]) // self.case.page_size)
        keys = cache[self.table[requests, :pages]].flatten(1, 3).to(dtype)  # [b, tokens, 576]
        scores = self.q[requests].flatten(1, 2).to(dtype) @ keys.mT * SCALE
        last = self.lengths[requests, None] + torch.arange(-s_q, 0, device=keys.device)
        hidden = torch.arange(keys.shape[1], device=keys.device) > last[:, :, None, None]
        weights = scores.unflatten(1, (s_q, heads)).masked_fill_(hidden, -torch.inf).softmax(-1)
        out = (weights.flatten(1, 2) @ keys[..., :D_V]).unflatten(1, (s_q, heads))
        return out.masked_fill_(last[:, :, None, None] < 0, 0)  # rows with no key
