"""Launchers that record one job into one folder."""

import json
import os
import subprocess
import sys

import pytest

import support
from stepscope.launch import sharing


@pytest.mark.parametrize(
    ("command", "environment", "expected"),
    [
        ("torchrun --nproc-per-node 8 train.py", {}, False),
        ("torchrun --nnodes=1 train.py", {"WORLD_SIZE": "1"}, False),
        ("torchrun --nnodes 2 train.py", {}, True),
        ("torchrun --nnodes=1:4 train.py", {}, True),
        ("accelerate launch --num_machines 2 train.py", {}, True),
        ("python train.py", {"SLURM_STEP_NUM_TASKS": "16"}, True),
        ("python train.py", {"OMPI_COMM_WORLD_SIZE": "many"}, False),
    ],
)
def test_other_launchers_are_expected_where_the_job_says_so(command, environment, expected):
    assert sharing.has_peers(command.split(), environment) == expected


def launch(*flags, status=0, **environment):
    """The job ends when its input does."""
    program = f"import sys; print(flush=True); sys.stdin.read(); sys.exit({status})"
    command = [*support.STEPSCOPE, "run", "--no-report", *flags, "--", sys.executable, "-c", program]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    launcher = subprocess.Popen(command, env=os.environ | environment, text=True, **pipes)
    launcher.stdout.readline()
    return launcher


def test_force_spares_a_running_peer_and_the_first_failure_is_the_runs(tmp_path):
    first, second = (launch("--join", "--force", "-o", tmp_path, status=status) for status in (3, 0))
    assert "is in use by the launcher" in launch("--force", "-o", tmp_path).communicate(timeout=60)[1]
    assert "other hosts are still running" in first.communicate(timeout=60)[1]
    assert not (tmp_path / "ending.json").exists()
    second.communicate(timeout=60)
    assert (first.returncode, second.returncode) == (3, 0)
    assert json.loads((tmp_path / "ending.json").read_text())["status"] == 3
    assert len(list((tmp_path / "processes").iterdir())) == 2
    assert "holds a run" in launch("--join", "-o", tmp_path).communicate(timeout=60)[1]


def test_tasks_of_one_slurm_step_agree_on_a_folder(private_runs):
    step = {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    for launcher in [launch(**step), launch(**step)]:
        launcher.communicate(timeout=60)
    (run,) = private_runs.iterdir()
    assert run.name.endswith("-77.0") and len(list((run / "processes").iterdir())) == 2


def test_joining_needs_a_folder():
    refused = launch("--join")
    assert "--join needs -o DIR" in refused.communicate(timeout=60)[1]
    assert refused.returncode == 2
