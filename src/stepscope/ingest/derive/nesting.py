"""Finds which span lies inside which, for millions of spans, without a Python loop over them.

A span's parent is the last span to start on its thread that wholly contains it. Spans that overlap only in part are
siblings. This is torch's rule too, which `nest_measured` eases for times that were rounded.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepscope.contract.errors import StepscopeError
from stepscope.ingest.derive.filters import group_slices
from stepscope.ingest.recording import Spans
from stepscope.store.arrays import Array, pick, sum_by

MAX_DEPTH = 20_000
_ROUNDING_NS = 2000  # a start and a length, each in whole microseconds
_CLOCK_ERROR = 0.01  # of the time that two spans share
_MOST_TRIMS = 4


@dataclass
class Track:
    """A value that changes over time on each thread, sorted by thread and time."""

    thread: Array
    time: Array
    value: Array

    def at(self, thread: Array, time: Array) -> Array:
        """Return the value at each of the given times, which must be sorted by thread."""
        values = np.full(len(time), -1, np.int32)
        own = dict(group_slices(self.thread))
        for number, rows in group_slices(thread):
            if changes := own.get(number):
                latest = np.searchsorted(self.time[changes], time[rows], side="right") - 1
                values[rows] = pick(self.value[changes], latest)
        return values


class Tree:
    """The nesting of spans that are sorted outermost first.

    `parent` holds each span's parent, and `levels` holds the spans of each depth, so that a pass up or down the tree
    is one array operation a level.
    """

    def __init__(self, spans: Spans, parent: Array | None = None) -> None:
        """If `parent` is given, spans of no length may follow the others in any order."""
        self.spans = spans
        self.parent = _parents(spans) if parent is None else parent
        self.levels = _levels(self.parent)

    def nearest(self, marked: Array) -> Array:
        """Return for each span itself if it is marked, or else its innermost marked ancestor, or -1."""
        if not marked.any():
            return np.full(len(marked), -1, np.int32)
        return self.inherit(np.where(marked, np.arange(len(marked), dtype=np.int32), np.int32(-1)))

    def outermost(self, marked: Array) -> Array:
        """Keep the marks of the spans that have no marked ancestor."""
        is_outermost: Array = marked & (pick(self.nearest(marked), self.parent) < 0)
        return is_outermost

    def inherit(self, values: Array) -> Array:
        """Replace, in place, each -1 by the parent's value."""
        for level in self.levels[1:]:
            rows = level.compress(values.take(level) < 0).astype(np.intp)
            values[rows] = values.take(self.parent[rows])
        return values

    def totals(self, own: Array) -> Array:
        """Add to each span's value those of all its descendants."""
        totals = own.copy()
        for level in reversed(self.levels[1:]):
            np.add.at(totals, self.parent[level], totals[level])
        return totals

    def self_time(self) -> Array:
        """Return each span's length less the union of its children."""
        in_children = sum_by(self.parent, self._ends_without_overlap() - self.spans.start, len(self.parent))
        own: Array = self.spans.end - self.spans.start - in_children
        return own

    def innermost(self) -> Track:
        """Return the track of which span is innermost on each thread."""
        spans, ends = self.spans, self._ends_without_overlap()
        if (ends < spans.end).any():  # A span that is cut short ends its children too.
            for level in self.levels[1:]:
                ends[level] = np.minimum(ends[level], ends[self.parent[level]])
        lasting = np.flatnonzero(spans.end > spans.start).astype(np.int32)
        threads = spans.thread[lasting]
        track = Track(threads.repeat(2), np.empty(2 * len(lasting), np.int64), np.empty(2 * len(lasting), np.int32))
        for _, rows in group_slices(threads):
            # At one instant, inner spans close before outer ones, and all close before any opens.
            opening, closing = lasting[rows], lasting[rows][::-1]
            time, value = (column[2 * rows.start : 2 * rows.stop] for column in (track.time, track.value))
            time[: len(closing)], value[: len(closing)] = ends[closing], self.parent[closing]
            time[len(closing) :], value[len(closing) :] = spans.start[opening], opening
            value[:] = value[np.argsort(time, kind="stable")]
            time.sort()
        return track

    def _ends_without_overlap(self) -> Array:
        """Return the spans' ends, each moved back to the next sibling's start if that comes first."""
        ends = self.spans.end.copy()
        for earlier, later in self.overlapping_siblings():
            ends[earlier] = self.spans.start[later]
        return ends

    def overlapping_siblings(self) -> Iterator[tuple[Array, Array]]:
        """Yield, for each level, the spans whose next sibling starts before they end, and those siblings."""
        spans = self.spans
        for level in self.levels:
            earlier, later = level[:-1], level[1:]
            overlap = spans.start.take(later) < spans.end.take(earlier)
            earlier, later = earlier[overlap], later[overlap]
            overlap = spans.thread[later] == spans.thread[earlier]
            overlap &= self.parent[later] == self.parent[earlier]
            overlap[overlap] = spans.end[later[overlap]] > spans.start[later[overlap]]
            yield earlier[overlap], later[overlap]


