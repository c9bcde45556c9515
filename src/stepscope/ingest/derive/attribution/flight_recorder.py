"""Gives a ring's operators the modules and lines that the same operators had in the run's window.

The watch's calls cut both into stretches, such as one forward pass. A stretch borrows only from one with exactly the
same operators in the same order.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepscope.contract.layout import Call
from stepscope.ingest.derive.nesting import Tree, sort_outermost_first
from stepscope.ingest.recording import Calls, EventKind, Recording, Spans, concatenated
from stepscope.store.arrays import Array, pick, where_value

_Key = tuple[int, int, bytes]  # what began or ended at its start, which module that was, and its operators


class _Stretch(NamedTuple):
    key: _Key
    start: int
    end: int
    rows: Array


class _Loan(NamedTuple):
    sites: Array
    modules: Array  # rows of a module, its first operator and its last; -1 for one that is the whole stretch


def borrow_modules_and_lines(recording: Recording, lender: Recording, calls: Calls) -> None:
    events, borrowed = recording.events, [Spans()]
    thread = int(lender.lines.thread[0]) if lender.lines else -1
    loans = _loans(lender, calls, thread)
    for stretch in _stretches(recording, calls, thread):
        if loan := loans.get(stretch.key):
            rows, (module, first, last) = stretch.rows, loan.modules.T
            events.site[rows] = loan.sites
            # What passes between two operators could be on either side of a module's edge, so it is its container's.
            start = np.where(first < 0, stretch.start, events.start[rows][first])
            end = np.where(first < 0, stretch.end, np.maximum.accumulate(events.end[rows])[last])
            borrowed.append(Spans(start, end, np.full(len(start), thread, np.int32), module.astype(np.int32)))
    recording.module_calls = concatenated(borrowed)


def _loans(lender: Recording, calls: Calls, thread: int) -> dict[_Key, _Loan | None]:
    """None where the same operators had other modules or lines in another step."""
    sort_outermost_first(lender.lines)
    sort_outermost_first(module_calls := lender.module_calls)
    lines = Tree(lender.lines).innermost()
    loans: dict[_Key, _Loan | None] = {}
    for stretch in _stretches(lender, calls, thread):
        starts = lender.events.start[stretch.rows]
        inside = module_calls.take((module_calls.start >= stretch.start) & (module_calls.start < stretch.end))
        first, last = np.searchsorted(starts, inside.start), np.searchsorted(starts, inside.end) - 1
        modules = np.stack([inside.code, first, last], axis=1)[last >= first]
        if stretch.key[0] == Call.FORWARD and len(inside) and inside.end[0] == inside.end.max() and len(modules):
            modules[0, 1:] = -1
        loan = _Loan(pick(lender.lines.code, lines.at(np.full(len(starts), thread), starts)), modules)
        earlier = loans.setdefault(stretch.key, loan)
        if earlier and not all(map(np.array_equal, earlier, loan)):
            loans[stretch.key] = None
    return loans


def _operators(recording: Recording, thread: int) -> Array:
    """In order. Only those of the dispatcher, since torch marks some other things only for its own profiler."""
    events = recording.events
    is_dispatched = where_value(recording.names, events.code, lambda name: "::" in name)
    rows = np.flatnonzero(is_dispatched & (events.kind == EventKind.OPERATOR) & (events.thread == thread))
    ordered: Array = rows[np.lexsort([events.external_id[rows], events.start[rows]])]
    return ordered


def _stretches(recording: Recording, calls: Calls, thread: int) -> Iterator[_Stretch]:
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
        yield _Stretch(key, int(cuts[at]), int(cuts[at + 1]), own)
