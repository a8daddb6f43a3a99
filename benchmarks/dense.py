"""Dense MLA decode, in 16 and 8 bits: its shapes, its inputs, and each contender's call."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import flash_mla_rocm

from . import labels
from .peers import AITER, FA3, FLASH_MLA, FLASH_MLA_FP8, OUR_BF16, Peers
from .workload import (
    D_V,
    DTYPE,
    FLASH_MLA_BATCH,
    PLAIN_TOKENS,
    SCALE,
    Calls,
    Cost,
    D,
    Lengths,
    Rival,
    Unsupported,
    as_on,
    cold_layers,
    require_hopper,
    require_mi300,
    require_plannable,
    shuffled_pages,
)

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class DenseCase:
    heads: int
    s_q: int
    batch: int
    lengths: Lengths
    page_size: int = 64
    variant: str = ""  # a key of _WORKLOADS

    @classmethod
    def parse(cls, text: str) -> "DenseCase":
        """Reads a label, such as `h 16, s_q 1, b 8, len ~4096, page 16, fp8`."""
        keys = {"h": None, "s_q": "1", "b": None, "len": None, "page": "64"}
        given, variant = labels.read(text, keys, [name for name in _WORKLOADS if name])
        heads, s_q, batch, page_size = labels.counts(given, "h", "s_q", "b", "page")
        return cls(heads, s_q, batch, Lengths.parse(given["len"]), page_size, variant)

    def __str__(self) -> str:
        label = f"h {self.heads}, s_q {self.s_q}, b {self.batch}, len {self.lengths}"
        label += "" if self.page_size == 64 else f", page {self.page_size}"
        return label + (f", {self.variant}" if self.variant else "")

    def resized(self, batch: int, length: int) -> "DenseCase":
        return replace(self, batch=batch, lengths=replace(self.lengths, mean=length))

    def cost(self) -> Cost:
        lengths = self.lengths.draw(self.batch)
        kind = _WORKLOADS[self.variant]
        row_bytes = D * kind.q_dtype.itemsize + D_V * DTYPE.itemsize  # of q and out
        cache_bytes = sum(lengths) * D * kind.cache_dtype.itemsize
        visible = sum(max(n - hidden, 0) for n in lengths for hidden in range(self.s_q))
        return Cost(
            cache_bytes + self.batch * self.s_q * self.heads * row_bytes,
            2 * visible * self.heads * (D + D_V),
            "fp8" if kind.q_dtype == FP8 else "bf16",
        )

    def build(self, device: torch.device, layers: int | None = None) -> "DenseWorkload":
        return _WORKLOADS[self.variant](self, device, layers)


class DenseWorkload:
    """`q [b, s_q, h, 576]`, `caches [layers, pages, page_size, 1, 576]`, `table` and `lengths`."""

    q_dtype = cache_dtype = DTYPE
    flash_mla_batch = FLASH_MLA_BATCH
    error_bar = 2.5e-3
    flash_mla_error_ratio: float | None = None
    agreement = 3e-2  # plain PyTorch rounds its scores to bf16, which can cost it 1e-2

    def __init__(self, case: DenseCase, device: torch.device, layers: int | None = None) -> None:
        generator = torch.Generator(device).manual_seed(0)
        normal = partial(torch.randn, dtype=DTYPE, device=device, generator=generator)
        self.case = case
        self.host_lengths = case.lengths.draw(case.batch)
        self.lengths = torch.tensor(self.host_lengths, dtype=torch.int32, device=device)
        self.table, pages = shuffled_pages(self.lengths, case.page_size, generator)
        layers = layers or cold_layers(sum(self.host_lengths) * D * self.cache_dtype.itemsize)
        self.q = normal((case.batch, case.s_q, case.heads, D)).to(as_on(device, self.q_dtype))
        stored = as_on(device, self.cache_dtype)
        self.caches = normal((layers, pages, case.page_size, 1, D)).to(stored)
        self.unit_scale = torch.ones(1, dtype=torch.float32, device=device)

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
            require_hopper(self.q.device)
            require_plannable(self.case.batch, self.flash_mla_batch)
            if self.case.page_size != 64:
                raise Unsupported("needs pages of 64 tokens")
        plan = self.plan(library)
        self.decode(library, plan, self.caches[0])
        return plan

    def ready(self, library: Any) -> Callable[[], object]:
        """The first layer's call, planned, with all its results."""
        return partial(self.decode, library, self.planned(library), self.caches[0])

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
        return rivals + self._amd_rivals(peers)

    def _amd_rivals(self, peers: Peers) -> list[Rival]:
        aiter = peers.libraries.get(AITER)
        return [Rival(AITER, "", partial(self._aiter, aiter))] if aiter else []

    def _aiter(self, library: Any) -> Calls:
        """As engines call it: every token is a page, so the same cache is listed slot by slot."""
        require_mi300(self.q.device)
        b, s_q, heads, _ = self.q.shape
        if s_q > {16: 4, 128: 2}.get(heads, 0):
            raise Unsupported("is called only for 16 heads and 4 queries, or 128 and 2, at most")
        size, ones = self.case.page_size, torch.ones_like(self.lengths)
        slots = (self.table[:, :, None] * size + torch.arange(size).to(ones)).flatten(1)
        live = torch.arange(slots.shape[1]).to(ones) < self.lengths[:, None]
        starts = (torch.cat([0 * x[:1], x.cumsum(0)]).int() for x in (s_q * ones, self.lengths))
        lists = *starts, slots[live], ones, s_q
        scales = dict.fromkeys(["q_scale", "kv_scale"] * (self.q_dtype == FP8), self.unit_scale)

        def attend(cache: Tensor) -> Tensor:
            out = self.q.new_empty((b * s_q, heads, D_V), dtype=DTYPE)
            tensors = self.q.flatten(0, 1), cache.view(-1, 1, 1, D), out
            library.mla_decode_fwd(*tensors, *lists, sm_scale=SCALE, **scales)
            return out.unflatten(0, (b, s_q))

        return [partial(attend, cache) for cache in self.caches]

    def _fa3(self, library: Any, splits: int) -> Calls:
        """Its q and k are the RoPE channels, and its qv and v the latent ones."""
        require_hopper(self.q.device)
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
        step = max(PLAIN_TOKENS // max(self.host_lengths), 1)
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
        words = cache.view(torch.int32)[self.table[requests, :pages]]  # whatever the encoding
        keys = words.view(cache.dtype).flatten(1, 3).to(dtype)  # [b, tokens, 576]
        scores = self.q[requests].flatten(1, 2).to(dtype) @ keys.mT * SCALE
        last = self.lengths[requests, None] + torch.arange(-s_q, 0, device=keys.device)
        hidden = torch.arange(keys.shape[1], device=keys.device) > last[:, :, None, None]
        weights = scores.unflatten(1, (s_q, heads)).masked_fill_(hidden, -torch.inf).softmax(-1)
        out = (weights.flatten(1, 2) @ keys[..., :D_V]).unflatten(1, (s_q, heads))
        return out.masked_fill_(last[:, :, None, None] < 0, 0)  # rows with no key


class Fp8Workload(DenseWorkload):
    """q and the cache are e4m3. Rounding the probabilities to e4m3 too costs up to about 3e-2."""

    q_dtype = cache_dtype = FP8
    flash_mla_batch = 4095  # its FP8 kernel has the first release's planner
    error_bar = 4e-2
    flash_mla_error_ratio = 1.1
    agreement = 1e-1

    def plan(self, library: Any) -> tuple[Any, Any]:
        return library.get_mla_metadata_dense_fp8(self.lengths, self.case.s_q * self.case.heads, 1)

    def decode(self, library: Any, plan: tuple[Any, Any], cache: Tensor) -> tuple[Tensor, Tensor]:
        return library.flash_mla_with_kvcache_fp8(
            *(self.q, cache, self.table, self.lengths, D_V, *plan),
            softmax_scale=SCALE,
            causal=True,
            descale_q=self.unit_scale,
            descale_k=self.unit_scale,
        )

    def rivals(self, peers: Peers) -> list[Rival]:
        library = peers.libraries.get(FLASH_MLA_FP8)
        rivals = [Rival(FLASH_MLA, "", partial(self._calls, library))] if library else []
        return rivals + self._amd_rivals(peers)


class Fp8CacheWorkload(DenseWorkload):
    """A bf16 q over an e4m3 cache. No peer has that, so it races our call on the values in bf16."""

    cache_dtype = FP8

    def decode(self, library: Any, plan: tuple[Any, Any], cache: Tensor) -> tuple[Tensor, Tensor]:
        return library.flash_mla_with_kvcache_quantization(
            *(self.q, cache, self.table, self.lengths, D_V, *plan),
            softmax_scale=SCALE,
            causal=True,
            k_scale=self.unit_scale,
            kv_cache_dtype="fp8_e4m3" if cache.dtype == FP8 else "fp8_e4m3fnuz",
        )

    def rivals(self, peers: Peers) -> list[Rival]:
        return [Rival(OUR_BF16, "", self._widened)]

    def _widened(self) -> Calls:
        plan = self.plan(flash_mla_rocm)

        def attend(cache: Tensor) -> Tensor:
            return DenseWorkload.decode(self, flash_mla_rocm, plan, cache)[0]

        return [partial(attend, cache) for cache in self.caches.to(DTYPE)]


_WORKLOADS = {"": DenseWorkload, "fp8": Fp8Workload, "fp8 cache": Fp8CacheWorkload}
