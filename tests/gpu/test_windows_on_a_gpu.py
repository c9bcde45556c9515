"""What `stepscope run` records of a job on a GPU."""

import gzip
import json
import subprocess
from textwrap import dedent

import pytest
import torch

import stepscope
import support
from gpus import LOOP, record, sines_by_step, standin
from programs import write

WINDOW = {5: 1, 6: 1, 7: 1}


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    body = "train(20, lambda _: torch.cuda.synchronize())"
    return record(tmp_path_factory.mktemp("default"), body, report=True, fresh=True)


def test_a_default_run_has_steps_kernels_modules_lines_and_memory(default_run):
    run = default_run
    assert run.kinds == "t" * 20
    assert sines_by_step(run.profile) == WINDOW
    query = "SELECT DISTINCT phase, path, line FROM device_events WHERE name LIKE '%sin_kernel%'"
    assert run.sql(query) == [("forward", "1", run.line("sine"))]
    memory = run.profile.memory()
    assert (memory.device, memory.categories["parameters"]) == (0, 4 * 512)  # each of four tensors takes one block
    assert not {"kernels_lost", "launches_without_kernel", "kernels_without_launch"} & run.warnings.keys()
    assert run.programs_stderr == ""


def test_the_step_time_is_of_steps_that_ran_after_cupti_was_detached(default_run):
    steady = [step["step"] for step in default_run.steps if step["steady"]]
    assert min(steady) >= 8 and steady[-1] == 19
    assert "steps_under_cupti" not in default_run.warnings


def test_a_window_knows_what_each_sync_waited_for(default_run):
    assert default_run.sql("SELECT count(*) >= 2, count(DISTINCT device) FROM syncs WHERE kind = 'device'") == [
        (True, 1)
    ]


def test_cupti_is_warm_before_a_window_records(default_run):
    *_, trace = sorted(default_run.folder.glob("processes/*/window-*.trace.json.gz"))
    names = [event.get("name", "") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
    assert sum("sin_kernel" in name for name in names) == 3
    assert [name for name in names if "spin_kernel" in name or name == "Activity Buffer Request"] == []


@pytest.mark.parametrize("steps", [1, 4])
def test_a_short_program_gets_its_first_step(tmp_path, steps):
    run = record(tmp_path, f"train({steps})")
    assert sines_by_step(run.profile) == {0: 1}
    assert run.sql("SELECT path, line FROM events WHERE name = 'aten::sin'") == [("1", run.line("sine"))]
    assert ("steps_under_cupti" in run.warnings) == (steps == 4)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("flags", [(), ("--window-start", 0)], ids=["default", "from the import"])
def test_a_program_without_a_loop_gets_its_kernels(tmp_path, flags):
    body = """
        x = torch.ones(512, device="cuda")
        y = x.sin()  # alone
    """
    run = record(tmp_path, body, *flags, fresh=True)
    assert run.sql("SELECT line FROM device_events WHERE name LIKE '%sin_kernel%'") == [(run.line("alone"),)]


def test_a_loop_on_the_cpu_costs_a_later_one_on_the_gpu_none_of_its_kernels(tmp_path):
    body = """
        model = mlp()
        for _ in range(10):
            model(torch.ones(8, 4))
        step = train(10)
        say(sines_in_own_profile(step))
    """
    run = record(tmp_path, body)
    assert sorted(sines_by_step(run.profile).values()) == [1, 1, 1]
    assert json.loads(run.process.stdout) == [1]
    assert "window_withheld" not in run.warnings


def test_the_last_kernels_of_other_streams_and_devices_are_waited_for(tmp_path):
    body = """
        last = torch.cuda.device_count() - 1
        x = torch.ones(8, device=last)
        def linger(number):
            if number == 6:
                for stream in torch.cuda.Stream(), torch.cuda.Stream(priority=-1), torch.cuda.Stream(last):
                    with torch.cuda.stream(stream):
                        torch.cuda._sleep(500_000_000)
                with torch.cuda.device(last):
                    torch.cuda._sleep(1000 + 600_000_000 * bool(last))
        train(10, linger)
    """
    run = record(tmp_path, body)
    query = "SELECT count(DISTINCT (device, stream)), max(device) FROM device_events WHERE name LIKE '%spin_kernel%'"
    assert run.sql(query) == [(4, torch.cuda.device_count() - 1)]
    assert not {"launches_without_kernel", "device_busy"} & run.warnings.keys()


def test_a_line_that_waits_for_the_gpu_only_outside_the_window_is_not_plain_python(tmp_path):
    body = """
        step, x = make_step(), torch.ones(1, device="cuda")
        for number in range(60):
            step()
            torch.cuda._sleep(20_000_000 * (number > 8))
            [n for n in range(300)], float(x)
    """
    assert "python" not in [finding["kind"] for finding in record(tmp_path, body).profile.summary().findings]


@standin
def test_a_window_without_kernels_is_a_failed_recording(tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_CUPTI_DENIED", "1")
    body = """
        train(10)
        result = stepscope.benchmark(torch.sin, torch.ones(8, device="cuda"), repeats=5)
        say("kernels_lost" in [each["code"] for each in result.warnings])
    """
    run = record(tmp_path, body)
    assert run.process.stdout == "[true]\n"
    (message,) = [each["message"] for each in run.profile.summary().warnings if each["code"] == "kernels_lost"]
    assert "CUPTI_ERROR_INSUFFICIENT_PRIVILEGES" in message
    assert "recording of the GPU failed" in " ".join(run.process.stderr.split())
    assert "No known fault" not in run.process.stderr
    assert run.programs_stderr == ""


def test_each_trigger_gets_kernels_after_cupti_was_detached(tmp_path):
    body = """
        step = train(10)
        say("ready")
        while not os.path.exists("stop"):
            step()
            time.sleep(0.01)
        say(is_attached(), sines_in_own_profile(step))
    """
    script, run = write(tmp_path, LOOP + dedent(body)), tmp_path / "run"
    command = [*support.STEPSCOPE, "run", "-o", run, "--no-report", script]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline() == '["ready"]\n'
            for _ in range(2):
                assert (asked := support.stepscope("trigger", run)).returncode == 0, asked.stderr
        finally:
            (tmp_path / "stop").touch()
        is_attached, own_kernels = json.loads(job.communicate(timeout=120)[0])
    assert (job.returncode, bool(is_attached), own_kernels) == (0, False, 1)
    assert list(sines_by_step(stepscope.load(run)).values()) == [1] * 9


@pytest.mark.slow
def test_the_flight_recorder_saves_a_stall_beside_the_windows(tmp_path):
    body = """
        def stall(number):
            time.sleep(1 if number == 60 else 0.005)  # stall
        train(70, stall)
    """
    run = record(tmp_path, body, "--flight-recorder", "--stall-ms", 500)
    (stall,) = run.profile.summary().stalls
    assert (stall["step"], stall["kind"], stall["line"]) == (61, "sleep", run.line("stall"))
    assert stall["operators"] > 0
    assert sines_by_step(run.profile) == WINDOW
