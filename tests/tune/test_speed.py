"""A speed-up's interval holds the truth, on timings whose truth is known."""

import numpy as np
import pytest

from stepscope.tune.measuring.process import Usage
from stepscope.tune.measuring.speed import Drift, Round, drift_of, speedup
from stepscope.tune.search import is_gain


def made_round(random, truth, luck=0.015, took_turns=True):
    """The machine's speed wanders by a third, each lap has its own work, and each process its own luck."""
    machine, work = np.exp(np.cumsum(random.normal(0, 0.1, 12))), np.resize([1, 1, 3], 12)
    old, new = (work * machine * np.exp(random.normal(0, 0.04, 12) + random.normal(0, luck / 2**0.5)) for _ in "ab")
    return Round(list(old), list(new / truth), took_turns)


def test_a_cost_that_only_some_laps_have_counts_in_full():
    found = speedup([Round([10, 10, 10, 50], [10, 10, 10, 10], True)], Drift(0.015, 5))
    assert found.estimate == pytest.approx(80 / 40)


def test_a_cost_that_the_control_shows_in_the_same_laps_is_not_taken_for_noise():
    uneven = Round([10, 50] * 6, [10] * 12, True)
    assert speedup([uneven], Drift(0.01, 5), pattern=[11, 55] * 6).low > 2.9
    assert speedup([uneven], Drift(0.01, 5), pattern=[10, 10, 11] * 4).low < 2.1


def test_the_interval_of_equal_laps_is_the_drift_alone():
    found = speedup([Round([20] * 4, [10] * 4, True)], Drift(0.01, 5))
    margin = np.exp(2.571 * 0.01)  # Student's t at five degrees of freedom
    assert found == pytest.approx((2, 2 / margin, 2 * margin), rel=1e-4)


@pytest.mark.parametrize("rounds", [1, 2, 4])
def test_the_interval_holds_the_truth(rounds):
    random = np.random.default_rng(rounds)
    found = [speedup([made_round(random, 1.3) for _ in range(rounds)], Drift(0.015, 5)) for _ in range(400)]
    assert np.mean([each.low <= 1.3 <= each.high for each in found]) >= 0.93  # 95%, less two standard errors
    assert np.mean([is_gain(each) for each in found]) >= 0.95


@pytest.mark.parametrize("luck", [0.015, 0.1])
def test_a_change_that_does_nothing_seldom_claims_a_gain_however_much_processes_differ(luck):
    random, claims = np.random.default_rng(0), 0
    for _ in range(400):
        control, rounds = [made_round(random, 1, luck)], [made_round(random, 1, luck) for _ in range(3)]
        claims += is_gain(speedup(rounds, drift_of(control, [control, rounds], True)))
    assert claims <= 400 * 2 / 40


def test_whole_runs_are_assumed_to_drift_more_until_they_show_otherwise():
    steady = [Round([20] * 4, [10] * 4, False)] * 30
    assert drift_of([], [], took_turns=False).size > 3 * drift_of([], [], took_turns=True).size
    assert drift_of([], [steady], took_turns=False).size == pytest.approx(0.01)


def test_a_round_that_was_ended_early_is_not_mixed_with_whole_ones():
    assert speedup(
        [Round([1] * 3, [9] * 3, True), Round([2] * 6, [1] * 6, True)], Drift(0.015, 5)
    ).estimate == pytest.approx(2)


LOSSES = {
    "sharing a core": (Usage(wall=10, own=5, machine=10, queued=5), 0.5),
    "behind its own threads": (Usage(wall=10, own=20, machine=20, queued=30), 0),
    "sleeping beside others": (Usage(wall=10, own=1, machine=20, queued=0.5), 0.05),
    "computing under a hypervisor": (Usage(wall=10, own=16, machine=16, stolen=2), 0.2),
    "sleeping under a hypervisor": (Usage(wall=10, own=0.8, machine=16, stolen=2), 0.02),
    "without a lap": (Usage(), 0),
}


@pytest.mark.parametrize(("usage", "share"), LOSSES.values(), ids=LOSSES)
def test_a_run_loses_only_the_time_for_which_it_wanted_a_core(usage, share):
    assert usage.lost_share == pytest.approx(share)
