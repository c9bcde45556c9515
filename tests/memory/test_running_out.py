"""A job that runs out of memory dies as it would have, and its run says why."""

import signal

import pytest
import torch

import programs
import stepscope
import support

MIB = 1 << 20
LIMITED = """
import resource
model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 4096), nn.Tanh())
optimizer = torch.optim.Adam(model.parameters())
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (500 << 20),) * 2)
def step(batch):
    optimizer.zero_grad()
    loss = model(torch.ones(batch, 64)).sum()  # forward
    loss.backward()
    optimizer.step()
"""
PARAMETERS = 4 * (64 * 1024 + 1024 + 1024 * 4096 + 4096)
HUGE = 40_000  # rows, for which the hidden layer fits twice and the last does not


def failing(tmp_path, body, *flags, fresh=False):
    run = programs.record(tmp_path, LIMITED + body, *flags, status=1, fresh=fresh)
    return run, run.profile.summary().memory["out_of_memory"]


def test_the_error_is_unchanged_and_the_summary_says_what_was_alive(tmp_path):
    run, failure = failing(tmp_path, f"for batch in [8] * 10 + [{HUGE}]:\n    step(batch)\n", fresh=True)
    assert run.programs_stderr == programs.bare(run.script).stderr
    assert (failure["requested_bytes"], failure["is_fatal"], failure["step"]) == (HUGE * 4096 * 4, True, 10)
    assert (failure["module"], failure["line"], failure["device"]) == ("2", run.line("forward"), None)
    assert failure["categories"] == {
        "parameters": PARAMETERS,
        "gradients": 0,
        "optimizer": 2 * PARAMETERS + 4 * 4,
        "activations": HUGE * 1024 * 4,
        "inputs": HUGE * 64 * 4,
        "temporary": 0,
        "unknown": 0,
    }
    said = " ".join(run.process.stderr.split())
    assert "Out of memory on the host: a request for 625 MiB failed, in step 10" in said
    assert "Alive then: 215 MiB, activations 73%" in said
    result = support.stepscope_json("memory", run.folder)
    assert result["peak_bytes"] == failure["alive_bytes"] == sum(row["bytes"] for row in result["rows"])


def test_in_the_first_step_the_window_gives_each_block_its_module_and_line(tmp_path):
    run, failure = failing(tmp_path, f"step({HUGE})\n")
    largest = failure["largest"][0]
    assert (largest["category"], largest["bytes"]) == ("activations", HUGE * 1024 * 4)
    assert (largest["module"], largest["line"]) == ("1", run.line("forward"))
    assert failure["alive_bytes"] == PARAMETERS + HUGE * (1024 + 64) * 4


def test_a_leak_that_fills_memory_to_the_last_byte(tmp_path):
    body = """
kept = []
while True:
    step(8)
    kept.extend([torch.ones(1 << 14) for _ in range(128)])  # keeps
"""
    run, failure = failing(tmp_path, body)
    assert failure["is_fatal"] and failure["alive_bytes"] > 100 * MIB
    assert failure["largest"][0]["name"] == "kept"
    (leak,) = run.profile.memory().growth
    assert leak["line"] == run.line("keeps")


def test_an_error_outside_any_model_and_behind_another(tmp_path):
    body = """
import numpy
table = torch.ones(10 << 20)
try:
    numpy.empty((1 << 20, 1 << 10), "uint8")  # asks
except MemoryError as error:
    raise ValueError("no room") from error
"""
    run, failure = failing(tmp_path, body, "--window-steps", "0")
    assert (failure["requested_bytes"], failure["line"]) == (1024 * MIB, run.line("asks"))
    assert (failure["alive_bytes"], failure["largest"][0]["name"]) == (PARAMETERS + 40 * MIB, "table")


def test_a_failure_inside_torchscript_keeps_its_size():
    @torch.jit.script
    def huge():
        return torch.ones(1 << 50)

    with pytest.raises(RuntimeError), stepscope.profile(collectors=[]) as profile:
        huge()
    assert profile.load().memory().out_of_memory["requested_bytes"] == 4 << 50


def test_a_failure_that_was_handled_is_not_the_cause_of_a_later_error():
    with pytest.raises(KeyError), stepscope.profile(collectors=[]) as profile:
        try:
            torch.empty(1 << 50)
        except RuntimeError:
            {}["missing"]
    assert profile.load().memory().out_of_memory is None


def test_a_program_that_recovers_keeps_nothing_of_the_failure(tmp_path):
    body = f"""
for batch in [8] * 9 + [{HUGE}] * 4 + [8]:
    try:
        step(batch)
    except RuntimeError as error:
        print(str(error).count("can't allocate memory: you tried to allocate {HUGE * 4096 * 4} bytes"))
"""
    run = programs.record(tmp_path, LIMITED + body)
    assert run.process.stdout == "1\n" * 4
    result = run.profile.memory()
    assert (result.out_of_memory["is_fatal"], result.out_of_memory["count"]) == (False, 4)
    assert result.source == "window" and result.peak_bytes < 150 * MIB


@pytest.mark.slow
def test_in_a_spawned_rank_whose_error_is_passed_on_as_text(tmp_path):
    body = """
def work(rank):
    model = nn.Linear(4, 1 << 20)
    for rows in (1, 1, 1 << 30):
        model(torch.ones(1, 4).expand(rows, 4)).sum().backward()  # forward
if __name__ == "__main__":
    torch.multiprocessing.spawn(work)
"""
    run = programs.record(tmp_path, body, status=1)
    failure = run.profile.memory().out_of_memory
    assert (failure["is_fatal"], failure["requested_bytes"], failure["line"]) == (True, 4 << 50, run.line("forward"))


@pytest.mark.slow
def test_inside_a_profile_made_in_python(tmp_path):
    body = "import stepscope\nwith stepscope.profile(sys.argv[1]):\n    torch.empty(1 << 40)\n"
    assert programs.plain(programs.write(tmp_path, LIMITED + body), tmp_path / "profile").returncode == 1
    failure = stepscope.load(tmp_path / "profile").memory().out_of_memory
    assert (failure["requested_bytes"], failure["alive_bytes"], failure["is_fatal"]) == (4 << 40, PARAMETERS, True)


def test_after_sigkill_there_are_the_last_sample_and_the_last_window(tmp_path):
    body = """
for _ in range(10):
    step(8)
ballast = torch.ones(300 << 18)
time.sleep(2)
os.kill(os.getpid(), 9)
"""
    run = programs.record(tmp_path, LIMITED + body, status=-signal.SIGKILL)
    result = run.profile.memory()
    ((before,),) = run.sql("SELECT max(resident_bytes) FROM steps")
    assert result.last_sample["resident_bytes"] > before + 150 * MIB  # the windows' memory may have gone back
    assert result.categories["optimizer"] == 2 * PARAMETERS + 4 * 4
    assert result.out_of_memory is None
    assert "The process was killed" in run.process.stderr and "tensors reach" in run.process.stderr


@pytest.mark.slow
def test_a_damaged_census_costs_only_the_owners(tmp_path):
    run, _ = failing(tmp_path, f"for batch in [8] * 4 + [{HUGE}]:\n    step(batch)\n")
    for file in (*run.folder.glob("processes/*/*.memory.json"), *run.folder.glob("processes/*/out-of-memory.json")):
        file.write_bytes(file.read_bytes()[:50])
    result = stepscope.load(run.folder).memory()
    assert result.out_of_memory["requested_bytes"] == HUGE * 4096 * 4
    assert {"memory_file_unreadable", "history_starts_mid_run"} <= support.warning_counts(result).keys()
    assert "Peak: at least" in str(result)
