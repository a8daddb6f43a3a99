"""A serving loop in one graph, in which requests join, grow and leave."""

import pytest
import torch

import flash_mla_rocm as mla

from .cases import Case, narrow_and_wide
from .paged_cases import Options, PagedCase
from .sparse_cases import Decode, Selection
from .storage import Stored

REPLAYS, INTERVAL = 20_000, 2000
BATCH, PAGE_SIZE, PAGES_EACH, TOPK = 16, 64, 12, 128
LONGEST_PAUSE = 20
KV_HEADS, WIDTH = 2, 128


class Server:
    """Each step stores a token for every live request, then decodes dense, sparse and paged.

    The whole history is drawn beforehand, so that a step needs nothing from the host. Each place
    in the batch owns some pages, which its requests use in a new order and never clear.
    """

    def __init__(self, device, h_q, steps):
        generator = torch.Generator().manual_seed(0)
        places = [self._lengths(steps, generator) for _ in range(BATCH)]
        lengths = torch.stack(places, 1)
        turn = (lengths == 1).cumsum(0)[..., None]
        owned = (torch.arange(PAGES_EACH) + turn) % PAGES_EACH * BATCH
        tables = (owned + torch.arange(BATCH)[:, None]).masked_fill(
            torch.arange(PAGES_EACH) * PAGE_SIZE >= lengths[..., None], -1
        )
        self.history = torch.cat([lengths[..., None], tables], 2).to(device, torch.int32)
        self.step_number = torch.zeros(1, dtype=torch.int64, device=device)

        like = {"dtype": torch.bfloat16, "device": device}
        self.q = torch.randn(BATCH, 1, h_q, 576, generator=generator).to(**like)
        self.tokens = torch.randn(997, BATCH, 576, generator=generator).to(**like)
        self.cache = torch.full((BATCH * PAGES_EACH, PAGE_SIZE, 1, 576), torch.nan, **like)
        self.window = torch.arange(-TOPK, 0, dtype=torch.int32, device=device)
        # A request of the paged call finds its keys and values in the same tokens.
        heads = self.cache[:, :, 0, :512].unflatten(2, (2, KV_HEADS, WIDTH))
        self.keys, self.values = heads.unbind(2)
        self.spoilt = torch.zeros((), dtype=torch.bool, device=device)

    @staticmethod
    def _lengths(steps, generator):
        """Of one place: a pause, a request that grows from 1 token, and so on."""
        runs = []
        while sum(map(len, runs)) < steps:
            pause = int(torch.randint(LONGEST_PAUSE, (), generator=generator))
            last = int(torch.randint(1, PAGES_EACH * PAGE_SIZE + 1, (), generator=generator))
            runs.append(torch.arange(-pause, last).add(1).clamp(min=0))
        return torch.cat(runs)[:steps]

    def step(self):
        now = self.history[self.step_number][0]
        lengths, table = now[:, 0].contiguous(), now[:, 1:]
        tokens = self.tokens[self.step_number % len(self.tokens)][0]
        slots = mla.topk_to_slots(lengths[:, None, None] + self.window, table, PAGE_SIZE)
        parts = tokens[:, :512], tokens[:, 512:]
        mla.concat_and_cache_mla(*parts, self.cache, slots[:, 0, -1], "auto", 1.0)

        self.cases = (
            Case(self.q, self.cache, table, lengths),
            Decode(self.q, Selection(Stored(self.cache, "bf16"), slots)),
        )
        self.results = [case.call() for case in self.cases]
        self.paged_out = self.q.new_empty(*self.q.shape[:3], WIDTH)
        caches = self.keys.transpose(1, 2), self.values.permute(0, 2, 3, 1)
        mla.paged_attention(self.paged_out, self.q[..., :WIDTH], *caches, 0.1, table, lengths)
        for out in (*(out for out, _ in self.results), self.paged_out):
            self.spoilt |= out.isnan().any()
        self.step_number += 1

    def check(self):
        assert not self.spoilt
        for case, result in zip(self.cases, self.results, strict=True):
            case.check(result)
        dense, caches = self.cases[0], (Stored(x, "bf16") for x in (self.keys, self.values))
        shape = self.q[:, 0, :, :WIDTH], [1] * BATCH, dense.lengths.tolist()
        paged = PagedCase(*shape, *caches, dense.table, Options(0.1))
        paged.check((self.paged_out.transpose(0, 1), None), normal=False)


def test_the_first_steps_on_the_cpu():
    server = Server(torch.device("cpu"), 2, LONGEST_PAUSE)
    for _ in range(LONGEST_PAUSE):
        server.step()
    server.check()


@pytest.mark.timing  # other workers' kernels would stretch it to minutes
@narrow_and_wide
def test_many_replays_stay_right_in_flat_memory(gpu_backend, h_q):
    server = Server(gpu_backend.device, h_q, REPLAYS + 1)
    server.step()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        server.step()
    used = []
    for _ in range(REPLAYS // INTERVAL):
        for _ in range(INTERVAL):
            graph.replay()
        server.check()
        torch.cuda.empty_cache()
        used.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert int(server.step_number) == REPLAYS + 1
    assert len(set(used)) == 1, used
