"""A command imports only what it needs, and tunes only a process that is its own."""

import gc
import json
import os
import subprocess
import sys

import pytest

from reading.terminal import command
from stepscope.contract import ownership
from stepscope.store import memo

PROGRAM = """
import os, runpy, sys
try:
    runpy.run_module("stepscope", run_name="__main__")
except SystemExit as ending:
    assert not ending.code
print(*sys.modules)
print(os.environ.get("OPENBLAS_NUM_THREADS"))
"""


@pytest.fixture(scope="module")
def small_heap():
    """Unlike the other modules, this one needs the true count of frozen objects, and one that cannot fall."""
    gc.unfreeze()


@pytest.fixture
def traces(tmp_path):
    """They name no ranks, so the second one's tables are also rewritten."""
    events = [
        {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": 100 * step, "dur": length}
        for step in range(3)
        for category, name, length in [("user_annotation", f"ProfilerStep#{step}", 100), ("cpu_op", "aten::mm", 50)]
    ]
    (tmp_path / "traces").mkdir()
    for pid, name in enumerate(("a.json", "b.json")):
        (tmp_path / "traces" / name).write_text(json.dumps({"traceEvents": [each | {"pid": pid} for each in events]}))
    return tmp_path / "traces"


def after(*arguments, **environment):
    """The modules that a command has imported, and what it leaves for its children of OpenBLAS's setting."""
    environment = {name: value for name, value in os.environ.items() if name != "OPENBLAS_NUM_THREADS"} | environment
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, *arguments], env=environment, timeout=120)
    *_, modules, threads = output.decode().splitlines()
    return set(modules.split()), threads


def test_help_imports_nothing_heavy():
    modules, _ = after("--help")
    assert "stepscope.cli.main" in modules
    assert not modules & {"numpy", "duckdb", "pyarrow", "msgspec", "rich", "torch"}


def test_each_question_about_a_capture_imports_less(traces):
    modules, threads = after("summary", traces)
    assert "pyarrow.parquet" in modules
    assert not modules & {"pandas", "pyarrow.compute", "torch"}
    assert threads == "None"

    modules, threads = after("ops", traces, OPENBLAS_NUM_THREADS="3")
    assert not modules & {"numpy", "pyarrow", "stepscope.ingest.building", "stepscope.diagnose.findings"}
    assert threads == "3"

    modules, _ = after("summary", traces)
    assert not modules & {"numpy", "duckdb", "msgspec", "stepscope.api.reading"}


def test_an_exit_handler_from_before_the_command_still_runs(traces):
    program = f"import atexit; atexit.register(print, 'handled'){PROGRAM}"
    output = subprocess.check_output([sys.executable, "-c", program, "steps", traces], timeout=120)
    assert output.endswith(b"handled\n")


def test_a_command_called_from_python_leaves_the_process_alone(traces):
    def settings():
        return gc.get_threshold(), gc.get_freeze_count(), sys.getswitchinterval()

    before = settings()
    assert command("summary", traces).status == 0
    assert settings() == before
    assert not (ownership.is_ours or memo.is_on)
