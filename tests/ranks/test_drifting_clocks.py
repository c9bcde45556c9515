"""Clocks that drift apart between windows."""

import pytest

import stepscope
from ranks import made_ranks as made
from ranks.made_ranks import COMPUTE, column
from reading.made_traces import US


@pytest.mark.parametrize("drift", [400, -30_000])
def test_each_window_has_its_own_offset(tmp_path, drift):
    for rank in range(2):
        events = [
            event | {"ts": event["ts"] + rank * drift * (number > 1_000)}
            for number in (0, 1, 2, 3, 4, 50_000, 50_001, 50_002)
            for event in made.step(number, COMPUTE + 10_000 * rank, COMPUTE + 10_000)
        ]
        made.save(tmp_path, rank, events, clock=700 * rank)
    compared = stepscope.load(tmp_path).ranks()
    assert column(compared, "wait_ns") == [10_000 * US, 0]
    assert column(compared, "transfer_ns") == [30 * US, 30 * US]
    assert (column(compared, "clock_offset_ns"), compared.warnings) == ([0, 700 * US], [])
