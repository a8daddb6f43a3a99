"""What `make` does around the build: its environment, its installs and its two test runs."""

import subprocess

import pytest
import torch

from build_support import BuildError, dependencies, environment, native, run_tests
from build_support.targets import Targets


def test_the_environment_uses_the_installed_torch_and_is_made_once(tmp_path):
    folder = tmp_path / "venv"
    environment.create(folder)
    script = "import importlib.util; print(importlib.util.find_spec('torch').origin)"
    found = subprocess.check_output([folder / "bin" / "python", "-c", script], text=True)
    assert found.strip() == torch.__file__

    (folder / "installed").touch()
    environment.create(folder)
    assert (folder / "installed").exists()


@pytest.fixture
def installs(monkeypatch):
    """Gives what pip is asked for, by the extras of `make test`, where `present` is installed."""

    def run(present, archs=(), nvcc=None):
        asked = []
        monkeypatch.setattr(dependencies, "_pip_install", lambda *names: asked.extend(names))
        monkeypatch.setattr(dependencies, "_has", lambda name: name in (*present, "tomli"))
        monkeypatch.setattr(dependencies, "find_nvcc", lambda: nvcc)
        monkeypatch.setattr(native, "wanted", lambda: Targets(archs, "test", named=True))
        dependencies.install(["test", "test-triton"])
        return " ".join(asked)

    return run


def test_an_installed_torch_and_triton_are_never_asked_for(installs):
    asked = installs(["torch", "triton"])
    assert "einops" in asked and "pytest" in asked
    assert "torch" not in asked and "triton" not in asked and "nvcc" not in asked


def test_a_missing_torch_or_triton_is_installed(installs):
    assert "triton==3.6.0" in installs(["torch"])
    assert "torch==2.13.0" in installs([])


def test_nvcc_is_installed_only_where_it_is_needed_and_missing(installs):
    assert "nvidia-cuda-nvcc" in installs(["torch"], archs=("sm90a",))
    assert "nvidia-cuda-nvcc" not in installs(["torch"], archs=("sm90a",), nvcc="nvcc")
    assert "nvidia-cuda-nvcc" not in installs(["torch"], archs=("gfx942",))


def test_a_torch_that_is_too_old_is_reported_and_kept(installs, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "2.7.1+rocm6.3")
    with pytest.raises(BuildError, match=r"torch>=2.8 is needed, and 2.7.1\+rocm6.3 is installed"):
        installs(["torch"])


SAMPLE_TESTS = """
import os, pytest

def test_in_parallel():
    assert "PYTEST_XDIST_WORKER" in os.environ

@pytest.mark.timing
def test_alone():
    assert "PYTEST_XDIST_WORKER" not in os.environ

def test_broken():
    assert False
"""


@pytest.mark.parametrize(
    ("selection", "status", "total"),
    [
        ("test_", 1, "2 passed, 1 failed"),
        ("in_parallel", 0, "1 passed, 0 failed"),
        ("misspelt", 1, "0 passed, 0 failed"),
    ],
)
def test_timing_tests_run_alone_and_any_failure_counts(
    selection, status, total, tmp_path, monkeypatch, capsys
):
    pytest.importorskip("xdist")
    (tmp_path / "test_sample.py").write_text(SAMPLE_TESTS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "1")
    assert run_tests.main(["-p", "xdist.plugin", "-k", selection]) == status
    assert capsys.readouterr().out == f"total: {total}, 0 skipped\n"
