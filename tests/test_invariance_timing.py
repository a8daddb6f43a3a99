"""The benchmark of batch invariance makes the calls that it says it does."""

from unittest import mock

import pytest
import torch

from benchmarks import cases, invariance
from benchmarks.measure import relative_error
from flash_mla_rocm import backends


@pytest.mark.parametrize(
    "label",
    [
        "h 4, b 2, len 70",
        "h 4, b 2, len 70, fp8",
        "h 4, b 2, len 70, fp8 cache",
        "h 4, b 2, top-k 16, len 64",
        *(f"h 4/2, d 64, b 2, len 70, page 16{layout}" for layout in ("", ", Hygon", ", AITER")),
    ],
)
def test_every_kind_of_case_becomes_invariant(label):
    work = cases.parse(label).build(torch.device("cpu"), layers=1)
    with (
        invariance.invariant_calls(),
        mock.patch.object(backends, "run", wraps=backends.run) as run,
    ):
        out = work.ours()[-1]()
    assert run.call_args.args[0].cutting
    requests, exact = work.exact()
    assert relative_error(out[requests], exact) < work.agreement


def test_only_large_decodes_are_chosen():
    assert [case.batch for case in invariance.large_decodes(["small", "prefill"])] == [256, 64]
    with pytest.raises(SystemExit):
        invariance.main(["--groups", "prefill"])
