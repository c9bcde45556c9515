"""Forcing never costs a job that is still going its run, and a dead job's run can be replaced."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import stepscope
import support
from reading.terminal import refusal
from stepscope.contract import layout
from stepscope.launch import folder, liveness

WAITS = "import os, sys; print(os.getpid(), flush=True); sys.stdin.read()"
PYTHON = (sys.executable, "-c", WAITS)
SHELL = ("sh", "-c", "echo $$; cat")
HOUR = 3600


@pytest.fixture
def start():
    """Each job has printed its id, and goes on until its input ends."""
    with contextlib.ExitStack() as stack:

        def started(*command, is_awaited=True):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = subprocess.Popen(list(map(str, command)), text=True, start_new_session=True, **pipes)
            stack.enter_context(process)
            stack.callback(kill_group, process)
            process.job = int(process.stdout.readline()) if is_awaited else None
            return process

        yield started


def kill_group(process):
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def launcher(run, *flags):
    return *support.STEPSCOPE, "run", "--no-report", "-o", run, *flags, "--"


def forced(run, *flags):
    return support.stepscope("run", "--no-report", "--force", *flags, "-o", run, "--", "true")


def assert_refused(run, by):
    files = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    finished = forced(run)
    assert finished.returncode == 2 and f"is in use by the {by}" in finished.stderr, finished.stderr
    with pytest.raises(stepscope.StepscopeError, match=f"is in use by the {by}"):
        stepscope.profile(run, collectors=[], force=True).start()
    with pytest.raises(stepscope.StepscopeError, match=r"is in use|holds other files"):
        folder.join(run, 0, 2, force=True, manifest={})
    assert files and all(file.read_bytes().startswith(content) for file, content in files.items())


def assert_replaced(run):
    earlier = list((run / "processes").iterdir())
    finished = forced(run)
    assert finished.returncode == 0, finished.stderr
    assert not any(each.exists() for each in earlier)


def age(file, seconds):
    os.utime(file, (time.time() - seconds,) * 2)


def log_of(run, name, started_ago=0, silent_for=0):
    (log := run / "processes" / name / "watch.jsonl").parent.mkdir(parents=True)
    log.write_text(json.dumps({"facts": [{"start_ns": time.time_ns() - started_ago * 10**9}]}) + "\n")
    age(log, silent_for)
    return log


def move_launcher(run, **changes):
    manifest = json.loads((run / "run.json").read_text())
    manifest["started_by"] |= changes
    (run / "run.json").write_text(json.dumps(manifest | {"launcher_pid": manifest["started_by"]["pid"]}))


@pytest.mark.parametrize(("flags", "job"), [([], PYTHON), ([], SHELL), (["--join"], PYTHON)])
def test_a_running_job_keeps_its_run(start, run, flags, job):
    running = start(*launcher(run, *flags), *job)
    assert_refused(run, f"launcher {layout.process_name(running.pid)}")
    running.communicate(timeout=60)
    assert json.loads((run / "ending.json").read_text())["status"] == 0
    assert_replaced(run)


def test_a_launcher_that_would_share_does_not_replace_one_that_is_alone(start, run):
    start(*launcher(run), *PYTHON)
    assert "is in use by the launcher" in forced(run, "--join").stderr


def test_a_stopped_job_keeps_its_run_however_long_it_is_silent(start, run):
    os.killpg(start(*launcher(run), *PYTHON).pid, signal.SIGSTOP)
    for file in (run / "run.json", *run.glob("processes/*/watch.jsonl")):
        age(file, HOUR)
    assert_refused(run, "launcher")


def test_a_job_that_outlives_its_launcher_keeps_its_run(start, run):
    program = "import sys, torch; " + WAITS
    running = start(*launcher(run), "sh", "-c", '"$@"; true', "sh", sys.executable, "-c", program)
    running.kill()
    assert_refused(run, f"process {layout.process_name(running.job)}")


@pytest.mark.parametrize("flags", [[], ["--join"]])
def test_a_killed_jobs_run_is_replaced_even_before_it_is_reaped(start, run, flags):
    kill_group(start(*launcher(run, *flags), *PYTHON))
    assert_replaced(run)


def test_of_two_that_replace_a_run_at_once_one_is_refused(start, run):
    assert forced(run).returncode == 0
    both = [start(*launcher(run, "--force"), *SHELL, is_awaited=False) for _ in range(2)]
    assert sorted(bool(each.stdout.readline()) for each in both) == [False, True]


def test_a_profile_holds_its_folder_until_it_stops(start, run):
    program = f"""
