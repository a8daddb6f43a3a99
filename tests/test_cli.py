"""`python -m flash_mla_rocm`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flash_mla_rocm
from flash_mla_rocm.__main__ import main
from flash_mla_rocm.backends import native
from flash_mla_rocm.cli import demo

SMALL = ["demo", "--device", "cpu", "--batch", "2", "--length", "70"]


def fields(output):
    return dict(re.findall(r"^(\S+(?: \S+)?)  +(.*)$", output, re.MULTILINE))


def check_demo(output, backend):
    shown = fields(output)
    assert shown["backend"].startswith(backend)
    assert 1e-4 < float(shown["error"].split()[0]) < demo.ERROR_LIMIT
    assert re.match(r"[1-9][\d,]* us .* GB/s, .* TFLOPS", shown["speed"])


def test_demo_on_the_cpu(capsys):
    assert main(SMALL) == 0
    check_demo(capsys.readouterr().out, "reference")


def test_demo_on_a_gpu(gpu_backend, capsys):
    assert main(["demo", "--backend", gpu_backend.name, "--batch", "8", "--length", "2000"]) == 0
    check_demo(capsys.readouterr().out, gpu_backend.name)


def test_demo_fails_when_decode_misses_one_token(monkeypatch, capsys):
    def short_by_one(q, cache, table, lengths, *rest):
        return flash_mla_rocm.flash_mla_with_kvcache(q, cache, table, lengths - 1, *rest)

    monkeypatch.setattr(demo, "flash_mla_with_kvcache", short_by_one)
    assert main(SMALL) == 1
    assert "FAILED" in fields(capsys.readouterr().out)["error"]


def test_info_as_a_command():
    output = subprocess.check_output(
        [sys.executable, "-m", "flash_mla_rocm", "info", "--device", "cpu"],
        cwd=Path(flash_mla_rocm.__file__).parent.parent,
        text=True,
    )
    shown = fields(output)
    assert shown["version"] == flash_mla_rocm.__version__
    assert shown["torch"].startswith(torch.__version__)
    assert shown["built for"] == (", ".join(native.built_for()) or "no native code")
    assert shown["native"].startswith("cannot run: ")
    assert shown["reference"] == "can run"
    assert shown["128 heads"].startswith("reference")


def test_info_on_a_gpu(gpu_backend, capsys):
    assert main(["info"]) == 0
    shown = fields(capsys.readouterr().out)
    assert torch.cuda.get_device_name(0) in shown["device"]
    assert shown[gpu_backend.name] == "can run"
    assert shown["16 heads"].startswith(gpu_backend.name)


def test_a_backend_that_cannot_run_says_why(capsys):
    assert main(["info", "--device", "cpu", "--backend", "native"]) == 1
    assert "error: the native backend cannot run this call: " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: command"),
        (["demo", "--batch", "0"], "--batch: must be a positive integer, got '0'"),
        (["demo", "--length", "many"], "--length: must be a positive integer"),
        (["info", "--device", "cuda:99"], "--device: must be one of cpu"),
        (["info", "--backend", "fast"], "--backend: invalid choice"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err
