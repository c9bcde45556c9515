"""Gives the operators of a flight recorder's ring the modules and lines that they had in the run's window.

The watch's calls cut both recordings into segments, such as one forward pass. A segment takes its attribution only
from one with exactly the same operators in the same order.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepscope.contract.layout import Call
from stepscope.ingest.derive.filters import named
from stepscope.ingest.derive.nesting import Tree, sort_outermost_first
from stepscope.ingest.recording import Calls, EventKind, Recording, Spans, concatenated
from stepscope.store.arrays import Array, pick

_Key = tuple[int, int, bytes]  # the call that began or ended at a segment's start, its module, and the operators


class _Segment(NamedTuple):
    key: _Key
    start: int
    end: int
    rows: Array


class _Template(NamedTuple):
    """The attribution of a segment of the window."""

    sites: Array
    modules: Array  # rows of a module and its first and last operator, which are -1 if it fills the segment


def copy_modules_and_lines(recording: Recording, window: Recording, calls: Calls) -> None:
    events, copied = recording.events, [Spans()]
    thread = int(window.lines.thread[0]) if window.lines else -1
    templates = _templates(window, calls, thread)
    for segment in _segments(recording, calls, thread):
        if template := templates.get(segment.key):
            rows, (module, first, last) = segment.rows, template.modules.T
            events.site[rows] = template.sites
            # What passes between two operators could be on either side of a module's edge, so it is its container's.
            start = np.where(first < 0, segment.start, events.start[rows][first])
            end = np.where(first < 0, segment.end, np.maximum.accumulate(events.end[rows])[last])
            copied.append(Spans.of(start, end, thread=thread, code=module))
    recording.module_calls = concatenated(copied)


def _templates(window: Recording, calls: Calls, thread: int) -> dict[_Key, _Template | None]:
    """A key maps to None if the same operators had other modules or lines in another step."""
    sort_outermost_first(window.lines)
    sort_outermost_first(module_calls := window.module_calls)
    lines = Tree(window.lines).innermost()
    templates: dict[_Key, _Template | None] = {}
    for segment in _segments(window, calls, thread):
        starts = window.events.start[segment.rows]
        inside = module_calls.take((module_calls.start >= segment.start) & (module_calls.start < segment.end))
        first, last = np.searchsorted(starts, inside.start), np.searchsorted(starts, inside.end) - 1
        modules = np.stack([inside.code, first, last], axis=1)[last >= first]
        if segment.key[0] == Call.FORWARD and len(inside) and inside.end[0] == inside.end.max() and len(modules):
            modules[0, 1:] = -1
        template = _Template(pick(window.lines.code, lines.at(np.full(len(starts), thread), starts)), modules)
        earlier = templates.setdefault(segment.key, template)
        if earlier and not all(map(np.array_equal, earlier, template)):
            templates[segment.key] = None
    return templates


def _operators(recording: Recording, thread: int) -> Array:
    """List the dispatcher's operators in order. torch marks some other things only for its own profiler."""
    events = recording.events
    rows = np.flatnonzero(named(recording, lambda name: "::" in name, EventKind.OPERATOR) & (events.thread == thread))
    return rows.take(np.lexsort([events.external_id[rows], events.start[rows]]))


def _segments(recording: Recording, calls: Calls, thread: int) -> Iterator[_Segment]:
    rows = _operators(recording, thread)
    calls = calls.take(calls.call != Call.PAUSE)
    cuts = np.concatenate([calls.start, calls.end])
    order = np.argsort(cuts, kind="stable")
    edge = np.concatenate([calls.call, ~calls.call])[order]
    module = np.tile(np.where(calls.call == Call.FORWARD, calls.key, 0), 2)[order]
    cuts = cuts[order]
    bounds = np.searchsorted(recording.events.start[rows], cuts)
    for at in np.flatnonzero(np.diff(bounds)).tolist():
        own = rows[bounds[at] : bounds[at + 1]]
        key = int(edge[at]), int(module[at]), recording.events.code[own].tobytes()
        yield _Segment(key, int(cuts[at]), int(cuts[at + 1]), own)
