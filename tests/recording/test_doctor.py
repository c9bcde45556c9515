"""`stepscope doctor` on the CPU. tests/gpu has the rest."""

import json
import os
import sys
import venv

import pytest
import torch

import stepscope
import support
from reading.terminal import command, refusal
from stepscope.doctor import examination


def doctor(*words):
    status, printed, _ = command("doctor", "--format", "json", *words)
    result = json.loads(printed)
    assert status == (not result["passed"])
    return result


def python_that_first_runs(folder, code):
    """A command in the place of Python, as `conda run python` is one."""
    start = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    (folder / "start.py").write_text(f"{code}\n{start}\n")
    return "--", sys.executable, folder / "start.py"


@pytest.mark.slow
def test_a_sound_machine_passes_and_is_left_as_it_was(tmp_path):
    scratch, variables = tmp_path / "scratch", {"CUDA_VISIBLE_DEVICES": ""}
    scratch.mkdir()
    finished = support.stepscope("doctor", cwd=scratch, env=os.environ | variables | {"TMPDIR": str(scratch)})
    assert finished.returncode == 0, finished.stdout
    assert f"stepscope {stepscope.__version__}" in finished.stdout and f"torch {torch.__version__}" in finished.stdout
    results = [line.split()[:2] for line in finished.stdout.splitlines() if line.startswith(("  pass", "  skipped"))]
    assert results == [
        *(["pass", check] for check in ("steps", "operators", "memory", "fork", "speed", "reopening")),
        *(["skipped", check] for check in ("steps", "kernels", "memory", "fork", "speed", "reopening")),
    ]
    assert list(scratch.glob("stepscope*")) == []


@pytest.mark.slow
def test_each_fault_fails_its_own_check_with_a_remedy(tmp_path):
    faults = """
import gc, os, signal, torch
del torch._C._data_address
parent, collect = os.getpid(), gc.collect
gc.collect = lambda: collect() if os.getpid() == parent else os.kill(os.getpid(), signal.SIGKILL)
"""
    rows = doctor(*python_that_first_runs(tmp_path, faults))["rows"]
    failed = {row["check"]: row for row in rows if row["result"] == "fail" and row["device"] == "CPU"}
    assert list(failed) == ["memory", "fork"]
    assert "torch._C._data_address" in failed["memory"]["remedy"]
    assert "SIGKILL" in failed["fork"]["detail"] and "spawn" in failed["fork"]["remedy"]


def test_an_environment_without_torch_fails(tmp_path):
    venv.create(tmp_path / "bare")
    (row,) = doctor("--", tmp_path / "bare/bin/python")["rows"]
    assert (row["check"], row["result"]) == ("environment", "fail")
    assert "No module named 'torch'" in row["detail"]


@pytest.mark.parametrize("code", ["import time; time.sleep(60)", "exit()"])
def test_a_python_that_hangs_or_says_nothing_fails(tmp_path, monkeypatch, code):
    monkeypatch.setattr(examination, "_HUNG_SECONDS", 1)
    (row,) = doctor(*python_that_first_runs(tmp_path, code))["rows"]
    assert row["result"] == "fail" and "no answer" in row["detail"]


def test_a_command_that_does_not_exist_is_bad_usage():
    assert "cannot start no-such-python" in refusal("doctor", "--", "no-such-python")
