"""Fixtures that run a test once on each backend, and skip it where the hardware is missing."""

import fcntl
import importlib.util
import os
from typing import NamedTuple

import pytest
import torch

from flash_mla_rocm import use_backend
from flash_mla_rocm.device import CDNA, hardware

from . import triton_sample
from .cdna import gpu as emulated
from .loops import usual_blocks

pytest.register_assert_rewrite(
    "tests.accuracy",
    "tests.cases",
    "tests.execution",
    "tests.mistakes",
    "tests.paged_cases",
    "tests.quantized_cases",
    "tests.sparse_cases",
)

EMULATED = emulated.current() is not None  # under `python -m tests.cdna ARCH --suite`
HAS_GPU = torch.cuda.is_available() and not EMULATED
HAS_TRITON = importlib.util.find_spec("triton") is not None
IN_XDIST_WORKER = "PYTEST_XDIST_WORKER" in os.environ

_REFERENCE = pytest.param("reference")
_TRITON_ON_GPU = pytest.param("triton", marks=pytest.mark.gpu)
_TRITON = _TRITON_ON_GPU if HAS_GPU else pytest.param("triton")
_NATIVE = pytest.param("native", marks=pytest.mark.gpu)


class Backend(NamedTuple):
    name: str
    device: torch.device


def has_native_gpu():
    return HAS_GPU and hardware(torch.device("cuda", 0)).arch in ("sm90", *CDNA)


def pytest_addoption(parser):
    parser.addoption("--examples", type=int, help="how many calls each property test draws")
    parser.addoption(
        "--all-triton", action="store_true", help="on a GPU with native kernels too, not a sample"
    )


def pytest_configure():
    if IN_XDIST_WORKER:
        workers = int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        torch.set_num_threads(max(torch.get_num_threads() // workers, 1))
    if HAS_TRITON and not (HAS_GPU or EMULATED):
        # Before collection, since Triton reads the setting when a kernel is defined.
        from . import triton_interpreter

        triton_interpreter.install()


def pytest_collection_modifyitems(config, items):
    # A compilation takes minutes. Begun last, it would leave the other workers idle.
    items.sort(key=lambda item: not item.get_closest_marker("compile"))
    if has_native_gpu() and not config.getoption("all_triton"):
        config.hook.pytest_deselected(items=list(filter(triton_sample.is_left_out, items)))
        items[:] = [item for item in items if not triton_sample.is_left_out(item)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _default_environment(monkeypatch):
    for setting in ("BACKEND", "CHECK", "LOG"):
        monkeypatch.delenv(f"FLASH_MLA_ROCM_{setting}", raising=False)


@pytest.fixture(autouse=True)
def _leave_the_gpu_clean(request):
    """Blames a device fault on the test that caused it, and frees memory for other workers."""
    yield
    if not request.node.get_closest_marker("gpu"):
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if IN_XDIST_WORKER:
            os._exit(1)  # a fault fails every later call of a process; xdist starts another
        raise
    if torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()


def _forced(name):
    if name == "triton" and not HAS_TRITON:
        pytest.skip("needs Triton")
    if name == "native" and not (has_native_gpu() or EMULATED):
        pytest.skip("needs a Hopper or CDNA GPU")
    on_gpu = HAS_GPU and name != "reference"
    with use_backend(name), usual_blocks():
        yield Backend(name, torch.device("cuda", 0) if on_gpu else torch.device("cpu"))


@pytest.fixture(params=[_REFERENCE, _TRITON, _NATIVE])
def backend(request):
    """Every backend. Without a GPU, Triton's kernels are interpreted: keep the case small."""
    yield from _forced(request.param)


@pytest.fixture(params=[_TRITON, _NATIVE])
def kernel_backend(request):
    """The backends that follow a plan and cannot raise on what only the device sees."""
    yield from _forced(request.param)


@pytest.fixture(params=[_REFERENCE, _TRITON])
def portable_backend(request):
    """The backends that take any widths."""
    yield from _forced(request.param)


@pytest.fixture(params=[_TRITON_ON_GPU, _NATIVE])
def gpu_backend(request):
    """The backends on a real GPU: for large cases, graphs and streams."""
    yield from _forced(request.param)


@pytest.fixture(params=[_NATIVE])
def native_backend(request):
    """For sweeps of the native kernels' paths, at each point of which Triton would compile."""
    yield from _forced(request.param)


@pytest.fixture
def hopper(native_backend):
    if hardware(native_backend.device).arch != "sm90":
        pytest.skip("needs a Hopper GPU")
    return native_backend.device


@pytest.fixture(params=[_REFERENCE, _NATIVE] if HAS_GPU else [_REFERENCE, _TRITON, _NATIVE])
def sweep_backend(request):
    """For small cases that would each compile a Triton kernel: Triton only when interpreted."""
    yield from _forced(request.param)


@pytest.fixture(params=[_REFERENCE] if HAS_GPU else [_REFERENCE, _TRITON])
def cpu_backend(request):
    """`sweep_backend` for the calls that have no native kernel."""
    yield from _forced(request.param)


@pytest.fixture
def gpu_memory(tmp_path_factory):
    """For a test that takes about 10 GB. Such tests take turns across workers."""
    with open(tmp_path_factory.getbasetemp().parent / "huge-gpu-test.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 12 * 2**30:
            pytest.skip("needs 12 GiB of free GPU memory")
        yield
        torch.cuda.empty_cache()


@pytest.fixture
def huge(gpu_backend, gpu_memory):
    """The device, with that memory."""
    return gpu_backend.device


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu, id="cuda")])
def device(request):
    """Each device, with the choice of backend left to the library."""
    return torch.device(request.param)


@pytest.fixture
def examples(request):
    """`@examples(backend)` runs a function of `draw` at once, on many draws.

    The seed is fixed, unless `--hypothesis-seed` is given. `share` scales the number of draws.
    Only the reference is quick enough to shrink a failure.
    """

    import hypothesis.strategies

    def on(backend, share=1):
        quick = backend.name == "reference"
        count = 100 if backend.device.type == "cuda" else 30 if quick else 4
        settings = hypothesis.settings(
            max_examples=request.config.getoption("examples") or round(count * share),
            derandomize=request.config.getoption("hypothesis_seed") is None,
            phases=["generate", "shrink"] if quick else ["generate"],
            suppress_health_check=list(hypothesis.HealthCheck),
            report_multiple_bugs=False,
            database=None,
            deadline=None,
        )
        data = hypothesis.given(hypothesis.strategies.data())
        return lambda test: settings(data(lambda data: test(data.draw)))()

    return on
