"""A step's CPU time is of the stretches that its duration counts, on logs that are worked by hand."""

import pytest

from harm.test_heap import MS, at, made_run
from stepscope.contract.layout import Call

# Five steps of 20 ms. In the middle of the third, stepscope holds the job up for 100 ms.
STEPS = [(0, 20), (20, 40), (40, 160), (160, 180), (180, 200)]
PAUSE = 50, 150
# The time and the CPU time of each reading, and then the steps' CPU times. From 30 to 170 the job has 40 ms of its own.
CASES = {
    "the pause computes": ([(0, 0), (30, 15), (170, 135), (200, 150)], [10] * 5),
    "the pause waits": ([(0, 0), (30, 15), (170, 35), (200, 50)], [10] * 5),
    "the job computes more than usual": ([(0, 0), (30, 15), (170, 155), (200, 170)], [10, 15, 20, 15, 10]),
    "the job computes less than usual": ([(0, 0), (30, 15), (170, 23), (200, 38)], [10, 7, 4, 7, 10]),
    "a reading in the pause": ([(0, 0), (30, 15), (100, 75), (170, 135), (200, 150)], [10] * 5),
    "no other readings": ([(0, 0), (200, 200)], [20] * 5),
}


@pytest.mark.parametrize(("readings", "expected"), CASES.values(), ids=CASES)
def test_a_pause_adds_to_neither_its_step_nor_the_neighbours(tmp_path, readings, expected):
    calls = [[Call.PAUSE, 0, *map(at, PAUSE), 0, -1]]
    for start, end in STEPS:
        calls += [[Call.FORWARD, 1, at(start), at(start + 5), 3, 8], [Call.BACKWARD, 1, at(end - 5), at(end), 3, 8]]
    log = {"calls": calls, "cpu_time": [[at(ms), used * MS] for ms, used in readings]}
    steps = made_run(tmp_path, log, end=at(200)).sql("FROM steps ORDER BY step").rows
    assert [(step["duration_ns"], step["cpu_ns"]) for step in steps] == [(20 * MS, each * MS) for each in expected]
