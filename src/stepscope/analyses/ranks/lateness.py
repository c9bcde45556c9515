"""Decides which ranks are late, from matrices with a row per rank and a column per step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stepscope.store.arrays import Array

_LATE = 0.1  # of the step
_MOST_STEPS = 0.8
_STEPS_FOR_A_MEAN = 8
_FEWEST_SPIKES, _ODDS_AGAINST_CHANCE = 3, 30


@dataclass
class Lateness:
    """`excess` is how much longer than its typical peer each rank works in each step."""

    basis: str
    ranks: Array
    steps: Array
    excess: Array
    step_ns: float

    def __post_init__(self) -> None:
        """A rank is late if it is so in nearly every step, or by a mean that chance would not give to any rank."""
        least, count = _LATE * self.step_ns, len(self.steps)
        self.mean = self.excess.mean(axis=1)
        is_sure = (self.excess >= least / 2).mean(axis=1) >= _MOST_STEPS
        if count >= _STEPS_FOR_A_MEAN:
            error = self.excess.std(axis=1, ddof=1) / math.sqrt(count)
            is_sure |= self.mean >= (2 + math.sqrt(2 * math.log(len(self.ranks)))) * error
        if count:
            is_sure[np.unravel_index(self.excess.argmax(), self.excess.shape)[0]] |= self._has_the_spikes(least)
        self.is_late = is_sure & (self.mean >= least) & (self.mean > 0)
        if self.is_late.all():
            self.is_late[:] = False

    def _has_the_spikes(self, least: float) -> bool:
        """Whether the largest delays, as of a checkpoint, are all one rank's: at equal gaps, or too many for chance."""
        size, latest = self.excess.max(axis=0), self.excess.argmax(axis=0)
        order = np.argsort(-size, kind="stable")
        spikes = order[np.logical_and.accumulate(latest[order] == latest[order[0]]) & (size[order] >= size.max() / 4)]
        if len(spikes) < _FEWEST_SPIKES or size[spikes].sum() < least * len(self.steps):
            return False
        gaps = np.diff(np.sort(self.steps[spikes]))
        is_regular = gaps.min() == gaps.max() > 1
        return bool(is_regular or (len(spikes) - 1) * math.log(len(self.ranks)) >= math.log(_ODDS_AGAINST_CHANCE))

    @property
    def late(self) -> list[int]:
        """The latest first."""
        return [int(self.ranks[row]) for row in np.argsort(-self.mean, kind="stable") if self.is_late[row]]

    @property
    def uneven(self) -> dict[str, int] | None:
        """A large difference that makes no straggler, because it may be chance or most ranks are slow."""
        if (difference := float(np.ptp(self.mean))) < 2 * _LATE * self.step_ns or not difference:
            return None
        slowest, fastest = self.ranks[[self.mean.argmax(), self.mean.argmin()]].tolist()
        return {"slowest": slowest, "fastest": fastest, "difference_ns": round(difference)}

    @property
    def peer(self) -> int:
        return int(self.ranks[np.abs(np.where(self.is_late, np.inf, self.mean)).argmin()])

    @property
    def saving_ns(self) -> float:
        """If the late ranks kept up. Then the slowest of the rest would set the pace."""
        if not self.is_late.any():
            return 0
        latest, next_latest = self.excess[self.is_late].max(axis=0), self.excess[~self.is_late].max(axis=0)
        return float(min((latest - next_latest.clip(min=0)).clip(min=0).mean(), latest.mean()))


def over_peers(values: Array) -> Array:
    """Each value less the median of the others in its column."""
    count, order = len(values), np.argsort(values, axis=0, kind="stable")
    ordered, position = np.take_along_axis(values, order, axis=0), np.argsort(order, axis=0)
    middle = [np.where(position <= at, ordered[at + 1], ordered[at]) for at in ((count - 2) // 2, (count - 1) // 2)]
    excess: Array = values - (middle[0] + middle[1]) / 2
    return excess


def among_partners(excess_of: Callable[[Array], Array], ranks: Array, islands: dict[int, int]) -> Array:
    """`excess_of` is given rows. Ranks that never wait for the rest are also compared among themselves."""
    excess = excess_of(np.arange(len(ranks)))
    island = np.array([islands.get(rank, -1) for rank in ranks.tolist()])
    for number in np.unique(island[island >= 0]):
        if 1 < len(rows := np.flatnonzero(island == number)) < len(ranks):
            own = excess_of(rows)
            is_larger = own.mean(axis=1) > excess[rows].mean(axis=1).clip(min=0)
            excess[rows[is_larger]] = own[is_larger]
    return excess


def agreed(first: Array, second: Array) -> Array:
    """As much of an excess as two measures both show."""
    shared: Array = first.clip(np.minimum(second, 0), np.maximum(second, 0))
    return shared


def matrices(rank: Array, step: Array, *values: Array) -> tuple[Array, ...] | None:
    """The ranks, the steps that they all have, and a matrix of sums for each of `values`."""
    ranks, row = np.unique(rank, return_inverse=True)
    steps, column = np.unique(step, return_inverse=True)
    if len(ranks) < 2:
        return None
    is_there = np.zeros((len(ranks), len(steps)), bool)
    is_there[row, column] = True
    # A rank that died early would leave the others few steps to be compared in.
    rows = is_there.sum(axis=1) >= np.median(is_there.sum(axis=1)) / 2
    columns = is_there[rows].all(axis=0)
    if np.count_nonzero(rows) < 2 or not columns.any():
        return None
    sums = (np.bincount(row * len(steps) + column, each, is_there.size).reshape(is_there.shape) for each in values)
    return ranks[rows], steps[columns], *(each[rows][:, columns] for each in sums)
