"""The benchmark's random and nearby shapes, and its check that time grows linearly."""

import pytest

from benchmarks import cases, cli, drawn, nearby, report, results, scaling, timing
from benchmarks.peers import OUR_BF16
from benchmarks.results import RANDOM, SCALING, CaseResult, Ceilings, Run

from .test_benchmark_run import run_on_cpu  # noqa: F401


def test_a_seed_fixes_the_shapes_and_their_labels_repeat_them():
    chosen = drawn.draw(200, 1)
    assert chosen[:20] == drawn.draw(20, 1) != drawn.draw(20, 2)
    assert [call for call, _ in chosen] == [*drawn.CALLS] * 40
    assert all(cases.parse(str(case)) == case for _, case in chosen)


@pytest.mark.parametrize("call", drawn.CALLS)
def test_shapes_span_their_ranges_at_a_bounded_cost(call):
    shapes = [case for name, case in drawn.draw(1000, 0) if name == call]

    def spans(values, least, most):
        return least <= min(values) <= 2 * least and most / 2 <= max(values) <= most

    assert spans([case.heads for case in shapes], 1, 128)
    assert spans([case.lengths.mean for case in shapes], 100, 200_000)
    if call != "prefill":
        assert spans([case.batch for case in shapes], 1, 512)
        assert {case.s_q for case in shapes} == {*range(1, 9)}
    assert max(case.cost().bytes for case in shapes) <= 1e9
    assert max(case.cost().operations for case in shapes) <= 5e11


def test_a_random_run_is_brief_and_ends_with_its_cliffs(run_on_cpu, monkeypatch, capsys):  # noqa: F811
    replay, bursts = timing.time_captured, set()

    def time_captured(graphs, burst_ms):
        bursts.add(burst_ms)
        return replay(graphs, burst_ms) | {"ours": 100.0}

    monkeypatch.setattr(timing, "time_captured", time_captured)
    monkeypatch.setattr(drawn, "MOST_BYTES", 1e6)
    monkeypatch.setattr(drawn, "_MOST_HELD", 2000)
    monkeypatch.setattr(drawn, "_MOST_CHOICES", 50_000)
    monkeypatch.setattr("benchmarks.paged.cold_layers", lambda _: 2)
    assert cli.main(["--random", "5", "--seed", "3"]) == 0
    assert bursts == {timing.BRIEF_BURST_MS}
    listed = capsys.readouterr().out.partition("below 0.95x a peer:\n")[2]
    raced = [str(case) for _, case in drawn.draw(5, 3) if "fp8 cache" not in str(case)]
    assert [line.split("  ")[1] for line in listed.splitlines()] == raced


def test_nearby_shapes_keep_their_group_and_roughly_their_size():
    usual = cases.select([], [])
    shapes = nearby.around(usual, 8, 1)
    assert shapes[-8:] == nearby.around(usual[-1:], 8, 1) != nearby.around(usual[-1:], 8, 2)
    for number, (group, shape) in enumerate(shapes):
        home, case = usual[number // 8]
        assert group == home and shape != case == cases.parse(str(case))
        assert cases.parse(str(shape)) == shape
        assert case.heads / 2 < shape.heads <= case.heads
        assert case.batch / 2 <= shape.batch <= 2 * case.batch


def test_nearby_runs_in_place_of_the_cases_chosen(run_on_cpu, capsys):  # noqa: F811
    assert run_on_cpu("--nearby", "3", "--seed", "4")[0] == 0
    assert "of the 3 shapes with a lead" in capsys.readouterr().out


def run_of(survey, *rows):
    """A row is a label, its operations, our time and the peers' times."""
    measured = [CaseResult("group", row[0], 1, 1, 1, row[1], 1.0, *row[2:]) for row in rows]
    return Run("GPU", "torch", "native", {}, Ceilings(1, {}), cases=measured, survey=survey)


def last_lines(run, count):
    return [" ".join(line.split()) for line in report.render(run).splitlines()[-count:]]


def test_only_a_clear_loss_to_a_peer_is_a_cliff():
    run = run_of(
        RANDOM,
        ("close", 1, 100.0, {"FA3": 96.0}),
        ("behind", 1, 100.0, {"FA3": 200.0, "FlashMLA": 90.0}),
        ("far behind", 1, 100.0, {"FA3": 50.0}),
        ("against ourselves", 1, 100.0, {OUR_BF16: 50.0}),
        ("failed", 1, None, {"FA3": 50.0}),
    )
    assert last_lines(run, 3) == [
        "2 of the 3 shapes with a lead are below 0.95x a peer:",
        "far behind 100.0 us 0.50x FA3",
        "behind 100.0 us 0.90x FlashMLA",
    ]


@pytest.mark.parametrize("base", scaling.USUAL, ids=str)
def test_enlarged_cases_attend_to_ten_times_the_tokens(base):
    same, wider, longer = (case for _, case in scaling.enlarged([base]))
    assert (same, wider.batch, longer.batch) == (base, 10 * base.batch, base.batch)
    for case in (wider, longer):
        assert case.cost().operations == pytest.approx(10 * base.cost().operations, rel=0.25)


@pytest.mark.parametrize(
    ("us", "verdict", "status"), [(95.0, "0.95x ok", 0), (200.0, "2.00x NOT LINEAR", 1)]
)
def test_time_that_outgrows_the_work_fails_the_run(tmp_path, us, verdict, status):
    run = run_of(SCALING, ("base", 10, 10.0), ("wider", 120, 120.0), ("longer", 100, us))
    assert last_lines(run, 2) == ["wider 1.00x ok", f"longer {verdict}"]
    results.save(run, tmp_path / "run.json")
    assert cli.main(["--load", str(tmp_path / "run.json")]) == status


def test_scaling_runs_the_cases_chosen(run_on_cpu, capsys):  # noqa: F811
    assert run_on_cpu("--scaling")[0] == 0
    wider, longer = capsys.readouterr().out.splitlines()[-2:]
    assert "b 50, len ~70 " in wider and "b 5, len ~700 " in longer


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--random", "0"], "positive number of shapes"),
        (["--nearby", "0"], "positive number of shapes"),
        (["--seed", "0"], "--seed needs --random"),
        (["--random", "5", "--groups", "wide"], "draws its own cases"),
        (["--random", "5", "--scaling"], "not allowed with"),
        (["--scaling", "--overheads", "only"], "runs no cases"),
    ],
)
def test_bad_commands_say_why(capsys, arguments, message):
    with pytest.raises(SystemExit):
        cli.main(arguments)
    assert message in capsys.readouterr().err
