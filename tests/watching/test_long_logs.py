"""A log that was folded gives the figures of the steps that went into it."""

import json

import numpy as np
import pytest

import stepscope
from made_long_logs import BATCH, MS, STALLED_LINE, LongLog
from programs import record
from stepscope.contract import layout
from stepscope.ingest import folding
from stepscope.ingest.derive.steps import stalls
from support import warning_counts
from watching.jobs import running

SEGMENT_BYTES = 100_000  # about 300 steps


def size_of(run):
    return sum(file.stat().st_size for file in run.rglob("*.jsonl"))


def epochs(log, seed, count):
    """Add epochs that each have a stall and end in an evaluation. Return every step's kind and time."""
    random, every = np.random.default_rng(seed), []
    for epoch in range(count):
        training = random.integers(19 * MS, 21 * MS, random.integers(300, 900))
        training[random.integers(40, len(training) - 40)] += random.integers(500, 900) * MS
        evaluation = random.integers(5 * MS, 6 * MS, 20 * (epoch < count - 1))
        log.add(training)
        log.add(evaluation, evaluates=True)
        every += [("train", time) for time in training.tolist()] + [("eval", time) for time in evaluation.tolist()]
    log.end()
    return every


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("seed", range(6))
def test_totals_percentiles_and_stalls_are_those_of_every_step(tmp_path, seed):
    log = LongLog(tmp_path, SEGMENT_BYTES)
    every = epochs(log, seed, 14)
    times = {kind: [time for own, time in every if own == kind] for kind in ("train", "eval")}
    stalled = [step for step, (_, time) in enumerate(every) if time > 100 * MS]
    profile = stepscope.load(tmp_path)
    summary = profile.summary()

    assert size_of(tmp_path) < 10 * SEGMENT_BYTES < log.written / 2
    assert {kind["kind"]: kind["steps"] for kind in summary.kinds} == {kind: len(each) for kind, each in times.items()}
    steady = np.array(times["train"][1:])  # The first step is warm-up.
    assert summary.steady_steps == len(steady) and summary.step_mean_ns == round(steady.mean())
    found = summary.step_ns, summary.step_p95_ns, summary.step_p99_ns
    assert found == pytest.approx(np.quantile(steady, (0.5, 0.95, 0.99)), abs=500)
    assert summary.samples_per_second == pytest.approx(BATCH * 1e9 / steady.mean())
    assert sum(summary.phases.values()) == pytest.approx(steady.mean(), abs=3)
    assert [(each["step"], each["line"], each["kind"]) for each in summary.stalls] == [
        (step, STALLED_LINE, "sleep") for step in stalled
    ]
    assert summary.user_paused_ns is None and "steps_folded" in warning_counts(summary)

    # The steps that are kept have the numbers and times that they had in the run.
    kept = [row for row in profile.steps().rows if row["kind"] == "train"]
    assert 500 < len(kept) < len(steady) / 2 and all(
        every[row["step"]] == ("train", row["duration_ns"]) for row in kept
    )


def test_the_peak_of_memory_outlasts_its_segment(tmp_path):
    log = LongLog(tmp_path, SEGMENT_BYTES)
    for part in range(30):
        log.add([20 * MS] * 150, resident=(3 if part == 7 else 1) << 30)
    log.end()
    assert not any(str(3 << 30) in file.read_text() for file in tmp_path.rglob("*.jsonl"))
    assert stepscope.load(tmp_path).summary().peak_resident_bytes == 3 << 30


def test_a_step_of_hours_is_kept_while_its_samples_go(tmp_path):
    log = LongLog(tmp_path, SEGMENT_BYTES)
    log.add([20 * MS] * 1000)
    log.idle(2 * 3600)
    log.add([20 * MS] * 100)
    log.end()
    summary = stepscope.load(tmp_path).summary()
    assert size_of(tmp_path) < log.written / 2 and summary.steps == 1100
    assert [(each["step"], each["duration_ns"]) for each in summary.stalls] == [(1000, 7200_000 * MS + 20 * MS)]


