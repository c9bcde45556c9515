"""By how much did the mean step change, and is that more than noise? docs/diff.md explains the method."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stepscope.analyses.diff import noise
from stepscope.analyses.diff.contrast import Contrast, contrast
from stepscope.store.arrays import Array

Part = tuple[str, tuple[str, str] | None]  # a phase, and a module in it or the remainder

_ENOUGH_FOR_A_YARDSTICK = 0.2
_DRIFT_LEFT_BY_A_YARDSTICK = 0.25


class Timing(NamedTuple):
    """One run: its steps' times in order, and the mean step in parts."""

    steps: Array
    parts: dict[Part, float]
    start_ns: int


class Change(NamedTuple):
    """Shares of the step before: 0.2 is 20% slower."""

    measured: float
    estimate: float
    low: float
    high: float
    rest: float | None  # how the unchanged parts moved, if they narrowed the interval
    alternated: bool

    @property
    def verdict(self) -> str:
        return "slower" if self.low > 0 else "faster" if self.high < 0 else "no_change"


def step_change(before: Sequence[Timing], after: Sequence[Timing]) -> Change | None:
    """None if a side has fewer than two steps, since nothing then shows how much they vary."""
    if any(sum(len(run.steps) for run in side) < 2 for side in (before, after)):
        return None
    old, new = (np.array([run.steps.mean() for run in side]) for side in (before, after))
    measured = math.log(new.mean() / old.mean())
    within = noise.within_runs([run.steps for run in before], [run.steps for run in after])
    # Scatter between runs includes that within them, but a few runs can agree by luck.
    seen = max(within, float(noise.between_runs(np.log(old), np.log(new))))
    alternated = noise.is_alternated([run.start_ns for run in before], [run.start_ns for run in after])
    margin = math.hypot(seen, noise.unseen_drift(len(old), len(new), alternated))
    estimate, low, high, rest = measured, measured - margin, measured + margin, None

    parts = contrast([run.parts for run in before], [run.parts for run in after])
    own, own_margin = _against_the_rest(parts)
    if abs(own) > own_margin and _really_moved(parts, own, margin):
        least, most = own - own_margin, own + own_margin
        if min(len(old), len(new)) > 1 and abs(measured - own) <= margin:
            estimate = own
        else:  # the rest may really have changed: it moved further than drift does, or one run cannot tell
            least, most = min(least, measured - seen), max(most, measured + seen)
        if least > low or most < high:
            low, high, rest = max(low, least), min(high, most), math.expm1(measured - own)
    return Change(math.expm1(measured), math.expm1(estimate), math.expm1(low), math.expm1(high), rest, alternated)


def _really_moved(parts: Contrast[Part], direction: float, margin: float) -> bool:
    """Further than drift does. A part that stands still also stands out, when all the others change."""
    old, new = (side.mean(axis=0)[parts.stands_out].sum() for side in (parts.before, parts.after))
    return bool(new > old * math.exp(margin) if direction > 0 else old > new * math.exp(margin))


def _against_the_rest(parts: Contrast[Part]) -> tuple[float, float]:
    """The step's change and its margin, with the parts that moved alike as each run's yardstick of machine speed."""
    changed = {phase for (phase, _), stands_out in zip(parts.keys, parts.stands_out, strict=True) if stands_out}
    # Whole phases come first: they are timed exactly, and modules' shares only in the window.
    whole_phases = np.array([phase not in changed for phase, _ in parts.keys], bool)
    for rest in (whole_phases, ~parts.stands_out) if changed else ():
        old, new = (side[:, rest].sum(axis=1) / side.sum(axis=1) for side in (parts.before, parts.after))
        if max(old.mean(), new.mean()) >= _ENOUGH_FOR_A_YARDSTICK and old.all() and new.all():
            scatter = float(noise.between_runs(np.log(old), np.log(new)))
            left = _DRIFT_LEFT_BY_A_YARDSTICK * noise.unseen_drift(len(old), len(new))
            return float(np.log(old).mean() - np.log(new).mean()), math.hypot(scatter, left)
    return 0.0, math.inf
