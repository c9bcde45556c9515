"""A large trace is decoded by worker processes, which must change nothing but the time it takes."""

import gzip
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
from bad_input.samples import sample
from stepscope.ingest.formats.kineto import batch, stream, trace
from stepscope.ingest.formats.kineto.events import decode_event
from stepscope.ingest.workers import WorkerPool, possible_workers
from stepscope.store.schema import TABLES
from support import warning_counts

STEPS = 300
needs_proc = pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="lists processes in /proc")
needs_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core starts no workers")


def step_events(step):
    def event(category, name, offset, length, tid=1, **args):
        times = {"ts": step * 100 + offset + 0.125, "dur": length}
        return {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": tid, **times, "args": args}

    links = {"External id": step + 1, "correlation": step}
    return [
        event("user_annotation", f"ProfilerStep#{step}", 0, 100),
        event("python_function", f"train.py({step % 7}): main", 1, 90),
        event("python_function", f"nn.Module: Linear_{step % 5}", 2, 80),
        event("cpu_op", f"aten::op{step % 11}", 10, 30, **links, **{"Input Dims": [[step % 13, 4]]}),
        event("cuda_runtime", "cudaLaunchKernel", 15, 5, **links),
        {"ph": "s", "cat": "ac2g", "name": "ac2g", "id": step, "pid": 1, "tid": 1, "ts": step * 100 + 15},
        event("kernel", f"kernel{step % 3}", 25, 40, tid=7, device=0, stream=7, grid=[step % 9, 1, 1], **links),
    ]


def trace_text(steps=STEPS):
    events = ",\n".join(json.dumps(event) for step in range(steps) for event in step_events(step))
    return f'{{"traceEvents": [\n{events}\n], "baseTimeNanoseconds": 1700000000000000000}}'.encode()


def many_objects(count):
    return json.dumps([{"ph": "X", "cat": "cpu_op", "name": "decoy", "ts": 1, "dur": 1}] * count).encode()


# Each with the warnings that it should bring.
VARIANTS = {
    "sound": (lambda text: text, {}),
    "gzip": (gzip.compress, {}),
    "cut": (lambda text: text[: text.index(b'"ProfilerStep#200"')], {"truncated": 1}),
    "bare quotes": (lambda text: text.replace(b"aten::op10", b'say "hi"'), {"repaired_events": STEPS // 11}),
    "bad times": (lambda text: text.replace(b'"dur": 90', b'"dur": "soon"', 150), {"unreadable_events": 150}),
    "false boundaries in names": (lambda text: text.replace(b'"kernel1"', b'"kernel}, {"'), {}),
    "objects inside an event": (
        lambda text: text.replace(b'"correlation": 150}', b'"correlation": 150, "x": %s}' % many_objects(900)),
        {},
    ),
    "objects after the events": (lambda text: text[:-1] + b', "x": %s}' % many_objects(900), {}),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Every table of a trace, read afresh with so many workers and such blocks."""

    def tables(content, workers, block_bytes=1500):
        monkeypatch.setattr(trace, "_worth_starting", lambda _: workers)
        monkeypatch.setattr(stream, "_BLOCK_BYTES", block_bytes)
        monkeypatch.setenv("STEPSCOPE_CACHE", str(tmp_path / f"cache-{workers}-{block_bytes}"))
        (tmp_path / "trace.json").write_bytes(content)
        profile = stepscope.load(tmp_path / "trace.json")
        return {table: profile.sql(f"FROM {table} ORDER BY ALL")["rows"] for table in TABLES}

    return tables


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_tables_depend_on_neither_workers_nor_blocks(read, variant):
    change, warnings = VARIANTS[variant]
    content = change(trace_text())
    in_one_block = read(content, workers=0, block_bytes=1 << 24)
    assert warning_counts(in_one_block) == warnings
    assert len(in_one_block["steps"]) == (200 if variant == "cut" else STEPS)
    assert read(content, workers=0) == in_one_block
    assert read(content, workers=3) == in_one_block


@pytest.mark.parametrize(("between", "warnings"), [(b'], "x": [', {}), (b"], ", {"truncated": 1})])
def test_events_after_the_array_count_as_lost_only_if_the_json_is_broken(read, between, warnings):
    assert warning_counts(read(trace_text(3).replace(b"},\n", b"}" + between, 1), workers=0)) == warnings


def test_workers_do_the_decoding(read, monkeypatch):
    with mock.patch.object(batch, "batch_of", wraps=batch.batch_of) as decoded_here:
        assert len(read(trace_text(), workers=2)["device_events"]) == STEPS
        with_workers = decoded_here.call_count
        read(trace_text(), workers=0)
    assert with_workers < (decoded_here.call_count - with_workers) / 3


@pytest.fixture
def python_that(tmp_path, monkeypatch):
    """Replaces the interpreter that workers are started with by a shell script."""

    def replace(script):
        (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "python").chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))

    return replace


def test_a_python_that_prints_as_it_starts_still_works(read, python_that):
    python_that(f'echo Initialised; exec "{sys.executable}" "$@"')
    assert read(trace_text(), workers=2) == read(trace_text(), workers=0)


@pytest.mark.parametrize("executable", [None, "/no/such/python"])
def test_no_workers_are_started_without_a_python(monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    assert possible_workers() == 0


@pytest.mark.parametrize("kind", ["folder", "run"])
def test_a_dead_worker_is_an_error_and_nothing_is_cached(tmp_path, monkeypatch, python_that, kind):
    """Other failures of one rank or one window become a warning, which the cache would keep."""
    if kind == "run":
        source = sample("run", tmp_path)
    else:
        (source := tmp_path / "job").mkdir()
        for rank in range(2):
            (source / f"rank{rank}.json").write_bytes(trace_text(3 + rank))
    monkeypatch.setenv("STEPSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(trace, "_worth_starting", lambda _: 2)
    python_that("exit 3")
    with pytest.raises(stepscope.StepscopeError, match="a worker process exited with status 3; to read in one process"):
        stepscope.load(source)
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
    monkeypatch.setattr(WorkerPool, "may_fork", True)
    with mock.patch("os.listdir", side_effect=FileNotFoundError), WorkerPool(1) as pool:
        assert list(pool.map(abs, iter([-1]))) == [(-1, 1)]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Large enough to start workers by itself. Padding keeps it quick to write and read."""
    path = tmp_path_factory.mktemp("large") / "trace.json"
    path.write_bytes(trace_text(10_000).replace(b",\n", b",\n" + b" " * 1000))
    return path


def load_in_a_script(folder, source, halfway):
    """Start a script with no `__main__` guard. Halfway, it prints its children's ids and runs a statement."""
    script = folder / "script.py"
    script.write_text(
        f"""
import os, signal, stepscope
from pathlib import Path

def children():
    return Path("/proc/thread-self/children").read_text().split()

def on_progress(done, total, seen=[]):
    if done > total / 2 and not seen:
        seen.append(True)
        print(*children(), flush=True)
        {halfway}

try:
    print(stepscope.load({str(source)!r}, on_progress=on_progress).summary()["steps"])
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
    assert 2 <= len(workers.split()) <= 4
    return workers.split(), rest


@needs_proc
@needs_cores
@pytest.mark.parametrize(
    ("halfway", "outcome"),
    [
        ("pass", "10000"),
        ("os.kill(int(children()[0]), signal.SIGKILL)", "a worker process was ended by signal 9"),
        ("raise KeyboardInterrupt", "interrupted"),
    ],
    ids=["undisturbed", "worker killed", "interrupted"],
)
def test_an_unguarded_script_runs_once_and_is_left_no_children(tmp_path, large, halfway, outcome):
    assert load_in_a_script(tmp_path, large, halfway)[1] == [outcome, "[]"]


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


@needs_proc
@needs_cores
def test_workers_end_when_their_parent_is_killed(tmp_path, large):
    workers, _ = load_in_a_script(tmp_path, large, "os.kill(os.getpid(), signal.SIGKILL)")
    wait_for_end_of(workers)


@needs_proc
def test_a_busy_fork_keeps_neither_its_sibling_nor_the_output_of_a_killed_parent():
    program = """
import os, signal, time
from pathlib import Path
from stepscope.ingest.workers import WorkerPool

WorkerPool.may_fork = True
with WorkerPool(2) as pool:
    next(pool.map(time.sleep, iter([0, 600])))
    print(Path("/proc/thread-self/children").read_text(), flush=True)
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


def run_as_a_command(folder, source, halfway):
    """As `load_in_a_script`, but the process is the command's own, so its workers are forks."""
    program = f"""
import os, runpy, signal, sys
from pathlib import Path
from stepscope.ingest.files import Content

def skip_to(content, position, skip_to=Content.skip_to, seen=[]):
    if position > content.likely_bytes / 2 and not seen:
        seen.append(True)
        children = Path("/proc/thread-self/children").read_text().split()
        own = Path("/proc/self/cmdline").read_bytes()
        assert all(Path(f"/proc/{{child}}/cmdline").read_bytes() == own for child in children)
        print(*children, flush=True)
        {halfway}
    skip_to(content, position)

Content.skip_to = skip_to
runpy.run_module("stepscope", run_name="__main__")
"""
    finished = subprocess.run(
        [sys.executable, "-c", program, "summary", source, "--format", "json"],
        env=os.environ | {"STEPSCOPE_CACHE": str(folder / "cache")},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert "Traceback" not in finished.stderr
    workers, _, output = finished.stdout.partition("\n")
    assert 2 <= len(workers.split()) <= 4
    return workers.split(), finished.returncode, output


@needs_proc
@needs_cores
@pytest.mark.parametrize(
    ("halfway", "status"),
    [
        ("os.kill(int(children[0]), signal.SIGKILL)", 2),
        ("os.kill(os.getpid(), signal.SIGKILL)", -9),
        ("os.unlink(content.path)", 0),
        ("raise KeyboardInterrupt", 130),
        ("os.kill(int(children[0]), signal.SIGINT)", 0),
    ],
    ids=["worker killed", "parent killed", "trace removed", "interrupted", "worker interrupted"],
)
def test_a_command_forks_its_workers_and_leaves_none(tmp_path, large, halfway, status):
    os.link(large, tmp_path / "trace.json")
    workers, ended_with, output = run_as_a_command(tmp_path, tmp_path / "trace.json", halfway)
    assert ended_with == status
    assert status or json.loads(output)["steps"] == 10_000
    wait_for_end_of(workers)


@pytest.mark.parametrize(
    "time",
    [
        "12.345",
        "7",
        '"12.5"',
        "1716423323884257",
        "1716423323884257.814",
        "1e15",
        "1e400",
        pytest.param("9" * 400, id="huge"),
        "true",
    ],
)
def test_quickly_decoded_times_are_the_exact_ones(time):
    events = [f'{{"ph": "X", "cat": "cpu_op", "ts": {each}, "dur": {each}}}'.encode() for each in (time, "3")]
    quick, exact = batch.decode_blocks([b",".join([*events, b""])]), batch.batch_of([list(map(decode_event, events))])
    assert (quick.start.tolist(), quick.length.tolist()) == (exact.start.tolist(), exact.length.tolist())
