"""Works out a speed-up and its interval from rounds in which two versions ran the same steps."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from stepscope.analyses.timings import student_t
from stepscope.store.arrays import Array

_USUAL_LAP_ERROR = 0.05  # It is assumed where a single lap shows none.
_WEIGHT_OF_THE_PRIOR = 5  # in degrees of freedom
_DRIFT_IN_TURNS, _DRIFT_OF_WHOLE_RUNS = 0.015, 0.05  # These are assumed until the program's own runs say more.
_LEAST_DRIFT = 0.01
_FEWEST_LAPS_FOR_A_PATTERN = 6


class Drift(NamedTuple):
    """The standard deviation of the log ratio of two runs of one version, apart from their laps' scatter.

    Processes differ by where their memory lies, however well they are paired. Whole runs also meet another machine.
    """

    size: float
    freedom: float  # The degrees of freedom that it rests on.


class Round(NamedTuple):
    """The time of each lap on both sides."""

    baseline: Sequence[float]
    changed: Sequence[float]
    took_turns: bool


class Speedup(NamedTuple):
    estimate: float
    low: float
    high: float


def speedup(rounds: Sequence[Round], drift: Drift, pattern: Sequence[float] = ()) -> Speedup:
    """Compare total times, since a median would miss the costs that only some steps have.

    The laps' scatter and the drift say how much rounds should differ, and their real scatter then corrects that.
    `pattern` has the laps of another run of the baseline, which show what is uneven in the program itself.
    """
    whole = _longest(rounds)
    logs, count = _log_ratios(whole), len(whole)
    of_laps, laps = _lap_variance(whole, pattern), len(whole[0].changed)
    prior = of_laps + drift.size**2
    variance = (_WEIGHT_OF_THE_PRIOR * prior + count * float(logs.var())) / (_WEIGHT_OF_THE_PRIOR + count - 1)
    # This is Welch's formula for the degrees of freedom of a sum of two variances.
    freedom = prior**2 / (of_laps**2 / max(laps - 1, 1) + drift.size**4 / drift.freedom)
    margin, mean = student_t(round(freedom, 1)) * math.sqrt(variance / count), float(logs.mean())
    return Speedup(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def drift_of(control: Sequence[Round], repeated: Iterable[Sequence[Round]], took_turns: bool) -> Drift:
    """Learn this program's drift from the control, whose true ratio is 1, and from every version's repeated rounds."""
    squares, freedom = 0.0, 0
    for rounds in filter(None, repeated):
        alike = [each for each in _longest(rounds) if each.took_turns is took_turns]
        if gained := len(alike) if rounds is control else max(len(alike) - 1, 0):
            logs = _log_ratios(alike)
            squares += float(((logs - (0 if rounds is control else logs.mean())) ** 2).sum())
            squares -= gained * _lap_variance(alike)
            freedom += gained
    # The assumption guards against a few runs that agree by luck, and never narrows what the runs have shown.
    assumed = _DRIFT_IN_TURNS if took_turns else _DRIFT_OF_WHOLE_RUNS
    variance = max((squares + assumed**2) / (freedom + 1), squares / max(freedom, 1), _LEAST_DRIFT**2)
    return Drift(math.sqrt(variance), freedom + 2)


def _longest(rounds: Sequence[Round]) -> list[Round]:
    """Leave out a round that was ended early, since it covers other steps."""
    laps = max(len(each.changed) for each in rounds)
    return [each for each in rounds if len(each.changed) == laps]


def _log_ratios(rounds: Sequence[Round]) -> Array:
    return np.log([sum(each.baseline) / sum(each.changed) for each in rounds])


def _lap_variance(rounds: Sequence[Round], pattern: Sequence[float] = ()) -> float:
    """Return the variance of one round's log ratio that the scatter of its laps accounts for."""
    old, new = np.array([each.baseline for each in rounds], float), np.array([each.changed for each in rounds], float)
    count, laps = old.shape
    residuals = old / old.mean(1, keepdims=True) - new / new.mean(1, keepdims=True)
    if count > 1:  # What recurs in the same lap of every round is the program's own pattern, and no noise.
        residuals = (residuals - residuals.mean(0)) * math.sqrt(count / (count - 1))
    elif (
        _FEWEST_LAPS_FOR_A_PATTERN <= laps <= len(pattern)
        and (shape := np.array(pattern[:laps]) / np.mean(pattern[:laps]) - 1).any()
    ):
        residuals = (residuals - shape * (residuals @ shape) / (shape @ shape)) * math.sqrt((laps - 1) / (laps - 2))
    return float((residuals**2).sum(1).mean()) / (laps * (laps - 1)) if laps > 1 else _USUAL_LAP_ERROR**2
