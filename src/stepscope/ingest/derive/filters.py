"""Picks and orders the rows of a recording's columns."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from stepscope.ingest.recording import EventKind, IntervalsT, Recording, Spans
from stepscope.store.arrays import Array, where_value
from stepscope.store.intervals import Intervals


def named(recording: Recording, test: Callable[[str], object], kind: EventKind | None = None) -> Array:
    """Mark the host events whose name passes the test, and which are of the kind if one is given."""
    matches = where_value(recording.names, recording.events.code, test)
    return matches if kind is None else matches & (recording.events.kind == kind)


def name_starts_with(recording: Recording, prefix: str) -> Array:
    return named(recording, lambda name: name.startswith(prefix))


def rows_by_start(intervals: Intervals, chosen: Array) -> Array:
    """Return the rows of the marked intervals in order of time."""
    rows = np.flatnonzero(chosen)
    return rows.take(np.argsort(intervals.start[rows], kind="stable"))


def sorted_by_start(intervals: IntervalsT) -> IntervalsT:
    return intervals.take(np.argsort(intervals.start, kind="stable"))


def spans_of(spans: Spans, chosen: Array) -> Spans:
    """Copy the chosen rows, without the further columns that events and annotations have."""
    return Spans(spans.start[chosen], spans.end[chosen], spans.thread[chosen], spans.code[chosen])


def group_slices(thread: Array) -> Iterator[tuple[int, slice]]:
    """Yield each value of a sorted column, such as one of threads, with the slice of rows that have it."""
    if len(thread):
        for first, stop in pairwise([0, *(np.flatnonzero(np.diff(thread)) + 1).tolist(), len(thread)]):
            yield int(thread[first]), slice(first, stop)
