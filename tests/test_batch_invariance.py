"""With `enable_batch_invariant`, a request has the same bits alone and anywhere in any batch."""

import random
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch

from examples import invariant_decode
from flash_mla_rocm import backends, flash_mla_with_kvcache, invariance, paged_attention
from flash_mla_rocm.formats import Cache
from flash_mla_rocm.params import TILE_TOKENS, sharing

from .accuracy import assert_same_bits
from .cases import each, make_case, one_row_plan, random_lengths
from .execution import short_pieces, synchronising_forbidden
from .paged_cases import make_paged, per_head
from .quantized_cases import make_quantized
from .sparse_cases import make_sparse

ON = {"enable_batch_invariant": True}
MIB = 2**20


@pytest.fixture(autouse=True)
def _short_pieces_without_a_gpu():
    with nullcontext() if torch.cuda.is_available() else short_pieces():
        yield


class Sizes:
    """Request 0 is long. Only on a GPU do kernels get large batches."""

    def __init__(self, backend):
        self.on_gpu = backend.device.type == "cuda"
        self.long = 9000 if self.on_gpu else 300
        self.batches = (2, 33, 256) if self.on_gpu or backend.name == "reference" else (4,)
        self.b = self.batches[-1]
        self.lengths = [self.long, *random_lengths(self.b - 1, 2500 if self.on_gpu else 60)]

    def arrangements(self):
        """Batches that hold request 0, as the numbers of their requests."""
        rng = random.Random(0)
        for b in self.batches:
            for place in {0, b // 2, b - 1} if self.on_gpu else {b // 2}:
                numbers = rng.sample(range(1, self.b), b - 1)
                yield [*numbers[:place], 0, *numbers[place:]]


def assert_invariant(sizes, run):
    """`run(numbers)` gives the results of each of those requests."""
    seen = {0: run([0])[0]}
    for numbers in sizes.arrangements():
        for number, result in zip(numbers, run(numbers), strict=True):
            assert_same_bits(result, seen.setdefault(number, result))


def one_by_one(result):
    return list(zip(*(part.split(1) for part in result), strict=True))


def check_latent(case, sizes):
    def run(numbers):
        return one_by_one(case.requests(numbers).decode(**ON))

    assert_invariant(sizes, run)
    few = case.requests([1, 0])
    few.check(few.decode(**ON))


@pytest.mark.parametrize(
    "shape",
    [{"h_q": 8, "s_q": 2, "causal": True}, {"h_q": 80, "page_size": 48, "dtype": torch.float16}],
    ids=["narrow", "wide"],
)
def test_dense(backend, shape):
    sizes = Sizes(backend)
    check_latent(make_case(backend.device, sizes.lengths, **shape), sizes)


@each("h_q", [16, 32, 64, 128])
def test_every_native_loop(native_backend, h_q):
    sizes, device = Sizes(native_backend), native_backend.device
    check_latent(make_case(device, sizes.lengths, h_q=h_q, h_kv=1 + (h_q == 128)), sizes)
    case = make_quantized(device, ("e4m3fn", "e4m3fn"), sizes.lengths, h_q=h_q)
    case = case.but(k_scale=case.k_scale * torch.linspace(0.5, 1.5, sizes.b, device=device))

    def decode(numbers):
        some = case.requests(numbers).but(k_scale=case.k_scale[numbers])
        options = {"descale_q": some.q_scale, "descale_k": some.k_scale}
        return some, flash_mla_with_kvcache(**some.arguments(), **options, **ON)

    assert_invariant(sizes, lambda numbers: one_by_one(decode(numbers)[1]))
    some, result = decode([1, 0])
    some.check(result)


@pytest.mark.parametrize("kv_format, h_q", [("v32", 16), ("v4", 64)])
def test_sparse(backend, kv_format, h_q):
    sizes = Sizes(backend)
    case = make_sparse(backend.device, kv_format, b=sizes.b, h_q=h_q, topk=min(sizes.long, 2100))
    main = case.main.with_holes().with_lengths(sizes.lengths)
    check_latent(case.with_every_option().but(main=main), sizes)


@pytest.mark.parametrize("kv_format, h_q, topk", [("v4", 16, 640), ("v32", 64, 2100)])
def test_sparse_queries_of_one_length(native_backend, kv_format, h_q, topk):
    """A few of them are halved with no listing, and many with one."""
    sizes = Sizes(native_backend)
    case = make_sparse(native_backend.device, kv_format, b=sizes.b, h_q=h_q, topk=topk)
    check_latent(case.with_sink(), sizes)


def attend_pages(case, call):
    """`(out, lse)`, with zeros for the lse that Hygon's call lacks."""
    if call == "batch":
        return case.run("batch", attention=case.planned(**ON))
    arguments = case.hygon_arguments()
    paged_attention(**arguments, **ON)
    return arguments["out"].flatten(0, 1)[None], case.q.new_zeros(1, 1, len(case.q)).float()


@pytest.mark.parametrize("call", ["batch", "hygon"])
def test_paged(backend, call):
    sizes, device = Sizes(backend), backend.device
    queries = [2, 40, 0, *[1] * (sizes.b - 3)] if call == "batch" else 2
    options = {"sinks": per_head(device, 2, 9), "window_left": sizes.long - 30}
    case = make_paged(device, sizes.lengths, queries, widths=(128, 128), **options)

    def run(numbers):
        some = case.requests(numbers)
        out, lse = attend_pages(some, call)
        return list(zip(out.split(some.queries, 1), lse.split(some.queries, 2), strict=True))

    assert_invariant(sizes, run)
    few = case.requests([1, 0])
    out, lse = attend_pages(few, call)
    few.check((out, lse if call == "batch" else None))


def test_a_long_request_is_split(kernel_backend):
    """Its sums have another order than without splits."""
    case = make_case(kernel_backend.device, [Sizes(kernel_backend).long])
    (out, lse), (whole_out, whole_lse) = case.decode(**ON), case.decode(one_row_plan(case))
    assert not torch.equal(out[0], whole_out[0])
    torch.testing.assert_close(lse, whole_lse)


def test_an_impossible_request_spoils_only_itself(kernel_backend):
    long = Sizes(kernel_backend).long
    case = make_case(kernel_backend.device, [long, 130, 7])
    expected = case.decode(**ON)[0]
    case.table[0, 3], case.lengths[2] = len(case.cache), 10**6
    out = case.decode(**ON)[0]
    assert out[[0, 2]].isnan().all() and torch.equal(out[1], expected[1])


@pytest.mark.parametrize("kind", ["dense", "sparse", "batch", "hygon"])
def test_several_launches_give_the_bits_of_one(kernel_backend, kind, monkeypatch):
    device, lengths = kernel_backend.device, [7, Sizes(kernel_backend).long, 3]
    if kind == "dense":
        run = partial(make_case(device, lengths).decode, **ON)
    elif kind == "sparse":
        run = partial(make_sparse(device, "bf16", b=2, s_q=3, topk=lengths[1] // 2).decode, **ON)
    else:
        run = partial(attend_pages, make_paged(device, lengths, 2, widths=(128, 128)), kind)

    expected, module = run(), backends.load(kernel_backend.name)
    monkeypatch.setattr(invariance, "MOST_REQUESTS", 2)
    with mock.patch.object(module, "run", wraps=module.run) as launch:
        assert_same_bits(run(), expected)
    assert sum(getattr(call.args[0], "cutting", None) is not None for call in launch.mock_calls) > 1


@each("rows", [1, 16, 20, 64, 128, 256, 4096])
def test_the_width_of_the_table_moves_no_cut(rows):
    parts, cache = sharing(rows, 1, 132).parts, Cache(torch.empty(0, 64, 1, 576).half(), None)
    widest = invariance.latent_cutting(rows, cache, parts, 2**31 - 1)
    for tiles in range(1, 2500):
        tight = invariance.latent_cutting(rows, cache, parts, tiles * TILE_TOKENS)
        assert 1 <= tight.pieces(tiles) == widest.pieces(tiles) <= min(tiles, parts)
    assert widest.pieces(2048) > 1


@pytest.mark.parametrize("h_q, s_q", [(16, 1), (128, 1), (128, 16)])
def test_scratch_stays_under_512_mib_and_nothing_synchronises(gpu_backend, h_q, s_q):
    case = make_case(gpu_backend.device, [100, 5000], h_q=h_q, s_q=s_q)
    case = case.requests([1, *[0] * (2000 // s_q)])
    case = case.but(table=torch.nn.functional.pad(case.table, (0, 4096)))
    plan, out = case.plan(), case.nan_out()
    case.call(plan, out=out, **ON)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with synchronising_forbidden():
        lse = case.call(plan, out=out, **ON)[1]
    assert torch.cuda.max_memory_allocated() - before - lse.nbytes < 512 * MIB
    case.requests([0, -1]).check((out[[0, -1]], lse[[0, -1]]))


def test_a_graph_follows_the_lengths(gpu_backend):
    case = make_case(gpu_backend.device, [5000, 70, 3000])
    plan, graph = case.plan(), torch.cuda.CUDAGraph()
    case.call(plan, **ON)
    with torch.cuda.graph(graph):
        result = case.call(plan, **ON)
    case.lengths.copy_(case.lengths // 3)
    graph.replay()
    assert_same_bits(result, case.decode(**ON))


def test_the_example(capsys):
    invariant_decode.main()
    assert capsys.readouterr().out.count("same bits alone: True") == 3
