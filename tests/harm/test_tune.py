"""`stepscope tune` as a user runs it: it harms no file, leaves no process, and says only what it measured."""

import os
import signal
import subprocess
import sys
import time
from textwrap import dedent

import psutil
import pytest

import programs
from stepscope.cli.run import _as_typed
from support import STEPSCOPE, start_in_own_session, stepscope
from tuning import stored, tune

# Anomaly mode costs it a sleep, so that the gain shows on any machine. It has no optimizer, which starts slowly.
PROGRAM = """
    import gc, os, shutil, subprocess, time
    gc.disable()
    import torch
    torch.set_num_threads(1)
    torch.autograd.set_detect_anomaly(True)
    assert os.environ["WANDB_MODE"] != "online" and open("checkpoints/last.pt").read() == "precious"
    model, rate = torch.nn.Linear(8, 8), 0.1
    shutil.rmtree("checkpoints/old")
    os.rename("checkpoints/last.pt", "checkpoints/previous.pt")
    subprocess.run("echo more >> log.txt; echo new > $HOME/new.txt", shell=True, check=True)
    for step in range(12):
        model.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        with torch.no_grad():
            model.weight -= rate * model.weight.grad
        torch.save(model.state_dict(), "checkpoints/last.pt")
        time.sleep(0.02 + 0.1 * torch.is_anomaly_enabled())
        pass
"""
# The command throws away the rounds that other processes disturb, and adds rounds while an interval is wide. A sixfold
# gain shows without either, however busy the machine is.
WHATEVER_THE_LOAD = """
from stepscope.__main__ import program
from stepscope.tune import search
from stepscope.tune.measuring import bench
assert bench._BUSY and search._MOST_PATCH_ROUNDS
bench._BUSY, search._MOST_PATCH_ROUNDS = float("inf"), 2
raise SystemExit(program())
"""


@pytest.fixture
def work(tmp_path, monkeypatch):
    (folder := tmp_path / "work" / "checkpoints" / "old").mkdir(parents=True)
    for file in (folder / "1.pt", folder.parent / "last.pt", tmp_path / "work" / "log.txt"):
        file.write_text("precious")
    (tmp_path / "work" / "train.py").write_text(dedent(PROGRAM))
    (tmp_path / "work" / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "work" / "home"))
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("TUNED_BY_TEST", str(tmp_path))
    before = files_in(tmp_path / "work")
    yield tmp_path / "work"
    assert files_in(tmp_path / "work") == before
    assert trials_of(tmp_path) == []


def files_in(folder):
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def trials_of(folder):
    processes = psutil.process_iter(["environ", "cmdline"])
    ours = (each for each in processes if (each.info["environ"] or {}).get("TUNED_BY_TEST") == str(folder))
    return [each for each in ours if each.info["cmdline"][1:] == ["train.py"]]


