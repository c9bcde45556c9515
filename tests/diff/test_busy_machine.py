"""A run that was kept from its cores gets no verdict, and one that waits by itself does."""

import pytest

import stepscope
from made_logs import Part, run_of, step
from reading.terminal import command
from stepscope.contract.layout import Call
from support import warning_counts

STEPS = 20
HALF_THE_WORK_ON_A_THIRD_OF_A_CORE = [step(60, 1 / 3)] * STEPS


@pytest.fixture(scope="module")
def quiet(tmp_path_factory):
    return run_of(tmp_path_factory.mktemp("quiet"), [step(40)] * STEPS)


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    return run_of(tmp_path_factory.mktemp("busy"), HALF_THE_WORK_ON_A_THIRD_OF_A_CORE)


def test_the_gate_neither_passes_nor_fails_a_run_that_its_summary_calls_busy(quiet, busy):
    assert "busy_machine" in warning_counts(busy.summary())
    for sides in ((quiet, busy), (busy, quiet)):
        result = stepscope.diff(*sides, fail_above="5%")
        assert (result.verdict, result.change, result.gate["status"]) == ("unknown", None, "not_judged")
        assert warning_counts(result).keys() == {"busy_machine", "no_window"}
    status, out, err = command("diff", quiet.source, busy.source, "--fail-above", "5%")
    assert status == 2 and "the machine was busy" in err
    assert out.startswith("Caution: The machine was busy") and "\n\nNo verdict: the machine was busy" in out


def test_a_busy_run_among_others_is_left_out(quiet, busy, tmp_path):
    result = stepscope.diff(quiet, [busy, run_of(tmp_path, [step(20)] * STEPS)], fail_above="5%")
    assert (result.verdict, result.gate["status"], result.after["runs"]) == ("faster", "passed", 1)
    assert result.change == pytest.approx(-0.5) and warning_counts(result)["busy_run_left_out"] == 1


@pytest.mark.parametrize(("call", "place"), [(Call.FETCH, "python"), (Call.FORWARD, "compiled")])
def test_plain_python_and_compiled_code_lose_time_to_a_busy_machine_too(quiet, tmp_path, call, place):
    after = run_of(tmp_path, [step(20, 0.5, Part(call, place, 60, 0.5))] * STEPS)
    assert quiet.diff(after).verdict == "unknown"


SLOWER_BY_ITSELF = {
    "a sleep": (step(40, 1, Part(None, "sleep", 40, 0)), {}),
    "a sleep in forward": (step(40, 1, Part(Call.FORWARD, "sleep", 40, 0)), {}),
    "a write": (step(40, 1, Part(None, "write", 40, 0)), {}),
    "an unknown call": (step(40, 1, Part(None, "request", 40, 0)), {}),
    "a wait in a library": (step(40, 1, Part(Call.FORWARD, "library", 40, 0)), {}),
    "a wait for input": (step(40, 1, Part(Call.FETCH, "queue", 40, 0)), {}),
    "too many threads": (step(80, 0.5), {"threads": 8}),
    "a wait for the GPU": (step(80, 0.1), {"device_name": "NVIDIA A100"}),
}


@pytest.mark.parametrize(("parts", "facts"), SLOWER_BY_ITSELF.values(), ids=SLOWER_BY_ITSELF)
@pytest.mark.slow(keep=1)
def test_a_program_that_is_off_the_cpu_by_its_own_doing_fails_the_gate(quiet, tmp_path, parts, facts):
    result = stepscope.diff(quiet, run_of(tmp_path, [parts] * STEPS, **facts), fail_above="5%")
    assert (result.verdict, result.gate["status"]) == ("slower", "failed")
