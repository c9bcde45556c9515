"""Builds the tables of the program's structure, such as modules and stacks, and those of the process that ran it."""

import math
from dataclasses import asdict, astuple

import numpy as np

from stepscope.contract.layout import AnnotationKind
from stepscope.ingest.derive.attribution.host_events import HostEvents
from stepscope.ingest.derive.attribution.stacks import user_stacks
from stepscope.ingest.derive.filters import sorted_by_start
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.derive.tables.columns import (
    NamedTables,
    input_columns,
    interval_columns,
    site_columns,
    when_columns,
    when_columns_at,
)
from stepscope.ingest.derive.timeline import StepTimeline
from stepscope.ingest.recording import Recording, Samples, WatchRecording
from stepscope.store.arrays import pick, sum_by
from stepscope.store.columns import Coded, Columns, Nullable, from_rows
from stepscope.store.intervals import Intervals, covered
from stepscope.store.schema import DESCRIBED_TABLES


def program_tables(host: HostEvents, timeline: StepTimeline, samples: Samples) -> NamedTables:
    recording = host.recording
    yield "annotations", _annotations(recording, timeline)
    yield "counters", _counters(recording, timeline)
    yield "modules", from_rows("modules", [(code, *module) for code, module in enumerate(host.modules)])
    yield "module_calls", _module_calls(recording, host.module_calls, timeline)
    yield "stacks", _stacks(recording)
    yield "samples", _samples(recording, samples, timeline)
    yield "traced_lines", _traced_lines(recording, timeline)


def process_tables(recording: Recording, timeline: StepTimeline) -> NamedTables:
    """The warnings are among these tables, so they must be built after all others."""
    process, watch = recording.process, recording.watch
    for name in DESCRIBED_TABLES:
        if name != "compilations":
            yield name, from_rows(name, list(dict.fromkeys(watch.described.get(name, []))) if watch else [])
    yield "windows", from_rows("windows", [astuple(window) for window in watch.windows] if watch else [])
    yield "collections", _collections(watch, timeline) if watch else from_rows("collections", [])
    yield "machine", from_rows("machine", watch.machine if watch else [])
    yield "memory_readings", _memory_readings(watch) if watch else from_rows("memory_readings", [])

    if recording.device_events and not process.device_name:
        # Some traces number a device in a way that matches no entry of their own list.
        names = {device.device: device.name for device in recording.devices}
        process.device_name = names.get(int(recording.device_events.device[0]), next(iter(names.values()), None))
    facts = asdict(process) | {"watched": watch is not None}
    yield "processes", {name: [value] for name, value in facts.items() if name != "rank"}
    yield "devices", from_rows("devices", recording.devices)
    yield "threads", from_rows("threads", [(code, *ids) for code, ids in enumerate(recording.threads)])
    yield "warnings", from_rows("warnings", recording.notices)


def _annotations(recording: Recording, timeline: StepTimeline) -> Columns:
    annotations, names = sorted_by_start(recording.annotations), list(recording.names)
    return {
        "kind": Coded(annotations.kind, [kind.name.lower() for kind in AnnotationKind]),
        "name": Coded(annotations.code, names),
        "domain": Coded(annotations.domain, names),
        "thread": annotations.thread,
        **interval_columns(annotations),
        "paused_ns": covered(timeline.uncounted, annotations),
        **when_columns_at(timeline, annotations.start),
        **input_columns(recording, annotations.inputs),
    }


def _counters(recording: Recording, timeline: StepTimeline) -> Columns:
    counters, names = sorted_by_start(recording.counters), list(recording.names)
    return {
        "time_ns": counters.start,
        "name": Coded(counters.code, names),
        "domain": Coded(counters.domain, names),
        "value": [None if math.isnan(value) else value for value in counters.value.tolist()],
        **when_columns_at(timeline, counters.start),
    }


def _module_calls(recording: Recording, tree: Tree, timeline: StepTimeline) -> Columns:
    calls, lines = tree.spans, recording.lines
    return {
        "module": calls.code,
        "thread": calls.thread,
        **interval_columns(calls),
        "self_ns": tree.self_time(),
        **when_columns_at(timeline, calls.start),
        **site_columns(recording, pick(lines.code, Tree(lines).innermost().at(calls.thread, calls.start))),
    }


def _stacks(recording: Recording) -> Columns:
    caller, site = np.array(list(recording.stacks), np.int64).reshape(-1, 2).T
    return {
        "stack": np.arange(len(site)),
        "parent": Nullable(caller),
        **site_columns(recording, site),
        "user_stack": Nullable(user_stacks(recording)),
    }


def _samples(recording: Recording, samples: Samples, timeline: StepTimeline) -> Columns:
    return {
        "time_ns": samples.end,
        "weight_ns": samples.end - samples.start,
        "stack": samples.stack,
        "worker": Nullable(samples.worker),
        "loader": Nullable(samples.loader),
        "callee": Coded(samples.callee, list(recording.names)),
        **when_columns_at(timeline, samples.end),
    }


def _traced_lines(recording: Recording, timeline: StepTimeline) -> Columns:
    """Sum the time of the user's lines by step, line and phase, which are packed into one key."""
    lines = recording.lines
    # Cut where phases change: one line can hold a whole forward pass, or a whole loop in a library.
    cuts = np.sort(np.concatenate([lines.start, lines.end, timeline.stretches.start]), kind="stable")
    order = np.argsort(lines.start, kind="stable")
    latest = np.searchsorted(lines.start[order], cuts[:-1], side="right") - 1
    inside = np.flatnonzero(latest >= 0)
    inside = inside[cuts[inside] < lines.end[order[latest[inside]]]]
    step_row, phase = timeline.at(cuts[inside])
    keys = (step_row.astype(np.int64) + 1) << 32 | lines.code[order[latest[inside]]].astype(np.int64) << 4 | phase
    key, group = np.unique(keys, return_inverse=True)
    return {
        **site_columns(recording, key >> 4 & 0xFFF_FFFF),
        "time_ns": sum_by(group, np.diff(cuts)[inside], len(key)),
        **when_columns(timeline, (key >> 32) - 1, key & 15),
    }


def _collections(watch: WatchRecording, timeline: StepTimeline) -> Columns:
    start, end, generation = watch.collections.T
    return {**interval_columns(Intervals(start, end)), "generation": generation, **when_columns_at(timeline, start)}


def _memory_readings(watch: WatchRecording) -> Columns:
    measures = {
        "resident": watch.resident,
        "heap": watch.step_memory[watch.step_memory[:, 1] >= 0, :2],
        "device_allocated": watch.device_memory[:, [0, 1]],
        "device_reserved": watch.device_memory[:, [0, 2]],
    }
    time, size = np.concatenate(list(measures.values())).T
    measure = np.repeat(np.arange(len(measures)), [len(readings) for readings in measures.values()])
    return {"time_ns": time, "measure": Coded(measure, list(measures)), "bytes": size}
