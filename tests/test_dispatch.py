"""Which backend gets a call, and the settings that force and report the choice."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import flash_mla_rocm
from flash_mla_rocm import backends, get_mla_metadata, use_backend

from .cases import each_width, int32, make_case
from .conftest import HAS_TRITON, has_native_gpu

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")


@pytest.fixture
def log(monkeypatch, capsys):
    """Turns logging on. Calling it gives the lines since the last time."""
    monkeypatch.setenv("FLASH_MLA_ROCM_LOG", "1")
    monkeypatch.setattr(backends, "_logged", set())
    return lambda: [
        line for line in capsys.readouterr().err.splitlines() if line.startswith("flash_mla_rocm: ")
    ]


def names(lines):
    return [line.split(": ")[1] for line in lines]


def plan_on_cpu():
    return get_mla_metadata(int32([5], "cpu"), 16, 1)


def test_cpu_tensors_go_to_the_reference(log):
    make_case("cpu", [70]).check()
    assert names(log()) == ["reference", "reference"]


@pytest.mark.gpu
@needs_triton
@each_width
def test_gpu_tensors_go_to_the_fastest_backend(log, d):
    make_case("cuda", [70], d=d).check()
    assert names(log()) == ["native" if has_native_gpu() else "triton"] * 2


@pytest.mark.gpu
@needs_triton
def test_other_latent_sizes_go_to_triton(log):
    make_case("cuda", [70], d=288, d_v=256).check()
    assert names(log())[-1] == "triton"


@pytest.mark.gpu
def test_falling_back_to_the_reference_on_a_gpu_warns(log, monkeypatch):
    for name in ("native", "triton"):
        monkeypatch.setattr(backends.load(name), "why_not", lambda params: "it is switched off")
    with pytest.warns(UserWarning, match="reference backend: it is switched off"):
        make_case("cuda", [70]).check()
    assert names(log()) == ["reference", "reference"]


def test_use_backend_forces_planning_and_decode(backend, log):
    make_case(backend.device, [70]).check()
    assert names(log()) == [backend.name] * 2


def test_the_variable_forces_a_backend(device, log, monkeypatch):
    monkeypatch.setenv("FLASH_MLA_ROCM_BACKEND", "reference")
    make_case(device, [70]).check()
    assert names(log()) == ["reference", "reference"]


def test_use_backend_overrides_the_variable(log, monkeypatch):
    monkeypatch.setenv("FLASH_MLA_ROCM_BACKEND", "native")
    with use_backend("reference"):
        plan_on_cpu()
    assert names(log()) == ["reference"]
    with pytest.raises(ValueError, match="native backend cannot run"):
        plan_on_cpu()


def test_a_forced_backend_says_why_it_cannot_run_and_writes_nothing():
    case = make_case("cpu", [70])
    plan, out = case.plan(), case.nan_out()
    with use_backend("native"), pytest.raises(ValueError, match=r"cannot run this call: \w+"):
        case.decode(plan, out=out)
    assert out.isnan().all()


def test_use_backend_nests_and_ends_on_an_error(log):
    with pytest.raises(ValueError, match="native"), use_backend("native"):
        with use_backend("reference"):
            plan_on_cpu()
        assert names(log()) == ["reference"]
        plan_on_cpu()
    make_case("cpu", [70, 5]).check()


def test_use_backend_does_not_reach_other_threads(log):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # starts the thread outside the block
        with use_backend("native"):
            pool.submit(plan_on_cpu).result()
    assert names(log()) == ["reference"]


def test_an_unknown_backend_is_refused_with_the_choices(monkeypatch):
    with pytest.raises(ValueError, match="native, triton, reference, got 'cuda'"):
        with use_backend("cuda"):
            pass
    monkeypatch.setenv("FLASH_MLA_ROCM_BACKEND", "cuda")
    with pytest.raises(ValueError, match="FLASH_MLA_ROCM_BACKEND must be one of"):
        plan_on_cpu()


def test_each_new_shape_is_logged_once(backend, log):
    case = make_case(backend.device, [70])
    case.decode()
    assert "q [1, 1, 16, 576]" in log()[-1]
    case.with_lengths([5]).decode()
    assert log() == []
    make_case(backend.device, [70], h_q=8).decode()
    assert "q [1, 1, 8, 576]" in log()[-1]


def test_nothing_is_logged_unless_asked(log, monkeypatch):
    monkeypatch.delenv("FLASH_MLA_ROCM_LOG")
    make_case("cpu", [70]).decode()
    assert log() == []


def test_importing_starts_no_gpu_and_loads_no_backend():
    script = (
        "import sys, torch, flash_mla_rocm\n"
        "assert not torch.cuda.is_initialized()\n"
        "assert 'flash_mla_rocm.backends.triton' not in sys.modules\n"
        "assert 'flash_mla_rocm._native' not in sys.modules\n"
    )
    root = Path(flash_mla_rocm.__file__).parent.parent
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
