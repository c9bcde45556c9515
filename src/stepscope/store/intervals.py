"""Arithmetic on sets of half-open intervals."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from stepscope.store.arrays import Array, column_of


def reached_before(intervals: Intervals) -> Array:
    """For intervals sorted by start, the latest end among those before each; the first gets its own start."""
    return np.concatenate([intervals.start[:1], np.maximum.accumulate(intervals.end)[:-1]])


def union_length(intervals: Intervals) -> int:
    """The time covered by intervals sorted by start, counting overlaps once."""
    return int((intervals.end - np.maximum(intervals.start, reached_before(intervals))).clip(min=0).sum())


def union(intervals: Intervals) -> Intervals:
    """Intervals that are sorted by start, joined where they touch."""
    if not intervals:
        return Intervals()
    first = np.flatnonzero(np.append(True, (intervals.start > reached_before(intervals))[1:]))
    return Intervals(intervals.start[first], np.maximum.reduceat(intervals.end, first))


def containing(disjoint: Intervals, times: Array) -> Array:
    """The position of the sorted, disjoint interval that holds each time, or -1."""
    if not disjoint:
        return np.full(len(times), -1, np.int32)
    rows = np.searchsorted(disjoint.start, times, side="right").astype(np.int32) - 1
    rows[times >= disjoint.end[rows]] = -1
    return rows


def holding(disjoint: Intervals, times: Array) -> Array:
    """Which of the sorted, disjoint intervals hold any of the times."""
    holds: Array = np.isin(np.arange(len(disjoint)), containing(disjoint, times))
    return holds


def times_of(intervals: Intervals, rows: Array) -> Intervals:
    """Like `take`, without copying the other columns."""
    return Intervals(intervals.start[rows], intervals.end[rows])


def covered(disjoint: Intervals, within: Intervals) -> Array:
    """How much of each interval of `within` the sorted, disjoint intervals cover."""
    if not disjoint:
        return np.zeros(len(within), np.int64)
    total = np.cumsum(disjoint.end - disjoint.start)

    def before(times: Array) -> Array:
        rows = np.searchsorted(disjoint.start, times, side="right") - 1
        return np.where(rows < 0, 0, total[rows] - (disjoint.end[rows] - times).clip(min=0))

    lengths: Array = before(within.end) - before(within.start)
    return lengths


@dataclass
class Intervals:
    start: Array = column_of(np.int64)
    end: Array = column_of(np.int64)

    def __len__(self) -> int:
        return len(self.start)

    def take(self, rows: Array | slice) -> Self:
        return type(self)(**{column.name: getattr(self, column.name)[rows] for column in fields(self)})

    def reorder(self, rows: Array) -> None:
        """Like `take`, but in place, so that only one column is held twice at a time."""
        for column in fields(self):
            setattr(self, column.name, getattr(self, column.name)[rows])
