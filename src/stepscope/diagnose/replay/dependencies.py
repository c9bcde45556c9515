"""What each piece of device work waits for, and which calls make the host wait.

Where the capture says which stream or event a sync names, that decides. Otherwise a dependency is guessed from the
order of calls. Either is kept only if the recorded times agree with it.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stepscope.diagnose.replay.named_waits import NamedWaits, named_waits
from stepscope.diagnose.replay.recorded_steps import RecordedSteps
from stepscope.ingest.derive.device.syncs import sync_kind
from stepscope.ingest.derive.nesting import thread_slices
from stepscope.store.arrays import Array, pick

_FREES = re.compile(r"(?:cuda|hip)Free(?:Host)?")
_PROMPT_NS = 30_000  # what follows this soon was waiting for it
_WAKING_NS = 4 * _PROMPT_NS  # the host takes longer to notice
_SKEW_NS = 1_000_000  # by which the device's clock may be ahead of the host's
_SLOW_COPY_CALL_NS = 100_000
_STAGED_BYTES = 65_536  # a smaller pageable copy to the device is queued with its data
_UNEXPLAINED_NS = 1_000_000
_FULL_QUEUE = 256
_MOSTLY = 0.9
_BEFORE_THE_CAPTURE = -(2**60)


class Wait(NamedTuple):
    """The call is blocked until `until`, and the rest of it is the host's own work."""

    call: int
    until: int
    work: list[int]
    cause: str  # `sync`, `copy`, `queue` (too many launches are pending) or `blocking` (every launch waits)
    for_start: bool = False


@dataclass
class Dependencies:
    """By row of `Stretch.work`. `issued` is the host's time when it was handed to the device."""

    issued: Array
    previous: Array
    others: dict[int, list[int]] = field(default_factory=dict)
    not_before: dict[int, int] = field(default_factory=dict)  # where a stream's backlog begins
    unexplained: dict[int, int] = field(default_factory=dict)  # how long it waited for work that the capture lacks
    waits: list[Wait] = field(default_factory=list)
    latency_ns: float = 0  # from being issued to starting, on an idle stream
    gap_ns: float = 0  # between two that are queued


def find_dependencies(stretch: RecordedSteps, threads: list[int]) -> Dependencies:
    events, work = stretch.events, stretch.work
    launch, start, end = work["launch"], work["start"], work["end"]
    previous = np.arange(len(start)) - 1
    previous[np.diff(work["stream"], prepend=-1) != 0] = -1
    if not stretch.has_device:
        return Dependencies(start, previous)
    own_waits = _waits_for_own_work(stretch, threads)
    called = pick(events["start"], launch)
    issued = np.where(launch >= 0, np.minimum(pick(events["end"], launch), start).clip(min=called), start)
    for wait in own_waits:
        issued[wait.work] = called[wait.work]
    gap = start - pick(end, previous, _BEFORE_THE_CAPTURE)
    streams = [rows for _, rows in thread_slices(work["stream"])]
    for rows in streams:
        # Without a launch it was queued before the capture, or else it is taken to be issued as it starts.
        is_queued = (launch[rows] < 0) & ((gap[rows] < _PROMPT_NS) | (np.cumsum(launch[rows] >= 0) == 0))
        issued[rows] = np.maximum.accumulate(np.where(is_queued, _BEFORE_THE_CAPTURE, issued[rows]))

    found = Dependencies(issued, previous)
    was_queued = (previous >= 0) & (issued < pick(end, previous))
    found.gap_ns = _typical(gap[was_queued & (abs(gap) < _PROMPT_NS)])
    found.latency_ns = _typical((start - issued)[~was_queued & (launch >= 0) & (start - issued < _PROMPT_NS)])
    named = named_waits(stretch, issued)
    _link_streams(stretch, found, streams, named)
    _note_unexplained_waits(stretch, found)
    found.waits = own_waits + _syncs(stretch, found, streams, threads, named)
    found.waits += _full_queue(stretch, found, threads)
    return found