def patch_that(work, old, new):
    (changed := work.parent / "changed.py").write_text((work / "train.py").read_text().replace(old, new))
    diff = subprocess.run(
        ["diff", "-u", "-L", "a/train.py", "-L", "b/train.py", "train.py", changed], cwd=work, capture_output=True
    )
    (file := work.parent / "my.patch").write_bytes(diff.stdout)
    return file


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_fix_is_measured_and_handed_over_and_no_file_changes(work):
    launcher = [sys.executable, "-c", WHATEVER_THE_LOAD]
    finished, summary = tune(work, "--only", "anomaly_mode", "train.py", launcher=launcher)
    (trial,), patch, folder = summary["trials"], summary["patch"], work.parent / "tuned"
    for each in (trial, patch):
        assert (each["status"], each["results"], each["basis"]) == ("faster", "same", "measured")
        assert 1 < each["speedup_low"] < each["speedup"] < each["speedup_high"]
    assert (trial["remedy"], trial["line"], trial["patch"]) == ("anomaly_mode", 6, "fix.patch")
    assert f"Apply it: git apply {folder}/fix.patch" in finished.stdout and "trying anomaly mode off" in finished.stderr
    assert summary["steady_steps"] and "Patched program" in str(summary)
    (copy := work.parent / "train.py").write_text(dedent(PROGRAM))
    subprocess.run(["git", "apply", folder / "fix.patch"], cwd=work.parent, check=True)
    assert copy.read_text() == dedent(PROGRAM).replace("torch.autograd.set_detect_anomaly(True)\n", "")
    assert "-torch.autograd.set_detect_anomaly(True)" in (folder / "report.html").read_text()
    assert stepscope("report", folder, "--share", "-o", shared := work.parent / "shared.html").returncode == 0
    assert "Patched program" in shared.read_text()
    assert "WANDB_MODE" not in shared.read_text() and str(work) not in shared.read_text()


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("new", "status", "remark"),
    [
        ("raise KeyError('hunter2')", "failed", "It raised KeyError."),
        ("torch.empty(1 << 50)", "out_of_memory", "It ran out of memory or of scratch space."),
        ("step == 5 and time.sleep(1e6)", "timed_out", "It took too long over its steps, and was ended."),
        ("step == 5 and exit()", "failed", "It ended before it had made as many steps as the unchanged program."),
    ],
)
def test_a_trial_that_fails_is_a_row(work, new, status, remark):
    _, summary = tune(work, "--no-report", "--patch", patch_that(work, "pass", new), "train.py")
    (row,) = summary["trials"]
    assert (row["status"], row["results"], row["speedup"], row["remarks"]) == (status, "unverified", None, [remark])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupt_or_a_kill_keeps_what_was_measured_and_ends_the_trials(work, number):
    patch, folder = patch_that(work, "8, 8), 0.1", "8, 8), 0.2"), work.parent / "tuned"
    command = [*STEPSCOPE, "tune", "-o", folder, "--no-report", "--patch", patch, "train.py"]
    with start_in_own_session(command, cwd=work) as process:
        try:
            wait_until(lambda: (folder / "tuning.json").exists() and trials_of(work.parent))
        finally:
            os.killpg(process.pid, number)
        printed = process.communicate(timeout=100)[0]
    wait_until(lambda: not trials_of(work.parent))
    summary = stored(work)
    assert (summary["patch"]["results"], summary["tuning"]["ended_by"]) == ("different", "interrupt")
    if number == signal.SIGINT:
        assert process.returncode == 130 and "DIFFERENT results" in " ".join(printed.split())


@pytest.mark.slow
def test_a_busy_machine_gets_no_verdict_on_speed(work, monkeypatch):
    core = str(min(os.sched_getaffinity(0)))
    busy = patch_that(work, "pass", "sum(range(3_000_000))")
    hog = subprocess.Popen(["taskset", "-c", core, sys.executable, "-c", "while True: pass"])
    try:
        _, summary = tune(work, "--no-report", "--patch", busy, "--", "taskset", "-c", core, sys.executable, "train.py")
    finally:
        hog.kill()
        hog.wait()
    assert (summary["patch"]["status"], summary["patch"]["speedup"]) == ("unknown", None)
    assert "trials_disturbed" in {each["code"] for each in summary["warnings"]}


@pytest.mark.slow
def test_a_patch_to_a_file_that_the_program_never_loads_is_unverified(work):
    (patch := work.parent / "my.patch").write_text("--- /dev/null\n+++ b/unused.py\n@@ -0,0 +1 @@\n+a = 1\n")
    assert tune(work, "--no-report", "--patch", patch, "train.py")[1]["patch"]["results"] == "unverified"


def test_a_plain_run_ends_with_the_command_to_type_without_secrets(tmp_path):
    run = programs.record(tmp_path, "mlp()(torch.ones(4))")
    assert run.process.stderr.endswith(f"Measure the fixes: stepscope tune {run.script}\n")
    assert "hunter2" not in _as_typed(["train.py", "--token", "hunter2"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--budget", "soon", "train.py"], "must be a time such as 90s"),
        (["--only", "magic", "train.py"], "there is no remedy 'magic'"),
        (["--patch", "missing.patch", "train.py"], "missing.patch: No such file"),
        (["--", sys.executable, "--nnodes", "2"], "on one host"),
    ],
)
def test_a_bad_request_is_refused_before_anything_runs(work, arguments, cause):
    finished = stepscope("tune", *arguments, cwd=work)
    assert finished.returncode == 2 and cause in finished.stderr


@pytest.mark.parametrize(("code", "cause"), [("1 / 0", "It raised ZeroDivisionError"), ("pass", "without a step")])
def test_a_program_that_makes_no_steps_is_refused_with_the_cause(work, code, cause):
    finished = stepscope("tune", "--", sys.executable, "-c", code, cwd=work)
    assert finished.returncode == 2 and cause in finished.stderr
