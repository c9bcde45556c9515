"""Ties each piece of device work to the call that launched it and to its operator."""

import re
from dataclasses import dataclass

import numpy as np

from stepscope.contract.warnings import KERNEL_BEFORE_LAUNCH, KERNELS_WITHOUT_LAUNCH, LAUNCHES_WITHOUT_KERNEL
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.recording import EventKind, Events, Recording
from stepscope.store.arrays import Array, distinct, find, pick, where_value
from stepscope.store.intervals import Intervals, containing

LAUNCHES_A_KERNEL = re.compile(r"Launch\w*Kernel|GraphLaunch")


@dataclass
class Launches:
    """For each device event, rows of the host events; -1 where there is none."""

    call: Array
    operator: Array
    captured: Array | None = None  # for a replayed kernel, the event that stands for its launch in the graph's capture

    @property
    def origin(self) -> Array:
        """The host event that says when, and for which module and line, the work was issued."""
        origin = np.where(self.call >= 0, self.call, self.operator)
        return origin if self.captured is None else np.where(self.captured >= 0, self.captured, origin)

    @property
    def charged(self) -> Array:
        """A graph's kernels have no operator, so their launch call stands in."""
        return np.where(self.operator >= 0, self.operator, self.call)


def _named_operators(events: Events, calls: Array) -> Array:
    """The operator that each runtime call names. Some traces misuse that id, so the times must agree too."""
    named = find(events.external_id, np.flatnonzero(events.kind != EventKind.RUNTIME), events.external_id[calls])
    named[(events.start[calls] < events.start[named]) | (events.start[calls] > events.end[named])] = -1
    return named


def move_calls_to_their_operators(events: Events) -> None:
    """CUPTI and torch can give one thread two different ids, which would keep a call out of its operator."""
    calls = np.flatnonzero(events.kind == EventKind.RUNTIME)
    calls = calls[~np.isin(events.thread[calls], events.thread[events.kind != EventKind.RUNTIME])]
    if len(calls):
        named = _named_operators(events, calls)
        events.thread[calls[named >= 0]] = events.thread[named[named >= 0]]


def operators_of(events: Events, tree: Tree, calls: Array) -> Array:
    """With times in whole microseconds only the id can tell which of two neighbours made the call."""
    named = _named_operators(events, calls)
    return np.where(named >= 0, named, tree.nearest(events.kind == EventKind.OPERATOR)[calls])


def link_launches(recording: Recording, tree: Tree) -> Launches:
    events, work = recording.events, recording.device_events
    is_call = events.kind == EventKind.RUNTIME
    call = find(events.correlation, np.flatnonzero(is_call), work.correlation)
    operator = np.full(len(work), -1, np.int32)
    if work:
        launched = call >= 0
        operator[launched] = operators_of(events, tree, call[launched])
        claimed = find(events.external_id, np.flatnonzero(~is_call), work.external_id)
        checkable = launched & (claimed >= 0)
        if np.count_nonzero(claimed[checkable] != operator[checkable]) <= 0.05 * np.count_nonzero(checkable):
            plausible = ~launched & (pick(events.start, claimed) <= work.start)
            operator[plausible] = claimed[plausible]
    _report_broken_links(recording, call)
    return Launches(call, operator)


def _report_broken_links(recording: Recording, call: Array) -> None:
    events, work = recording.events, recording.device_events
    recording.warn(
        KERNELS_WITHOUT_LAUNCH,
        int(np.count_nonzero(call < 0)),
        "Device events have no launch call in the capture. They count as busy time, but may have no operator.",
    )
    lead = (pick(events.start, call) - work.start)[call >= 0]
    recording.warn(
        KERNEL_BEFORE_LAUNCH,
        int(np.count_nonzero(lead > 0)),
        f"Device events start up to {lead.max(initial=0) / 1000:.1f} us before their launch: the host and "
        "device clocks are skewed. The links are kept.",
    )
    launches = np.flatnonzero(where_value(recording.names, events.code, LAUNCHES_A_KERNEL.search))
    launches = launches[(events.kind[launches] == EventKind.RUNTIME) & (events.correlation[launches] >= 0)]
    launches = launches[containing(graph_captures(recording), events.start[launches]) < 0]
    launched = distinct(events.correlation[launches])
    recording.warn(
        LAUNCHES_WITHOUT_KERNEL,
        int(np.count_nonzero(find(work.correlation, np.arange(len(work)), launched) < 0)),
        "Kernel launches have no kernel in the capture, so device time is understated.",
    )


def graph_captures(recording: Recording) -> Intervals:
    """While a graph is being captured, launches run nothing."""
    events = recording.events

    def times(name: str) -> Array:
        return np.sort(events.start[where_value(recording.names, events.code, lambda each: name in each)])

    starts, ends = times("StreamBeginCapture"), np.append(times("StreamEndCapture"), np.iinfo(np.int64).max)
    return Intervals(starts, ends[np.searchsorted(ends, starts)])
