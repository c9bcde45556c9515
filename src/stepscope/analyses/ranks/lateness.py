"""Measures how late each rank is, and decides which are stragglers.

There are two measures: a rank's own work in every steady step, and its peers' waits in the recorded ones. Both give
matrices with a row per rank and a column per step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

import numpy as np

from stepscope.analyses.ranks.collectives import LATEST
from stepscope.store.arrays import Array
from stepscope.store.database import Database, literal
from stepscope.store.schema import PHASES

# A straggler is late by at least this share of the step, on average.
_LATE = 0.1
_MOST_STEPS = 0.8
_STEPS_FOR_A_MEAN = 8
_FEWEST_SPIKES, _ODDS_AGAINST_CHANCE = 3, 30
# Beyond this many steps over all ranks, only a sample of them is compared.
_MOST_CELLS = 1_000_000

Basis = Literal["steps", "collectives"]


class UnevenRanks(TypedDict):
    """A large difference that makes no straggler, because it may be chance or most ranks may be slow."""

    slowest: Annotated[int, "The rank that works longest"]
    fastest: Annotated[int, "The rank that works least"]
    difference_ns: Annotated[int, "The difference between them, in a mean step"]


@dataclass
class Lateness:
    """`excess` is how much longer than its typical peer each rank works in each step."""

    basis: Basis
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
        """The late ranks, the latest first."""
        return [int(self.ranks[row]) for row in np.argsort(-self.mean, kind="stable") if self.is_late[row]]

    @property
    def uneven(self) -> UnevenRanks | None:
        if (difference := float(np.ptp(self.mean))) < 2 * _LATE * self.step_ns or not difference:
            return None
        slowest, fastest = self.ranks[[self.mean.argmax(), self.mean.argmin()]].tolist()
        return {"slowest": slowest, "fastest": fastest, "difference_ns": round(difference)}

    @property
    def peer(self) -> int:
        """The most typical of the ranks that are not late."""
        return int(self.ranks[np.abs(np.where(self.is_late, np.inf, self.mean)).argmin()])

    @property
    def saving_ns(self) -> float:
        """What a step would save if the late ranks kept up, so that the slowest of the rest set the pace."""
        if not self.is_late.any():
            return 0
        latest, next_latest = self.excess[self.is_late].max(axis=0), self.excess[~self.is_late].max(axis=0)
        return float(min((latest - next_latest.clip(min=0)).clip(min=0).mean(), latest.mean()))


def own_work(database: Database, kind: str) -> str:
    """Return SQL for each steady step's time by phase, less what may have been spent waiting for other ranks."""
    if database.value("SELECT bool_and(device_name = 'CPU') FROM processes"):
        # Autograd's engine computes and waits under one frame, so of backward only the hooks are known to be work.
        parts = {phase: f"{phase}_ns - coalesce(sum(waiting_ns) FILTER (phase = '{phase}'), 0)" for phase in PHASES}
        parts["backward"] = "coalesce(sum(hook_ns), 0)"
    else:
        # A GPU waits where the collective is, which no stack shows.
        busy = database.value("SELECT list(DISTINCT phase) FROM collectives WHERE step IS NOT NULL") or PHASES[1:]
        parts = {phase: "0" if phase in (*busy, "backward") else f"{phase}_ns" for phase in PHASES}
    phases = ", ".join(f"({part})::BIGINT AS {phase}" for phase, part in parts.items())
    return f"""(
        SELECT rank, step, duration_ns, cpu_ns, {phases}
        FROM {LATEST.format(table="steps")} LEFT JOIN (SELECT * EXCLUDE (rank) FROM step_samples) USING (process, step)
        WHERE steady AND kind = {literal(kind)}
        GROUP BY rank, step, duration_ns, cpu_ns, {", ".join(f"{phase}_ns" for phase in PHASES)}
    )"""


def by_own_work(
    database: Database, kind: str, step_ns: float, islands: dict[int, int]
) -> tuple[Lateness | None, dict[int, float]]:
    """Measure lateness over all steady steps. On a CPU, also return how much more CPU time each rank uses."""
    cells = database.value("SELECT count(*) FROM steps WHERE steady")
    # Steps are chosen by hash, since every Nth step could fall in with the program's own rhythm.
    found = database.arrays(
        f"""
        SELECT rank, step, {" + ".join(PHASES)} AS own, duration_ns, coalesce(cpu_ns, 0) AS cpu_ns
        FROM {own_work(database, kind)} WHERE hash(step) % {cells // _MOST_CELLS + 1} = 0
        """
    )
    if not (grid := _matrices(*found.values())):
        return None, {}
    ranks, steps, own, duration, on_cpu = grid
    # A slow rank that nobody waits for is no straggler.
    excess = _among_partners(
        lambda rows: _agreed(_over_peers(own[rows]), -_over_peers((duration - own)[rows])), ranks, islands
    )
    is_telling = on_cpu.any() and database.value("SELECT bool_and(device_name = 'CPU') FROM processes")
    more_cpu = dict(zip(ranks.tolist(), _over_peers(on_cpu).mean(axis=1).tolist(), strict=True)) if is_telling else {}
    return Lateness("steps", ranks, steps, excess, step_ns), more_cpu


def by_waits(
    columns: dict[str, Array], step_ns: float, islands: dict[int, int], more_cpu: dict[int, float]
) -> Lateness | None:
    """Measure lateness from the collectives of recorded steps.

    Waiting that computation hides costs nothing, so the peers must both wait longer and stand idle longer.
    """
    if not (grid := _matrices(columns["rank"], columns["step"], columns["waited"], columns["blocking"])):
        return None
    ranks, steps, waited, blocked = grid
    excess = _among_partners(
        lambda rows: _agreed(-_over_peers(waited[rows]), -_over_peers(blocked[rows])), ranks, islands
    )
    if more_cpu:
        # The few steps of a window are noisy on a CPU, so the whole run must bear them out.
        excess = _agreed(excess, np.array([[more_cpu.get(rank, 0)] for rank in ranks.tolist()]))
    return Lateness("collectives", ranks, steps, excess, step_ns)


def _over_peers(values: Array) -> Array:
    """Return each value less the median of the others in its column."""
    count, order = len(values), np.argsort(values, axis=0, kind="stable")
    ordered, position = np.take_along_axis(values, order, axis=0), np.argsort(order, axis=0)
    middle = [np.where(position <= at, ordered[at + 1], ordered[at]) for at in ((count - 2) // 2, (count - 1) // 2)]
    excess: Array = values - (middle[0] + middle[1]) / 2
    return excess


def _among_partners(excess_of: Callable[[Array], Array], ranks: Array, islands: dict[int, int]) -> Array:
    """Apply `excess_of` to all rows, and again within each island of ranks that never waits for the rest."""
    excess = excess_of(np.arange(len(ranks)))
    island = np.array([islands.get(rank, -1) for rank in ranks.tolist()])
    for number in np.unique(island[island >= 0]):
        if 1 < len(rows := np.flatnonzero(island == number)) < len(ranks):
            own = excess_of(rows)
            is_larger = own.mean(axis=1) > excess[rows].mean(axis=1).clip(min=0)
            excess[rows[is_larger]] = own[is_larger]
    return excess


def _agreed(first: Array, second: Array) -> Array:
    """Return as much of an excess as two measures both show."""
    shared: Array = first.clip(np.minimum(second, 0), np.maximum(second, 0))
    return shared


def _matrices(rank: Array, step: Array, *values: Array) -> tuple[Array, ...] | None:
    """Return the ranks, the steps that they all have, and a matrix of sums for each of `values`."""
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
