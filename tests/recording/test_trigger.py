"""`stepscope trigger`, and reading a run that is still going (report 31)."""

import contextlib
import json
import os
import subprocess
import sys
import time

import pytest

import stepscope
import support
from programs import MS, Recorded, record, write
from ranks import jobs
from reading.terminal import command, refusal
from report.pages import content_of

NEW = "SELECT line, count(*) AS calls FROM events WHERE name = 'aten::erf' GROUP BY line"
# It runs until it is told to stop, and turns slower, with a new operator, when it is told to.
PROGRAM = """
model = mlp()
while not os.path.exists("stop"):
    model(torch.ones(8, 4)).sum().backward()
    if os.path.exists("slower"):
        torch.ones(1).erf()  # new
    time.sleep(0.01)
"""


@contextlib.contextmanager
def running(script, *words, **options):
    run = script.with_name("run")
    arguments = [*support.STEPSCOPE, "run", "-o", run, "--no-report", *map(str, words)]
    with subprocess.Popen(arguments, cwd=script.parent, stderr=subprocess.PIPE, text=True, **options) as launcher:
        try:
            while not (run / "run.json").exists():
                time.sleep(0.05)
            yield Recorded(script, run, launcher)
        finally:
            script.with_name("stop").touch()
            try:
                printed = launcher.communicate(timeout=120)[1]
            finally:
                launcher.kill()
    assert launcher.returncode == 0 and "switched off" not in printed, printed


def trigger(run, *flags):
    status, out, err = command("trigger", run.folder, "--format", "json", *flags)
    assert status == 0, err
    return json.loads(out)


def recorded_steps(profile):
    return [(row["rank"], row["step"]) for row in profile.steps().rows if row["recorded"] > 0.5]


@pytest.mark.slow
def test_windows_open_in_a_running_job_which_can_be_read_meanwhile(tmp_path):
    script = write(tmp_path, PROGRAM)
    with running(script, script) as run:
        first = trigger(run, "--steps", 2)
        assert (first["state"], first["trigger"]) == ("saved", 1)
        (tmp_path / "slower").touch()
        status, out, _ = command("trigger", run.folder)
        assert (status, out.split()[-5:]) == (0, ["stepscope", "summary", str(run.folder), "--trigger", "2"])
        assert "A window of 3 steps is saved" in out

        live = stepscope.load(run.folder)
        assert live.summary().steps > 10 and support.warning_counts(live.summary()).keys() >= {"unfinished"}
        live.report(tmp_path / "live.html")
        assert "aten::addmm" in content_of(tmp_path / "live.html")["views"]["timeline"]["texts"]
        second = stepscope.load(run.folder, trigger=2)
        assert [(row["line"], row["calls"]) for row in second.sql(NEW).rows] == [(run.line("new"), 3)]
        assert live.trigger(steps=1).rows[0]["steps"] == 1
    before = stepscope.load(run.folder, trigger=first["trigger"])
    assert len(recorded_steps(before)) == 2 and not before.sql(NEW).rows
    assert recorded_steps(stepscope.load(run.folder, trigger=2)) == recorded_steps(second)
    assert before.summary().step_ns > 10 * MS and not before.summary().warmup_steps
    assert run.sql("SELECT trigger FROM windows WHERE state = 'saved' AND NOT (only_memory OR inspects)") == [
        (None,),
        (1,),
        (2,),
        (3,),
    ]
    assert "the job has ended (exit status 0)" in refusal("trigger", run.folder)
    assert "has no trigger 4; it has 1, 2, 3" in refusal("summary", run.folder, "--trigger", 4)


ASKS_ITSELF = """
import pathlib
from stepscope.launch.triggering import trigger
def ask():
    print(trigger(pathlib.Path(os.environ["STEPSCOPE_RUN_FOLDER"]), 3, timeout=0)["state"])
    time.sleep(1.3)
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def train(steps):
    for _ in range(steps):
        model(torch.ones(8, 4)).sum().backward()
        optimizer.step()
"""


def answer_of(run):
    return json.loads(next(run.folder.glob("triggers/1/*.json")).read_text())


def test_it_works_with_no_window_of_its_own_and_a_request_stands_after_the_wait(tmp_path):
    run = record(tmp_path, ASKS_ITSELF + "train(10); ask(); train(10)", "--window-steps", 0)
    assert run.process.stdout == "waiting\n"
    assert recorded_steps(run.profile) == [(0, 11), (0, 12), (0, 13)] and run.calls("aten::addmm") == 6


def test_a_request_during_the_first_window_waits_for_its_end(tmp_path):
    run = record(tmp_path, ASKS_ITSELF + "train(6); ask(); train(10)")
    assert [step for _, step in recorded_steps(stepscope.load(run.folder, trigger=1))] == [11, 12, 13]


@pytest.mark.parametrize(
    "body, reason",
    [
        ("train(10); ask()", "the program ended first"),
        ("with torch.profiler.profile():\n    train(10); ask(); train(5)", "it runs a profiler of its own"),
    ],
)
def test_a_job_that_cannot_open_one_says_why(tmp_path, body, reason):
    run = record(tmp_path, ASKS_ITSELF + body)
    assert (answer_of(run)["state"], answer_of(run)["reason"]) == ("failed", reason)
    assert "no saved window of trigger 1" in refusal("ops", run.folder, "--trigger", 1)


def test_what_cannot_be_triggered_is_refused(tmp_path):
    assert "no such folder" in refusal("trigger", tmp_path / "missing")
    assert "not a run folder" in refusal("trigger", tmp_path)
    assert "from 1 up" in refusal("trigger", tmp_path, "--steps", 0)
    assert "0 or more seconds" in refusal("trigger", tmp_path, "--timeout", "nan")
    with stepscope.profile(tmp_path / "own", collectors=[]):
        assert "only a job that `stepscope run` started" in refusal("trigger", tmp_path / "own")


def test_a_job_that_died_with_its_launcher_is_not_waited_for(tmp_path):
    run = record(tmp_path, "")
    (run.folder / "ending.json").unlink()
    dead = subprocess.run([sys.executable, "-c", "import os; print(os.getpid())"], capture_output=True).stdout
    manifest = json.loads((run.folder / "run.json").read_text()) | {"launcher_pid": int(dead)}
    (run.folder / "run.json").write_text(json.dumps(manifest))
    os.utime(next(run.folder.glob("processes/*/watch.jsonl")), (time.time() - 5,) * 2)
    assert "no longer running" in refusal("trigger", run.folder)


@pytest.mark.slow
def test_every_rank_records_the_same_steps(tmp_path):
    body = """
dist.init_process_group("gloo")
def after_step(step):
    dist.all_reduce(stop := torch.tensor(int(os.path.exists("stop"))))
    if stop:
        sys.exit()
train(steps=100_000, after_step=after_step)
"""
    script = write(tmp_path, jobs.JOB + body)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    with running(script, "--", *torchrun, "--master-port", jobs.free_port(), script, env=jobs.environment()) as run:
        outcome = trigger(run, "--timeout", 200)
    assert (outcome["saved"], [row["rank"] for row in outcome["rows"]], outcome["warnings"]) == (2, [0, 1], [])
    window = stepscope.load(run.folder, trigger=1)
    steps = [[step for rank, step in recorded_steps(window) if rank == each] for each in (0, 1)]
    assert steps[0] == steps[1] and len(steps[0]) == 3 and steps[0][0] > 10
    assert "collectives_unmatched" not in support.warning_counts(window.ranks())
