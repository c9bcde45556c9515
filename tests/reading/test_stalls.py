"""Which steps are stalls, on lengths that are given."""

import pytest

import stepscope
from made_logs import Part, run_of, step
from reading.made_traces import annotation, op, write
from report.pages import content_of
from stepscope.contract.layout import Call
from support import warning_counts

MS = 1000


def stalls(folder, milliseconds):
    events, at = [], 0
    for number, length in enumerate(milliseconds):
        events += [annotation(f"ProfilerStep#{number}", at, length * MS), op("aten::relu", at + 10, 2 * MS)]
        events += [op("aten::mm", at + 3 * MS, (length - 4) * MS)]
        at += length * MS
    write(folder / "trace.json", events)
    return stepscope.load(folder / "trace.json").summary().stalls


@pytest.mark.parametrize(
    "lengths, steps",
    [
        pytest.param([10] * 50 + [61] + [10] * 50, [50], id="50 ms more"),
        pytest.param([10] * 50 + [60] + [10] * 50, [], id="not quite"),
        pytest.param([100] * 9 + [201] + [100] * 9 + [200], [9], id="twice as long"),
        pytest.param([10] * 4 + [500], [4], id="the last of five"),
        pytest.param([10] * 3 + [500], [], id="too few to tell"),
        pytest.param([10] * 100 + [110] * 20 + [10] * 100, list(range(100, 120)), id="a burst"),
        pytest.param([10] * 100 + [110] * 100, [], id="slower for good"),
        pytest.param([110] * 100 + [10] * 100, [], id="quicker for good"),
        pytest.param([10, 40, 300, 90] * 40, [], id="always varying"),
    ],
)
def test_the_rule(tmp_path, lengths, steps):
    assert [stall["step"] for stall in stalls(tmp_path, lengths)] == steps


def test_a_trace_names_the_operator(tmp_path):
    (stall,) = stalls(tmp_path, [10] * 10 + [210] + [10] * 10)
    assert (stall["duration_ns"], stall["usual_ns"], stall["operators"]) == (210_000_000, 10_000_000, 3)
    assert (stall["operator"], stall["cause"]) == ("aten::mm", "the operator aten::mm took 206 ms, usually 6.00 ms")


def noisy_steps():
    """About 200 ms, on a machine that gives the job more or less of a core."""
    return [step(ms, 100 / ms) for ms in [110, 200, 330, 150, 280, 120, 220, 310] * 5]


def test_a_sleep_stands_out_in_its_phase_among_steps_that_vary(tmp_path):
    steps = noisy_steps()
    steps[25] = step(200, 0.5, Part(None, "sleep", 600, 0))
    (stall,) = run_of(tmp_path, steps).summary().stalls
    assert (stall["step"], stall["kind"], stall["phase"], stall["line"]) == (25, "sleep", "other", 30)


def test_noise_goes_further_on_a_busy_machine(tmp_path):
    usual = [step(60, 0.25)] * 12
    summary = run_of(tmp_path, [*usual, step(600, 0.025), *usual, step(1500, 0.25), *usual]).summary()
    assert [stall["step"] for stall in summary.stalls] == [25] and warning_counts(summary)["noisy_steps"] == 1


SLOW_STEPS = {
    "kept from a core": (step(150, 0.4), 1, None),
    "spinning for another thread": (step(150), 2, None),
    "Python kept from a core": (step(60, 1, Part(None, "python", 90, 0.1)), 1, None),
    "more work": (step(60, 1, Part(Call.FORWARD, "linear", 150, 1)), 1, "operator"),
    "a short sleep": (step(60, 1, Part(None, "sleep", 90, 0)), 2, "sleep"),
    "a slow loop": (step(60, 1, Part(None, "python", 90, 1)), 2, "python"),
    "kept from a core for long": (step(600, 0.1), 1, "blocked"),
}


@pytest.mark.parametrize(("slow", "threads", "kind"), SLOW_STEPS.values(), ids=SLOW_STEPS)
@pytest.mark.slow(keep=1)
def test_a_slightly_slow_step_with_no_cause_in_the_program_is_noise(tmp_path, slow, threads, kind):
    summary = run_of(tmp_path, [*[step(60)] * 12, slow, *[step(60)] * 12], threads=threads).summary()
    assert [stall["kind"] for stall in summary.stalls] == [kind] * bool(kind)
    assert ("noisy_steps" in warning_counts(summary)) == (kind is None)


@pytest.mark.parametrize(("steps", "denies"), [([step(60)] * 9, True), ([*noisy_steps(), step(500), step(200)], False)])
def test_the_page_denies_slow_steps_only_where_there_are_none(tmp_path, steps, denies):
    run_of(tmp_path / "run", steps).report(tmp_path / "page.html")
    view = content_of(tmp_path / "page.html")["views"]["steps"]
    assert view["has_no_stall"] == denies and "Stalls" not in [table["title"] for table in view["tables"]]
