"""The interval and the verdict, on simulated runs whose true change is known."""

import numpy as np
import pytest

from stepscope.analyses.diff.step_change import RunTiming, step_change
from stepscope.analyses.timings import Ratio, is_alternated, paired_ratio, student_t, unpaired_ratio, within_runs

SHARES = {"input": 0.1, "forward": 0.3, "backward": 0.45, "optimizer": 0.15}
TRIALS = 200


def wandering(random, steps, spread=0.08, memory=0.8):
    """An autoregressive series about 1."""
    shocks = random.normal(0, spread * np.sqrt(1 - memory**2), steps + 40)
    return 1 + np.convolve(shocks, memory ** np.arange(40))[40 : 40 + steps]


def run(random, start, drift, added=None, speed=1, every=1, steps=80):
    """`added` is by phase, as a share of the step before. Phases drift by 3% against each other."""
    machine = speed * random.lognormal(0, drift) * wandering(random, steps)
    due = every * (np.arange(steps) % every == 0)
    phases = {
        phase: 1e7 * (share + (added or {}).get(phase, 0) * due) * random.lognormal(0, 0.03) * machine
        for phase, share in SHARES.items()
    }
    return RunTiming(sum(phases.values()), {(phase, None): times.mean() for phase, times in phases.items()}, start)


def comparisons(runs=3, drift=0.1, alternated=False, **after):
    random = np.random.default_rng(1)
    for _ in range(TRIALS):
        old = [run(random, 2 * number, drift) for number in range(runs)]
        new = [run(random, 2 * number + (1 if alternated else 100), drift, **after) for number in range(runs)]
        yield step_change(old, new)


def share_of(changes, condition):
    return np.mean([condition(change) for change in changes])


def test_where_the_rest_slows_too_the_interval_reaches_the_measured_change():
    def made(start, loading, speed):
        parts = {("input", None): loading, ("forward", None): 4.0 * speed, ("backward", None): 8.0 * speed}
        return RunTiming(np.full(30, sum(parts.values())), parts, start)

    before = [made(2 * at, 1.0 * speed, speed) for at, speed in enumerate((0.85, 1, 1.15))]
    after = [made(2 * at + 1, 8.0 * speed, speed) for at, speed in enumerate((1.05, 1.25, 1.45))]
    change = step_change(before, after)
    assert change.estimate == pytest.approx(7 / 13) and change.measured == pytest.approx(20 / 13 * 1.25 - 1, abs=0.01)
    assert 0.4 < change.low < change.estimate and change.high == pytest.approx(change.measured)


@pytest.mark.parametrize(
    ("freedom", "confidence", "published"),
    [(1, 0.95, 12.706), (2, 0.95, 4.303), (4, 0.95, 2.776), (4, 0.99, 4.604), (30, 0.95, 2.042), (1000, 0.95, 1.962)],
)
def test_students_t_is_that_of_the_tables(freedom, confidence, published):
    assert student_t(freedom, confidence) == pytest.approx(published, abs=0.002)


def test_correlated_steps_are_covered_where_a_plain_standard_error_fails():
    random = np.random.default_rng(2)
    pairs = [(wandering(random, 200), wandering(random, 200)) for _ in range(TRIALS)]
    ours = [abs(np.log(new.mean() / old.mean())) <= within_runs([old], [new]) for old, new in pairs]
    plain = [abs(new.mean() - old.mean()) <= 1.96 * np.sqrt((old.var() + new.var()) / 200) for old, new in pairs]
    assert 0.9 <= np.mean(ours) <= 0.99
    assert np.mean(plain) < 0.65


@pytest.mark.parametrize(
    ("runs", "drift", "alternated"),
    [(1, 0.07, False), (2, 0.2, False), (3, 0.2, False), (3, 0.1, True), (6, 0.2, True)],
)
def test_identical_programs_are_covered_and_pass_the_gate(runs, drift, alternated):
    changes = list(comparisons(runs, drift, alternated))
    assert share_of(changes, lambda change: change.verdict == "no_change") >= 0.92
    assert share_of(changes, lambda change: change.low > 0.05) <= 0.025


@pytest.mark.parametrize("drift", [0.02, 0.1])
def test_a_slowed_phase_is_caught_and_covered_through_drift(drift):
    changes = list(comparisons(drift=drift, added={"forward": 0.2}))
    assert share_of(changes, lambda change: change.low > 0.05) >= 0.9
    assert share_of(changes, lambda change: change.low <= 0.2 <= change.high) >= 0.92