def _typical(lengths: Array) -> float:
    return float(lengths.mean()) if len(lengths) else 0


def _waits_for_own_work(stretch: RecordedSteps, threads: list[int]) -> list[Wait]:
    events, work = stretch.events, stretch.work
    launch = work["launch"]
    on_line = (launch >= 0) & np.isin(pick(events["thread"], launch), threads)
    called, returned = pick(events["start"], launch), pick(events["end"], launch)
    is_copy = pick(stretch.named(events, lambda name: "Memcpy" in name), launch, False)
    is_pageable = stretch.named(work, lambda name: "Pageable" in name)
    is_small = stretch.named(work, lambda name: "HtoD" in name) & (work["bytes"] >= 0)
    is_small &= work["bytes"] <= _STAGED_BYTES
    blocks = pick(stretch.named(events, lambda name: "Async" not in name), launch, False) | (is_pageable & ~is_small)
    blocks |= returned - called > _SLOW_COPY_CALL_NS
    blocks &= on_line & is_copy & (work["start"] <= returned)
    kernels = on_line & ~is_copy
    outlasted = kernels & (work["end"] <= returned)
    if np.count_nonzero(outlasted) > max(_MOSTLY * np.count_nonzero(kernels), 8):
        blocks |= outlasted
    waits = {}
    for row in np.flatnonzero(blocks).tolist():
        for_start = bool(work["end"][row] > returned[row])
        until = max(int(work["start" if for_start else "end"][row]), int(called[row]))
        waits[launch[row]] = Wait(int(launch[row]), until, [row], "copy" if is_copy[row] else "blocking", for_start)
    return list(waits.values())


def _last_issued(found: Dependencies, streams: list[slice], times: Array) -> Array:
    """A row for each time and a column for each stream."""
    counts = np.array([np.searchsorted(found.issued[rows], times, side="right") for rows in streams]).T
    last: Array = np.where(counts > 0, counts - 1 + [rows.start for rows in streams], -1)
    return last


def _link_streams(stretch: RecordedSteps, found: Dependencies, streams: list[slice], named: NamedWaits) -> None:
    events, work = stretch.events, stretch.work
    if len(streams) < 2:
        return
    start, end, by_issue = work["start"], work["end"], np.lexsort((work["start"], found.issued))
    place = np.argsort(by_issue)

    def link(later: Array, earlier: Array, slack: int = 0) -> None:
        agrees = (earlier >= 0) & (end[earlier] <= start[later] + slack) & (place[earlier] < place[later])
        agrees &= work["stream"][earlier] != work["stream"][later]
        for row, other in zip(later[agrees].tolist(), earlier[agrees].tolist(), strict=True):
            found.others.setdefault(row, []).append(other)

    pairs = [(row, other) for row, others in named.of_work.items() for other in set(others)]
    waiting, earlier = np.array(pairs, np.int64).reshape(-1, 2).T
    link(waiting, earlier, slack=_PROMPT_NS)
    ready = np.maximum(found.issued + found.latency_ns, pick(end, found.previous) + found.gap_ns)
    for row, others in found.others.items():
        ready[row] = max(ready[row], end[others].max() + found.gap_ns)

    if (stretch.syncs["kind"] == "stream_wait").any():  # Kineto leaves out only the waits of streams without work
        waiting, since = np.array(named.unknown_events, np.int64).reshape(-1, 2).T
    else:  # the next launch after a call that makes one stream wait for another, and every collective
        asked = events["start"][stretch.named(events, lambda name: sync_kind(name) == "stream_wait")]
        following = np.searchsorted(found.issued[by_issue], asked)
        collectives = np.flatnonzero(work["role"] == "communication")
        waiting = np.union1d(by_issue[following[following < len(start)]], collectives)
        since = found.issued[waiting]
    for earlier in _last_issued(found, streams, since).T:
        link(waiting, earlier)
    # Work that still starts late, just as another stream's ends. Nothing records a graph's edges, or a full device.
    late = np.flatnonzero(start - ready > _PROMPT_NS)
    for rows in streams:
        earlier = np.searchsorted(np.maximum.accumulate(end[rows]), start[late], side="right") - 1
        earlier = np.where(earlier >= 0, earlier + rows.start, -1)
        link(late, np.where(end[earlier] > ready[late], earlier, -1))


