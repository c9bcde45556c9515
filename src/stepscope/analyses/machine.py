"""What was the machine doing beside the steps, and did a slow stretch coincide with some trouble of it?"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepscope.analyses.common.step_totals import ALL_STEPS
from stepscope.contract.counters import COUNTERS
from stepscope.store.arrays import Array
from stepscope.store.database import Database, literal

_FEWEST_SECONDS, _FEWEST_STEPS = 3, 4  # on each side
_SLOWER = 1.1
_MOST_OF_THE_STEPS = 0.75
_LOWER_CLOCK = 0.97


class MachineReadings:
    """The counters of one process's host and GPU. Those that were never read are absent."""

    def __init__(self, database: Database, process: int) -> None:
        known = ", ".join(f"coalesce({each.name}, 'nan'::DOUBLE) AS {each.name}" for each in COUNTERS)
        query = f"SELECT start_ns, duration_ns, {known} FROM machine WHERE process = {process:d} ORDER BY start_ns"
        columns = database.arrays(query)
        self._start, self._length = columns.pop("start_ns"), columns.pop("duration_ns")
        self.values = {name: values for name, values in columns.items() if not np.isnan(values).all()}

    def mean(self, values: Array, start: Array, end: Array) -> Array:
        """Average a value for each reading over each interval, giving NaN where none was read."""
        origin = self._start[0]
        edges = np.stack([self._start, self._start + self._length], axis=1).ravel() - origin
        weights = self._length * ~np.isnan(values)

        def integral(amounts: Array) -> Array:
            totals = np.repeat(np.append(0, np.cumsum(amounts, dtype=float)), 2)[1:-1]
            rise: Array = np.interp(end - origin, edges, totals) - np.interp(start - origin, edges, totals)
            return rise

        read = integral(weights)
        return np.where(read > 0, integral(np.nan_to_num(values) * weights) / read.clip(min=1), np.nan)


class SlowStretch(NamedTuple):
    """The steps that ran during one kind of trouble, against those that ran without it."""

    trouble: str
    steps: int
    first_step: int
    last_step: int
    step_ns: float
    usual_ns: float
    lost_ns: float  # in a mean step of the whole run
    during: dict[str, float]  # each counter's mean
    otherwise: dict[str, float]


def slow_stretches(database: Database, process: int, kind: str) -> Iterator[SlowStretch]:
    """Yield each trouble during which steps were clearly slower. A step counts for only one of them."""
    readings = MachineReadings(database, process)
    if not readings.values:
        return
    rows = database.arrays(
        f"SELECT first_step, last_step, start_ns, end_ns, steady_steps::BIGINT AS steps, duration_ns FROM {ALL_STEPS} "
        f"WHERE process = {process:d} AND kind = {literal(kind)} AND steady_steps > 0 ORDER BY start_ns"
    )
    start, end, steps, time = rows["start_ns"], rows["end_ns"], rows["steps"], rows["duration_ns"].astype(float)
    each_step, is_claimed = time / steps, np.zeros(len(steps), bool)

    def means(chosen: Array) -> dict[str, float]:
        found = {name: readings.mean(values, start[chosen], end[chosen]) for name, values in readings.values.items()}
        return {name: float(np.nanmean(values)) for name, values in found.items() if not np.isnan(values).all()}

    def quantile(chosen: Array, share: float) -> float:
        order = np.argsort(each_step[chosen])
        weights = np.cumsum(steps[chosen][order])
        return float(each_step[chosen][order][np.searchsorted(weights, share * weights[-1])])

    # The job's own processes may be among those counted, so only more than the fewest beside its steps show another.
    counted = np.full(1, np.nan)
    if "gpu_processes" in readings.values:
        counted = readings.mean(readings.values["gpu_processes"], start, end)
    own_processes = np.round(np.nanquantile(counted, 0.05)) if not np.isnan(counted).all() else 0
    for trouble, sign in _signs(readings.values, own_processes).items():
        share = readings.mean(sign, start, end)
        # Totals of many steps may have had the trouble for only a part of their time.
        during, free = (share > np.where(steps > 1, 0.05, 0.5)) & ~is_claimed, (share == 0) & ~is_claimed
        if any(
            steps[each].sum() < _FEWEST_STEPS or time[each].sum() < _FEWEST_SECONDS * 1e9 for each in (during, free)
        ):
            continue
        usual_ns, step_ns = time[free].sum() / steps[free].sum(), time[during].sum() / steps[during].sum()
        # One stall that happens to fall there must not decide.
        is_slower = quantile(during, 0.5) > _SLOWER * quantile(free, 0.5)
        stands_out = quantile(during, 0.5) > quantile(free, _MOST_OF_THE_STEPS)
        if trouble == "cpu_throttled":  # A quota stops the job once in each period, which many short steps escape.
            is_slower = stands_out = quantile(during, 0.9) > _SLOWER * quantile(free, 0.9) or (is_slower and stands_out)
        with_it, without = means(during), means(free)
        # A power cap is at work on most busy GPUs, and matters only where it lowers the clock.
        keeps_clock = trouble.endswith("_limited") and with_it.get("gpu_mhz", 0) > _LOWER_CLOCK * without.get(
            "gpu_mhz", 1
        )
        if is_slower and stands_out and step_ns > _SLOWER * usual_ns and not keeps_clock:
            is_claimed |= during
            count, first, last = steps[during].sum(), rows["first_step"][during].min(), rows["last_step"][during].max()
            lost_ns = (step_ns - usual_ns) * count / steps.sum()
            yield SlowStretch(trouble, int(count), int(first), int(last), step_ns, usual_ns, lost_ns, with_it, without)


def _signs(values: dict[str, Array], own_processes: float) -> dict[str, Array]:
    """Say for each reading whether it shows each trouble. Causes come before their effects, such as a power cap."""
    limits = {
        "gpu_processes": own_processes + 0.05,
        **dict.fromkeys(("gpu_heat_limited", "gpu_hardware_limited", "gpu_power_limited"), 0.05),
        "swap_in": 1e6,
        "memory_pressure": 0.05,
        "cpu_throttled": 0.1,
    }
    return {
        name: np.where(np.isnan(values[name]), np.nan, values[name] > limit)
        for name, limit in limits.items()
        if name in values
    }
