"""The benchmark's command: verdicts, report, JSON and plot. A fake clock stands in for the GPU."""

import json
from types import SimpleNamespace

import pytest
import torch

import flash_mla_rocm
from benchmarks import cases, ceilings, cli, overheads, peers, report, results, timing
from benchmarks.dense import DenseWorkload
from benchmarks.measure import judge
from benchmarks.results import OURS, CaseResult, Ceilings, Overhead, Run
from benchmarks.workload import Rival

CPU = torch.device("cpu")
SHAPE = "h 4, s_q 2, b 5, len ~70"
TIMES = {OURS: 10.0, "PyTorch": 80.0, "FlashMLA": 15.0, "FA3 slow": 14.0, "FA3 fast": 12.0}
TIMES[peers.OUR_BF16] = 17.0


@pytest.fixture
def run_on_cpu(monkeypatch, tmp_path):
    """Runs the command on SHAPE with real outputs and the times of TIMES."""

    def capture(calls):
        return timing.Captured(None, calls, calls[-1]())

    def time_captured(graphs, burst_ms):
        for graph in graphs.values():
            graph.output.copy_(graph.calls[-1]())
        return {name: TIMES[name] for name in graphs}

    monkeypatch.setattr(timing, "capture", capture)
    monkeypatch.setattr(timing, "time_captured", time_captured)
    monkeypatch.setattr(ceilings, "measure", lambda *_: Ceilings(100, {"bf16": 10, "fp8": 20}))
    monkeypatch.setattr(peers, "find", lambda _: peers.Peers())
    monkeypatch.setattr(cli, "_gpu", lambda: CPU)
    for module in ("dense", "sparse"):
        monkeypatch.setattr(f"benchmarks.{module}.cold_layers", lambda _: 2)

    def run(*arguments):
        status = cli.main(["--shape", SHAPE, "--json", str(tmp_path / "run.json"), *arguments])
        return status, results.load(tmp_path / "run.json").cases[0]

    return run


def broken(*_):
    raise RuntimeError("no kernel\nand a stack trace")


def test_plain_pytorch_is_the_peer_where_there_is_no_other(run_on_cpu, capsys):
    status, result = run_on_cpu()
    assert (status, result.peer_us, result.lead) == (0, {"PyTorch": 80}, 8)
    assert 1e-3 < result.errors[OURS] < 2.5e-3
    printed = capsys.readouterr()
    assert "[1/1]" in printed.err and "8.00x" in printed.out


def test_every_kind_of_shape_runs(run_on_cpu, tmp_path):
    shapes = [f"{SHAPE}, fp8", f"{SHAPE}, fp8 cache", "h 4, b 2, top-k 9 + 5, len 70, V4"]
    shapes.append("prefill: h 4, s_q 3, s_kv 50, top-k 9")
    status, _ = run_on_cpu(*(f"--shape={shape}" for shape in shapes))
    ran = results.load(tmp_path / "run.json").cases
    assert (status, [result.lead for result in ran]) == (0, [8, 8, 1.7, 8, 8])
    assert results.mean_lead(ran) == pytest.approx(8)


def test_a_failing_peer_is_left_out_and_the_best_setting_counts(run_on_cpu, monkeypatch, capsys):
    def rivals(work, _):
        settings = [Rival("FA3", setting, work.plain) for setting in ("fast", "slow")]
        return [Rival("FlashMLA", "", broken), *settings]

    monkeypatch.setattr(DenseWorkload, "rivals", rivals)
    status, result = run_on_cpu()
    assert (status, result.peer_us) == (0, {"FA3": 12})
    assert f"FlashMLA left out of {SHAPE}: RuntimeError: no kernel\n" in capsys.readouterr().out
    assert run_on_cpu("--plain")[1].peer_us == {"FA3": 12, "PyTorch": 80}


def test_our_failure_fails_the_run(run_on_cpu, capsys):
    status, result = run_on_cpu("--backend", "native")
    assert (status, result.us, result.peer_us) == (1, None, {"PyTorch": 80})
    assert "the native backend cannot run this call" in capsys.readouterr().out


