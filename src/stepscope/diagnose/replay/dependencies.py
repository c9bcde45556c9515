"""What each piece of device work waits for, and which calls make the host wait.

Where the capture says which stream or event a sync names, that decides. Otherwise a dependency is guessed from the
order of calls. Either is kept only if the recorded times agree with it.
"""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from stepscope.diagnose import assumptions
from stepscope.diagnose.replay.named_waits import NamedWaits, named_waits
from stepscope.diagnose.replay.recorded_steps import RecordedSteps
from stepscope.ingest.derive.device.syncs import sync_kind
from stepscope.ingest.derive.filters import group_slices
from stepscope.store.arrays import Array, pick

_FREES = re.compile(r"(?:cuda|hip)Free(?:Host)?")
_UNEXPLAINED_NS = 1_000_000  # A longer delay with no recorded reason is kept in the replay.
# Every launch blocks if this share of the kernels, and more than a few, end before their launch returns.
_NEARLY_ALL = 0.9
_FEW_KERNELS = 8
_BEFORE_THE_CAPTURE = -(2**60)


class Wait(NamedTuple):
    """A call that blocks the host until `until`, when `work` is done. The rest of the call is the host's own work."""

    call: int
    until: int
    work: list[int]
    # `queue` means that too many launches are pending, and `blocking` that every launch waits for its kernel.
    cause: Literal["sync", "copy", "queue", "blocking"]
    for_start: bool = False  # The call returns as soon as the work starts.


@dataclass
class Dependencies:
    """What each row of `RecordedSteps.work` comes after, and the host's waits."""

    issued: Array  # The host's time when it was handed to the device.
    previous: Array  # The row before it on its stream, or -1.
    others: dict[int, list[int]] = field(default_factory=dict)  # The rows on other streams that it waits for.
    not_before: dict[int, int] = field(default_factory=dict)  # Its start, if a stream's backlog begins with it.
    unexplained: dict[int, int] = field(default_factory=dict)  # How long it waited for work that the capture lacks.
    waits: list[Wait] = field(default_factory=list)
    latency_ns: float = 0  # The mean time from being issued to starting, on an idle stream.
    gap_ns: float = 0  # The mean time between two pieces of work that are queued.


def find_dependencies(recorded: RecordedSteps, threads: list[int]) -> Dependencies:
    events, work = recorded.events, recorded.work
    launch, start, end = work["launch"], work["start"], work["end"]
    previous = np.arange(len(start)) - 1
    previous[np.diff(work["stream"], prepend=-1) != 0] = -1
    if not recorded.has_device:
        return Dependencies(start, previous)
    own_waits = _waits_for_own_work(recorded, threads)
    called = pick(events["start"], launch)
    issued = np.where(launch >= 0, np.minimum(pick(events["end"], launch), start).clip(min=called), start)
    for wait in own_waits:
        issued[wait.work] = called[wait.work]
    gap = start - pick(end, previous, _BEFORE_THE_CAPTURE)
    streams = [rows for _, rows in group_slices(work["stream"])]
    for rows in streams:
        # Without a launch it was queued before the capture, or else it is taken to be issued as it starts.
        is_queued = (launch[rows] < 0) & ((gap[rows] < assumptions.PROMPT_NS) | (np.cumsum(launch[rows] >= 0) == 0))
        issued[rows] = np.maximum.accumulate(np.where(is_queued, _BEFORE_THE_CAPTURE, issued[rows]))

    found = Dependencies(issued, previous)
    was_queued = (previous >= 0) & (issued < pick(end, previous))
    found.gap_ns = _mean_or_zero(gap[was_queued & (abs(gap) < assumptions.PROMPT_NS)])
    found.latency_ns = _mean_or_zero(
        (start - issued)[~was_queued & (launch >= 0) & (start - issued < assumptions.PROMPT_NS)]
    )
    named = named_waits(recorded, issued)
    _link_streams(recorded, found, streams, named)
    _note_unexplained_waits(recorded, found)
    found.waits = own_waits + _syncs(recorded, found, streams, threads, named)
    found.waits += _full_queue(recorded, found, threads)
    return found


def _mean_or_zero(lengths: Array) -> float:
    return float(lengths.mean()) if len(lengths) else 0


def _waits_for_own_work(recorded: RecordedSteps, threads: list[int]) -> list[Wait]:
    """Find the calls that wait for the copy or the kernel that they launch."""
    events, work = recorded.events, recorded.work
    launch = work["launch"]
    on_line = (launch >= 0) & np.isin(pick(events["thread"], launch), threads)
    called, returned = pick(events["start"], launch), pick(events["end"], launch)
    is_copy = pick(recorded.named(events, lambda name: "Memcpy" in name), launch, False)
    is_pageable = recorded.named(work, lambda name: "Pageable" in name)
    is_small = recorded.named(work, lambda name: "HtoD" in name) & (work["bytes"] >= 0)
    is_small &= work["bytes"] <= assumptions.STAGED_COPY_BYTES
    blocks = pick(recorded.named(events, lambda name: "Async" not in name), launch, False) | (is_pageable & ~is_small)
    blocks |= returned - called > assumptions.BLOCKED_COPY_CALL_NS
    blocks &= on_line & is_copy & (work["start"] <= returned)
    kernels = on_line & ~is_copy
    outlasted = kernels & (work["end"] <= returned)
    if np.count_nonzero(outlasted) > max(_NEARLY_ALL * np.count_nonzero(kernels), _FEW_KERNELS):
        blocks |= outlasted
    waits = {}
    for row in np.flatnonzero(blocks).tolist():
        for_start = bool(work["end"][row] > returned[row])
        until = max(int(work["start" if for_start else "end"][row]), int(called[row]))
        waits[launch[row]] = Wait(int(launch[row]), until, [row], "copy" if is_copy[row] else "blocking", for_start)
    return list(waits.values())


