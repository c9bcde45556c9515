"""Builds the tables of memory: histories, their blocks and levels, failed allocations, and leaks."""

from typing import Any

import numpy as np

from stepscope.contract.growth import LEAST_RISE, MEASURES, growth, undisturbed
from stepscope.ingest.derive.attribution.host_events import AttributedEvents, HostEvents, attribute_memory_window
from stepscope.ingest.derive.filters import spans_of
from stepscope.ingest.derive.memory.blocks import BEFORE, Blocks
from stepscope.ingest.derive.memory.origins import NEVER
from stepscope.ingest.derive.memory.usage import DeviceHistory, device_histories
from stepscope.ingest.derive.nesting import repeats
from stepscope.ingest.derive.tables.columns import NamedTables, cause_columns, when_columns
from stepscope.ingest.derive.timeline import BACKWARD, OPTIMIZER, StepTimeline
from stepscope.ingest.recording import HOST, EventKind, Recording, concatenated
from stepscope.store.arrays import Array, pick, sum_by
from stepscope.store.columns import Coded, Columns, Nullable, from_rows
from stepscope.store.schema import CATEGORIES

_KINDS = ("operator", "annotation", "module")
_MOST_READINGS = 2000


def memory_tables(host: HostEvents, timeline: StepTimeline) -> NamedTables:
    recording = host.recording
    allocating = attribute_memory_window(recording.memory.apart) if recording.memory.apart else host
    tables = _HistoryTables(host, device_histories(recording, allocating, timeline), timeline)
    yield "memory_histories", tables.histories()
    yield "blocks", tables.blocks()
    yield "memory_timeline", tables.levels()
    yield "memory_ranges", tables.ranges(allocating)
    yield "segments", tables.segments()
    yield "failed_allocations", tables.failures()
    yield "growth", _growth(recording, timeline)
    yield "keepers", _keepers(recording)


class _HistoryTables:
    def __init__(self, host: HostEvents, histories: list[DeviceHistory], timeline: StepTimeline) -> None:
        self._recording, self._modules = host.recording, host.modules
        self._histories, self._timeline = histories, timeline

    def histories(self) -> Columns:
        rows = np.array([self._peak(each) for each in self._histories], np.int64).reshape(-1, 10)
        device, earlier, peak, time, reserved, peak_reserved, phase, operator, module, site = rows.T.copy()
        facts = ("source", "window", "start_ns", "end_ns", "last_step_ns", "is_whole", "is_counted")
        return {
            "history": np.arange(len(device)),
            **{name: [getattr(each.history, name) for each in self._histories] for name in facts},
            "device": Nullable(device),
            "earlier_bytes": earlier,
            "peak_bytes": peak,
            "peak_ns": time,
            "reserved_bytes": Nullable(reserved),
            "peak_reserved_bytes": Nullable(peak_reserved),
            **self._origin_columns(time, phase, operator, module, site),
        }

    def blocks(self) -> Columns:
        blocks = concatenated([Blocks(), *(each.usage.blocks for each in self._histories)])
        parts = [
            (number, each.usage.alive_at(each.usage.peak), each.phase, each.operator)
            for number, each in enumerate(self._histories)
        ]
        history, at_peak, phase, operator = _stacked(parts, 4)
        return {
            "history": history,
            "address": Nullable(blocks.address),
            "bytes": blocks.bytes,
            "category": Coded(blocks.category, CATEGORIES),
            "name": Coded(blocks.name, list(self._recording.names)),
            "start_ns": Nullable(blocks.start),
            "end_ns": Nullable(np.where(blocks.end == NEVER, -1, blocks.end)),
            "at_peak": at_peak > 0,
            **self._origin_columns(blocks.start, phase, operator, blocks.module, blocks.site),
        }

    def levels(self) -> Columns:
        parts = []
        for number, each in enumerate(self._histories):
            usage, (moments, by_category) = each.usage, each.usage.outline()
            parts.append((number, usage.times[moments], usage.level[moments], usage.reserved[moments], *by_category))
        history, time, allocated, reserved, *sizes = _stacked(parts, 4 + len(CATEGORIES))
        step_row, phase = self._timeline.at(time)
        has_phases = self._recording.watch or (self._recording.events.kind == EventKind.OPERATOR).any()
        return {
            "history": history,
            "time_ns": time,
            **when_columns(self._timeline, step_row, phase if has_phases else np.full_like(phase, -1)),
            "allocated_bytes": allocated,
            "reserved_bytes": Nullable(reserved),
            **{f"{name}_bytes": size for name, size in zip(CATEGORIES, sizes, strict=True)},
        }

    def ranges(self, host: AttributedEvents) -> Columns:
        events, parts = host.recording.events, []
        is_call = repeats(host.tree) < 0 if self._histories else np.zeros(len(events), bool)
        by_kind = [spans_of(events, is_call & (events.kind == k)) for k in (EventKind.OPERATOR, EventKind.ANNOTATION)]
        for number, each in enumerate(self._histories):
            for kind, spans in enumerate([*by_kind, host.recording.module_calls]):
                inside = spans.take((spans.end >= each.history.start_ns) & (spans.start <= each.history.end_ns))
                if inside and each.history.source != "out_of_memory":
                    parts.append((number, kind, *_summed(inside.code, *each.usage.during(inside))))
        history, kind, code, calls, allocated, freed, peak = _stacked(parts, 7)
        is_module = kind == _KINDS.index("module")
        return {
            "history": history,
            "kind": Coded(kind, _KINDS),
            "name": Coded(np.where(is_module, -1, code), list(self._recording.names)),
            "module": Nullable(np.where(is_module, code, -1)),
            "calls": calls,
            "allocated_bytes": allocated,
            "freed_bytes": freed,
            "peak_bytes": peak,
        }

    def segments(self) -> Columns:
        rows = [
            (number, *segment[1:])
            for number, each in enumerate(self._histories)
            for segment in each.history.segments
            if segment.device == each.device
        ]
        return from_rows("segments", rows)

    def failures(self) -> Columns:
        failure = self._recording.memory.failure
        if not failure:
            return from_rows("failed_allocations", [])
        states = {
            each.device: number for number, each in enumerate(self._histories) if each.history.source == "out_of_memory"
        }
        steps = self._timeline.steps
        # A step that failed never ended, and so follows the last of them.
        numbers = [*steps.number.tolist(), int(steps.number[-1]) + 1 if steps else None]
        facts = ("time_ns", "count", "is_fatal", "requested_bytes", "resident_bytes", "message")
        return {
            **{name: [getattr(failure, name)] for name in facts},
            "device": [None if failure.device == HOST else failure.device],
            "history": [states.get(failure.device)],
            "step": [numbers[np.searchsorted(steps.end, failure.time_ns)]],
            **cause_columns(self._recording, self._modules, np.array([failure.module]), np.array([failure.site])),
        }

    @staticmethod
    def _peak(history: DeviceHistory) -> list[int]:
        usage, peak = history.usage, history.usage.peak
        last_made = np.append(np.flatnonzero((usage.born == peak) & (usage.blocks.start != BEFORE)), -1)[:1]
        origin = (history.phase, history.operator, usage.blocks.module, usage.blocks.site)
        levels = usage.level[0], usage.level[peak], usage.times[peak], usage.reserved[peak], usage.reserved.max()
        return [history.device, *levels, *(pick(column, last_made)[0] for column in origin)]

    def _origin_columns(self, time: Array, phase: Array, operator: Array, module: Array, site: Array) -> Columns:
        return {
            **when_columns(self._timeline, self._timeline.at(time)[0], phase),
            "operator": Coded(operator, list(self._recording.names)),
            **cause_columns(self._recording, self._modules, module, site),
        }


