"""The benchmark on ROCm. The CPU poses as the GPU, and our calls of the same names as AITER."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
import torch

import flash_mla_rocm
from benchmarks import cases, peers
from benchmarks.measure import judge
from benchmarks.results import OURS, CaseResult
from benchmarks.workload import Unsupported
from flash_mla_rocm.device import Hardware

CPU = torch.device("cpu")
DENSE, PAGED = "h 16, s_q 2, b 3, len ~70", "h 8/2, b 3, len ~70"


@pytest.fixture(params=["gfx942", "gfx950"])
def arch(request, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    for module in ("benchmarks.workload", "flash_mla_rocm.caches"):
        monkeypatch.setattr(f"{module}.hardware", lambda _: Hardware("AMD", request.param, 8))
    return request.param


def install(monkeypatch, name, **attributes):
    module = ModuleType(name)
    vars(module).update(attributes, __spec__=ModuleSpec(name, None))
    monkeypatch.setitem(sys.modules, name, module)


@pytest.fixture
def seen(monkeypatch):
    """The caches that the mock AITER was given."""
    caches = []

    def noting(function):
        def call(q, cache, *arguments, **keywords):
            caches.append(cache)
            return function(q, cache, *arguments, **keywords)

        return call

    install(monkeypatch, "aiter", pa_fwd_asm=noting(flash_mla_rocm.pa_fwd_asm))
    install(monkeypatch, "aiter.mla", mla_decode_fwd=noting(flash_mla_rocm.mla_decode_fwd))
    return caches


def believed(shape):
    work = cases.parse(shape).build(CPU, layers=1)
    outputs = {rival.name: rival.prepare()[0]() for rival in work.rivals(peers.find())}
    result = CaseResult("group", shape, 3, 70, 1, 1, 1.0)
    names = judge(work, outputs | {OURS: work.ours()[0]()}, result)
    assert result.fault is None
    return names


@pytest.mark.parametrize("shape", [DENSE, f"{DENSE}, fp8", PAGED, f"{PAGED}, AITER"])
def test_aiter_races_on_the_same_values(arch, seen, shape):
    assert believed(shape) == {OURS, peers.AITER}
    fp8 = torch.float8_e4m3fnuz if arch == "gfx942" else torch.float8_e4m3fn
    assert [cache.dtype for cache in seen] == [fp8 if "fp8" in shape else torch.bfloat16]


@pytest.mark.parametrize(
    "shape",
    [
        f"{DENSE}, fp8 cache",
        f"{PAGED}, FP8",
        f"{PAGED}, Hygon FP8",
        f"{PAGED}, AITER FP8",
        "h 4, b 2, top-k 9, len 70",
        "h 4, b 2, top-k 9 + 5, len 70, V4",
        "h 4, s_q 3, s_kv 50, top-k 9",
    ],
)
def test_the_other_kinds_of_case_run_without_it(arch, seen, shape):
    assert OURS in believed(shape) and not seen


@pytest.mark.parametrize("shape", ["h 20, b 1, len 9", f"{PAGED}, page 64", "h 32/1, b 1, len 9"])
def test_aiter_is_spared_the_shapes_that_could_end_the_process(arch, seen, shape):
    with pytest.raises(Unsupported, match="is called only for"):
        believed(shape)
    assert not seen


def test_aiter_is_sought_only_on_rocm(seen, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    assert peers.AITER not in peers.find().origins


def test_another_package_of_that_name_is_reported(arch, monkeypatch):
    install(monkeypatch, "aiter")
    monkeypatch.delitem(sys.modules, "aiter.mla", raising=False)
    assert peers.find().origins[peers.AITER].startswith("package aiter did not load: ")