def _note_unexplained_waits(stretch: RecordedSteps, found: Dependencies) -> None:
    start, end = stretch.work["start"], stretch.work["end"]
    ready = np.maximum(found.issued, pick(end, found.previous, _BEFORE_THE_CAPTURE))
    for row, others in found.others.items():
        ready[row] = max(ready[row], end[others].max())
    for row in np.flatnonzero(start - ready > _UNEXPLAINED_NS).tolist():
        if ready[row] == _BEFORE_THE_CAPTURE:
            found.not_before[row] = int(start[row])
        else:
            found.unexplained[row] = int(start[row] - ready[row])


def _syncs(
    stretch: RecordedSteps, found: Dependencies, streams: list[slice], threads: list[int], named: NamedWaits
) -> list[Wait]:
    events, end = stretch.events, stretch.work["end"]
    for_all = stretch.named(events, lambda name: sync_kind(name) == "device" or _FREES.fullmatch(name))
    is_sync = (for_all | stretch.named(events, lambda name: sync_kind(name) in ("stream", "event"))) & events[
        "is_runtime"
    ]
    calls = np.flatnonzero(is_sync & np.isin(events["thread"], threads))
    by_end = np.argsort(end)
    waits = []
    for call, last in zip(calls.tolist(), _last_issued(found, streams, events["start"][calls]), strict=True):
        called, returned = int(events["start"][call]), int(events["end"][call])
        if call in named.of_calls:
            awaited = [row for row in named.of_calls[call] if end[row] <= returned + _SKEW_NS]
            is_explained = returned - end[awaited].max(initial=called) <= _WAKING_NS
        else:
            last = last[last >= 0]
            likely = last if for_all[call] else last[np.argsort(found.issued[last])[-1:]]
            awaited, is_explained = likely[end[likely] <= returned + _PROMPT_NS * for_all[call]].tolist(), False
        latest = int(by_end[np.searchsorted(end, returned, side="right", sorter=by_end) - 1])
        ends_it = max(called, returned - _WAKING_NS) < end[latest] <= returned and found.issued[latest] <= called
        if ends_it and not is_explained:
            awaited.append(latest)
        if awaited:
            waits.append(Wait(call, int(np.clip(end[awaited].max(), called, returned)), awaited, "sync"))
    return waits


def _full_queue(stretch: RecordedSteps, found: Dependencies, threads: list[int]) -> list[Wait]:
    """The driver holds only so many launches. The next returns when an earlier one is done."""
    events, end = stretch.events, stretch.work["end"]
    calls = np.flatnonzero(events["is_runtime"] & np.isin(events["thread"], threads))
    calls = np.setdiff1d(calls, [wait.call for wait in found.waits])
    called, returned, by_end = events["start"][calls], events["end"][calls], np.argsort(end)
    pending = np.searchsorted(np.sort(found.issued), called) - np.searchsorted(end[by_end], called)
    latest = by_end[np.searchsorted(end[by_end], returned, side="right") - 1]
    blocked = (pending >= _FULL_QUEUE) & (end[latest] - called > _PROMPT_NS) & (end[latest] <= returned)
    blocked &= found.issued[latest] <= called
    pairs = zip(calls[blocked].tolist(), latest[blocked].tolist(), strict=True)
    return [Wait(call, int(end[row]), [row], "queue") for call, row in pairs]
