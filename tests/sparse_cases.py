"""Sparse decode and prefill calls with NaN in all that must not be read.

Page size, format and each optional argument may compile a Triton kernel. So on a GPU it runs only
plain calls and calls with every option, at 16 and 128 heads; sweeps use `sweep_backend`.
"""

from dataclasses import dataclass, replace

import pytest
import torch

from flash_mla_rocm import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

from . import oracle
from .accuracy import assert_matches, assert_max_logits, bounds_for
from .cases import MODEL_SCALE, Call, int32
from .storage import HALVES, PACKED, Stored, store

NATIVE_FORMATS = ["bf16", "v32", "v4"]
_INFERRED = {*HALVES, *NATIVE_FORMATS}


def each_format(names=NATIVE_FORMATS):
    return pytest.mark.parametrize("kv_format", names)


@dataclass(repr=False, eq=False)
class Selection:
    cache: Stored
    indices: torch.Tensor  # [b, s_q, topk]
    lengths: torch.Tensor | None = None  # [b]

    def but(self, **changes):
        return replace(self, **changes)

    def format_argument(self):
        return None if self.cache.format in _INFERRED else self.cache.format

    def invalid_slots(self):
        slots = self.cache.slots
        values = [-1, -1, -2, -(2**31), slots, slots + 1, 2**30 + 1, 2**31 - 1]
        return int32(values, self.indices.device)

    def with_holes(self, share=0.3):
        """Some of the indices become invalid, in every way."""
        holes = torch.rand(self.indices.shape, generator=seeded()) < share
        return self._replacing(holes.to(self.indices.device), self.invalid_slots())

    def with_lengths(self, lengths):
        """The entries past each length point at NaN, or far outside."""
        lengths = int32(lengths, self.indices.device)
        unused = (
            torch.arange(self.indices.shape[2], device=lengths.device) >= lengths[:, None, None]
        )
        junk = int32([0, self.cache.slots - 1, 2**31 - 1], lengths.device)
        return self._replacing(unused, junk).but(lengths=lengths)

    def _replacing(self, where, choices):
        picks = torch.randint(len(choices), self.indices.shape, generator=seeded(1))
        return self.but(indices=torch.where(where, choices[picks.to(where.device)], self.indices))


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def make_selection(device, name, shape, *, d, page_size=64, tokens=300, h_kv=1, seed=0):
    """Draws with repeats from `tokens` scattered slots. The others, first and last too, are NaN."""
    pages = tokens * 5 // 4 // page_size + 3
    live = torch.randperm(pages * page_size - 2, generator=seeded(seed))[:tokens].to(device) + 1
    generator = torch.Generator(device).manual_seed(seed + 100)
    values = torch.full((pages * page_size, h_kv, d), torch.nan, device=device)
    values[live] = torch.randn(tokens, h_kv, d, generator=generator, device=device)
    picks = torch.randint(tokens, shape, generator=generator, device=device)
    return Selection(store(values.view(pages, page_size, h_kv, d), name), live[picks].int())


