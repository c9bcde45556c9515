"""Works out a speed-up and its interval from rounds in which two versions ran the same steps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stepscope.analyses.timings import student_t

# Two processes of one program differ by about this much, as with where their pages lie, however well they are paired.
PROCESS_DRIFT = 0.015
_USUAL_RUN_DRIFT = 0.04  # It is assumed of whole runs until the baseline's own runs show theirs.
_WEIGHT_OF_THE_PRIOR = 6  # in degrees of freedom


class Round(NamedTuple):
    """The time of each lap on both sides."""

    baseline: Sequence[float]
    changed: Sequence[float]
    took_turns: bool


class Speedup(NamedTuple):
    estimate: float
    low: float
    high: float


def speedup(rounds: Sequence[Round], run_drift: float) -> Speedup:
    """Compare total times, since a median would miss the costs that only some steps have.

    The scatter between laps and the drift say how much rounds should differ, and their real scatter then corrects that.
    """
    laps = max(len(each.changed) for each in rounds)
    whole = [each for each in rounds if len(each.changed) == laps]
    old, new = (np.array([side[:laps] for side in sides], float) for sides in zip(*(each[:2] for each in whole), strict=True))
    logs, count = np.log(old.sum(1) / new.sum(1)), len(whole)
    residuals = old / old.mean(1, keepdims=True) - new / new.mean(1, keepdims=True)
    if count > 1:  # What recurs in the same lap of every round is the program's own pattern, and no noise.
        residuals = (residuals - residuals.mean(0)) * math.sqrt(count / (count - 1))
    within = float((residuals**2).sum(1).mean()) / (laps * (laps - 1)) if laps > 1 else _USUAL_RUN_DRIFT**2
    drift = PROCESS_DRIFT if all(each.took_turns for each in whole) else math.sqrt(2) * run_drift
    freedom = _WEIGHT_OF_THE_PRIOR + count - 1
    variance = (_WEIGHT_OF_THE_PRIOR * (within + drift**2) + count * float(logs.var())) / freedom
    margin, mean = student_t(freedom) * math.sqrt(variance / count), float(logs.mean())
    return Speedup(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def drift_between(totals: Sequence[float]) -> float:
    """Return the relative scatter of whole runs of one version, from their total times."""
    squares = len(totals) * float(np.log(totals).var()) if totals else 0
    return max(math.sqrt((2 * _USUAL_RUN_DRIFT**2 + squares) / (2 + max(len(totals) - 1, 0))), PROCESS_DRIFT)
