"""A device that does not finish is named, and the GPU's counters are read."""

import pytest

from gpus import LOOP, real_gpu
from stepscope.launch.hangs.verdict import read_hangs
from stepscope.launch.machine.readings import read_readings
from watching.jobs import running, until


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("wait", ["step(); torch.ones(1).cuda().item()", "torch.cuda.synchronize()"])
def test_a_kernel_that_does_not_end_is_a_hang_of_the_device(tmp_path, wait):
    body = f"{LOOP}\nstep = train(20, optimizes=False)\ntorch.cuda._sleep(3 * 10**11)\n{wait}  # waits\n"
    with running(tmp_path, body) as job:
        job.hears("The job hangs")
    hang = read_hangs(job.folder)["hang"]
    assert (hang["kind"], hang["line"]) == ("device", job.line("waits"))


@real_gpu
def test_the_counters_are_those_of_the_jobs_own_gpu(tmp_path):
    body = f"{LOOP}\ntrain(10**9, lambda number: (torch.cuda._sleep(10**7), number == 99 and say('on')))"
    with running(tmp_path, body, hang_after=60) as job:
        job.hears("on")
        (file,) = job.folder.glob("machines/*.jsonl")
        before = len(read_readings(file))
        until(lambda: len(read_readings(file)) > before + 2)
    (row,) = job.profile.sql(
        "SELECT max(gpu_use) AS use, max(gpu_watts) AS watts, max(gpu_mhz) AS mhz FROM machine"
    ).rows
    assert row["use"] > 0.5 and row["watts"] > 10 and row["mhz"] > 300
