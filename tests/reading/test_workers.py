"""Many ranks are read by worker processes, which must change nothing but the time that it takes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

import stepscope
from reading.long_traces import trace_text
from stepscope.contract import ownership
from stepscope.ingest import importing
from stepscope.ingest.workers import WorkerPool, possible_workers
from stepscope.store.schema import TABLES

RANKS, STEPS = 6, 5
PRELUDE = """
import os, psutil, signal, sys
from stepscope.ingest import importing

importing._worth_starting = lambda _: 2

def children():
    return [child.pid for child in psutil.Process().children()]
"""


@pytest.fixture
def job(tmp_path):
    (folder := tmp_path / "job").mkdir()
    for rank in range(RANKS):
        (folder / f"rank{rank}.json").write_bytes(trace_text(STEPS).replace(b'"pid": 1', b'"pid": %d' % (rank + 1)))
    return folder


@pytest.fixture
def python_that(tmp_path, monkeypatch):
    """Replaces the interpreter that workers are started with by a shell script."""

    def replace(script):
        (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "python").chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))

    return replace


@pytest.mark.slow
def test_workers_give_the_same_tables_even_if_python_prints_as_it_starts(job, tmp_path, monkeypatch, python_that):
    def tables(workers):
        monkeypatch.setattr(importing, "_worth_starting", lambda _: workers)
        monkeypatch.setenv("STEPSCOPE_CACHE", str(tmp_path / f"cache-{workers}"))
        profile = stepscope.load(job)
        return {table: profile.sql(f"FROM {table} ORDER BY ALL")["rows"] for table in TABLES}

    python_that(f'echo Initialised; exec "{sys.executable}" "$@"')
    assert tables(workers=2) == tables(workers=0)


@pytest.mark.parametrize("executable", [None, "/no/such/python"])
def test_no_workers_are_started_without_a_python(monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    assert possible_workers() == 0


def test_a_dead_worker_is_an_error_and_nothing_is_cached(job, tmp_path, monkeypatch, python_that):
    """Other failures of one rank become a warning, which the cache would keep."""
    monkeypatch.setenv("STEPSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(importing, "_worth_starting", lambda _: 2)
    python_that("exit 3")
    with pytest.raises(stepscope.StepscopeError, match="a worker process exited with status 3; to read in one process"):
        stepscope.load(job)
    assert not list(tmp_path.glob("cache/tables/*"))


def test_an_exception_in_a_worker_is_raised_in_its_parent():
    with WorkerPool(2) as pool, pytest.raises(ValueError, match="invalid literal"):
        list(pool.map(int, iter(["1", "2", "three"])))


def test_workers_need_no_standard_streams():
    program = """
import os
from stepscope.ingest.workers import WorkerPool

os.closerange(0, 3)
with WorkerPool(2) as pool:
    assert list(pool.map(abs, iter([-1, -2, -3]))) == [(-1, 1), (-2, 2), (-3, 3)]
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_workers_find_a_stepscope_that_was_imported_by_a_relative_path(tmp_path):
    """A notebook beside a copy of the package imports it so, and another release may be installed."""
    shutil.copytree(Path(stepscope.__file__).parent, tmp_path / "stepscope")
    (tmp_path / "stepscope" / "only_here.py").write_text("def double(number): return 2 * number")
    program = """
from stepscope.ingest.workers import WorkerPool
from stepscope.only_here import double

with WorkerPool(1) as pool:
    assert list(pool.map(double, iter([2]))) == [(2, 4)]
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=120)


def test_workers_are_spawned_where_threads_cannot_be_counted(monkeypatch):
    monkeypatch.setattr(ownership, "is_ours", True)
    with mock.patch("os.listdir", side_effect=FileNotFoundError), WorkerPool(1) as pool:
        assert list(pool.map(abs, iter([-1]))) == [(-1, 1)]


def load_in_a_script(folder, source, then):
    """Start a script with no `__main__` guard. At the first rank, it prints its children's ids and runs a statement."""
    script = folder / "script.py"
    script.write_text(
        f"""{PRELUDE}
import stepscope

def on_progress(done, total, seen=[]):
    if not seen:
        seen.append(True)
        print(*children(), flush=True)
        {then}

try:
    print(stepscope.load({str(source)!r}, on_progress=on_progress).sql("FROM steps")["total_rows"])
except KeyboardInterrupt:
    print("interrupted")
except stepscope.StepscopeError as error:
    print(str(error).partition(",")[0])
print(children())
"""
    )
    # A worker that looked in the working directory would import this.
    (folder / "work").mkdir()
    (folder / "work" / "numpy.py").write_text("open('imported', 'w')")
    environment = os.environ | {"STEPSCOPE_CACHE": str(folder / "cache")}
    finished = subprocess.run(
        [sys.executable, script], cwd=folder / "work", env=environment, capture_output=True, text=True, timeout=240
    )
    assert not finished.stderr
    assert not (folder / "work" / "imported").exists()
    workers, *rest = finished.stdout.splitlines()
    assert len(workers.split()) == 2
    return workers.split(), rest


