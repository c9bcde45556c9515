"""Columns of half-open time intervals, and arithmetic on sets of them."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from stepscope.store.arrays import Array, column_of


@dataclass
class Intervals:
    """A table with a row for each interval. Subclasses add columns."""

    start: Array = column_of(np.int64)
    end: Array = column_of(np.int64)

    @classmethod
    def of(cls, start: ArrayLike, end: ArrayLike, **known: ArrayLike) -> Self:
        """Build a table of the declared types. One value can stand for a column, and one that is left out is none."""
        empty, count = cls(), np.size(start)
        given = {each.name: each.metadata["none"] for each in fields(cls)} | {"start": start, "end": end, **known}
        return cls(**{name: np.full(count, values, getattr(empty, name).dtype) for name, values in given.items()})

    def __len__(self) -> int:
        return len(self.start)

    def take(self, rows: Array | slice) -> Self:
        return type(self)(**{column.name: getattr(self, column.name)[rows] for column in fields(self)})

    def reorder(self, rows: Array) -> None:
        """Keep only these rows, in this order. Unlike `take`, this holds only one column twice at a time."""
        for column in fields(self):
            setattr(self, column.name, getattr(self, column.name)[rows])


def union(intervals: Intervals) -> Intervals:
    """Intervals that are sorted by start, joined where they touch."""
    if not intervals:
        return Intervals()
    first = np.flatnonzero(np.append(True, (intervals.start > reached_before(intervals))[1:]))
    return Intervals(intervals.start[first], np.maximum.reduceat(intervals.end, first))


def union_length(intervals: Intervals) -> int:
    """The time covered by intervals sorted by start, counting overlaps once."""
    return int((intervals.end - np.maximum(intervals.start, reached_before(intervals))).clip(min=0).sum())


def reached_before(intervals: Intervals) -> Array:
    """For intervals sorted by start, the latest end among those before each; the first gets its own start."""
    return np.concatenate([intervals.start[:1], np.maximum.accumulate(intervals.end)[:-1]])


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


def times_of(intervals: Intervals, rows: Array) -> Intervals:
    """Return the starts and ends of some rows, without copying the other columns."""
    return Intervals(intervals.start[rows], intervals.end[rows])
