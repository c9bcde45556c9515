"""Which steps of a trace are stalls, on lengths that are given."""

import pytest

import stepscope
from reading.made_traces import annotation, op, write

MS = 1000


def stalls(folder, milliseconds):
    events, at = [], 0
    for step, length in enumerate(milliseconds):
        events += [annotation(f"ProfilerStep#{step}", at, length * MS), op("aten::relu", at + 10, 2 * MS)]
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
    assert (stall["operator"], stall["cause"]) == ("aten::mm", "the operator aten::mm took 206 ms, usually 6.0 ms")
