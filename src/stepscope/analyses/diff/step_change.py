"""By how much did the mean step change, and is that more than noise? docs/reference/comparing.md explains the method.

Drift slows every part of a step alike, and a regression does not. So where some parts moved against the rest, the rest
serves as a yardstick of the machine's speed, which narrows the interval.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from stepscope.analyses.timings import Ratio, Verdict, between_runs, is_alternated, unpaired_ratio, unseen_drift
from stepscope.store.arrays import Array

# This is stricter than the verdict's confidence, because many parts are tried.
_PART_CONFIDENCE = 0.99
_NOTABLE_SHARE = 0.02
_NEARLY_HALF = 0.4
# Drift is not quite uniform: it spares a sleep, and slows memory-bound work more than arithmetic.
_DRIFT_AMONG_PARTS = 0.1
# This is added to every part before logarithms are taken, so that one which is absent or tiny has a finite ratio.
_PADDING_SHARE = 0.002
_ENOUGH_FOR_A_YARDSTICK = 0.2
_DRIFT_LEFT_BY_A_YARDSTICK = 0.25

Key = TypeVar("Key", bound=Hashable)
# A part of a step is a phase with a model and a module's path, or with None for the remainder of that phase.
StepPart = tuple[str, tuple[str, str] | None]


class RunTiming(NamedTuple):
    """One run's step times in order, and its mean step in parts."""

    steps: Array
    parts: dict[StepPart, float]
    start_ns: int


class StepChange(NamedTuple):
    """Each figure is a share of the step before, so that 0.2 is 20% slower."""

    measured: float
    estimate: float
    low: float
    high: float
    rest: float | None  # how the unchanged parts moved, if they narrowed the interval
    alternated: bool

    @property
    def verdict(self) -> Verdict:
        return Ratio(1 + self.estimate, 1 + self.low, 1 + self.high).verdict


class Contrast(NamedTuple, Generic[Key]):
    """How each part moved against the rest. Arrays have a column per key, and `before` and `after` a row per run."""

    keys: list[Key]
    before: Array
    after: Array
    excess: Array  # the change, less what the common factor explains
    stands_out: Array


def step_change(before: Sequence[RunTiming], after: Sequence[RunTiming]) -> StepChange | None:
    """Return None if a side has too few steps for an interval."""
    alternated = is_alternated([run.start_ns for run in before], [run.start_ns for run in after])
    whole = unpaired_ratio([run.steps for run in before], [run.steps for run in after], alternated)
    if whole is None:
        return None
    measured, noise, margin = whole
    estimate, low, high, rest = measured, measured - margin, measured + margin, None

    parts = contrast([run.parts for run in before], [run.parts for run in after])
    own, own_margin = _against_the_rest(parts)
    if abs(own) > own_margin and _really_moved(parts, own, margin):
        least, most = own - own_margin, own + own_margin
        if min(len(before), len(after)) > 1 and abs(measured - own) <= margin:
            estimate = own
            # One cause can slow the rest too, as through caches, so the far end reaches what was measured.
            least, most = (least, max(most, measured)) if own > 0 else (min(least, measured), most)
        else:
            # The rest may really have changed: it moved further than drift does, or one run cannot tell.
            least, most = min(least, measured - noise), max(most, measured + noise)
        if least > low or most < high:
            low, high, rest = max(low, least), min(high, most), math.expm1(measured - own)
    return StepChange(math.expm1(measured), math.expm1(estimate), math.expm1(low), math.expm1(high), rest, alternated)


def contrast(before: Sequence[Mapping[Key, float]], after: Sequence[Mapping[Key, float]]) -> Contrast[Key]:
    """Find the parts that moved against the rest, given each run's time in each part."""
    keys = list(dict.fromkeys(key for run in (*before, *after) for key in run))
    times = np.array([[run.get(key, 0) for key in keys] for run in (*before, *after)], float)
    old, new = times[: len(before)], times[len(before) :]
    # Square roots let several small parts outvote one that is most of the step.
    weights = np.sqrt(np.minimum(old.mean(axis=0), new.mean(axis=0)))
    if not weights.any():
        change = new.mean(axis=0) - old.mean(axis=0)
        return Contrast(keys, old, new, change, change != 0)
    logs = np.log(times + _PADDING_SHARE * times.sum(axis=1, keepdims=True).clip(min=1))
    ratios = logs[len(before) :].mean(axis=0) - logs[: len(before)].mean(axis=0)
    # The common factor is the median, unless the parts fall into two halves: then it is the half that moved less.
    common = np.clip(
        0, _weighted_quantile(ratios, weights, _NEARLY_HALF), _weighted_quantile(ratios, weights, 1 - _NEARLY_HALF)
    )
    moved = np.abs(ratios - common)
    speeds = np.average(logs, axis=1, weights=weights * (moved <= _weighted_quantile(moved, weights, _NEARLY_HALF)))
    level_old, level_new = np.split(logs - speeds[:, None], [len(before)])
    scatter = between_runs(level_old, level_new, _PART_CONFIDENCE)
    margin = np.hypot(scatter, unseen_drift(len(old), len(new)) + _DRIFT_AMONG_PARTS)
    expected = np.exp(common) * old.mean(axis=0)
    excess = new.mean(axis=0) - expected
    return Contrast(keys, old, new, excess, (moved > margin) & (np.abs(excess) >= _NOTABLE_SHARE * expected.sum()))


def _weighted_quantile(values: Array, weights: Array, share: float) -> float:
    order = np.argsort(values, kind="stable")
    reached = np.cumsum(weights[order])
    return float(values[order][np.searchsorted(reached, share * reached[-1])])


def _really_moved(parts: Contrast[StepPart], direction: float, margin: float) -> bool:
    """Tell whether the parts that stand out moved further than drift does.

    A part that stands still also stands out, when all the others change.
    """
    old, new = (side.mean(axis=0)[parts.stands_out].sum() for side in (parts.before, parts.after))
    return bool(new > old * math.exp(margin) if direction > 0 else old > new * math.exp(margin))


def _against_the_rest(parts: Contrast[StepPart]) -> tuple[float, float]:
    """Return the step's change and its margin, in units of the parts that moved alike."""
    changed = {phase for (phase, _), stands_out in zip(parts.keys, parts.stands_out, strict=True) if stands_out}
    # Whole phases come first: they are timed exactly, and modules' shares only in the window.
    whole_phases = np.array([phase not in changed for phase, _ in parts.keys], bool)
    for rest in (whole_phases, ~parts.stands_out) if changed else ():
        old, new = (side[:, rest].sum(axis=1) / side.sum(axis=1) for side in (parts.before, parts.after))
        if max(old.mean(), new.mean()) >= _ENOUGH_FOR_A_YARDSTICK and old.all() and new.all():
            scatter = float(between_runs(np.log(old), np.log(new)))
            left = _DRIFT_LEFT_BY_A_YARDSTICK * unseen_drift(len(old), len(new))
            return float(np.log(old).mean() - np.log(new).mean()), math.hypot(scatter, left)
    return 0.0, math.inf