def _growth(recording: Recording, timeline: StepTimeline) -> Columns:
    if not recording.watch:
        return from_rows("growth", [])
    time, *sizes, follows_window = recording.watch.step_memory.T
    trains = timeline.split_steps()[:, [BACKWARD, OPTIMIZER]].any(axis=1)
    steps = np.searchsorted(timeline.steps.end[trains if trains.any() else slice(None)], time, "right")
    rows = []
    for measure, size in zip(MEASURES, sizes, strict=True):
        readings = undisturbed(np.stack([steps, size, follows_window], axis=1)[size >= 0].tolist())
        if found := growth(readings[:: -1 - len(readings) // _MOST_READINGS][::-1], LEAST_RISE[measure]):
            # The growth began that many steps ago, not counting the steps of any windows between.
            counted = np.cumsum(np.where(follows_window, 0, np.diff(steps, prepend=0)))
            rows.append((measure, *found, int(time[np.searchsorted(counted, counted[-1] - found.steps)])))
    return from_rows("growth", rows)


def _keepers(recording: Recording) -> Columns:
    sites = [*(site[:3] for site in recording.sites), (None, None, None)]
    return from_rows("keepers", [(*keeper[:-1], *sites[keeper.site]) for keeper in recording.memory.keepers])


def _stacked(parts: list[Any], width: int) -> Array:
    """Join parts that are each a list of columns, where a single value stands for all the rows of its part."""
    columns = [np.stack(np.broadcast_arrays(*part)).astype(np.int64) for part in parts]
    return np.concatenate([np.empty((width, 0), np.int64), *columns], axis=1)


def _summed(code: Array, allocated: Array, freed: Array, rise: Array) -> tuple[Array, ...]:
    """Return the codes that moved any memory, with their calls, bytes allocated, bytes freed and highest rise."""
    calls = np.bincount(code)
    sums, highest = [sum_by(code, each, len(calls)) for each in (allocated, freed)], np.zeros(len(calls), np.int64)
    np.maximum.at(highest, code, rise)
    used = np.flatnonzero(sums[0] + sums[1])
    return used, *(column[used] for column in (calls, *sums, highest))
