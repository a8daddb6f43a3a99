"""Context-parallel decode, in 2 and 4 gloo processes on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from flash_mla_rocm.distributed import local_positions

from .accuracy import assert_matches, assert_same_bits
from .distributed_cases import CASES, INTERPRETED, LENGTHS, dense

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.distributed.is_available(), reason="needs gloo on Linux"
)


def run_together(*commands, on_cpu=True):
    """Runs Python programs side by side, and returns what they print."""
    settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if on_cpu:
        settings["CUDA_VISIBLE_DEVICES"] = ""
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", *map(str, command)],
            cwd=Path(__file__).parents[1],
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for command in commands
    ]
    try:
        printed = "".join(process.communicate(timeout=300)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()
    assert not any(process.returncode for process in processes), printed
    return printed


def assert_right(case, result):
    """Beside the two roundings of one device, a rank's state has one, or two in a causal step."""
    bounds = case.bounds()
    more = ((4 if getattr(case, "causal", False) else 3) / 2) ** 0.5
    bounds = bounds._replace(unit=bounds.unit * more, relative_l2=bounds.relative_l2 * more)
    assert result[0].dtype == case.out_dtype
    assert_matches(result, case.exact()[:2], bounds=bounds)
    out, lse = case.decode()
    assert_matches(result, (out.double(), lse.double()), bounds=bounds, normal=False)


# One test for each size, since xdist would start the processes of a fixture in every worker.
@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_give_the_result_of_one_device(ranks, tmp_path):
    run_together(*(("tests.distributed_cases", rank, ranks, tmp_path) for rank in range(ranks)))
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(ranks)]

    for name, (make, _) in CASES.items():
        print("checking", name)
        case, whole = make(), results[0][name, False]
        assert_right(case, whole)
        for result in results[1:]:
            assert_same_bits(result[name, False], whole)
        outs, lses = zip(*(result[name, True] for result in results), strict=True)
        assert_right(case, (torch.cat(outs, 2), torch.cat(lses, 1)))
        if name in INTERPRETED and "triton" in sys.modules:
            assert_right(case, results[-1][name, "triton"])

    for rank, result in enumerate(results):
        assert_right(dense(s_q=2, causal=True), result["pairs"])
        assert result["no requests"][0].shape == (0, 2, 8, 512)

        if "triton" in sys.modules:
            out = result["too long"][0]
            assert out[2].isnan().all() and not out[[0, 1, 3, 4, 5]].isnan().any()

        mine = [p for p in range(50) if p // 3 % ranks == rank]
        expected = [mine.index(p) if p in mine else -1 for p in range(-2, 50)]
        assert result["positions"].tolist() == expected

        state = len(LENGTHS) * 2 * 8 * (2 * 512 + 4)
        assert result["bytes"] == [(ranks - 1) * state, (ranks - 1) * state // ranks]

        causes = ("interleave", "scatter_heads", "takes no out", "attn_sink", "block_table")
        for cause, message in zip(causes, result["refusals"], strict=True):
            assert cause in message


def test_the_example_runs_under_torchrun(device):
    on_cpu = device.type == "cpu"
    ranks = 2 if on_cpu else min(torch.cuda.device_count(), 2)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    place = ("--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", port)
    launcher = ("torch.distributed.run", "--nproc-per-node", ranks, *place)
    printed = run_together((*launcher, "-m", "examples.context_parallel"), on_cpu=on_cpu)
    assert f"dense: {ranks} ranks" in printed and f"sparse: {ranks} ranks" in printed


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        local_positions(torch.arange(4), 1)