def _last_issued(found: Dependencies, streams: list[slice], times: Array) -> Array:
    """Return the last work issued by then, or -1, with a row for each time and a column for each stream."""
    counts = np.array([np.searchsorted(found.issued[rows], times, side="right") for rows in streams]).T
    last: Array = np.where(counts > 0, counts - 1 + [rows.start for rows in streams], -1)
    return last


def _link_streams(recorded: RecordedSteps, found: Dependencies, streams: list[slice], named: NamedWaits) -> None:
    """Fill in `found.others`: first from the waits that the capture names, and then by guessing."""
    events, work = recorded.events, recorded.work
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
    link(waiting, earlier, slack=assumptions.PROMPT_NS)
    ready = np.maximum(found.issued + found.latency_ns, pick(end, found.previous) + found.gap_ns)
    for row, others in found.others.items():
        ready[row] = max(ready[row], end[others].max() + found.gap_ns)

    if (recorded.syncs["kind"] == "stream_wait").any():  # Kineto leaves out only the waits of streams without work.
        waiting, since = np.array(named.unknown_events, np.int64).reshape(-1, 2).T
    else:  # Suspect every collective, and the next launch after a call that makes one stream wait for another.
        asked = events["start"][recorded.named(events, lambda name: sync_kind(name) == "stream_wait")]
        following = np.searchsorted(found.issued[by_issue], asked)
        collectives = np.flatnonzero(work["role"] == "communication")
        waiting = np.union1d(by_issue[following[following < len(start)]], collectives)
        since = found.issued[waiting]
    for earlier in _last_issued(found, streams, since).T:
        link(waiting, earlier)
    # Nothing records a graph's edges or a full device, so work that still starts late waited for what had just ended.
    late = np.flatnonzero(start - ready > assumptions.PROMPT_NS)
    for rows in streams:
        earlier = np.searchsorted(np.maximum.accumulate(end[rows]), start[late], side="right") - 1
        earlier = np.where(earlier >= 0, earlier + rows.start, -1)
        link(late, np.where(end[earlier] > ready[late], earlier, -1))


def _note_unexplained_waits(recorded: RecordedSteps, found: Dependencies) -> None:
    start, end = recorded.work["start"], recorded.work["end"]
    ready = np.maximum(found.issued, pick(end, found.previous, _BEFORE_THE_CAPTURE))
    for row, others in found.others.items():
        ready[row] = max(ready[row], end[others].max())
    for row in np.flatnonzero(start - ready > _UNEXPLAINED_NS).tolist():
        if ready[row] == _BEFORE_THE_CAPTURE:
            found.not_before[row] = int(start[row])
        else:
            found.unexplained[row] = int(start[row] - ready[row])


def _syncs(
    recorded: RecordedSteps, found: Dependencies, streams: list[slice], threads: list[int], named: NamedWaits
) -> list[Wait]:
    events, end = recorded.events, recorded.work["end"]
    for_all = recorded.named(events, lambda name: sync_kind(name) == "device" or _FREES.fullmatch(name))
    is_sync = for_all | recorded.named(events, lambda name: sync_kind(name) in ("stream", "event"))
    calls = np.flatnonzero(is_sync & events["is_runtime"] & np.isin(events["thread"], threads))
    by_end = np.argsort(end)
    waits = []
    for call, last in zip(calls.tolist(), _last_issued(found, streams, events["start"][calls]), strict=True):
        called, returned = int(events["start"][call]), int(events["end"][call])
        if call in named.of_calls:
            awaited = [row for row in named.of_calls[call] if end[row] <= returned + assumptions.CLOCK_SKEW_NS]
            is_explained = returned - end[awaited].max(initial=called) <= assumptions.HOST_WAKING_NS
        else:
            last = last[last >= 0]
            likely = last if for_all[call] else last[np.argsort(found.issued[last])[-1:]]
            slack = assumptions.PROMPT_NS if for_all[call] else 0
            awaited, is_explained = likely[end[likely] <= returned + slack].tolist(), False
        latest = int(by_end[np.searchsorted(end, returned, side="right", sorter=by_end) - 1])
        ends_it = (
            max(called, returned - assumptions.HOST_WAKING_NS) < end[latest] <= returned
            and found.issued[latest] <= called
        )
        if ends_it and not is_explained:
            awaited.append(latest)
        if awaited:
            waits.append(Wait(call, int(np.clip(end[awaited].max(), called, returned)), awaited, "sync"))
    return waits


def _full_queue(recorded: RecordedSteps, found: Dependencies, threads: list[int]) -> list[Wait]:
    """The driver holds only so many launches, so the next call returns when an earlier one is done."""
    events, end = recorded.events, recorded.work["end"]
    calls = np.flatnonzero(events["is_runtime"] & np.isin(events["thread"], threads))
    calls = np.setdiff1d(calls, [wait.call for wait in found.waits])
    called, returned, by_end = events["start"][calls], events["end"][calls], np.argsort(end)
    pending = np.searchsorted(np.sort(found.issued), called) - np.searchsorted(end[by_end], called)
    latest = by_end[np.searchsorted(end[by_end], returned, side="right") - 1]
    blocked = (
        (pending >= assumptions.FULL_LAUNCH_QUEUE)
        & (end[latest] - called > assumptions.PROMPT_NS)
        & (end[latest] <= returned)
    )
    blocked &= found.issued[latest] <= called
    pairs = zip(calls[blocked].tolist(), latest[blocked].tolist(), strict=True)
    return [Wait(call, int(end[row]), [row], "queue") for call, row in pairs]
