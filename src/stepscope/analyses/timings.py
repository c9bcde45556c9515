"""Compares two sets of timings: their ratio, its interval, and whether they differ by more than noise.

`paired_ratio` is for sides that took turns, so that each timing has a partner under the same conditions.
`unpaired_ratio` is for whole runs, of any number and in any order.
"""

import math
from collections.abc import Sequence
from functools import cache
from statistics import median
from typing import Literal, NamedTuple

import numpy as np

from stepscope.store.arrays import Array

CONFIDENCE = 0.95
_STRETCHES = 6
# No capture can show what a shared machine does between two runs, or between two batches of runs, so these amounts
# are assumed. Like all margins here they are in natural logarithms, since drift multiplies times.
_DRIFT_OF_A_RUN = 0.3
_DRIFT_OF_A_SIDE = 0.1
_LEFT_BY_ALTERNATING = 0.25

Verdict = Literal["slower", "faster", "no_change", "unknown"]


class Ratio(NamedTuple):
    """The time after over the time before, so that less is faster. Too few timings leave it without an interval."""

    estimate: float
    low: float | None = None
    high: float | None = None

    @property
    def verdict(self) -> Verdict:
        if self.low is None or self.high is None:
            return "unknown"
        return "slower" if self.low > 1 else "faster" if self.high < 1 else "no_change"


class LogRatio(NamedTuple):
    """The logarithm of a ratio, with two half-widths of its interval."""

    estimate: float
    noise: float  # from the scatter that was seen
    margin: float  # with the allowance for drift added


def paired_ratio(before: Sequence[float], after: Sequence[float]) -> Ratio | None:
    """Take the median of the pairs' own ratios, in which drift cancels. A pair that took no time before is left out."""
    ratios = [new / old for old, new in zip(before, after, strict=True) if old]
    return Ratio(median(ratios), *median_interval(ratios) or ()) if ratios else None


def unpaired_ratio(before: Sequence[Array], after: Sequence[Array], alternated: bool) -> LogRatio | None:
    """Compare the means of runs, each of which is an array of its step times in order.

    Return None if a side has fewer than two steps, since nothing then shows how much they vary.
    """
    if any(sum(map(len, side)) < 2 for side in (before, after)):
        return None
    old, new = (np.array([steps.mean() for steps in side]) for side in (before, after))
    # Scatter between runs includes that within them, but a few runs can agree by luck.
    noise = max(within_runs(before, after), float(between_runs(np.log(old), np.log(new))))
    margin = math.hypot(noise, unseen_drift(len(old), len(new), alternated))
    return LogRatio(math.log(new.mean() / old.mean()), noise, margin)


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Bound the true median by order statistics, whatever the distribution. That takes at least six values."""
    count, ordered = len(values), sorted(values)
    dropped, ways = -1, 0
    while (ways := ways + math.comb(count, dropped + 1)) / 2**count <= (1 - CONFIDENCE) / 2:
        dropped += 1
    return (ordered[dropped], ordered[-1 - dropped]) if dropped >= 0 else None


def within_runs(before: Sequence[Array], after: Sequence[Array]) -> float:
    """Return the margin that the scatter of each run's own steps gives.

    Neighbouring steps are alike, so only the means of long stretches count as independent.
    """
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
    """Return a margin for each column of logarithms, which have a row per run. One run a side shows no scatter."""
    freedom = len(before) + len(after) - 2
    squares = len(before) * before.var(axis=0) + len(after) * after.var(axis=0)
    variance = squares / max(freedom, 1) * (1 / len(before) + 1 / len(after))
    # At one degree of freedom t is 12.7, and a third run would leave less known than two.
    margin: Array = student_t(max(freedom, 2), confidence) * np.sqrt(variance)
    return margin


def unseen_drift(before: int, after: int, alternated: bool = False) -> float:
    """Return the allowance for drift that falls on all of a side's runs alike, given how many each side has."""
    drift = max(_DRIFT_OF_A_RUN * (1 / before + 1 / after) / 2, _DRIFT_OF_A_SIDE)
    return drift * _LEFT_BY_ALTERNATING if alternated else drift


def is_alternated(before: Sequence[int], after: Sequence[int]) -> bool:
    """Tell from the runs' start times whether the sides took turns, so that most drift fell on both."""
    order = [side for _, side in sorted([(start, 0) for start in before] + [(start, 1) for start in after])]
    turns = np.count_nonzero(np.diff(order))
    return len({*before, *after}) == len(order) and bool(turns >= max(2, len(order) / 2))


@cache
def student_t(freedom: float, confidence: float = CONFIDENCE) -> float:
    """Return the two-sided critical value of Student's t."""
    # With t = sqrt(freedom) tan(a), the density of a is proportional to cos(a) ** (freedom - 1).
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)))
    return math.sqrt(freedom) * math.tan(np.interp(confidence * mass[-1], mass, edges))
