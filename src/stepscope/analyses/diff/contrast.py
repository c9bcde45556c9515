"""Which parts moved against the rest? Drift slows every part alike, and a regression does not."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from stepscope.analyses.diff.noise import between_runs, unseen_drift
from stepscope.store.arrays import Array

Key = TypeVar("Key", bound=Hashable)

# Stricter than the verdict's, because many parts are tried.
_CONFIDENCE = 0.99
_NOTABLE_SHARE = 0.02
_NEARLY_HALF = 0.4
# Drift is not quite uniform: it spares a sleep, and slows memory-bound work more than arithmetic.
_DRIFT_AMONG_PARTS = 0.1
# Added to every part before logarithms are taken, so that one which is absent or tiny has a finite ratio.
_PADDING_SHARE = 0.002


class Contrast(NamedTuple, Generic[Key]):
    """Arrays have a column per key, and `before` and `after` a row per run."""

    keys: list[Key]
    before: Array
    after: Array
    excess: Array  # the change less what the common factor explains
    stands_out: Array


def contrast(before: Sequence[Mapping[Key, float]], after: Sequence[Mapping[Key, float]]) -> Contrast[Key]:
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
    # The median, unless the parts fall into two halves: then the half that moved less is the rest.
    common = np.clip(0, _quantile(ratios, weights, _NEARLY_HALF), _quantile(ratios, weights, 1 - _NEARLY_HALF))
    moved = np.abs(ratios - common)
    speeds = np.average(logs, axis=1, weights=weights * (moved <= _quantile(moved, weights, _NEARLY_HALF)))
    level_old, level_new = np.split(logs - speeds[:, None], [len(before)])
    scatter = between_runs(level_old, level_new, _CONFIDENCE)
    margin = np.hypot(scatter, unseen_drift(len(old), len(new)) + _DRIFT_AMONG_PARTS)
    expected = np.exp(common) * old.mean(axis=0)
    excess = new.mean(axis=0) - expected
    return Contrast(keys, old, new, excess, (moved > margin) & (np.abs(excess) >= _NOTABLE_SHARE * expected.sum()))


def _quantile(values: Array, weights: Array, share: float) -> float:
    order = np.argsort(values, kind="stable")
    reached = np.cumsum(weights[order])
    return float(values[order][np.searchsorted(reached, share * reached[-1])])
