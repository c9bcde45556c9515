"""How far two sides can differ by chance. Margins are in natural logarithms, since drift multiplies times."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from stepscope.store.arrays import Array

CONFIDENCE = 0.95
_STRETCHES = 6
# Assumed, since no capture can show them: what a shared machine does between two runs, and between two batches of runs.
_DRIFT_OF_A_RUN = 0.3
_DRIFT_OF_A_SIDE = 0.1
_LEFT_BY_ALTERNATING = 0.25


@cache
def student_t(freedom: float, confidence: float = CONFIDENCE) -> float:
    """The two-sided critical value. With t = sqrt(freedom) tan(a), the density of a is cos(a) ** (freedom - 1)."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)))
    return math.sqrt(freedom) * math.tan(np.interp(confidence * mass[-1], mass, edges))


def within_runs(before: Sequence[Array], after: Sequence[Array]) -> float:
    """From each run's step times. Neighbouring steps are alike, so only the means of long stretches count."""
    variances, freedoms = [], []
    for side in (before, after):
        for steps in (steps for steps in side if len(steps) > 1):
            means = np.array([stretch.mean() for stretch in np.array_split(steps, min(_STRETCHES, len(steps)))])
            variances.append(float(np.var(means / steps.mean(), ddof=1)) / len(means) / len(side) ** 2)
            freedoms.append(len(means) - 1)
    if not (variance := sum(variances)):
        return 0.0
    welch = variance**2 / sum(each**2 / freedom for each, freedom in zip(variances, freedoms, strict=True))
    return student_t(round(welch, 1)) * math.sqrt(variance)


def between_runs(before: Array, after: Array, confidence: float = CONFIDENCE) -> Array:
    """From logarithms with a row per run, for each column. A single run a side shows no scatter."""
    freedom = len(before) + len(after) - 2
    squares = len(before) * before.var(axis=0) + len(after) * after.var(axis=0)
    variance = squares / max(freedom, 1) * (1 / len(before) + 1 / len(after))
    # At one degree of freedom t is 12.7, and a third run would leave less known than two.
    margin: Array = student_t(max(freedom, 2), confidence) * np.sqrt(variance)
    return margin


def unseen_drift(before: int, after: int, alternated: bool = False) -> float:
    """Drift that falls on all of one side's runs alike, which their scatter cannot show."""
    drift = max(_DRIFT_OF_A_RUN * (1 / before + 1 / after) / 2, _DRIFT_OF_A_SIDE)
    return drift * _LEFT_BY_ALTERNATING if alternated else drift


def is_alternated(before: Sequence[int], after: Sequence[int]) -> bool:
    """From the runs' start times: whether the sides took turns, so that most drift fell on both."""
    order = [side for _, side in sorted([(start, 0) for start in before] + [(start, 1) for start in after])]
    turns = np.count_nonzero(np.diff(order))
    return len({*before, *after}) == len(order) and bool(turns >= max(2, len(order) / 2))
