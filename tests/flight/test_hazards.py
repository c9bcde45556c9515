"""Forks, loader workers, threads that come and go, and the interpreter's exit."""

import pytest

import stepscope
import warm_python
from flight import hazards
from flight.flights import FLAGS, calls, fly, stalls_of
from ranks import jobs


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fly(tmp_path_factory.mktemp("hazards"), hazards.PROGRAM)


def test_the_program_gives_what_it_does_alone(run):
    assert run.process.stdout == warm_python.run(run.script).stdout and run.process.stdout.startswith("7\n")


def test_threads_that_come_and_go_are_all_recorded_each_as_itself(run):
    stall = stepscope.load(run.folder, stall=30)
    query = "SELECT count(*) AS calls, count(DISTINCT thread) AS threads FROM events WHERE name = 'aten::erf'"
    assert stall.sql(query).rows == [{"calls": hazards.THREADS, "threads": hazards.THREADS}]
    assert not stall.ops().warnings


def test_a_range_that_ends_on_another_thread_ends_there(run):
    (label,) = stepscope.load(run.folder, stall=30).sql("FROM events WHERE name = 'ends on another thread'").rows
    assert 0 < label["duration_ns"] < stalls_of(run)[30]["duration_ns"] / 2


def test_children_write_nothing_into_the_parents_ring(run):
    names = calls(stepscope.load(run.folder / stalls_of(run)[60]["ring"])).keys()
    assert "aten::addmm" in names and not names & {"aten::lgamma", "aten::tan"}
    assert len(list(run.folder.glob("processes/*/watch.jsonl"))) == 1


def test_a_slow_loader_worker_is_followed_to_its_line(run):
    stall = stalls_of(run)[60]
    assert (stall["kind"], stall["line"]) == ("input", run.line("worker"))


def test_more_threads_and_labels_than_there_is_room_for_are_counted(tmp_path):
    body = """
    import threading
    def each_step(step):
        if step == 20:
            together = threading.Barrier(70)
            threads = [threading.Thread(target=lambda: (torch.empty(1), together.wait())) for _ in range(70)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
            for number in range(33_000):
                torch.autograd._record_function_with_args_exit(torch.autograd._record_function_with_args_enter(f"é{number}"))
            torch.ones(1).erf()
            time.sleep(STALL)
    train(25, each_step)
    """
    ops = stepscope.load(fly(tmp_path, body).folder, stall=20).ops()
    counts = {row["name"]: row["calls"] for row in ops.rows}
    warned = {each["code"]: each["count"] for each in ops.warnings}
    assert warned["ring_threads_lost"] == 70 + 1 - 64 and counts["aten::erf"] == counts["é0"] == 1
    assert warned["ring_names_lost"] == counts["(name not kept)"] == 33_000 - sum(name[0] == "é" for name in counts)


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending, status", [("raise ValueError('planted')", 1), ("os._exit(3)", 3), ("sys.exit(4)", 4), ("pass", 0)]
)
def test_a_stall_in_the_last_step_is_kept_however_the_program_ends(tmp_path, ending, status):
    body = f"""
    import atexit
    atexit.register(lambda: print(torch.ones(2).sum().item(), flush=True))
    left_open = torch.profiler.record_function("never ends")
    train(21, lambda step: step == 20 and (time.sleep(STALL), left_open.__enter__()))
    {ending}
    """
    run = fly(tmp_path, body, status=status, fresh=True)
    # Nothing may delay `os._exit`, so there the stall is listed, but its ring may not have been written yet.
    assert stalls_of(run)[20]["operators"] > 0 or "_exit" in ending
    assert run.process.stdout == ("" if "_exit" in ending else "2.0\n")


def test_a_forked_child_that_trains_has_rings_of_its_own(tmp_path):
    body = """
    train(15, lambda step: torch.ones(1).erf())
    if not (child := os.fork()):
        train(25, lambda step: step == 20 and time.sleep(STALL))
        os._exit(0)
    os.waitpid(child, 0)
    """
    run = fly(tmp_path, body)
    names = calls(stepscope.load(run.folder / stalls_of(run)[20]["ring"])).keys()
    assert "aten::addmm" in names and "aten::erf" not in names


def test_a_ring_that_cannot_be_written_costs_one_warning(tmp_path):
    body = """
    import resource, signal
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (120_000, 120_000))
    train(90, lambda step: step in (70, 80) and time.sleep(STALL))
    """
    run = fly(tmp_path, body, "--window-steps", 0)
    assert run.programs_stderr.count("could not save a stall") == 1
    assert [(stall["kind"], stall["operators"]) for stall in stalls_of(run).values()] == [("sleep", 0)] * 2
    assert not list(run.folder.glob("processes/*/*ring*"))


@pytest.mark.slow
def test_of_ranks_that_stall_together_the_one_that_caused_it_is_named(tmp_path):
    body = """
def after_step(step):
    if step == 20 and dist.get_rank() == 1:
        time.sleep(0.6)  # stall
train(steps=30, after_step=after_step)
"""
    run = jobs.under_torchrun(tmp_path, body, *FLAGS)
    stall = stalls_of(run)[21]
    assert (stall["rank"], stall["ranks"], stall["kind"], stall["line"]) == (1, 2, "sleep", run.line("stall"))
    assert [each["kind"] for each in run.profile.summary(rank=0).stalls if each["step"] == 21] == ["communication"]
    waits = [row["wait_ns"] for row in stepscope.load(run.folder, stall=21).ranks().rows]
    assert waits[0] == pytest.approx(0.6e9, rel=0.2) and waits[1] < 0.1e9
