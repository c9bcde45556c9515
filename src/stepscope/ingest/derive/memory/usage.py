"""Plays each of a recording's histories through on each device, to find the bytes in use at every moment."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from stepscope.contract.layout import Category
from stepscope.ingest.derive.attribution.host_events import AttributedEvents
from stepscope.ingest.derive.memory.blocks import BEFORE, Blocks, blocks_of
from stepscope.ingest.derive.memory.origins import NEVER, Origins, origins_of
from stepscope.ingest.derive.timeline import StepTimeline
from stepscope.ingest.recording import HOST, FailedAllocation, MemoryHistory, Recording, joined
from stepscope.store.arrays import Array, distinct, pick, sum_by
from stepscope.store.intervals import Intervals
from stepscope.store.schema import MOST_TIMELINE_POINTS

# torch's profiler starts a little before a window is said to, and stops a little after.
_MARGIN_NS = 1_000_000


class UsageCurve:
    """The bytes in use on one device at each moment of a history.

    A moment is a place in the order of changes, since many can share a time. Moment 0 is the history's start. A
    block is alive from the moment `born` up to, but not at, the moment `freed`.
    """

    def __init__(self, history: MemoryHistory, device: int, changes: Origins, blocks: Blocks) -> None:
        blocks.end[blocks.end > history.end_ns] = NEVER
        is_seen_late = (blocks.allocation < 0) & (blocks.start != BEFORE)
        is_seen_dead = (blocks.free < 0) & (blocks.end != NEVER)
        times = np.concatenate([changes.start, blocks.start[is_seen_late], blocks.end[is_seen_dead]])
        order = np.argsort(times, kind="stable")
        moments = np.empty(len(times), np.int64)
        moments[order] = np.arange(1, len(times) + 1)
        of_change, of_late, of_dead = np.split(moments, np.cumsum([len(changes), np.count_nonzero(is_seen_late)]))
        self.blocks, self.times = blocks, np.append(history.start_ns, times[order].clip(min=history.start_ns))
        self.born = np.where(blocks.start == BEFORE, 0, pick(of_change, blocks.allocation, 0))
        self.freed = pick(of_change, blocks.free, len(self.times))
        self.born[is_seen_late], self.freed[is_seen_dead] = of_late, of_dead
        self.freed = np.maximum(self.freed, self.born)
        self.level = self._level_of(slice(None))
        self.reserved = np.full(len(self.times), -1)
        if device != HOST:  # The host's totals go stale between windows.
            self._follow_totals(history, device, changes, of_change)
        self.peak = int(self.level.argmax())

    def alive_at(self, moment: int) -> Array:
        alive: Array = (self.born <= moment) & (moment < self.freed)
        return alive

    def moments_at(self, times: Array | int) -> Array:
        """Return the last moment at or before each time."""
        moments: Array = (np.searchsorted(self.times, times, "right") - 1).clip(min=0)
        return moments

    def outline(self) -> tuple[Array, list[Array]]:
        """Choose few enough moments to draw, the peak among them, and return each category's bytes at those."""
        moments = np.arange(len(self.times))
        if len(moments) > MOST_TIMELINE_POINTS:
            parts = np.array_split(moments, MOST_TIMELINE_POINTS // 2 - 1)
            extremes = [part[[self.level[part].argmin(), self.level[part].argmax()]] for part in parts]
            moments = distinct(np.concatenate([*extremes, moments[[0, -1]]]))
        return moments, [self._level_of(self.blocks.category == category)[moments] for category in Category]

    def during(self, spans: Intervals) -> tuple[Array, Array, Array]:
        """Return for each span the bytes allocated, the bytes freed, and the highest rise above its starting level."""
        before, last = self.moments_at(spans.start - 1), self.moments_at(spans.end)
        change = np.diff(self.level, prepend=self.level[0])
        allocated, freed = np.cumsum(change.clip(min=0)), np.cumsum(-change.clip(max=0))
        order = np.argsort(before, kind="stable")  # `reduceat` also passes over what lies between two spans.
        highest = np.empty(len(spans), np.int64)
        bounds = np.stack([before[order], last[order] + 1], axis=1).ravel()
        highest[order] = np.maximum.reduceat(np.append(self.level, 0), bounds)[::2]
        return allocated[last] - allocated[before], freed[last] - freed[before], highest - self.level[before]

    def _level_of(self, rows: Array | slice) -> Array:
        size, count = self.blocks.bytes[rows], len(self.times) + 1
        return np.cumsum(sum_by(self.born[rows], size, count) - sum_by(self.freed[rows], size, count))[:-1]

    def _follow_totals(self, history: MemoryHistory, device: int, changes: Origins, of_change: Array) -> None:
        """Add what the allocator counts beyond the known blocks, as blocks without an owner."""
        latest = (np.searchsorted(of_change, np.arange(len(self.times)), "right") - 1).clip(min=0)
        missing = np.zeros(len(self.times), np.int64)
        held = [segment.bytes for segment in history.segments if segment.device == device]
        if changes:
            self.reserved = np.where(changes.reserved > 0, changes.reserved, -1)[latest]
            missing = np.where(changes.allocated >= 0, changes.allocated - self.level[of_change], 0)[latest]
        elif held:
            self.reserved[:] = sum(held)
        for allocated, reserved in (totals for number, *totals in history.totals if number == device):
            missing[:], self.reserved[:] = allocated - self.level[-1], reserved
        missing = missing.clip(min=0)
        turns = np.flatnonzero(np.diff(missing, prepend=-1))
        born, freed = (each[missing[turns] > 0] for each in (turns, np.append(turns[1:], len(missing))))
        start, end = np.where(born > 0, self.times[born], BEFORE), np.append(self.times, NEVER)[freed]
        unknown = Blocks.of(start, end, device=device, bytes=missing[born], category=Category.UNKNOWN)
        self.blocks = joined(self.blocks, unknown)
        self.born, self.freed = np.append(self.born, born), np.append(self.freed, freed)
        self.level += missing


@dataclass
class DeviceHistory:
    """One device's part of a history. `phase` and `operator` say where each of its blocks was made."""

    history: MemoryHistory
    device: int
    usage: UsageCurve
    phase: Array
    operator: Array


def device_histories(recording: Recording, host: AttributedEvents, timeline: StepTimeline) -> list[DeviceHistory]:
    memory = recording.memory
    if not (host.recording.allocations or memory.histories or memory.failure):
        return []
    changes = origins_of(host, timeline)
    recorded = memory.histories
    if changes and not (recorded or recording.watch):
        recorded = [MemoryHistory("trace", int(changes.start[0]), int(changes.start[-1]))]
    histories = [each for history in recorded for each in _on_each_device(recording, history, changes)]
    for each in histories:
        _give_lines_to_state(host, each.usage.blocks)
    return [*histories, *(_at_failure(recording, memory.failure, histories) if memory.failure else ())]


def _on_each_device(recording: Recording, history: MemoryHistory, changes: Origins) -> Iterator[DeviceHistory]:
    first, stop = np.searchsorted(changes.start, [history.start_ns - _MARGIN_NS, history.end_ns + _MARGIN_NS])
    changes = changes.take(slice(first, stop))
    if changes:
        history = replace(history, end_ns=max(history.end_ns, int(changes.start[-1])))
    reserving = np.array([segment.device for segment in history.segments], np.int32)
    for device in distinct(np.concatenate([changes.device, history.storages.device, reserving])).tolist():
        own = changes.take(changes.device == device)
        yield _device_history(history, device, own, blocks_of(recording, history, device, own))


def _device_history(history: MemoryHistory, device: int, changes: Origins, blocks: Blocks) -> DeviceHistory:
    usage = UsageCurve(history, device, changes, blocks)
    made = np.where(usage.blocks.start == BEFORE, -1, usage.blocks.allocation)
    return DeviceHistory(history, device, usage, pick(changes.phase, made), pick(changes.operator, made))


def _give_lines_to_state(host: AttributedEvents, blocks: Blocks) -> None:
    """A module's parameters and their state were made long before, so they get the line that first uses the module."""
    module, site = host.attribution.module, host.attribution.site
    placed = np.flatnonzero((module >= 0) & (site >= 0))[::-1]
    first_site = np.full(len(host.recording.modules) + 1, -1)
    first_site[module[placed]] = site[placed]
    lacking = (blocks.site < 0) & (blocks.category <= Category.OPTIMIZER)
    blocks.site[lacking] = first_site[blocks.module[lacking]]


def _at_failure(
    recording: Recording, failure: FailedAllocation, histories: list[DeviceHistory]
) -> Iterator[DeviceHistory]:
    """Yield the state at a failed allocation. A history that covers it knows more than the count that was made then."""
    state = failure.state or MemoryHistory("out_of_memory", failure.time_ns, failure.time_ns, is_whole=True)
    for each in histories:
        lasts_until = each.history.end_ns if each.history.source == "window" else NEVER
        if each.device == failure.device and each.history.start_ns <= failure.time_ns <= lasts_until:
            moment = int(each.usage.moments_at(failure.time_ns))
            alive = np.flatnonzero(each.usage.alive_at(moment))
            blocks = each.usage.blocks.take(alive)
            blocks.start[:], blocks.end[:], blocks.allocation[:], blocks.free[:] = BEFORE, NEVER, -1, -1
            state = replace(state, totals=[], segments=state.segments or each.history.segments)
            usage = UsageCurve(state, each.device, Origins(), blocks)
            usage.reserved[:] = each.usage.reserved[moment]
            yield DeviceHistory(state, each.device, usage, each.phase[alive], each.operator[alive])
            return
    yield from _on_each_device(recording, state, Origins())
