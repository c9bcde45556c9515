"""Real DDP and FSDP jobs of two ranks, with a late rank planted."""

import contextlib
import os
import signal
import subprocess
import time

import pytest

import stepscope
import support
from programs import MS, Recorded, write
from ranks import jobs
from ranks.jobs import LATE_MS
from ranks.made_ranks import column

LATE = pytest.approx(LATE_MS * MS, rel=0.35)


def findings_of(run):
    return {finding["kind"]: finding for finding in run.profile.summary().findings}


def check_straggler(run, phase):
    compared, finding = run.profile.ranks(), findings_of(run)["straggler"]
    assert (compared.straggler, compared.late["phase"], column(compared, "rank")) == (1, phase, [0, 1])
    assert (finding["file"], finding["line"], finding["saving_ns"]) == (str(run.script), run.line("lag"), LATE)
    waits, transfers = column(compared, "wait_ns"), column(compared, "transfer_ns")
    assert waits[0] > 0.5 * LATE_MS * MS and waits[0] > waits[1] and waits[0] > min(transfers)
    assert compared.rows[0]["exposed_ns"] > 0.7 * waits[0]
    windows = run.sql("SELECT list(step ORDER BY step) FROM steps WHERE recorded > 0.5 AND step > 0 GROUP BY rank")
    assert windows == [([2, 5, 6, 7, 8, 9],)] * 2


@pytest.mark.slow
def test_ddp_under_torchrun(tmp_path):
    body = """
group, counts = dist.group.WORLD, []
train(late="input", after_step=lambda step: counts.append(group._get_sequence_number_for_group()))
print(str(sorted({later - earlier for earlier, later in zip(counts[1:], counts[2:])})))
"""
    run = jobs.under_torchrun(tmp_path, body, "--no-report")
    assert run.process.returncode == 0, run.process.stderr
    check_straggler(run, "input")
    assert run.process.stdout.count("[1]") == 2, "DDP's one all-reduce a step, on each rank, and none of ours"
    assert "Rank 1 is the straggler" in run.process.stderr
    assert run.profile.ranks().last_places == []
    with_windows = {file.parent for file in run.folder.glob("processes/*/window-*")}
    assert len(with_windows) == 2, "torchrun's own process needs none"
    (reduced,) = run.profile.ranks().collectives
    assert (reduced["name"], reduced["calls"], reduced["bytes"]) == ("all_reduce", 1, 4 * 2 * (64 * 64 + 64))


@pytest.mark.slow
def test_fsdp_under_spawn_with_loader_workers(tmp_path):
    script = jobs.spawning(tmp_path, 'train("fsdp", late="forward", workers=1)')
    process = support.stepscope("run", "-o", tmp_path / "run", "--no-report", script, env=jobs.environment())
    assert process.returncode == 0, process.stderr
    run = Recorded(script, tmp_path / "run", process)
    check_straggler(run, "forward")
    assert run.sql("SELECT rank, world_size FROM processes ORDER BY rank") == [(0, 2), (1, 2)]
    assert "all_gather" in {row["name"] for row in run.profile.ranks().collectives}


@contextlib.contextmanager
def two_hosts(folder, body):
    """A launcher for each rank, as a scheduler starts them."""
    script, shared = write(folder, jobs.JOB + 'dist.init_process_group("gloo")\n' + body), jobs.environment()
    command = [*support.STEPSCOPE, "run", "-o", folder / "run", "--no-report", script]
    launchers = [
        subprocess.Popen(command, env=shared | {"RANK": rank, "WORLD_SIZE": "2"}, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        yield Recorded(script, folder / "run", None), launchers
    finally:
        for launcher in launchers:
            launcher.terminate()
            launcher.communicate(timeout=120)


@pytest.mark.slow
def test_two_launchers_share_a_folder_and_a_balanced_job_has_no_straggler(tmp_path):
    with two_hosts(tmp_path, "train(width=3000, accumulate=2, steps=16)") as (run, launchers):
        printed = [launcher.communicate(timeout=200)[1] for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [0, 0], printed
    assert sorted("No rank is a straggler" in text for text in printed) == [False, True]
    assert column(run.profile.ranks(), "steps") == [16, 16]
    findings = findings_of(run)
    assert "straggler" not in findings
    assert (findings["communication"]["line"], findings["communication"]["title"]) == (
        run.line("passes"),
        "Gradients are reduced 2 times in each step",
    )


def test_a_rank_that_hangs_is_seen_while_it_does_and_after_it_is_killed(tmp_path):
    body = """
def after_step(step):
    if step == 25 and dist.get_rank() == 1:
        print(os.getpid(), file=sys.stderr, flush=True)
        time.sleep(600)  # hang
train(late="backward", steps=30, after_step=after_step)
"""

    def places():
        found = stepscope.load(run.folder).ranks().last_places
        return {place["ranks"][0]: place for place in found}

    with two_hosts(tmp_path, body) as (run, launchers):
        hung = int(next(line for line in launchers[1].stderr if line.strip().isdecimal()))
        while min(place["still_ns"] for place in places().values()) < 1000 * MS:
            time.sleep(0.5)
        hanging = places()
        os.kill(hung, signal.SIGKILL)
        printed = "".join(launcher.communicate(timeout=200)[1] for launcher in launchers)
    assert [(hanging[rank]["steps"], hanging[rank]["line"]) for rank in (0, 1)] == [
        (26, run.line("passes")),
        (26, run.line("hang")),
    ]
    assert hanging[0]["phase"] == "backward"
    assert [(places()[rank]["error"], places()[rank]["finished"]) for rank in (0, 1)] == [
        ("RuntimeError", True),
        (None, False),
    ]
    assert "Rank 1: after 26 steps, last seen at" in printed
    check_straggler(run, "backward")