@pytest.mark.parametrize("spoil", [lambda out: out * 1.1, lambda out: out * torch.nan])
@pytest.mark.parametrize("culprit", [OURS, "one"])
@pytest.mark.parametrize("seen_by_float64", [True, False])
def test_one_wrong_request_costs_a_contender_its_time(spoil, culprit, seen_by_float64):
    work = cases.parse(SHAPE).build(CPU, layers=1)
    outputs = {name: work.ours()[0]() for name in (OURS, "one", "other")}
    request = next(r for r in range(5) if (r in work.exact()[0]) == seen_by_float64)
    outputs[culprit][request] = spoil(outputs[culprit][request])
    result = CaseResult("group", SHAPE, 5, 70, 1, 1, 1.0)
    assert judge(work, outputs, result) == outputs.keys() - {culprit}
    assert list(result.left_out) == [culprit]


def test_an_error_over_the_bar_is_a_fault():
    work = cases.parse(SHAPE).build(CPU, layers=1)
    result = CaseResult("group", SHAPE, 5, 70, 1, 1, 1.0)
    assert judge(work, {OURS: work.ours()[0]().float() * 1.004}, result) == {OURS}
    assert "over the bar" in result.fault


@pytest.mark.parametrize(("error", "over"), [(1.05e-2, False), (1.15e-2, True)])
def test_with_an_fp8_q_the_bar_follows_flash_mla(error, over):
    work = cases.parse("h 4, b 2, len ~70, fp8").build(CPU, layers=1)
    _, exact = work.exact()
    result = CaseResult("group", SHAPE, 2, 70, 1, 1, 1.0)
    outputs = {OURS: exact * (1 + error), "FlashMLA": exact * 1.01}
    assert judge(work, outputs, result) == outputs.keys()
    assert bool(result.fault) == over


def test_times_are_medians_for_one_call_from_bursts_in_turn(monkeypatch):
    log = []  # (contender, milliseconds) of every replay

    def contender(name, ms, layers):
        def replay():
            log.append((name, ms + 500 * (len(log) == 40)))  # one replay is disturbed

        return timing.Captured(SimpleNamespace(replay=replay), [None] * layers, None)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.ms = sum(ms for _, ms in log)

        def elapsed_time(self, end):
            return end.ms - self.ms

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    us = timing.time_captured({"a": contender("a", 1, 4), "b": contender("b", 5, 2)})
    assert us == {"a": 250, "b": 2500}
    assert "".join(name for name, _ in log).endswith(("a" * 10 + "bb") * 7)


def saved_run(sweep=None):
    def result(batch, us, peer_us):
        label = f"h 16, b {batch}"
        return CaseResult("dense", label, batch, 9, 2 * 10**8, 3 * 10**9, 50.0, us, peer_us)

    return Run(
        "Some GPU",
        "torch",
        "native",
        {"FlashMLA": "package flash_mla"},
        Ceilings(4000, {"bf16": 800}),
        sweep,
        [result(1, 100.0, {"FlashMLA": 400.0, "FA3": 500.0}), result(2, 200.0, {"FA3": 200.0})],
        [Overhead("planning", "us", {OURS: 4.0, "FlashMLA": 40.0})],
    )


def test_report():
    lines = [" ".join(line.split()) for line in report.render(saved_run()).splitlines()]
    assert "h 16, b 1 100.0 2000 30 50% - 400.0 500.0 4.00x" in lines
    assert "h 16, b 2 200.0 1000 15 25% - - 200.0 1.00x" in lines
    assert "dense 2.00x" in lines
    assert "planning (us) 4.0 40.0 0.10" in lines


def test_errors_stand_side_by_side_and_our_own_bf16_is_in_no_mean():
    run = saved_run()
    run.cases[0].errors = {OURS: 2e-3, "FlashMLA": 9e-3}
    run.cases[1].peer_us = {peers.OUR_BF16: 340.0}
    lines = [" ".join(line.split()) for line in report.render(run).splitlines()]
    assert "h 16, b 1 100.0 2000 30 50% 2.0e-03 9.0e-03 400.0 500.0 - 4.00x" in lines
    assert "h 16, b 2 200.0 1000 15 25% - - - - 340.0 (1.70x)" in lines
    assert "dense 4.00x" in lines


def test_a_group_with_a_failed_case_has_no_lead():
    run = saved_run()
    run.cases[1].us = None
    assert results.mean_lead(run.cases) is None


