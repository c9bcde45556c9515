"""The tables of memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from stepscope.contract.growth import LEAST_RISE, MEASURES, growth, undisturbed
from stepscope.ingest.derive.memory.blocks import BEFORE, Blocks
from stepscope.ingest.derive.memory.origins import NEVER, AllocatingEvents
from stepscope.ingest.derive.memory.usage import DeviceHistory, replay_histories
from stepscope.ingest.derive.nesting import repeats
from stepscope.ingest.derive.tables.events import cause_columns, when_columns
from stepscope.ingest.derive.timeline import BACKWARD, OPTIMIZER, StepTimeline
from stepscope.ingest.recording import HOST, EventKind, Module, Recording, Spans, joined
from stepscope.store.arrays import Array, pick, sum_by
from stepscope.store.columns import Coded, Columns, Nullable, from_rows
from stepscope.store.schema import CATEGORIES

_KINDS = ("operator", "annotation", "module")


def memory_tables(
    recording: Recording, operators: AllocatingEvents, timeline: StepTimeline, modules: list[Module]
) -> Iterator[tuple[str, Columns]]:
    tables = _Tables(recording, replay_histories(recording, operators, timeline), timeline, modules)
    yield "memory_histories", tables.histories()
    yield "blocks", tables.blocks()
    yield "memory_timeline", tables.levels()
    yield "memory_ranges", tables.ranges(operators)
    yield "segments", tables.segments()
    yield "failed_allocations", tables.failures()
    yield "growth", growth_table(recording, timeline)
    yield "keepers", keeper_table(recording)


def _stacked(parts: list[Any], width: int) -> Array:
    """Each part is a list of columns, of which any but the last may be one value for all its rows."""
    columns = [np.stack(np.broadcast_arrays(*part)).astype(np.int64) for part in parts]
    return np.concatenate([np.empty((width, 0), np.int64), *columns], axis=1)


class _Tables:
    def __init__(
        self, recording: Recording, replayed: list[DeviceHistory], timeline: StepTimeline, modules: list[Module]
    ):
        self._recording, self._replayed, self._timeline, self._modules = recording, replayed, timeline, modules

    def histories(self) -> Columns:
        rows = _stacked([[[value] for value in self._peak(each)] for each in self._replayed], 10)
        device, earlier, peak, time, reserved, peak_reserved, phase, operator, module, site = rows
        facts = ("source", "window", "start_ns", "end_ns", "last_step_ns", "is_whole", "is_counted")
        return {
            "history": np.arange(len(device)),
            **{name: [getattr(each.history, name) for each in self._replayed] for name in facts},
            "device": Nullable(device),
            "earlier_bytes": earlier,
            "peak_bytes": peak,
            "peak_ns": time,
            "reserved_bytes": Nullable(reserved),
            "peak_reserved_bytes": Nullable(peak_reserved),
            **self._origin_columns(time, phase, operator, module, site),
        }

    def blocks(self) -> Columns:
        blocks = Blocks()
        for each in self._replayed:
            blocks = joined(blocks, each.replay.blocks)
        parts = [
            (number, each.replay.alive_at(each.replay.peak), each.phase, each.operator)
            for number, each in enumerate(self._replayed)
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
        for number, each in enumerate(self._replayed):
            replay, (moments, by_category) = each.replay, each.replay.outline()
            parts.append((number, replay.times[moments], replay.level[moments], replay.reserved[moments], *by_category))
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

    def ranges(self, operators: AllocatingEvents) -> Columns:
        events, parts = operators.recording.events, []
        is_call = repeats(operators.tree) < 0 if self._replayed else np.zeros(len(events), bool)
        rows = (is_call & (events.kind == kind) for kind in (EventKind.OPERATOR, EventKind.ANNOTATION))
        named = [Spans(events.start[each], events.end[each], events.thread[each], events.code[each]) for each in rows]
        for number, each in enumerate(self._replayed):
            for kind, spans in enumerate([*named, operators.recording.module_calls]):
                inside = spans.take((spans.end >= each.history.start_ns) & (spans.start <= each.history.end_ns))
                if inside and each.history.source != "out_of_memory":
                    parts.append((number, kind, *_summed(inside.code, *each.replay.during(inside))))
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
            for number, each in enumerate(self._replayed)
            for segment in each.history.segments
            if segment.device == each.device
        ]
        return from_rows("segments", rows)

    def failures(self) -> Columns:
        failure = self._recording.memory and self._recording.memory.failure
        if not failure:
            return from_rows("failed_allocations", [])
        states = {
            each.device: number for number, each in enumerate(self._replayed) if each.history.source == "out_of_memory"
        }
        steps = self._timeline.steps
        ended = int(np.searchsorted(steps.end, failure.time_ns))
        facts = ("time_ns", "count", "is_fatal", "requested_bytes", "resident_bytes", "message")
        return {
            **{name: [getattr(failure, name)] for name in facts},
            "device": [None if failure.device == HOST else failure.device],
            "history": [states.get(failure.device)],
            # A step that failed never ended, and so is not among them.
            "step": [int(steps.number[ended]) if ended < len(steps) else int(steps.number[-1]) + 1 if steps else None],
            **cause_columns(self._recording, self._modules, np.array([failure.module]), np.array([failure.site])),
        }

    @staticmethod
    def _peak(replayed: DeviceHistory) -> list[int]:
        replay, peak = replayed.replay, replayed.replay.peak
        last_made = np.append(np.flatnonzero((replay.born == peak) & (replay.blocks.start != BEFORE)), -1)[:1]
        origin = (replayed.phase, replayed.operator, replay.blocks.module, replay.blocks.site)
        levels = replay.level[0], replay.level[peak], replay.times[peak], replay.reserved[peak], replay.reserved.max()
        return [replayed.device, *levels, *(pick(column, last_made)[0] for column in origin)]

    def _origin_columns(self, time: Array, phase: Array, operator: Array, module: Array, site: Array) -> Columns:
        return {
            **when_columns(self._timeline, self._timeline.at(time)[0], phase),
            "operator": Coded(operator, list(self._recording.names)),
            **cause_columns(self._recording, self._modules, module, site),
        }


def _summed(code: Array, allocated: Array, freed: Array, rise: Array) -> tuple[Array, ...]:
    """By code, for those that moved any memory: calls, the two sums, and the highest rise."""
    calls = np.bincount(code)
    sums, highest = [sum_by(code, each, len(calls)) for each in (allocated, freed)], np.zeros(len(calls), np.int64)
    np.maximum.at(highest, code, rise)
    used = np.flatnonzero(sums[0] + sums[1])
    return used, *(column[used] for column in (calls, *sums, highest))


# MERGED The tables `growth` and `keepers`.

_MOST_READINGS = 2000


def growth_table(recording: Recording, timeline: StepTimeline) -> Columns:
    if not recording.watch:
        return from_rows("growth", [])
    time, *sizes, follows_window = recording.watch.step_memory.T
    parts = timeline.split_steps(timeline.stretches.end - timeline.stretches.start)
    trains = parts[:, [BACKWARD, OPTIMIZER]].any(axis=1)
    steps = np.searchsorted(timeline.steps.end[trains if trains.any() else slice(None)], time, "right")
    rows = []
    for measure, size in zip(MEASURES, sizes, strict=True):
        readings = undisturbed(np.stack([steps, size, follows_window], axis=1)[size >= 0].tolist())
        if found := growth(readings[:: -1 - len(readings) // _MOST_READINGS][::-1], LEAST_RISE[measure]):
            # Going back by the steps that it grew, with those of the windows between.
            counted = np.cumsum(np.diff(steps, prepend=0) * (follows_window == 0))
            rows.append((measure, *found, int(time[np.searchsorted(counted, counted[-1] - found.steps)])))
    return from_rows("growth", rows)


def keeper_table(recording: Recording) -> Columns:
    sites = [*(site[:3] for site in recording.sites), (None, None, None)]
    keepers = recording.memory.keepers if recording.memory else []
    return from_rows("keepers", [(*keeper[:-1], *sites[keeper.site]) for keeper in keepers])
