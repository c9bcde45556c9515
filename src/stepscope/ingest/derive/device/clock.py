"""The clock by which steps are timed: a moment has passed once the device has done what was launched before it.

The host runs ahead of the device and then waits wherever it first reads a result, so its own times are too short, or
blame the wrong phase. A run reads this clock from CUDA events. Here it is worked out from a trace's kernels.
"""

import re

import numpy as np

from stepscope.ingest.derive.device.activity import ROLES, roles
from stepscope.ingest.derive.device.launches import LAUNCHES_A_KERNEL, Launches
from stepscope.ingest.derive.nesting import thread_slices
from stepscope.ingest.derive.timeline import StepTimeline
from stepscope.ingest.recording import EventKind, Recording
from stepscope.store.arrays import Array, pick, where_value
from stepscope.store.intervals import Intervals, holding

_BEFORE_THE_CAPTURE = -1
_QUEUED_NS = 1_000_000
_WAITS = re.compile(r"Synchronize|Memcpy")


def sets_the_pace(stream: Array, computes: Array) -> Array:
    """Streams that only copy or communicate work ahead or behind, and count when a computing stream waits for them."""
    chosen: Array = np.isin(stream, stream[computes]) | ~computes.any()
    return chosen


def issue_times(recording: Recording, launches: Launches) -> Array:
    """When the host issued each piece of work. One without a launch came between its neighbours on the stream."""
    work = recording.device_events
    issued = pick(recording.events.start, np.where(launches.call >= 0, launches.call, launches.operator))
    is_known = issued >= 0
    if is_known.all() or not is_known.any():
        return np.where(is_known, issued, work.start)
    streams, origin = _streams(recording), work.start.min()
    order = np.lexsort((work.start, streams))
    for _, part in thread_slices(streams[order]):
        rows = order[part]
        known, unknown = np.flatnonzero(is_known[rows]), np.flatnonzero(~is_known[rows])
        issued[rows[unknown]] = work.start[rows[unknown]]
        if len(between := unknown[(unknown > known.min(initial=len(rows))) & (unknown < known.max(initial=0))]):
            spread = origin + np.interp(between, known, issued[rows[known]] - origin).astype(np.int64)
            issued[rows[between]] = np.minimum(spread, work.start[rows[between]])
    issued[~is_known & (work.start < work.start[is_known].min())] = _BEFORE_THE_CAPTURE
    return issued


def device_clock(recording: Recording, launches: Launches, timeline: StepTimeline) -> Array | None:
    """As `Watch.device_clock`, with a row for each cut of the timeline."""
    work, stretches = recording.device_events, timeline.stretches
    rows = np.flatnonzero(sets_the_pace(_streams(recording), roles(recording) == ROLES.index("compute")))
    if not (len(rows) and stretches):
        return None
    issued = issue_times(recording, launches)
    rows = rows[np.argsort(issued[rows], kind="stable")]
    cuts = np.append(stretches.start, stretches.end[-1])
    finished = pick(np.maximum.accumulate(work.end[rows]), np.searchsorted(issued[rows], cuts) - 1)
    reached = np.maximum(cuts, finished).clip(min=_end_of_unseen_backlog(recording, launches, rows))
    return np.stack([cuts, reached - cuts[0]], axis=1)


def on_the_clock(clock: Array, intervals: Intervals) -> tuple[Array, Array]:
    """Which of the host's intervals the clock covers, and their lengths by it."""
    if len(clock) < 2:
        return np.zeros(len(intervals), bool), intervals.end - intervals.start
    host, device = clock[np.argsort(clock[:, 0], kind="stable")].T
    start, end = (
        np.rint(np.interp(times - host[0], host - host[0], np.maximum.accumulate(device))).astype(np.int64)
        for times in (intervals.start, intervals.end)
    )
    return (intervals.start >= host[0]) & (intervals.end <= host[-1]), end - start


def unfinished(recording: Recording, launches: Launches, steps: Intervals) -> Array:
    """Which steps launched kernels that had yet to run when the capture ended."""
    events, calls = recording.events, launches.call[launches.call >= 0]
    is_launch = where_value(recording.names, events.code, LAUNCHES_A_KERNEL.search) & (events.kind == EventKind.RUNTIME)
    lost = events.start[is_launch & (events.start > events.start[calls].max())] if len(calls) else calls
    return holding(steps, lost)


def _streams(recording: Recording) -> Array:
    work = recording.device_events
    return work.device.astype(np.int64) << 32 | work.stream & 0xFFFFFFFF


def _end_of_unseen_backlog(recording: Recording, launches: Launches, rows: Array) -> int:
    """A trace can lack the work that was launched before it began, and show only that something waited for that."""
    events, work = recording.events, recording.device_events
    if not len(rows := rows[launches.call[rows] >= 0]):
        return 0
    _, stream = np.unique(_streams(recording)[rows], return_inverse=True)
    rows = rows[stream == np.bincount(stream, work.end[rows] - work.start[rows]).argmax()]
    first = rows[work.start[rows].argmin()]
    if work.start[first] - events.end[launches.call[first]] > _QUEUED_NS:
        return int(work.start[first])
    waits = where_value(recording.names, events.code, _WAITS.search) & (events.kind == EventKind.RUNTIME)
    waits &= events.start < work.start[first]
    start, end = events.start[waits], events.end[waits].clip(max=work.start[first])
    # A call can be slow for a reason of its own, and must then not hide much that the host did before it.
    is_long = end - start > (start - events.start.min()).clip(min=_QUEUED_NS)
    return int(end[is_long].max(initial=0))