@pytest.mark.parametrize("sweep", [None, "batch"])
def test_a_saved_run_is_reported_and_plotted(tmp_path, capsys, sweep):
    pytest.importorskip("matplotlib")
    run, saved, picture = saved_run(sweep), tmp_path / "run.json", tmp_path / "run.svg"
    results.save(run, saved)
    assert results.load(saved) == run
    assert cli.main(["--load", str(saved), "--plot", str(picture)]) == 0
    assert capsys.readouterr().out == report.render(run) + "\n"
    for text in ("flash_mla_rocm", "FlashMLA", "FlashAttention-3", "floor", "lead 2.00x"):
        assert text in picture.read_text()


@pytest.mark.parametrize(
    ("arguments", "count"),
    [([], 45), (["--groups", "wide", "--shape", SHAPE], 7), (["--sweep", "batch"], 18)],
)
def test_list(capsys, arguments, count):
    assert cli.main(["--list", *arguments]) == 0
    assert len(capsys.readouterr().out.splitlines()) == count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs a GPU"),
        (["--groups", "tiny"], "no group matches 'tiny'"),
        (["--cases", "h 17"], "no case matches 'h 17'"),
        (["--shape", "h 16, b 1"], "has no len"),
        (["--shape", "h 0, b 1, len 5"], "h must be a positive integer"),
        (["--shape", "h 1, b 1, len long"], "len must look like"),
        (["--shape", "heads 1"], "expected h, s_q, b, len or page"),
        (["--shape", "h 1, b 1, len 5, fp8, fp8 cache"], "cannot be both"),
        (["--shape", "sparse: h 1, b 1"], "has no top-k"),
        (["--shape", "h 1, b 1, top-k 0"], "top-k must look like"),
        (["--shape", "h 1, s_q 1, s_kv 9, top-k 4, d 64"], "d must be 576 or 512"),
        (["--shape", "round: h 1"], "kind of a shape"),
        (["--peers", "absent"], "is not a folder"),
        (["--peers", "."], "holds no _flashmla_C*.so"),
        (["--json", "absent/run.json"], "writable folder"),
        (["--plot", "run.txt"], "must end in .png"),
        (["--load", "absent.json"], "absent.json"),
        (["--load", "other.json"], "not a file that --json wrote"),
        (["--load", "other.json", "--groups", "wide"], "takes no --groups"),
        (["--overheads", "only", "--sweep", "batch"], "runs no cases"),
    ],
)
def test_bad_commands_say_why(monkeypatch, tmp_path, capsys, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text(json.dumps([1]))
    with pytest.raises(SystemExit) as stop:
        cli.main(arguments)
    assert stop.value.code == 2
    assert message in capsys.readouterr().err


def test_overheads_of_a_peer_that_plans_while_decoding(monkeypatch):
    def time_captured(graphs):
        assert all(torch.is_tensor(graph.calls[0]()) for graph in graphs.values())
        return {OURS: 3.0, "ready": 20.0, "fresh": 57.0}

    memory = {"requested_bytes.all.peak": 5 * 2**20, "requested_bytes.all.current": 2**20}
    monkeypatch.setattr(timing, "capture", lambda calls: timing.Captured(None, calls, None))
    monkeypatch.setattr(timing, "time_captured", time_captured)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda: memory)
    monkeypatch.setattr(overheads, "PLANNED_BATCHES", [2])
    monkeypatch.setattr(overheads, "SCRATCH_SHAPES", [SHAPE, "h 4, b 2, top-k 64, len 64"])
    monkeypatch.setattr(overheads, "_HOST_ROUNDS", 1)
    monkeypatch.setattr(overheads, "_CALLS_IN_A_BURST", 1)
    twin = SimpleNamespace(**vars(flash_mla_rocm))
    planning, host, *scratch = overheads.measure(CPU, peers.Peers({"FlashMLA": twin}))
    assert planning.values == {OURS: 3, "FlashMLA": 37}
    assert host.values[OURS] > 0 and host.values["FlashMLA"] > 0
    assert [each.values for each in scratch] == [{OURS: 4, "FlashMLA": 4}] * 2


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_case_on_a_gpu(tmp_path):
    saved = tmp_path / "run.json"
    assert cli.main(["--shape", "h 16, b 4, len ~2048", "--plain", "--json", str(saved)]) == 0
    (result,) = results.load(saved).cases
    assert result.us > 0 and result.peer_us["PyTorch"] > 0
