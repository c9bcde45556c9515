"""How much was alive at each moment of one device's history."""

import numpy as np

from stepscope.contract.layout import Category
from stepscope.ingest.derive.memory.blocks import BEFORE, Blocks, unreported
from stepscope.ingest.derive.memory.origins import NEVER, Origins
from stepscope.ingest.memory_recording import HOST, History, Storages
from stepscope.ingest.recording import joined
from stepscope.store.arrays import Array, distinct, pick, sum_by
from stepscope.store.intervals import Intervals
from stepscope.store.memory_schema import MOST_TIMELINE_POINTS


class Replay:
    """A moment is a place in the order of changes, since many can share a time. Moment 0 is the history's start.

    A block is alive from the moment `born` up to, but not at, the moment `freed`.
    """

    def __init__(self, history: History, device: int, changes: Origins, blocks: Blocks) -> None:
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
        if device != HOST:  # whose totals go stale between windows
            self._follow_totals(history, device, changes, of_change)
        self.peak = int(self.level.argmax())

    def alive_at(self, moment: int) -> Array:
        alive: Array = (self.born <= moment) & (moment < self.freed)
        return alive

    def moments_at(self, times: Array | int) -> Array:
        """The last moment by each time."""
        moments: Array = (np.searchsorted(self.times, times, "right") - 1).clip(min=0)
        return moments

    def outline(self) -> tuple[Array, list[Array]]:
        """Few enough moments to draw, the peak among them, and each category's bytes at those."""
        moments = np.arange(len(self.times))
        if len(moments) > MOST_TIMELINE_POINTS:
            parts = np.array_split(moments, MOST_TIMELINE_POINTS // 2 - 1)
            extremes = [part[[self.level[part].argmin(), self.level[part].argmax()]] for part in parts]
            moments = distinct(np.concatenate([*extremes, moments[[0, -1]]]))
        return moments, [self._level_of(self.blocks.category == category)[moments] for category in Category]

    def during(self, spans: Intervals) -> tuple[Array, Array, Array]:
        """For each span, the bytes allocated, the bytes freed, and the highest rise above the level at its start."""
        before, last = self.moments_at(spans.start - 1), self.moments_at(spans.end)
        change = np.diff(self.level, prepend=self.level[0])
        allocated, freed = np.cumsum(change.clip(min=0)), np.cumsum(-change.clip(max=0))
        order = np.argsort(before, kind="stable")  # since what lies between two spans is reduced too
        highest = np.empty(len(spans), np.int64)
        bounds = np.stack([before[order], last[order] + 1], axis=1).ravel()
        highest[order] = np.maximum.reduceat(np.append(self.level, 0), bounds)[::2]
        return allocated[last] - allocated[before], freed[last] - freed[before], highest - self.level[before]

    def _level_of(self, rows: Array | slice) -> Array:
        size, count = self.blocks.bytes[rows], len(self.times) + 1
        return np.cumsum(sum_by(self.born[rows], size, count) - sum_by(self.freed[rows], size, count))[:-1]

    def _follow_totals(self, history: History, device: int, changes: Origins, of_change: Array) -> None:
        """What the allocator counts beyond the known blocks is there all the same, as blocks without an owner."""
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
        none = np.full(len(born), -1)
        start, end = np.where(born > 0, self.times[born], BEFORE), np.append(self.times, NEVER)[freed]
        unknown = Storages(start, end, none + 1 + device, none, missing[born], none + 1 + Category.UNKNOWN, *[none] * 3)
        self.blocks = joined(self.blocks, unreported(unknown))
        self.born, self.freed = np.append(self.born, born), np.append(self.freed, freed)
        self.level += missing