def test_stalls_beyond_the_longest_are_counted(tmp_path, monkeypatch):
    for module in (folding, stalls):
        monkeypatch.setattr(module, "MOST_STALLS", 5)
    log, times = LongLog(tmp_path, SEGMENT_BYTES), np.full(4000, 20 * MS)
    times[100::200] += np.arange(20, 0, -1) * 300 * MS
    log.add(times)
    log.end()
    summary = stepscope.load(tmp_path).summary()
    assert [each["step"] for each in summary.stalls] == [100, 300, 500, 700, 900]
    assert warning_counts(summary)["stalls_left_out"] == 15


@pytest.mark.parametrize("failing", ["os.fsync", "pathlib.Path.unlink"])
def test_folding_that_is_cut_off_loses_nothing(tmp_path, monkeypatch, failing):
    log = LongLog(tmp_path, SEGMENT_BYTES)
    log.folds = False
    log.add([20 * MS] * 3000)
    log.end()
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(failing, lambda *_, **__: 1 / 0)
        folding.fold(log.folder)
    assert stepscope.load(tmp_path).summary().steps == 3000
    folding.fold(log.folder)
    assert size_of(tmp_path) < log.written and stepscope.load(tmp_path).summary().steps == 3000


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("damage", [None, "{", '{"start_ns": -1}', "wrong stall"])
def test_lost_totals_are_reported_and_no_step_spans_a_gap(tmp_path, damage):
    log = LongLog(tmp_path, SEGMENT_BYTES)
    log.add([20 * MS] * 4000)
    log.end()
    totals = log.folder / layout.FOLDED
    if damage == "wrong stall":
        damage = json.dumps(json.loads(totals.read_text()) | {"stalls": [{"cells": {"step": "x"}, "frames": []}]})
    totals.write_text(damage) if damage else totals.unlink()
    summary = stepscope.load(tmp_path).summary()
    assert "totals_unreadable" in warning_counts(summary) and (summary.step_mean_ns, summary.stalls) == (20 * MS, [])


def test_the_launcher_folds_a_real_job_without_losing_a_step(tmp_path):
    body = """
    model = mlp()
    optimizer, folder = torch.optim.SGD(model.parameters(), 0.1), os.environ["STEPSCOPE_RUN_FOLDER"]
    step, last = 0, None
    while step != last:
        time.sleep(1 if step == 900 else 0.002)  # stall
        model(torch.ones(8, 4)).sum().backward()
        optimizer.step()
        step += 1
        names = os.listdir(f"{folder}/processes/{os.uname().nodename}-{os.getpid()}") if step % 50 == 0 else ()
        if last is None and step > 1500 and "folded.json" in names and "watch-7.jsonl" not in names:
            last = step + 20
    print(step, flush=True)
    os.kill(os.getpid(), 9)
    """
    run = record(tmp_path, body, "--log-megabytes", "0.1", "--window-steps", "0", status=-9, fresh=True)
    summary = run.profile.summary()
    assert summary.steps == int(run.process.stdout) > len(run.steps)
    assert (900, run.line("stall")) in [(each["step"], each["line"]) for each in summary.stalls]


def test_a_damaged_log_is_left_whole_and_the_user_is_told_that_it_grows(tmp_path):
    body = """
    log = f"{os.environ['STEPSCOPE_RUN_FOLDER']}/processes/{os.uname().nodename}-{os.getpid()}/watch.jsonl"
    train(lambda step: step == 20 and open(log, "ab", 0).write(bytes(40) + b"\\n"))
    """
    with running(tmp_path, body, "--log-megabytes", 0.2, hang_after=60) as job:
        job.hears("A long log was not reduced to totals")
    (folder,) = job.folder.glob("processes/*/")
    assert layout.segments_in(folder) == list(range(len(layout.segments_in(folder))))
