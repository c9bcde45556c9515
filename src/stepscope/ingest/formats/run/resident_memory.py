"""Estimates the resident memory that a job would have had unrecorded: the process's, less stepscope's own."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from stepscope.ingest.formats.run.log import WatchLog
from stepscope.ingest.formats.run.records import WindowEntry
from stepscope.store.arrays import Array
from stepscope.store.intervals import Intervals

_NEVER = np.iinfo(np.int64).max
# A job gives pages back in every step if the median of this many steps has this many page faults.
_FEWEST_STEPS, _FEWEST_FAULTS = 4, 128
_MOST_SPREAD = 1 / 6  # the largest rise that is put down to holes in the heap, as a share of the earlier peak


class _Sizes(NamedTuple):
    resident: int
    peak: int
    heap: int
    time: int


class _Interruption(NamedTuple):
    """The process's sizes before and after stepscope held the job up."""

    before: _Sizes
    after: _Sizes

    @property
    def added(self) -> int:
        return self.after.resident - self.before.resident

    @property
    def freed(self) -> int:
        return max(self.before.heap - self.after.heap if self.after.heap >= 0 else -self.added, 0)


class _Footprint(NamedTuple):
    """The interruptions in which one window was prepared, opened and closed."""

    preparing: _Interruption | None
    opening: _Interruption
    closing: _Interruption | None
    is_automatic: bool


def resident_of_the_job(log: WatchLog, pauses: Intervals) -> Array:
    """Return rows of time and bytes. If the log does not say what was ours, its readings are given as they are."""
    footprints = sorted(filter(None, map(_footprint, log.windows.values())), key=lambda each: each.opening.before.time)
    interruptions = [
        interruption
        for each in footprints
        for interruption in (each.preparing, each.opening, each.closing)
        if interruption
    ]
    peaks = _new_peaks(log.rows("resident_peak"), interruptions, pauses)
    around = [(sizes.time, sizes.resident) for interruption in interruptions for sizes in interruption]
    time, size = _by_time(log.rows("resident"), peaks, around).T

    def between(start: int, end: int) -> slice:
        return slice(*np.searchsorted(time, (start, end)))

    is_ours = np.zeros(len(time), bool)
    for before, after in interruptions:
        is_ours[between(before.time + 1, after.time + 1)] = True
    second_step_end = int(steps[1, 0]) if len(steps := log.rows("page_faults")) > 1 else _NEVER
    for each in footprints:
        # Our blocks between the job's make its heap larger, and earlier steps show what these few would have taken.
        if each.is_automatic and each.closing and each.opening.before.time >= second_step_end:
            is_ours[between(each.opening.before.time + 1, each.closing.after.time)] = True
    loaded_at, loaded = log.facts.get("own_memory", (0, 0))
    own, left = np.where(time >= loaded_at, loaded, 0), 0
    for (preparing, opening, closing, _), following in zip(footprints, [*footprints[1:], None], strict=False):
        prepared = max(preparing.added, 0) if preparing else 0
        start, end = opening.before.time, closing.after.time if closing else _NEVER
        if preparing:
            own[between(preparing.after.time, start)] += prepared
        # Only the buffers' last size is known. Until then they can be no more than the process has gained.
        during, most = between(start, end), max(opening.added, 0) + (closing.freed if closing else 0)
        own[during] += left + prepared + (size[during] - opening.before.resident).clip(0, most)
        if closing:
            left = max(left + prepared + _left_behind(opening, closing), 0)
            own[between(end, following.opening.before.time if following else _NEVER)] += left
    time, size = time[~is_ours], (size - own).clip(min=0)[~is_ours]
    return np.stack([time, _without_spread(log, footprints, time, size)], axis=1)


def trim_times(windows: list[WindowEntry]) -> Array:
    """Return the times at which stepscope gave malloc's free pages back to the system."""
    times = [entry["sizes_closing"][1][-1] for entry in windows if entry.get("trimmed") and "sizes_closing" in entry]
    return np.array(times, np.int64)


def _footprint(entry: WindowEntry) -> _Footprint | None:
    preparing, opening, closing = (
        _Interruption(_Sizes(*pair[0]), _Sizes(*pair[1])) if pair and min(pair[0][0], pair[1][0]) >= 0 else None
        for pair in (entry.get("sizes_preparing"), entry.get("sizes_opening"), entry.get("sizes_closing"))
    )
    is_automatic = entry.get("only_memory", False) or bool({"Operators", "Inspection"} & {*entry.get("collectors", ())})
    return _Footprint(preparing, opening, closing, is_automatic) if opening else None


def _without_spread(log: WatchLog, footprints: list[_Footprint], time: Array, size: Array) -> Array:
    """Remove the rise that comes from a job spreading its tensors over the holes that windows left in the heap.

    That happens to a job that gave pages back in every step. So its earlier peak stands, unless malloc has handed out
    more since, or the holes cannot explain the rise.
    """
    (step_end, faults), heap = log.rows("page_faults").T, log.rows("step_memory")
    closed = [(each.opening.before, each.closing.after) for each in footprints if each.is_automatic and each.closing]
    for opened, _ in closed:
        earlier, is_later = np.diff(faults[step_end <= opened.time])[-_FEWEST_STEPS:], time > opened.time
        if len(earlier) < _FEWEST_STEPS or is_later.all():
            continue
        if np.median(earlier) < _FEWEST_FAULTS or opened.heap < 0 or not len(heap):
            break
        peak = size[~is_later].max()
        holes = min(max(after.peak for _, after in closed) - peak, round(_MOST_SPREAD * peak))
        grown = heap[np.searchsorted(heap[:, 0], time).clip(max=len(heap) - 1), 1] - opened.heap
        allowed = peak + grown.clip(min=0)
        return np.where(is_later & (size <= allowed + holes), np.minimum(size, allowed), size)
    return size


def _left_behind(opening: _Interruption, closing: _Interruption) -> int:
    """Estimate what a window left resident, by the lesser of two bounds. It is negative if earlier remains went."""
    by_interruptions = opening.added + closing.freed + closing.added
    jobs_growth = max(closing.after.heap - opening.before.heap, 0)
    return min(by_interruptions, closing.after.resident - opening.before.resident - jobs_growth)


def _new_peaks(readings: Array, interruptions: list[_Interruption], pauses: Intervals) -> Array:
    """Turn each rise of the kernel's peak into a reading just before it. A level peak says nothing of the job."""
    time, peak = _by_time(
        readings, [(sizes.time, sizes.peak) for interruption in interruptions for sizes in interruption]
    ).T
    has_risen = peak[1:] > np.maximum.accumulate(peak)[:-1]
    was_paused = np.searchsorted(pauses.start, time[1:]) > np.searchsorted(pauses.end, time[:-1], "right")
    peaks: Array = np.stack([time[1:] - 1, peak[1:]], axis=1)[has_risen & ~was_paused]
    return peaks


def _by_time(*parts: Array | Iterable[tuple[int, int]]) -> Array:
    rows = np.concatenate([np.array(part, np.int64).reshape(-1, 2) for part in parts])
    ordered: Array = rows[np.argsort(rows[:, 0], kind="stable")]
    return ordered
