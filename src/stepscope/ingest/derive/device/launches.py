"""Ties each piece of device work to the call that launched it and to its operator."""

import re
from dataclasses import dataclass

import numpy as np

from stepscope.contract.warnings import KERNEL_BEFORE_LAUNCH, KERNELS_WITHOUT_LAUNCH, LAUNCHES_WITHOUT_KERNEL
from stepscope.ingest.derive.filters import group_slices, named
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.recording import DeviceEvents, EventKind, Events, Recording
from stepscope.store.arrays import Array, distinct, find, pick
from stepscope.store.intervals import Intervals, containing

LAUNCHES_A_KERNEL = re.compile(r"Launch\w*Kernel|GraphLaunch")
_MOST_WRONG_IDS = 0.05  # Beyond this share, the operators that a trace's kernels name are not believed.
_BEFORE_THE_CAPTURE = -1


@dataclass
class Launches:
    """Each array has an entry per device event. All but `issued` hold rows of the host events."""

    call: Array
    operator: Array
    issued: Array  # when the host issued the work
    captured: Array | None = None  # for a replayed kernel, the event that stands for its launch in the graph's capture

    @property
    def origin(self) -> Array:
        """The host event that says when, and for which module and line, the work was issued."""
        origin = np.where(self.call >= 0, self.call, self.operator)
        return origin if self.captured is None else np.where(self.captured >= 0, self.captured, origin)

    @property
    def charged(self) -> Array:
        """The host event whose device time the work counts as: its operator, or for a graph's kernel its launch."""
        return np.where(self.operator >= 0, self.operator, self.call)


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
        if np.count_nonzero(claimed[checkable] != operator[checkable]) <= _MOST_WRONG_IDS * np.count_nonzero(checkable):
            plausible = ~launched & (pick(events.start, claimed) <= work.start)
            operator[plausible] = claimed[plausible]
    _report_broken_links(recording, call)
    return Launches(call, operator, _issue_times(recording, np.where(call >= 0, call, operator)))


def move_calls_to_their_operators(events: Events) -> None:
    """Put runtime calls on their operators' threads, since CUPTI and torch can give one thread two ids."""
    calls = np.flatnonzero(events.kind == EventKind.RUNTIME)
    calls = calls[~np.isin(events.thread[calls], events.thread[events.kind != EventKind.RUNTIME])]
    if len(calls):
        named = _named_operators(events, calls)
        events.thread[calls[named >= 0]] = events.thread[named[named >= 0]]


def operators_of(events: Events, tree: Tree, calls: Array) -> Array:
    """Find the operator of each runtime call. With times in whole microseconds, only its id tells neighbours apart."""
    named = _named_operators(events, calls)
    return np.where(named >= 0, named, tree.nearest(events.kind == EventKind.OPERATOR)[calls])


def graph_captures(recording: Recording) -> Intervals:
    """Return the times during which a CUDA graph was being captured, when launches run nothing."""
    starts = np.sort(recording.events.start[named(recording, lambda name: "StreamBeginCapture" in name)])
    ends = np.sort(recording.events.start[named(recording, lambda name: "StreamEndCapture" in name)])
    return Intervals(starts, np.append(ends, np.iinfo(np.int64).max)[np.searchsorted(ends, starts)])


def stream_ids(work: DeviceEvents) -> Array:
    """Number the streams so that those of different devices differ."""
    return work.device.astype(np.int64) << 32 | work.stream & 0xFFFFFFFF


def _named_operators(events: Events, calls: Array) -> Array:
    """Find the operator that each runtime call names. Some traces misuse that id, so times must agree too."""
    named = find(events.external_id, np.flatnonzero(events.kind != EventKind.RUNTIME), events.external_id[calls])
    named[(events.start[calls] < events.start[named]) | (events.start[calls] > events.end[named])] = -1
    return named


def _issue_times(recording: Recording, origin: Array) -> Array:
    """Work that has no host event is taken to have been issued between its neighbours on the stream."""
    work = recording.device_events
    issued = pick(recording.events.start, origin)
    is_known = issued >= 0
    if is_known.all() or not is_known.any():
        return np.where(is_known, issued, work.start)
    streams, zero = stream_ids(work), work.start.min()
    order = np.lexsort((work.start, streams))
    for _, part in group_slices(streams[order]):
        rows = order[part]
        known, unknown = np.flatnonzero(is_known[rows]), np.flatnonzero(~is_known[rows])
        issued[rows[unknown]] = work.start[rows[unknown]]
        if len(between := unknown[(unknown > known.min(initial=len(rows))) & (unknown < known.max(initial=0))]):
            spread = zero + np.interp(between, known, issued[rows[known]] - zero).astype(np.int64)
            issued[rows[between]] = np.minimum(spread, work.start[rows[between]])
    issued[~is_known & (work.start < work.start[is_known].min())] = _BEFORE_THE_CAPTURE
    return issued


def _report_broken_links(recording: Recording, call: Array) -> None:
    events, work = recording.events, recording.device_events
    recording.warn(
        KERNELS_WITHOUT_LAUNCH,
        int(np.count_nonzero(call < 0)),
        "Some kernels or copies have no launch call in the capture. They count as busy time, but may have no operator.",
    )
    lead = (pick(events.start, call) - work.start)[call >= 0]
    recording.warn(
        KERNEL_BEFORE_LAUNCH,
        int(np.count_nonzero(lead > 0)),
        f"Device events start up to {lead.max(initial=0) / 1000:.1f} us before their launch: the host and "
        "device clocks are skewed. The links are kept.",
    )
    launches = np.flatnonzero(named(recording, LAUNCHES_A_KERNEL.search, EventKind.RUNTIME) & (events.correlation >= 0))
    launches = launches[containing(graph_captures(recording), events.start[launches]) < 0]
    launched = distinct(events.correlation[launches])
    recording.warn(
        LAUNCHES_WITHOUT_KERNEL,
        int(np.count_nonzero(find(work.correlation, np.arange(len(work)), launched) < 0)),
        "Some launches have no kernel in the capture, so device time is understated.",
    )