import sys, stepscope
with stepscope.profile(sys.argv[1], collectors=[]):
    print(0, flush=True)
    input()
{WAITS}"""
    running = start(sys.executable, "-c", program, run)
    assert_refused(run, f"process {layout.process_name(running.pid)}")
    print(file=running.stdin, flush=True)
    running.stdout.readline()
    assert_replaced(run)


def test_a_process_replaces_its_own_profile_even_if_the_log_lost_its_end(run):
    for _ in range(2):
        with stepscope.profile(run, collectors=[], force=True):
            pass
    (log,) = run.glob("processes/*/watch.jsonl")
    log.write_text(log.read_text().splitlines()[0] + "\n")
    with stepscope.profile(run, collectors=[], force=True):
        pass
    assert "end_ns" in log.read_text()


def test_a_later_process_with_the_same_id_is_not_the_job(start, run):
    stranger = start(*SHELL)
    folder.create(run, "", force=False, manifest={"command": ["a"], "launcher_pid": stranger.pid})
    move_launcher(run, pid=stranger.pid, start_ns=time.time_ns() - HOUR * 10**9)
    log_of(run, layout.process_name(stranger.pid), started_ago=HOUR)
    (run / "launchers").mkdir()
    (seat := run / "launchers" / layout.process_name(stranger.pid)).touch()
    age(seat, 60)
    assert "no longer running" in refusal("trigger", run)
    assert_replaced(run)


def test_a_launcher_on_another_host_is_heard_while_its_job_records_nothing(start, run):
    running = start(*launcher(run), *SHELL)
    move_launcher(run, host="elsewhere")
    age(run / "run.json", HOUR)
    time.sleep(3 * liveness.BEAT_SECONDS)
    assert_refused(run, "launcher elsewhere")
    kill_group(running)
    running.wait()
    age(run / "run.json", liveness.SILENT_SECONDS + 1)
    assert_replaced(run)


@pytest.mark.parametrize("sign", ["silence", "ending"])
def test_a_process_on_another_host_counts_until_there_is_a_sign_of_its_end(run, sign):
    log = log_of(folder.create(run, "", force=False, manifest={}), "elsewhere-7", silent_for=60)
    assert_refused(run, "process elsewhere-7")
    if sign == "silence":
        age(log, liveness.SILENT_SECONDS + 1)
    else:
        folder.close(run, -9, "killed")
    assert_replaced(run)


def test_a_process_in_a_container_of_this_name_is_known_by_its_writing(run):
    log = log_of(folder.create(run, "", force=False, manifest={}), layout.process_name(999_999_999))
    has_ended = threading.Event()

    def beat():
        while not has_ended.wait(0.2):
            log.touch()

    threading.Thread(target=beat).start()
    try:
        assert_refused(run, "process")
    finally:
        has_ended.set()
    assert_replaced(run)


def test_a_rank_joins_beside_its_peers_but_takes_no_living_ranks_place(start, run):
    peer = start(*SHELL)
    folder.join(run, 0, 2, force=True, manifest={})
    (run / "ranks" / "0").write_text(name := layout.process_name(peer.pid))
    log = log_of(run, name, silent_for=60)
    folder.join(run, 1, 2, force=True, manifest={})
    for rank, world_size in [(0, 2), (3, 4)]:
        with pytest.raises(stepscope.StepscopeError, match=f"is in use by the process {name}"):
            folder.join(run, rank, world_size, force=True, manifest={})
    assert log.exists()
    peer.communicate(timeout=60)
    folder.join(run, 0, 2, force=True, manifest={})
    assert not log.exists()


@pytest.mark.parametrize("manifest", ["{", '{"started_by": 1}', '{"started_by": {"pid": -1, "start_ns": "a"}}'])
def test_a_damaged_run_is_replaced(run, manifest):
    log = log_of(folder.create(run, "", force=False, manifest={}), "elsewhere-7")
    log.write_bytes(b'{"facts": [1, \xff')
    age(log, HOUR)
    (run / "run.json").write_text(manifest.replace("{", '{"format": "stepscope-run", "format_version": 1, ', 1))
    folder.create(run, "", force=True, manifest={})
    assert not log.exists()
