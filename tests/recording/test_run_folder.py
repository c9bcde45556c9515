"""The run folder opens however the job ended, and is never overwritten unasked."""

import os
import shutil
import signal
import subprocess

import pytest
import torch

import stepscope as api
from programs import record, write
from support import STEPSCOPE, start_in_own_session, stepscope, stepscope_json, warning_counts

# Says when it has done its steps, and then waits to be ended.
WAITING = """
model = mlp()
for (x,) in batches(int(sys.argv[1])):
    model(x).sum().backward()
try:
    time.sleep(1)
    print(os.getpid(), flush=True)
    time.sleep(200)
except KeyboardInterrupt:
    time.sleep(1)
    print("cleaned up")
    raise
"""


def start(folder, steps):
    command = [*STEPSCOPE, "run", "-o", folder / "run", "--no-report", write(folder, WAITING), str(steps)]
    process = start_in_own_session(command)
    return process, int(process.stdout.readline())


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["to the group", "to the launcher"])
def test_ctrl_c_interrupts_the_program_once_and_saves_the_open_window(tmp_path, send):
    process, _ = start(tmp_path, 7)
    send(process.pid, signal.SIGINT)
    output, errors = process.communicate(timeout=120)
    assert (process.returncode, output) == (-signal.SIGINT, "cleaned up\n")
    assert "7 training steps" in errors
    calls = {row["name"]: row["calls"] for row in api.load(tmp_path / "run").ops().rows}
    assert calls["aten::relu"] == 2


@pytest.mark.parametrize(
    ("number", "target", "steps"),
    [(signal.SIGTERM, "launcher", 12), (signal.SIGKILL, "program", 7), (signal.SIGKILL, "launcher", 7)],
)
def test_a_killed_job_keeps_its_steps_and_says_if_a_window_was_lost(tmp_path, number, target, steps):
    process, program = start(tmp_path, steps)
    assert api.load(tmp_path / "run").summary().steps == steps  # while it is running
    os.kill(program if target == "program" else process.pid, number)
    process.communicate(timeout=120)  # which returns only once the program is gone too
    assert process.returncode == -number
    summary = stepscope_json("summary", tmp_path / "run")
    assert summary["steps"] == steps
    assert "unfinished" in warning_counts(summary)
    assert ("window_lost" in warning_counts(summary)) == (steps == 7)


def test_a_disk_that_fills_stops_the_recording_but_not_the_program(tmp_path):
    body = """
        import resource
        model = mlp()
        for step, (x,) in enumerate(batches(400)):
            model(x).sum().backward()
            if step == 3:
                time.sleep(1)
                from stepscope.capture import current
                room = os.path.getsize(current.watch.recorder.log.path) + 3000
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        print("finished")
    """
    recorded = record(tmp_path, body, may_fail=True)
    assert recorded.process.stdout == "finished\n"
    assert recorded.programs_stderr.count("cannot write") == 1
    assert 4 <= len(recorded.steps) < 400
    assert {"unfinished", "truncated"} <= recorded.warnings.keys()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("it's [a] run")
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    subprocess.run([*git, "commit", "--quiet", "--allow-empty", "--message", "Start"], check=True)
    body = "model = mlp()\nfor (x,) in batches(12): model(x).sum().backward()\nraise ValueError"
    return record(folder, body, status=1, env={**os.environ, "ACCESS_TOKEN": "not-for-the-run-folder"})


@pytest.mark.slow
def test_it_records_versions_device_threads_and_commit(finished):
    (process,) = finished.profile.summary().processes
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=finished.script.parent, text=True).strip()
    assert process["git_commit"] == commit
    assert (process["torch_version"], process["device_name"], process["threads"]) == (torch.__version__, "CPU", 1)
    assert process["ending"] == "exit status 1"


def test_it_holds_no_environment_variable(finished):
    files = [file for file in finished.folder.rglob("*") if file.is_file()]
    assert {".parquet", ".gz", ".jsonl"} <= {file.suffix for file in files}
    assert not any(b"not-for-the-run-folder" in file.read_bytes() for file in files)


@pytest.mark.parametrize("lost", ["tables", "tables/events/0.parquet"])
@pytest.mark.slow(keep=1)
def test_tables_are_rebuilt_elsewhere_from_what_the_job_wrote(finished, tmp_path, lost):
    copy = shutil.copytree(finished.folder, tmp_path / "copy")
    shutil.rmtree(copy / lost) if (copy / lost).is_dir() else (copy / lost).unlink()
    before = sorted(copy.rglob("*"))
    assert api.load(copy).summary() == finished.profile.summary()
    assert sorted(copy.rglob("*")) == before


def test_a_log_cut_anywhere_gives_a_result_or_one_line(finished, tmp_path):
    copy = shutil.copytree(finished.folder, tmp_path / "copy")
    (log,) = copy.glob("processes/*/watch.jsonl")
    whole, counts = log.read_bytes(), []
    for cut in range(len(whole) // 10, len(whole), len(whole) // 10):
        log.write_bytes(whole[:cut])
        counts.append(api.load(copy).summary().steps)
    assert counts == sorted(counts)
    log.write_bytes(whole[:10])
    with pytest.raises(api.StepscopeError, match="cut short"):
        api.load(copy)


def test_a_damaged_window_costs_only_its_operators(finished, tmp_path):
    copy = shutil.copytree(finished.folder, tmp_path / "copy")
    _memory, operators = sorted(copy.glob("processes/*/*.trace.json.gz"))
    operators.write_bytes(b"")
    summary = api.load(copy).summary()
    assert summary.memory["peak_bytes"] > 0
    assert (summary.steps, summary.ops) == (12, [])
    assert "window_unreadable" in warning_counts(summary)


def test_an_existing_run_is_replaced_only_when_forced(finished, tmp_path):
    copy = shutil.copytree(finished.folder, tmp_path / "copy")
    (copy / "notes.txt").write_text("mine")
    script = write(tmp_path, "print('ran')", prelude="")
    refused = stepscope("run", "-o", copy, script)
    assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (2, "", 1)
    assert "--force" in refused.stderr
    assert api.load(copy).summary().steps == 12
    assert stepscope("run", "-o", copy, "--force", script).stdout == "ran\n"
    assert api.load(copy).summary().steps == 0
    assert (copy / "notes.txt").read_text() == "mine"


def test_a_folder_that_is_not_a_run_is_never_touched(tmp_path):
    script = write(tmp_path, "print('ran')", prelude="")
    refused = stepscope("run", "-o", tmp_path, "--force", script)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert list(tmp_path.iterdir()) == [script]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a script"),
        (["missing.py"], "no such file"),
        (["--", "no-such-command"], "no such command"),
        (["--window-steps", "-1", "x.py"], "0 or more"),
        (["--window-seconds", "nan", "x.py"], "or more"),
    ],
)
def test_bad_usage_gets_one_line_and_leaves_no_folder(tmp_path, arguments, cause):
    refused = stepscope("run", *arguments, cwd=tmp_path)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert cause in refused.stderr
    assert not list(tmp_path.iterdir())


def test_a_command_that_starts_no_python_keeps_its_status_and_says_so(tmp_path):
    process = stepscope("run", "--", "sh", "-c", "exit 9", cwd=tmp_path)
    assert process.returncode == 9
    assert "nothing was recorded" in process.stderr
