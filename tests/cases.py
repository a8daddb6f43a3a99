"""Dense decode calls with NaN in all that must not be read."""

import random
from dataclasses import dataclass, replace

import pytest
import torch

from flash_mla_rocm import flash_mla_with_kvcache, get_mla_metadata

from . import oracle
from .accuracy import assert_matches, bounds_for
from .poison import poisoned_allocations

UNUSED_PAGE = 2147480000
MODEL_SCALE = 192**-0.5


def each(name, values):
    """Parametrises a test by one argument, with ids such as `h_q16`."""
    return pytest.mark.parametrize(name, values, ids=[f"{name}{value}" for value in values])


each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
each_width = each("d", [576, 512])
each_mask = pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
# With one query token: each native loop, the wide one with a lone block and with a pair.
each_loop = each("h_q", [16, 32, 64, 128])
narrow_and_wide = each("h_q", [16, 128])


class Call:
    """What every kind of case shares. Its `call` puts nothing but the call on the stream."""

    def but(self, **changes):
        return replace(self, **changes)

    def decode(self, plan=None, **overrides):
        with poisoned_allocations(self.q.device):
            return self.call(plan, **overrides)

    @property
    def out_dtype(self):
        return torch.bfloat16 if self.q.dtype.itemsize == 1 else self.q.dtype

    def nan_out(self):
        return self.q.new_full((*self.q.shape[:3], self.d_v), torch.nan, dtype=self.out_dtype)


@dataclass(repr=False, eq=False)
class Case(Call):
    q: torch.Tensor
    cache: torch.Tensor
    table: torch.Tensor
    lengths: torch.Tensor
    d_v: int = 512
    scale: float = MODEL_SCALE
    causal: bool = False

    def with_lengths(self, lengths):
        return self.but(lengths=int32(lengths, self.q.device))

    def requests(self, index):
        """The same call for some of the requests."""
        return self.but(q=self.q[index], table=self.table[index], lengths=self.lengths[index])

    def plan(self):
        _, s_q, h_q, _ = self.q.shape
        h_kv = self.cache.shape[2]
        return get_mla_metadata(self.lengths, s_q * h_q // h_kv, h_kv)

    def arguments(self, plan=None):
        """The keywords of `flash_mla_with_kvcache`, with a fresh plan unless one is given."""
        metadata, num_splits = plan or self.plan()
        return {
            "q": self.q,
            "k_cache": self.cache,
            "block_table": self.table,
            "cache_seqlens": self.lengths,
            "head_dim_v": self.d_v,
            "tile_scheduler_metadata": metadata,
            "num_splits": num_splits,
            "softmax_scale": self.scale,
            "causal": self.causal,
        }

    def call(self, plan=None, **overrides):
        return flash_mla_with_kvcache(**self.arguments(plan) | overrides)

    def exact(self):
        return oracle.dense_decode(
            self.q, self.cache, self.table, self.lengths, self.d_v, self.scale, self.causal
        )

    def check(self, result=None, *, normal=True):
        """Compares a result, by default that of `decode()`, with the oracle's."""
        result = result or self.decode()
        assert (result[0].dtype, result[0].device) == (self.out_dtype, self.q.device)
        assert_matches(result, self.exact(), self.lengths, normal=normal, bounds=self.bounds())

    def bounds(self):
        return bounds_for(self.q.dtype)

    def live_tokens(self):
        """The request, the position in it, and the cache index (page, offset) of every token."""
        lengths = self.lengths.long()
        request = torch.repeat_interleave(lengths)
        position = torch.arange(len(request), device=lengths.device)
        position -= (lengths.cumsum(0) - lengths)[request]
        page_size = self.cache.shape[1]
        page = self.table[request, position // page_size].long()
        return request, position, (page, position % page_size)

    def averaging(self, value_at):
        """Zeroes q and fills the token at position `t` with `value_at(t)`: see `assert_means`."""
        _, position, slots = self.live_tokens()
        values = torch.as_tensor(value_at(position)).to(self.cache).expand(len(position))
        self.cache[slots] = values[:, None, None]
        self.q.zero_()
        return self


def make_case(
    device,
    lengths,
    *,
    h_q=16,
    s_q=1,
    h_kv=1,
    d=576,
    page_size=64,
    dtype=torch.bfloat16,
    seed=0,
    **fields,
):
    """Normal queries and tokens on shuffled pages. The first and last pages are unused."""
    lengths = int32(lengths, "cpu")
    needed = (lengths + page_size - 1) // page_size
    used = int(needed.sum())
    columns = torch.arange(max(needed.tolist(), default=0) + 1, device="cpu")
    shuffled = torch.randperm(used, generator=torch.Generator().manual_seed(seed), device="cpu")
    table = torch.full((len(lengths), len(columns)), UNUSED_PAGE, dtype=torch.int32, device="cpu")
    table[columns < needed[:, None]] = shuffled.int() + 1

    generator = torch.Generator(device).manual_seed(seed)
    like = {"dtype": dtype, "device": device}
    q = torch.randn(len(lengths), s_q, h_q, d, generator=generator, **like)
    cache = torch.full((used + 2, page_size, h_kv, d), torch.nan, **like)
    case = Case(q, cache, table.to(device), lengths.to(device), **fields)
    tokens = torch.randn(int(lengths.sum()), h_kv, d, generator=generator, **like)
    cache[case.live_tokens()[2]] = tokens
    return case


def prefix_case(queries, keys, lengths, s_q, scale):
    """Causal decode of prefixes of one sequence: `queries [t, h_q, d]` and `keys [t, d]`.

    Returns the case, and the position `[b, s_q]` of each of its queries in the sequence.
    """
    whole = make_case(keys.device, [len(keys)], d=keys.shape[1], dtype=keys.dtype)
    whole.cache[whole.live_tokens()[2]] = keys[:, None]
    lengths = int32(lengths, keys.device)
    positions = lengths[:, None] - s_q + torch.arange(s_q, device=keys.device)
    table = whole.table.repeat(len(lengths), 1)
    return Case(
        queries[positions], whole.cache, table, lengths, scale=scale, causal=True
    ), positions


def int32(values, device):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def random_lengths(b, longest, seed=0):
    rng = random.Random(seed)
    return [rng.randint(0, longest) for _ in range(b)]


def one_row_plan(case):
    """What vLLM writes to ask that no request be split: every request in one part."""
    b, device = len(case.q), case.q.device
    return int32([0, 0, b - 1, 2**30, 0, 0, 0, 0], device)[None], int32([0] * (b + 1), device)