@dataclass(repr=False, eq=False)
class Decode(Call):
    q: torch.Tensor  # [b, s_q, h_q, d]
    main: Selection
    extra: Selection | None = None
    sink: torch.Tensor | None = None
    scale: float = MODEL_SCALE
    d_v: int = 512

    @property
    def selections(self):
        return [self.main, self.extra] if self.extra else [self.main]

    def with_each(self, change):
        return self.but(main=change(self.main), extra=self.extra and change(self.extra))

    def with_values(self, change, **options):
        return self.with_each(lambda s: s.but(cache=s.cache.changed(change, **options)))

    def with_sink(self):
        """Sinks that take from nearly none to nearly all of a row's weight."""
        sink = 5 + 3 * torch.randn(self.q.shape[2], generator=seeded())
        return self.but(sink=sink.to(self.q.device))

    def with_every_option(self):
        """Invalid indices, uneven lengths, sinks, and an extra cache if the call takes one."""
        case = self._with_any_extra().with_each(Selection.with_holes).with_sink()

        def cut(selection):
            b, _, topk = selection.indices.shape
            lengths = torch.randint(topk + 1, (b,), generator=seeded(topk)).tolist()
            return selection.with_lengths([topk, *lengths[1:]])

        return case.with_each(cut)

    def _with_any_extra(self):
        return self if self.extra else self.with_extra(100)

    def with_extra(self, topk, name=None, **options):
        b, s_q, _, d = self.q.shape
        name = name or self.main.cache.format
        extra = make_selection(self.q.device, name, (b, s_q, topk), d=d, seed=7, **options)
        return self.but(extra=extra)

    def averaging(self, filled, lists):
        """Zeroes q; slot `s` holds `filled[s]` and the others NaN; request `r` takes `lists[r]`."""
        values = torch.full_like(self.main.cache.values(), torch.nan)
        for slot, value in filled.items():
            values.flatten(0, 1)[slot] = value
        indices = int32(lists, self.q.device)[:, None]
        main = Selection(store(values, self.main.cache.format, exact=True), indices)
        return self.but(q=torch.zeros_like(self.q), main=main)

    def requests(self, index):
        def some(selection):
            lengths = None if selection.lengths is None else selection.lengths[index]
            return selection.but(indices=selection.indices[index], lengths=lengths)

        return self.with_each(some).but(q=self.q[index])

    def plan(self):
        b, s_q, h_q, _ = self.q.shape
        lengths = torch.zeros(b, dtype=torch.int32, device=self.q.device)
        packed, topk = self.main.cache.format in PACKED, self.main.indices.shape[2]
        return get_mla_metadata(lengths, s_q * h_q, 1, h_q, packed, topk)

    def arguments(self, plan=None):
        metadata, num_splits = plan or get_mla_metadata()
        arguments = {
            "q": self.q,
            "k_cache": self.main.cache.data,
            "block_table": None,
            "cache_seqlens": None,
            "head_dim_v": self.d_v,
            "tile_scheduler_metadata": metadata,
            "num_splits": num_splits,
            "softmax_scale": self.scale,
            "causal": False,
            "is_fp8_kvcache": self.main.cache.format in PACKED,
            "indices": self.main.indices,
            "attn_sink": self.sink,
            "extra_k_cache": self.extra and self.extra.cache.data,
            "extra_indices_in_kvcache": self.extra and self.extra.indices,
            "topk_length": self.main.lengths,
            "extra_topk_length": self.extra and self.extra.lengths,
        }
        return arguments | {
            "kv_format": self.main.format_argument(),
            "extra_kv_format": self.extra and self.extra.format_argument(),
        }

    def call(self, plan=None, **overrides):
        return flash_mla_with_kvcache(**self.arguments(plan) | overrides)

    def exact(self):
        """`(out, lse, max_logits)`."""
        selections = [(s.cache.values(), s.indices, s.lengths) for s in self.selections]
        return oracle.sparse_attention(self.q, selections, self.scale, self.d_v, self.sink)

    def bounds(self):
        return bounds_for(self.q.dtype, *(s.cache.format for s in self.selections))

    def check(self, result=None, *, normal=True):
        result, exact = result or self.decode(), self.exact()
        assert (result[0].dtype, result[0].device) == (self.q.dtype, self.q.device)
        assert_matches(result[:2], exact[:2], normal=normal, bounds=self.bounds())
        if len(result) == 3:
            assert_max_logits(result[2], exact[2], self.bounds())


class Prefill(Decode):
    """A prefill call in decode's shapes: each query token is a request with `s_q` = 1.

    The middle axis of its indices is the cache head.
    """

    def _with_any_extra(self):
        return self

    def plan(self):
        return None

    def arguments(self, plan=None):
        kv, packing = self.main.cache.data, PACKED.get(self.main.cache.format)
        return {
            "q": self.q[:, 0],
            "kv": kv if packing and packing.split_pages else kv.flatten(0, 1),
            "indices": self.main.indices,
            "sm_scale": self.scale,
            "d_v": self.d_v,
            "attn_sink": self.sink,
            "topk_length": self.main.lengths,
            "kv_format": self.main.format_argument(),
        }

    def call(self, plan=None, out=None, **overrides):
        arguments = self.arguments() | {"out": None if out is None else out[:, 0]} | overrides
        result, max_logits, lse = flash_mla_sparse_fwd(**arguments)
        return result[:, None], lse[:, :, None], max_logits[:, :, None]

    def exact(self):
        cache, indices = self.main.cache.values(), self.main.indices
        h_kv = cache.shape[2]
        sinks = [None] * h_kv if self.sink is None else self.sink.chunk(h_kv)
        heads = [
            oracle.sparse_attention(
                q, [(cache[:, :, [i]], indices[:, [i]], self.main.lengths)], self.scale, self.d_v, s
            )
            for i, (q, s) in enumerate(zip(self.q.chunk(h_kv, 2), sinks, strict=True))
        ]
        out, lse, largest = zip(*heads, strict=True)
        return torch.cat(out, 2), torch.cat(lse, 1), torch.cat(largest, 1)


each_call = pytest.mark.parametrize("call", [Decode, Prefill], ids=["decode", "prefill"])


def make_sparse(device, name, *, call=Decode, b=3, s_q=1, h_q=16, topk=150, dtype=None, **options):
    """Normal queries and tokens, with every index valid. `options` are `make_selection`'s."""
    options.setdefault("d", PACKED[name].d if name in PACKED else 576)
    like = {"dtype": dtype or HALVES.get(name, torch.bfloat16), "device": device}
    generator = torch.Generator(device).manual_seed(options.get("seed", 0))
    q = torch.randn(b, s_q, h_q, options["d"], generator=generator, **like)
    lists = options.get("h_kv", 1) if call is Prefill else s_q
    return call(q, make_selection(device, name, (b, lists, topk), **options))