def nest(spans: Spans, *tie_breakers: Array) -> Tree:
    """Sort the spans in place and find their nesting. Of equal spans, the lower tie-breaker is outside."""
    sort_outermost_first(spans, *tie_breakers)
    return Tree(spans)


def nest_measured(spans: Spans, *tie_breakers: str) -> Tree:
    """Nest as `nest` does, but trim each span that barely sticks out of its parent, or both would claim its time.

    The tie-breakers are the names of columns, because the rows move between one attempt and the next.
    """
    tree = nest(spans, *(getattr(spans, name) for name in tie_breakers))
    for _ in range(_MOST_TRIMS):  # A trimmed span can leave its own children sticking out.
        if not _trim_overhangs(tree):
            break
        tree = nest(spans, *(getattr(spans, name) for name in tie_breakers))
    return tree


def sort_outermost_first(spans: Spans, *tie_breakers: Array) -> None:
    """Sort spans in place by thread and start. Of two that start together, the longer comes first."""
    order = np.argsort(spans.start, kind="stable")
    order = order[np.argsort(spans.thread[order], kind="stable")]
    same_start = np.diff(spans.start[order]) == 0
    if same_start.any():  # Ties are rare, so only they pay for the costly sort on many keys.
        tied = np.flatnonzero(np.append(same_start, False) | np.append(False, same_start))
        rows = order[tied]
        keys = [*(key[rows] for key in reversed(tie_breakers)), -spans.end[rows], spans.start[rows]]
        order[tied] = rows[np.lexsort([*keys, spans.thread[rows]])]
    spans.reorder(order)


def repeats(tree: Tree) -> Array:
    """Find the operators that only forward to an overload of the same name, which makes one call appear twice.

    The result has the outer span for each inner one, and -1 for all others.
    """
    parent, code = tree.parent, tree.spans.code
    only_child = np.bincount(parent + 1, minlength=len(parent) + 1).take(parent + 1) == 1
    repeated = only_child & (pick(code, parent) == code)
    return np.where(repeated, tree.nearest(~repeated), np.int32(-1))


def _parents(spans: Spans) -> Array:
    """Each span first tries the one before it as its parent.

    A candidate that ends too early is swapped for its own candidate, since everything skipped ends earlier still.
    """
    parent = np.empty(len(spans), np.int32)
    for _, rows in group_slices(spans.thread):
        start, end = spans.start[rows], spans.end[rows]
        needed_end = np.maximum(end, start + 1)
        candidate = np.arange(-1, len(start) - 1, dtype=np.int32)
        searching = np.flatnonzero(end[:-1] < needed_end[1:]) + 1
        while len(searching):
            candidate[searching] = further = candidate.take(candidate[searching])
            searching = searching.compress((further >= 0) & (end.take(further) < needed_end[searching]))
        parent[rows] = np.where(candidate < 0, -1, candidate + rows.start)
    return parent


def _levels(parent: Array) -> list[Array]:
    depth, ancestor = (parent >= 0).astype(np.int32), parent.copy()
    while len(rows := np.flatnonzero(ancestor >= 0)):
        above = ancestor[rows].astype(np.intp)
        depth[rows] += depth[above]
        ancestor[rows] = ancestor[above]
    if depth.max(initial=0) >= MAX_DEPTH:
        raise StepscopeError(f"events are nested over {MAX_DEPTH:,} deep, which is the limit")
    by_depth = np.argsort(depth.astype(np.int16), kind="stable").astype(np.int32)
    return np.split(by_depth, np.cumsum(np.bincount(depth))[:-1])


def _trim_overhangs(tree: Tree) -> bool:
    """Trim the spans that overlap a sibling in all but a rounding error, and say whether there were any."""
    start, end = tree.spans.start, tree.spans.end
    earlier, later = map(np.concatenate, zip(*tree.overlapping_siblings(), strict=True))
    shared, before, after = end[earlier] - start[later], start[later] - start[earlier], end[later] - end[earlier]
    is_slight = np.minimum(before, after) <= np.clip(shared * _CLOCK_ERROR, _ROUNDING_NS, None)
    is_slight &= np.minimum(before, after) < shared
    ends_late, starts_early = is_slight & (after <= before), is_slight & (after > before)
    end[later[ends_late]] = end[earlier[ends_late]]
    start[earlier[starts_early]] = start[later[starts_early]]
    return bool(is_slight.any())
