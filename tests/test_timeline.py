"""The timeline of the Hopper kernels: what they record, how it is read, and where it is refused."""

import json
from collections import Counter

import pytest
import torch

import flash_mla_rocm as mla
from benchmarks import cli, timelines
from flash_mla_rocm import timeline
from flash_mla_rocm.device import hardware
from flash_mla_rocm.timeline import WorkItem

from . import any_call
from .paged_cases import make_paged

CPU = torch.device("cpu")
LENGTHS = [700, 64, 130, 5, 65]


def new_buffer(device, words=4096):
    return torch.full((words,), -1, device=device)


def tiles_by_query(buffer):
    """Also checks that the items of each block follow each other on one SM."""
    items, tiles, last = mla.read_timeline(buffer), Counter(), {}
    for item in items:
        assert 0 <= item.start_ns <= item.end_ns
        if before := last.get(item.block):
            assert (item.sm, item.start_ns) == (before.sm, before.end_ns)
        last[item.block] = item
        tiles[item.query] += item.tiles
    assert len({item.sm for item in items}) > 1
    return tiles


@any_call.each_maker()
@pytest.mark.parametrize("h_q", [16, 64])
def test_every_tile_is_recorded_once_and_results_keep_their_bits(hopper, make, h_q):
    call, buffer = make(hopper, LENGTHS, h_q=h_q), new_buffer(hopper)
    plain = call.decode()
    with mla.record_timeline(buffer):
        recorded = call.decode()
    assert all(map(torch.equal, plain, recorded))
    assert tiles_by_query(buffer) == {query: -(-n // 64) for query, n in enumerate(LENGTHS)}


def test_the_lockstep_loop_and_the_pieces_of_a_prefill(hopper):
    buffer = new_buffer(hopper)
    decode = any_call.sparse_call(hopper, [3000] * 3, "v32", h_q=8)
    for call in (decode, any_call.prefill_call(hopper, [3000] * 3, h_q=8)):
        with mla.record_timeline(buffer):
            call.check()
        assert tiles_by_query(buffer) == {0: 47, 1: 47, 2: 47}


def test_the_pieces_of_a_batch_invariant_call_name_their_request(hopper):
    call, buffer = any_call.dense_call(hopper, [5, 3000, 64]), new_buffer(hopper)
    with mla.record_timeline(buffer):
        call.given(enable_batch_invariant=True).check()
    assert tiles_by_query(buffer) == {0: 1, 1: 47, 2: 1}


def test_a_repeated_call_records_only_inside_the_block(hopper):
    call, buffer = any_call.dense_call(hopper, LENGTHS, s_q=2), new_buffer(hopper)
    plan, _ = mla.get_mla_metadata(call.arguments["cache_seqlens"], 2 * call.q.shape[2], 1)
    call = call.given(tile_scheduler_metadata=plan)
    call.decode(), call.decode()
    with mla.record_timeline(buffer):
        call.decode()
    assert sorted(tiles_by_query(buffer)) == [0, 2, 4, 6, 8]
    buffer.fill_(-1)
    call.decode()
    assert (buffer == -1).all()


@any_call.each_maker("dense", "batch")
@pytest.mark.parametrize("words", [2, 15])
def test_a_small_buffer_is_not_overrun(hopper, make, words):
    call, memory = make(hopper, LENGTHS), new_buffer(hopper)
    with mla.record_timeline(memory[1 : 1 + words]):
        call.check()
    assert memory[0] == -1 and (memory[1 + words :] == -1).all()
    with pytest.raises(ValueError, match="^buffer is full"):
        mla.read_timeline(memory[1 : 1 + words])


def test_use_profiler(hopper):
    case, buffer = make_paged(hopper, [300, 70], [1, 40], widths=(128, 128)), new_buffer(hopper)
    attention = case.planned(use_profiler=True)
    case.check(case.batch(attention=attention, profiler_buffer=buffer.view(torch.uint64)))
    assert sorted(tiles_by_query(buffer)) == [0, 1]


def test_the_benchmark_saves_a_trace_of_each_case(hopper, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(cli, "_gpu", lambda: hopper)
    monkeypatch.setattr("benchmarks.dense.cold_layers", lambda _: 2)
    assert cli.main(["--shape", "h 16, b 3, len 200", "--timeline", str(tmp_path)]) == 0
    events = json.loads((tmp_path / "h-16-s_q-1-b-3-len-200.json").read_text())["traceEvents"]
    assert sum(event["args"].get("tiles", 0) for event in events) == 3 * 4
    assert "% idle" in capsys.readouterr().out


def marks(*rows):
    return torch.tensor([[ns, first + (second << 32)] for ns, first, second in rows]).flatten()


NONE = 0, 0, 0
STARTS = (1100, 7, 3), (1000, 2, 3), (1200, 5, 3)
RECORDED = marks(*STARTS, (2000, 0, 4), (5000, 1, 9), NONE, (3000, 1, 2), NONE, NONE, NONE)


def test_reading_and_saving(tmp_path):
    items = [WorkItem(7, 0, 100, 1000, 0, 4), WorkItem(7, 0, 1000, 2000, 1, 2)]
    items.append(WorkItem(2, 1, 0, 4000, 1, 9))
    assert mla.read_timeline(RECORDED) == items
    assert timelines.summary(items, 3) == (
        "3 items on 2 of 3 SMs, which finish after 2.0 to 4.0 us; 51% idle"
    )
    mla.save_timeline(RECORDED, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [(each["tid"], each["ts"], each["dur"]) for each in events if each["ph"] == "X"]
    assert spans == [(7, 0.1, 0.9), (7, 1, 1), (2, 0, 4)]
    assert [each["args"]["name"] for each in events if each["ph"] == "M"] == ["SM 002", "SM 007"]


@pytest.mark.parametrize(
    ("buffer", "error", "message"),
    [
        (RECORDED[:-2], ValueError, "is full"),
        (torch.zeros_like(RECORDED), ValueError, "holds no timeline"),
        (RECORDED[::2], ValueError, "must be contiguous"),
        (RECORDED[:1], ValueError, "at least 2 words"),
        (RECORDED.int(), TypeError, "must have dtype"),
        (None, TypeError, "must be a tensor"),
    ],
)
def test_a_bad_buffer_writes_no_file(tmp_path, buffer, error, message):
    with pytest.raises(error, match=f"^buffer .*{message}"):
        mla.save_timeline(buffer, tmp_path / "trace.json")
    assert not list(tmp_path.iterdir())


def test_other_backends_refuse_before_writing(portable_backend):
    device = portable_backend.device
    case, buffer = make_paged(device, [20]), new_buffer(device)
    attention, out = case.planned(use_profiler=True), case.new_out()
    with pytest.raises(ValueError, match=f"sm90 record a timeline.* {portable_backend.name} "):
        case.batch(attention=attention, profiler_buffer=buffer, out=out)
    assert out.isnan().all() and (buffer == -1).all()
    with pytest.raises(TypeError, match="^profiler_buffer must be a tensor"):
        case.batch(attention=attention)
    assert timeline.recording.get() is None


def test_amd_refuses(monkeypatch):
    monkeypatch.setattr(timeline, "hardware", lambda _: hardware(CPU)._replace(arch="gfx942"))
    with pytest.raises(ValueError, match="native backend on gfx942"):
        timeline.begin(new_buffer(CPU), "native", CPU)


def test_a_merge_inside_the_block_leaves_the_timeline():
    buffer, state = RECORDED.clone(), (torch.ones(1, 1, 8).half(), torch.zeros(1, 1))
    with mla.record_timeline(buffer):
        mla.merge_state(*state, *state)
    assert torch.equal(buffer, RECORDED)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["absent"], "must name a writable folder"), ([".", "--plain"], "takes no --plain")],
)
def test_bad_commands_say_why(capsys, arguments, message):
    with pytest.raises(SystemExit):
        cli.main(["--timeline", *arguments])
    assert message in capsys.readouterr().err
