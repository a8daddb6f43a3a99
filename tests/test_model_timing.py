"""The timing of a transformers model, at a toy size."""

import re

import pytest
import torch

from .test_transformers import imported

TOY = "--batch 2 --context 70 --layers 2 --heads 4 --hidden 56".split()


def test_both_models_decode_from_the_same_context(capsys):
    imported("benchmarks.model").main(TOY)
    report = capsys.readouterr().out
    assert float(re.search(r"difference from the stock result: (\S+)", report)[1]) < 0.02
    assert "the cache stayed in place: True" in report and "x as fast" in report
    assert ("x the bare kernel" in report) == torch.cuda.is_available()


def test_an_empty_size_is_refused(capsys):
    with pytest.raises(SystemExit):
        imported("benchmarks.model").main(["--context", "0"])
    assert "at least 1" in capsys.readouterr().err
