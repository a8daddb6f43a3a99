"""The timing of a transformers model, at a toy size."""

import re

import pytest
import torch

pytest.importorskip("transformers")

from benchmarks import model

TOY = "--batch 2 --context 70 --layers 2 --heads 4 --hidden 56".split()


def test_both_models_decode_from_the_same_context(capsys):
    model.main(TOY)
    report = capsys.readouterr().out
    assert float(re.search(r"difference from the stock result: (\S+)", report)[1]) < 0.02
    assert "the cache stayed in place: True" in report and "x as fast" in report
    assert ("x the bare kernel" in report) == torch.cuda.is_available()


def test_an_empty_size_is_refused(capsys):
    with pytest.raises(SystemExit):
        model.main(["--context", "0"])
    assert "at least 1" in capsys.readouterr().err
