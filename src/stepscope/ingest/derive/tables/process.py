"""Builds the tables that describe the process: how it was set up, what its watch read, and its warnings."""

from dataclasses import asdict, astuple

import numpy as np

from stepscope.ingest.derive.tables.columns import NamedTables, interval_columns, when_columns_at
from stepscope.ingest.derive.timeline import StepTimeline
from stepscope.ingest.recording import Recording, WatchRecording
from stepscope.store.columns import Coded, Columns, from_rows
from stepscope.store.intervals import Intervals


def process_tables(recording: Recording, timeline: StepTimeline) -> NamedTables:
    """The warnings are among these tables, so they must be built after all others."""
    process, watch = recording.process, recording.watch
    for name in ("settings", "compilations", "graph_breaks"):
        yield name, from_rows(name, watch.described.get(name, []) if watch else [])
    yield "windows", from_rows("windows", [astuple(window) for window in watch.windows] if watch else [])
    yield "collections", _collections(watch, timeline) if watch else from_rows("collections", [])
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
