"""The clock by which steps are timed: a moment has passed once the device has done what was launched before it.

The host runs ahead of the device and then waits wherever it first reads a result, so its own times are too short, or
blame the wrong phase. A run reads this clock from CUDA events. Here it is worked out from a trace's kernels.
"""

import re

import numpy as np

from stepscope.ingest.derive.device.activity import COMPUTES, roles
from stepscope.ingest.derive.device.launches import LAUNCHES_A_KERNEL, Launches, stream_ids
from stepscope.ingest.derive.filters import named
from stepscope.ingest.derive.timeline import StepTimeline
from stepscope.ingest.recording import EventKind, Recording
from stepscope.store.arrays import Array, pick
from stepscope.store.intervals import Intervals, holding

_QUEUED_NS = 1_000_000  # A kernel that starts this long after its launch was queued behind other work.
_WAITS = re.compile(r"Synchronize|Memcpy")


def device_clock(recording: Recording, launches: Launches, timeline: StepTimeline) -> Array | None:
    """Return a row for each cut of the timeline: the host's time, and the device's on reaching the same point."""
    work, stretches, issued = recording.device_events, timeline.stretches, launches.issued
    rows = np.flatnonzero(sets_the_pace(stream_ids(work), roles(recording) == COMPUTES))
    if not (len(rows) and stretches):
        return None
    rows = rows[np.argsort(issued[rows], kind="stable")]
    cuts = np.append(stretches.start, stretches.end[-1])
    finished = pick(np.maximum.accumulate(work.end[rows]), np.searchsorted(issued[rows], cuts) - 1)
    reached = np.maximum(cuts, finished).clip(min=_end_of_unseen_backlog(recording, launches, rows))
    return np.stack([cuts, reached - cuts[0]], axis=1)


def on_the_clock(clock: Array, intervals: Intervals) -> tuple[Array, Array]:
    """Say which of the host's intervals the clock covers, and how long each is by that clock."""
    if len(clock) < 2:
        return np.zeros(len(intervals), bool), intervals.end - intervals.start
    host, device = clock[np.argsort(clock[:, 0], kind="stable")].T
    start, end = (
        np.rint(np.interp(times - host[0], host - host[0], np.maximum.accumulate(device))).astype(np.int64)
        for times in (intervals.start, intervals.end)
    )
    return (intervals.start >= host[0]) & (intervals.end <= host[-1]), end - start


def unfinished(recording: Recording, launches: Launches, steps: Intervals) -> Array:
    """Mark the steps that launched kernels which had yet to run when the capture ended."""
    events, calls = recording.events, launches.call[launches.call >= 0]
    is_launch = named(recording, LAUNCHES_A_KERNEL.search, EventKind.RUNTIME)
    lost = events.start[is_launch & (events.start > events.start[calls].max())] if len(calls) else calls
    return holding(steps, lost)


def sets_the_pace(stream: Array, computes: Array) -> Array:
    """Mark the work on streams that compute.

    Streams that only copy or communicate work ahead or behind, and count only when a computing stream waits for
    them.
    """
    chosen: Array = np.isin(stream, stream[computes]) | ~computes.any()
    return chosen


def _end_of_unseen_backlog(recording: Recording, launches: Launches, rows: Array) -> int:
    """Return when the device finished the work that was launched before the trace began, or 0.

    A trace can lack that work, and show only that something waited for it.
    """
    events, work = recording.events, recording.device_events
    if not len(rows := rows[launches.call[rows] >= 0]):
        return 0
    _, stream = np.unique(stream_ids(work)[rows], return_inverse=True)
    rows = rows[stream == np.bincount(stream, work.end[rows] - work.start[rows]).argmax()]
    first = rows[work.start[rows].argmin()]
    if work.start[first] - events.end[launches.call[first]] > _QUEUED_NS:
        return int(work.start[first])
    waits = named(recording, _WAITS.search, EventKind.RUNTIME) & (events.start < work.start[first])
    start, end = events.start[waits], events.end[waits].clip(max=work.start[first])
    # A call can be slow for a reason of its own, and must then not hide much that the host did before it.
    is_long = end - start > (start - events.start.min()).clip(min=_QUEUED_NS)
    return int(end[is_long].max(initial=0))