def test_a_slowed_phase_is_caught_though_the_machine_got_faster():
    changes = comparisons(drift=0.06, speed=0.88, added={"input": 0.2})
    assert share_of(changes, lambda change: change.low > 0.05) >= 0.75


def test_a_part_that_stands_still_while_the_rest_gets_faster_is_no_slowdown():
    faster = {phase: -0.3 * SHARES[phase] for phase in ("input", "forward", "backward")}
    assert share_of(comparisons(drift=0.2, added=faster), lambda change: change.verdict == "slower") <= 0.05


def test_a_quickened_phase_is_faster():
    changes = list(comparisons(added={"backward": -0.25}))
    assert share_of(changes, lambda change: change.verdict == "faster") >= 0.9
    assert share_of(changes, lambda change: change.low <= -0.25 <= change.high) >= 0.9


def test_a_uniform_slowdown_is_caught_on_a_quiet_machine_and_sooner_if_the_sides_take_turns():
    def caught(speed, alternated):
        return share_of(comparisons(drift=0.02, alternated=alternated, speed=speed), lambda change: change.low > 0.05)

    assert caught(1.3, False) >= 0.9
    assert caught(1.2, True) > caught(1.2, False) + 0.1


def test_a_machine_that_slows_between_the_sides_raises_no_alarm():
    assert share_of(comparisons(drift=0.02, speed=1.1), lambda change: change.low > 0.05) <= 0.025


def test_a_part_that_got_faster_does_not_hide_a_uniform_slowdown():
    changes = comparisons(drift=0.02, speed=1.6, added={"input": -0.09})
    assert share_of(changes, lambda change: change.low > 0.05) >= 0.95


def test_time_that_moves_between_phases_is_no_change():
    moved = {"forward": 0.2, "backward": -0.13, "input": -0.03, "optimizer": -0.04}
    assert share_of(comparisons(drift=0.02, added=moved), lambda change: change.verdict == "no_change") >= 0.92


def test_a_cost_in_every_tenth_step_is_caught():
    changes = list(comparisons(drift=0.05, added={"optimizer": 0.2}, every=10))
    assert share_of(changes, lambda change: change.low > 0.05) >= 0.9
    assert np.median([change.estimate for change in changes]) == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("added", [None, {"forward": 0.3}])
def test_a_single_run_gives_a_wider_interval(added):
    one, three = (
        np.median([change.high - change.low for change in comparisons(runs, 0.03, added=added)]) for runs in (1, 3)
    )
    assert one > 1.2 * three


@pytest.mark.parametrize("speed", [1, 0.7])
def test_both_ratios_cover_the_truth_when_the_sides_take_turns(speed):
    random = np.random.default_rng(3)
    paired, unpaired = [], []
    for _ in range(TRIALS):
        machine = random.lognormal(0, 0.05, 10)
        before, after = ([factor * each * wandering(random, 80) for each in machine] for factor in (1, speed))
        paired.append(paired_ratio([steps.mean() for steps in before], [steps.mean() for steps in after]))
        estimate, _, margin = unpaired_ratio(before, after, alternated=True)
        unpaired.append(Ratio(*np.exp([estimate, estimate - margin, estimate + margin])))
    for ratios in (paired, unpaired):
        assert share_of(ratios, lambda ratio: ratio.low <= speed <= ratio.high) >= 0.93
        assert share_of(ratios, lambda ratio: ratio.verdict == ("no_change" if speed == 1 else "faster")) >= 0.93


def test_too_few_timings_give_no_verdict():
    assert paired_ratio([2] * 5, [1] * 5) == (0.5, None, None) and paired_ratio([2] * 5, [1] * 5).verdict == "unknown"
    assert paired_ratio([2] * 6, [3] * 6).verdict == "slower"
    assert paired_ratio([0], [1]) is None and unpaired_ratio([np.ones(1)], [np.ones(9)], alternated=False) is None


def test_sides_take_turns_only_if_their_runs_mix():
    assert is_alternated([1, 3, 5], [2, 4, 6]) and is_alternated([1, 4], [2, 3])
    assert not is_alternated([1, 2, 3], [4, 5, 6]) and not is_alternated([1], [2])
    assert not is_alternated([1, 2, 3], [1, 2, 3])  # clocks that began with each capture