@pytest.mark.parametrize(
    ("then", "outcome"),
    [
        ("pass", str(RANKS * STEPS)),
        ("[os.kill(child, signal.SIGKILL) for child in children()]", "a worker process was ended by signal 9"),
        ("raise KeyboardInterrupt", "interrupted"),
    ],
    ids=["undisturbed", "worker killed", "interrupted"],
)
@pytest.mark.slow(keep=1)
def test_an_unguarded_script_runs_once_and_is_left_no_children(tmp_path, job, then, outcome):
    assert load_in_a_script(tmp_path, job, then)[1] == [outcome, "[]"]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_for_end_of(workers):
    deadline = time.monotonic() + 60
    while any(map(is_running, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_workers_end_when_their_parent_is_killed(tmp_path, job):
    workers, _ = load_in_a_script(tmp_path, job, "os.kill(os.getpid(), signal.SIGKILL)")
    wait_for_end_of(workers)


def test_a_busy_fork_keeps_neither_its_sibling_nor_the_output_of_a_killed_parent():
    program = """
import os, signal, time
from stepscope.contract import ownership
from stepscope.ingest.workers import WorkerPool

ownership.is_ours = True
with WorkerPool(2) as pool:
    next(pool.map(time.sleep, iter([0, 600])))
    print(*(worker._process.pid for worker in pool._workers), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # any other thread would rule out a fork
    with subprocess.Popen([sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE) as parent:
        idle, busy = map(int, parent.stdout.readline().split())
        try:
            wait_for_end_of([idle])
            parent.communicate(timeout=60)
        finally:
            os.kill(busy, signal.SIGKILL)


def run_as_a_command(folder, source, then):
    """As `load_in_a_script`, but the process is the command's own, so its workers are forks."""
    program = f"""{PRELUDE}
import runpy

def size_of(part, size_of=importing.size_of, seen=[]):
    if not seen:
        seen.append(True)
        assert all(child.cmdline() == psutil.Process().cmdline() for child in psutil.Process().children())
        print(*children(), flush=True)
        {then}
    return size_of(part)

from stepscope.ingest import building
importing.size_of = size_of
runpy.run_module("stepscope", run_name="__main__")
"""
    finished = subprocess.run(
        [sys.executable, "-c", program, "steps", source, "--format", "json"],
        env=os.environ | {"STEPSCOPE_CACHE": str(folder / "cache"), "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert "Traceback" not in finished.stderr
    workers, _, output = finished.stdout.partition("\n")
    assert len(workers.split()) == 2
    return workers.split(), finished.returncode, output


@pytest.mark.parametrize(
    ("then", "status"),
    [
        ("[os.kill(child, signal.SIGKILL) for child in children()]", 2),
        ("os.kill(os.getpid(), signal.SIGKILL)", -9),
        ("raise KeyboardInterrupt", 130),
        ("os.kill(children()[0], signal.SIGINT)", 0),
    ],
    ids=["worker killed", "parent killed", "interrupted", "worker interrupted"],
)
@pytest.mark.slow(keep=2)
def test_a_command_forks_its_workers_and_leaves_none(tmp_path, job, then, status):
    workers, ended_with, output = run_as_a_command(tmp_path, job, then)
    assert ended_with == status
    assert status or len(json.loads(output)["rows"]) == RANKS * STEPS
    wait_for_end_of(workers)
