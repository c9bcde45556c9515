"""Works out a speed-up and its interval from rounds in which two versions ran the same steps."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from stepscope.analyses.timings import student_t
from stepscope.store.arrays import Array

_USUAL_LAP_ERROR = 0.05  # It is assumed where a single lap shows none.
_WEIGHT_OF_THE_PRIOR = 6  # in degrees of freedom
_WEIGHT_OF_THE_ASSUMED_DRIFT = 1.5


class Drift(NamedTuple):
    """The standard deviation of the log ratio of two runs of one version, apart from their laps' scatter.

    Processes differ by where their memory lies, however well they are paired. Whole runs also meet another machine.
    """

    in_turns: float = 0.015
    in_whole_runs: float = 0.05


class Round(NamedTuple):
    """The time of each lap on both sides."""

    baseline: Sequence[float]
    changed: Sequence[float]
    took_turns: bool


class Speedup(NamedTuple):
    estimate: float
    low: float
    high: float


def speedup(rounds: Sequence[Round], drift: Drift) -> Speedup:
    """Compare total times, since a median would miss the costs that only some steps have.

    The laps' scatter and the drift say how much rounds should differ, and their real scatter then corrects that.
    """
    whole = _longest(rounds)
    logs, count = _log_ratios(whole), len(whole)
    expected = drift.in_turns if all(each.took_turns for each in whole) else drift.in_whole_runs
    freedom = _WEIGHT_OF_THE_PRIOR + count - 1
    variance = (_WEIGHT_OF_THE_PRIOR * (_lap_variance(whole) + expected**2) + count * float(logs.var())) / freedom
    margin, mean = student_t(freedom) * math.sqrt(variance / count), float(logs.mean())
    return Speedup(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def drift_of(control: Sequence[Round], repeated: Iterable[Sequence[Round]]) -> Drift:
    """Learn this program's drift from the control, whose true ratio is 1, and from every version's repeated rounds."""
    squares = [_WEIGHT_OF_THE_ASSUMED_DRIFT * each**2 for each in Drift()]
    freedom = [_WEIGHT_OF_THE_ASSUMED_DRIFT] * 2
    for rounds in filter(None, repeated):
        for kind, took_turns in enumerate((True, False)):
            alike = [each for each in _longest(rounds) if each.took_turns is took_turns]
            if gained := len(alike) if rounds is control else max(len(alike) - 1, 0):
                logs = _log_ratios(alike)
                scatter = float(((logs - (0 if rounds is control else logs.mean())) ** 2).sum())
                squares[kind] += scatter - gained * _lap_variance(alike)
                freedom[kind] += gained
    learned = (math.sqrt(max(total, 0) / count) for total, count in zip(squares, freedom, strict=True))
    return Drift(*(max(each, assumed * 0.6) for each, assumed in zip(learned, Drift(), strict=True)))


def _longest(rounds: Sequence[Round]) -> list[Round]:
    """Leave out a round that was ended early, since it covers other steps."""
    laps = max(len(each.changed) for each in rounds)
    return [each for each in rounds if len(each.changed) == laps]


def _log_ratios(rounds: Sequence[Round]) -> Array:
    return np.log([sum(each.baseline) / sum(each.changed) for each in rounds])


def _lap_variance(rounds: Sequence[Round]) -> float:
    """Return the variance of one round's log ratio that the scatter of its laps accounts for."""
    old, new = np.array([each.baseline for each in rounds], float), np.array([each.changed for each in rounds], float)
    count, laps = old.shape
    residuals = old / old.mean(1, keepdims=True) - new / new.mean(1, keepdims=True)
    if count > 1:  # What recurs in the same lap of every round is the program's own pattern, and no noise.
        residuals = (residuals - residuals.mean(0)) * math.sqrt(count / (count - 1))
    return float((residuals**2).sum(1).mean()) / (laps * (laps - 1)) if laps > 1 else _USUAL_LAP_ERROR**2
