"""From sm90 on, a call may start and guess its lengths while the kernel before writes them."""

import pytest
import torch

from flash_mla_rocm import backends, repeats

from .any_call import each_maker
from .cases import each, random_lengths

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
globaltimer = pytest.importorskip("triton.language.extra.cuda").globaltimer

STALE = {
    "zeros": torch.zeros_like,
    "halved": lambda x: x // 2,
    "reversed": lambda x: x.flip(0),
    "huge": lambda x: torch.full_like(x, 2**31 - 1),
}


@triton.jit
def write_late(targets, sources, counts):
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], tl.int32, False, 1)
    now = globaltimer()
    end = now + 1_000_000
    while now < end:
        now = globaltimer()
    for i in tl.static_range(len(targets)):
        for first in range(0, tl.load(counts + i), 128):
            at = first + tl.arange(0, 128)
            live = at < tl.load(counts + i)
            tl.store(targets[i] + at, tl.load(sources[i] + at, live), live)


@each("stale", STALE)
@each("h_q", [16, 64])
@each("requests", [5, 40, 150])
@each_maker("dense", "fp8", "packed", "aiter", "sparse", "hygon", "varlen")
def test_lists_that_are_written_after_the_call_has_started(
    gpu_backend, monkeypatch, make, requests, h_q, stale
):
    if torch.version.hip or torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("launches do not overlap")
    call = make(gpu_backend.device, [1500, *random_lengths(requests - 1, 400)], h_q=h_q)
    lists = tuple(x for x in call.lists().values() if x.is_contiguous())
    truths = tuple(x.clone() for x in lists)
    counts = torch.tensor([x.numel() for x in lists], device=gpu_backend.device)
    write_late[(1,)](lists, truths, counts)  # kernels cannot be loaded in a capture
    call.check()
    launch, graphs = backends._launch, []

    def launch_too_early(name, params):
        """In a graph, so that the host's pace plays no part."""
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.stream(torch.cuda.Stream()):
            graphs[-1].capture_begin()
            write_late[(1,)](lists, truths, counts)
            launch(name, params)
            graphs[-1].capture_end()
        for x in lists:
            x.copy_(STALE[stale](x))
        graphs[-1].replay()

    monkeypatch.setattr(backends, "_launch", launch_too_early)
    repeats._prepared.clear()
    call.check(call.call())  # a poisoned allocation would put another kernel between the two
    assert graphs
