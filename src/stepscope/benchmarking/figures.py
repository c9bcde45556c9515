"""Medians, intervals and ratios.

Neighbouring samples share the machine's mood, and an interval that took them for independent would be far too
narrow. So the unit of evidence is a round's median.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

Rounds = Sequence[Sequence[float]]

_FEWEST_FOR_P95 = 20


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Holds the true median at least 95% of the time, whatever the distribution. That takes six values."""
    count, ordered = len(values), sorted(values)
    dropped, ways = -1, 0
    while (ways := ways + math.comb(count, dropped + 1)) / 2**count <= 0.025:
        dropped += 1
    return (ordered[dropped], ordered[-1 - dropped]) if dropped >= 0 else None


def time_figures(rounds: Rounds, items: float | None) -> dict[str, Any]:
    medians = [median(samples) for samples in rounds]
    ordered = sorted(sample for samples in rounds for sample in samples)
    middle, interval = median(medians), median_interval(medians)
    return {
        "median_ns": round(middle),
        "low_ns": interval and round(interval[0]),
        "high_ns": interval and round(interval[1]),
        "mean_ns": round(fmean(ordered)),
        "p95_ns": round(ordered[math.ceil(len(ordered) * 95 / 100) - 1]) if len(ordered) >= _FEWEST_FOR_P95 else None,
        "items_per_second": items * 1e9 / middle if items and middle else None,
        "samples": len(ordered),
    }


def ratio_figures(rounds: Rounds, baseline: Rounds | None) -> dict[str, Any]:
    """Each round is compared with the baseline's same round, which cancels drift."""
    pairs = zip(map(median, rounds), map(median, baseline or ()), strict=False)
    ratios = [own / other for own, other in pairs if other]
    interval = median_interval(ratios)
    return {
        "ratio": median(ratios) if ratios else None,
        "ratio_low": interval and interval[0],
        "ratio_high": interval and interval[1],
        "within_noise": interval and interval[0] <= 1 <= interval[1],
    }
