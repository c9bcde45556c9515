"""However a job ends, and wherever it runs, its recording is whole and is its own."""

import os
import signal
import time

import pytest

from harness import compare

ENDINGS = {
    "exec": ('os.execv("/bin/echo", ["echo", "replaced"])', 0),
    "SIGTERM": ("os.kill(os.getpid(), 15)", -signal.SIGTERM),
    "SIGKILL": ("os.kill(os.getpid(), 9)", -signal.SIGKILL),
    "os._exit": ("os._exit(3)", 3),
}


@pytest.mark.parametrize(("ending", "status"), ENDINGS.values(), ids=ENDINGS)
def test_every_step_outlives_a_sudden_end(tmp_path, ending, status):
    run = compare(tmp_path, f"for _ in range(40): step()\n{ending}")
    assert (run.process.returncode, run.kinds, run.calls("aten::relu")) == (status, "t" * 40, 3)


def test_a_killed_ranks_steps_outlive_it_too_after_its_journal_has_wrapped_around(tmp_path):
    body = """
        if not (child := os.fork()):
            for number in range(2000):
                step(), step()
                number % 1000 or time.sleep(0.6)
            os.kill(os.getpid(), 9)
        os.waitpid(child, 0)
    """
    assert compare(tmp_path, body).kinds == "t" * 4000


def test_an_immediate_exit_does_not_stay_to_save_a_window(tmp_path):
    run = compare(tmp_path, "for _ in range(7): step()\nos._exit(0)")
    assert run.kinds == "t" * 7 and "window_lost" in run.warnings
    assert run.sql("SELECT count(*) FROM windows WHERE state = 'lost'") == [(1,)]


def test_any_folder_can_hold_the_operators(tmp_path):
    (folder := tmp_path / 'back\\slash $pid "quoted" é').mkdir()
    run = compare(folder, "for _ in range(9): step()", cwd=folder, fresh=False)
    assert run.calls("aten::relu") == 3
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("starts", ["before the end", "after it"])
def test_a_detached_follow_up_job_leaves_the_finished_run_alone(tmp_path, starts):
    body = f"""
        import subprocess
        ending = os.path.join(os.environ.get("STEPSCOPE_RUN_FOLDER", "/"), "ending.json")
        if sys.argv[1:]:
            open(__file__ + ".started", "w").close()
            while not os.path.exists(ending):
                time.sleep(0.01)
            for _ in range(30):
                step()
            open(__file__ + ".done", "w").close()
            sys.exit()
        for _ in range(10):
            step()
        if "STEPSCOPE_RUN_FOLDER" in os.environ:
            wait = {'"true"' if starts == "before the end" else "f'while [ ! -e {ending} ]; do sleep 0.05; done'"}
            command = f"{{wait}}; ENDING=/dev/null exec {{sys.executable}} {{__file__}} follow-up"
            quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            follower = subprocess.Popen(command, shell=True, start_new_session=True, **quiet)
            open(__file__ + ".pid", "w").write(str(follower.pid))
            while wait == "true" and not os.path.exists(__file__ + ".started"):
                time.sleep(0.01)
    """
    run = compare(tmp_path, body)
    follower, deadline = (tmp_path / "program.py.pid").read_text(), time.monotonic() + 100
    while os.path.exists(f"/proc/{follower}/cwd") and time.monotonic() < deadline:
        time.sleep(0.05)
    assert (tmp_path / "program.py.done").exists()
    assert run.kinds == "t" * 10 and len(list((run.folder / "processes").iterdir())) == 1
