"""How many rings are saved, how large they are, and steps that never end."""

import signal

import pytest

import stepscope
from flight.flights import calls, fly, rings_of, stalls_of
from support import warning_counts


@pytest.mark.slow
def test_a_stall_that_keeps_coming_gives_way_to_one_that_comes_once(tmp_path):
    body = """
    def each_step(step):
        if step in (20, 30, 40, 50):
            time.sleep(STALL)  # often
        elif step == 100:
            time.sleep(0.9 * STALL)  # once
    train(110, each_step)
    """
    run = fly(tmp_path, body, "--flight-saves", 2, "--flight-megabytes", 0.1)
    stalls = stalls_of(run)
    assert [stalls[step]["line"] for step in (20, 30, 40, 50, 100)] == [*[run.line("often")] * 4, run.line("once")]
    assert [bool(stalls[step]["ring"]) for step in (40, 50, 100)] == [False, False, True]
    assert len(rings_of(run)) == 2 and all(ring.stat().st_size < 105_000 for ring in rings_of(run))
    assert not list(run.folder.glob("processes/*/.ring*"))


@pytest.mark.slow
def test_operators_that_a_stall_overwrote_are_counted(tmp_path):
    body = """
    def each_step(step):
        if step == 20:
            for _ in range(5000): torch.empty(1)
            time.sleep(STALL)
        elif step == 100:
            time.sleep(STALL)
    train(110, each_step)
    """
    run = fly(tmp_path, body, "--flight-megabytes", 0.1)
    count = "SELECT count(*) AS events FROM events"
    kept, usual = (stepscope.load(run.folder, stall=step).sql(count).rows[0]["events"] for step in (20, 100))
    lost = stalls_of(run)[20]["overwritten"]
    assert kept <= 100_000 / 48 and kept + lost == usual + 5000
    assert warning_counts(run.profile.summary())["ring_overwritten"] == lost
    assert stalls_of(run)[100]["overwritten"] == 0


@pytest.mark.slow
def test_a_job_that_turns_slower_for_good_has_not_stalled(tmp_path):
    run = fly(tmp_path, "train(72, lambda step: step >= 30 and time.sleep(0.06))", "--stall-ms", 40)
    assert not [step for step in stalls_of(run) if step >= 30]
    assert sum(ring.stat().st_size > 0 for ring in rings_of(run)) <= 4


@pytest.mark.slow
def test_varying_rollouts_and_an_unused_optimizer_hide_no_stall(tmp_path):
    body = """
    model = mlp()
    unused = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(110):
        time.sleep(STALL * (step == 100))
        with torch.no_grad():
            [model(torch.ones(1, 4)) for _ in range(3 + step % 3)]
        model(torch.ones(8, 4)).sum().backward()
    """
    assert [stall["operators"] > 0 for stall in stalls_of(fly(tmp_path, body)).values()] == [True]


@pytest.mark.slow
def test_marked_steps_with_no_model_and_a_stopped_process(tmp_path):
    body = """
    import stepscope, subprocess
    for step in range(40):
        torch.ones(4).sum(), time.sleep(0.002)
        if step == 30:
            subprocess.run(f"kill -STOP {os.getpid()}; sleep 0.6; kill -CONT {os.getpid()}", shell=True)
        stepscope.step()
    """
    ((step, stall),) = stalls_of(fly(tmp_path, body)).items()
    assert (step, stall["kind"]) == (30, "blocked") and stall["operators"] > 0


HANG = """
from stepscope.capture.flight import recorder
recorder._HANG_NS = 200_000_000

class Stuck(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        {then}
        return tensor

def each_step(step):
    if step == 20:
        Stuck.apply(torch.ones(1))
train(30, each_step)
time.sleep(0.8)
"""


def test_a_step_that_never_ends_is_saved_with_the_operator_that_it_is_in(tmp_path):
    then = "time.sleep(1.5); os.kill(os.getpid(), 9)  # hang"
    run = fly(tmp_path, HANG.format(then=then), status=-signal.SIGKILL)
    ((step, stall),) = stalls_of(run).items()
    assert (step, stall["has_ended"], stall["kind"], stall["line"]) == (20, False, "sleep", run.line("hang"))
    assert "Step 20 had not ended after" in run.process.stderr
    stuck = stepscope.load(run.folder, stall=20)
    assert stuck.ops().rows[0]["name"] == "Stuck" and calls(stuck)["aten::addmm"] == 2
    assert warning_counts(stuck.ops())["ring_ranges_open"] == 1


@pytest.mark.slow
def test_one_that_ends_after_all_is_saved_once_and_what_follows_the_loop_not_at_all(tmp_path):
    run = fly(tmp_path, HANG.format(then="time.sleep(1)"))
    assert [(step, stall["has_ended"]) for step, stall in stalls_of(run).items()] == [(20, True)]
    assert len(rings_of(run)) == 1


def test_rings_and_their_copies_are_not_the_jobs_memory(tmp_path):
    body = """
    def each_step(step):
        if step == 20:
            for _ in range(300_000): torch.empty(1)
            time.sleep(STALL)
    train(25, each_step)
    status = dict(line.split(":") for line in open("/proc/self/status"))
    print(*(int(status[name].split()[0]) << 10 for name in ("VmRSS", "RssShmem")))
    """
    run = fly(tmp_path, body, "--window-steps", 0, "--memory-steps", 0)
    resident, shared = map(int, run.process.stdout.split())
    (ring,) = rings_of(run)
    assert min(shared, ring.stat().st_size) > 10 << 20
    assert run.profile.summary().peak_resident_bytes == pytest.approx(resident - shared, abs=6 << 20)
