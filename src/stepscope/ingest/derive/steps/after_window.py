"""Finds the steps that ran at another speed because a window had come before them.

On a GPU, CUPTI can leave launches slower. On the host, a window changes malloc's heap, and with it how many pages each
step gives back to the system and has to fetch again.
"""

from typing import NamedTuple

import numpy as np

from stepscope.contract.warnings import FASTER_AFTER_WINDOW, SLOWER_AFTER_WINDOW
from stepscope.ingest.recording import Recording, WatchRecording
from stepscope.store.arrays import Array

_NOTABLE = 0.05  # A change of this share of a step is worth a warning.
_NS_PER_FAULT = 2_000
_FEWEST_STEPS = 3
_STEPS_NEARBY = 8
_STANDARD_ERRORS = 2.5
_CLEAR_TREND = 0.8  # a correlation
_MOST_WINDOWS = 4


class UndisturbedSteps(NamedTuple):
    """The steady steps of one kind that no window touched, in order. An unknown figure is -1."""

    row: Array
    start: Array
    duration: Array
    on_cpu: Array
    faults: Array
    on_device: Array

    def take(self, chosen: Array) -> "UndisturbedSteps":
        return UndisturbedSteps(*(column[chosen] for column in self))


def window_openings(watch: WatchRecording, starts: Array) -> list[int]:
    """Return when the first few windows opened, of those that have enough of these steps' starts before them."""
    opened = sorted(each.start_ns for each in watch.windows if each.state != "superseded")
    return [each for each in opened if np.searchsorted(starts, each) > _FEWEST_STEPS][:_MOST_WINDOWS]


def report_change(recording: Recording, steps: UndisturbedSteps, opened: int) -> bool:
    """Say whether the window that opened at that time changed the job's speed, and if so warn of it."""
    before, after = steps.take(steps.start < opened), steps.take(steps.start >= opened)
    if min(len(before.row), len(after.row)) < _FEWEST_STEPS:
        return False
    earlier, later = float(np.median(before.duration)), float(np.median(after.duration))
    if abs(later - earlier) <= _NOTABLE * earlier:
        return False
    if cause := _slower_launches(before, after) or _other_faults(before, after, later - earlier):
        remedy = "--window-steps 0" if recording.process.command else "collectors=[]"
        message = (
            f"Steps took {earlier / 1e6:,.1f} ms before the profiled steps and {later / 1e6:,.1f} ms after them. "
            f"{cause} So the step time is of the {len(before.row):,} earlier steps; to time all steps, use {remedy}."
        )
        recording.warn(SLOWER_AFTER_WINDOW if later > earlier else FASTER_AFTER_WINDOW, 1, message)
    return cause is not None


def _slower_launches(before: UndisturbedSteps, after: UndisturbedSteps) -> str | None:
    """Blame CUPTI if nearly every later step is slower than all earlier ones, since only times can show it."""
    is_on_device = before.on_device.all() and after.on_device.any()
    if is_on_device and np.quantile(after.duration[after.on_device], 0.1) > before.duration.max():
        return "torch's profiler can leave launches slower."
    return None


def _other_faults(before: UndisturbedSteps, after: UndisturbedSteps, change_ns: float) -> str | None:
    """Explain a change by page faults, which a busy machine leaves alone. They must jump at the window and stay so."""
    before, after = before.take(before.faults >= 0), after.take(after.faults >= 0)
    if min(len(before.row), len(after.row)) < _FEWEST_STEPS:
        return None
    old, new = (np.sign(change_ns) * each.faults for each in (before, after))  # A real change is then a rise.
    # A busy machine stretches the faults along with the rest of the step.
    worked = np.where((before.on_cpu > 0) & ~before.on_device, before.on_cpu, before.duration)
    rise, least = new.mean() - old.mean(), _NOTABLE * np.median(worked) / _NS_PER_FAULT
    error = np.sqrt(old.var(ddof=1) / len(old) + new.var(ddof=1) / len(new))
    if min(rise, np.median(new) - np.median(old)) <= least or rise <= _STANDARD_ERRORS * error:
        return None
    expected = _level_ahead(before.row, old, after.row[:_STEPS_NEARBY].mean())
    if new[:_STEPS_NEARBY].mean() - expected < rise / 2:
        return None
    return (
        f"Profiling changed how malloc reuses memory, and page faults went from {before.faults.mean():,.0f} a step "
        f"to {after.faults.mean():,.0f}."
    )


def _level_ahead(rows: Array, counts: Array, row: float) -> float:
    """Return how high the counts would have got by themselves, as when a heap settles or inputs keep growing."""
    level = float(counts[-_FEWEST_STEPS:].mean())
    if np.ptp(counts) and np.corrcoef(rows, counts)[0, 1] > _CLEAR_TREND:
        return max(level, float(np.polyval(np.polyfit(rows, counts, 1), row)))
    return level
