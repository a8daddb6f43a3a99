"""`python -m flash_mla_rocm check`."""

import math
import re

import pytest
import torch

import flash_mla_rocm
from flash_mla_rocm import backends
from flash_mla_rocm.__main__ import main
from flash_mla_rocm.cli.check import ERROR_LIMIT, distance
from flash_mla_rocm.cli.samples import samples

NOT_CALLS = {"FlashMLASchedMeta", "KVFormat", "Variant", "install_as_flash_mla", "use_backend"}
NOT_CALLS |= {"read_timeline", "record_timeline", "save_timeline"}
ROW = re.compile(r"^(\w+).*?  (\d\.\de[-+]\d\d) +[\d,]+ us", re.MULTILINE)
ONE = "flash_mla_with_kvcache_q_nope_pe"


def check(backend, *only):
    return main(["check", "--device", str(backend.device), "--backend", backend.name, *only])


def test_every_public_call_has_a_sample():
    sampled = {sample.function.__name__ for sample, _ in samples(torch.device("cpu"))}
    assert sampled == set(flash_mla_rocm.__all__) - NOT_CALLS


def test_the_reference_alone_runs_every_call_and_claims_nothing(capsys):
    assert main(["check", "--device", "cpu", "--backend", "reference"]) == 0
    output = capsys.readouterr().out
    assert output.count(" us\n") == len(list(samples(torch.device("cpu"))))
    assert output.endswith("no kernel was checked.\n")


@pytest.mark.parametrize("seconds", [1e-5, 12.0])
def test_a_kernel_that_agrees(kernel_backend, seconds, monkeypatch, capsys):
    monkeypatch.setattr("flash_mla_rocm.cli.check.seconds_per_call", lambda *_: seconds)
    assert check(kernel_backend, ONE) == 0
    ((name, error),) = ROW.findall(capsys.readouterr().out)
    assert name == ONE and 0 < float(error) < ERROR_LIMIT


def test_every_call_on_a_gpu(gpu_backend, capsys):
    assert check(gpu_backend) == 0, capsys.readouterr().out


def dropping_a_token(run):
    return lambda params: run(params._replace(lengths=(params.lengths - 1).clamp(min=0)))


def raising(run):
    return lambda params: 1 / 0


@pytest.mark.parametrize(
    ("spoil", "remark"), [(dropping_a_token, "over the limit"), (raising, "ZeroDivisionError")]
)
def test_a_wrong_kernel_is_reported(kernel_backend, spoil, remark, monkeypatch, capsys):
    module = backends.load(kernel_backend.name)
    monkeypatch.setattr(module, "run", spoil(module.run))
    monkeypatch.setenv("FLASH_MLA_ROCM_CHECK", "0")  # no short cut around `run`
    assert check(kernel_backend, ONE) == 1
    output = capsys.readouterr().out
    assert re.search(f"{ONE} +FAILED", output) and remark in output


@pytest.mark.parametrize(
    ("got", "expected", "dtype", "error"),
    [
        ([3, 4.5], [3, 4], torch.bfloat16, 0.1),
        ([math.inf, 4.5], [math.inf, 4], torch.float32, 0.5),
        ([math.nan, 4], [3, 4], torch.float16, math.inf),
        ([-math.inf], [math.inf], torch.float32, math.inf),
        ([1000], [1001], torch.int32, math.inf),
        ([1], [1.125], torch.float8_e4m3fn, math.inf),
    ],
)
def test_distance(got, expected, dtype, error):
    tensors = (torch.tensor(values).to(dtype) for values in (got, expected))
    assert distance(*tensors) == pytest.approx(error)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backend", "native"], "error: the native backend cannot run here: "),
        (["softmax"], "error: no call's name contains 'softmax'"),
    ],
)
def test_what_cannot_be_checked_is_an_error(arguments, message, capsys):
    assert main(["check", "--device", "cpu", *arguments]) == 1
    assert message in capsys.readouterr().err
