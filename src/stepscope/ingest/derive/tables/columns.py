"""Builds the groups of columns that many tables share."""

from collections.abc import Iterator

from stepscope.ingest.derive.timeline import PHASE_NAMES, StepTimeline
from stepscope.ingest.recording import Module, Recording
from stepscope.store.arrays import Array
from stepscope.store.columns import Coded, Columns, Nullable
from stepscope.store.intervals import Intervals

NamedTables = Iterator[tuple[str, Columns]]


def interval_columns(intervals: Intervals) -> Columns:
    return {"start_ns": intervals.start, "duration_ns": intervals.end - intervals.start}


def when_columns(timeline: StepTimeline, step_row: Array, phase: Array) -> Columns:
    return {"step": Coded(step_row, timeline.steps.number.tolist()), "phase": Coded(phase, PHASE_NAMES)}


def when_columns_at(timeline: StepTimeline, times: Array) -> Columns:
    return when_columns(timeline, *timeline.at(times))


def site_columns(recording: Recording, codes: Array) -> Columns:
    names = ("file", "line", "function")
    return {name: Coded(codes, [getattr(site, name) for site in recording.sites]) for name in names}


def cause_columns(recording: Recording, modules: list[Module], module: Array, site: Array) -> Columns:
    path = Coded(module, [each.path for each in modules])
    return {"module": Nullable(module), "path": path, **site_columns(recording, site)}


def input_columns(recording: Recording, codes: Array) -> Columns:
    names = ("shapes", "types", "strides", "arguments")
    return {name: Coded(codes, [each[at] for each in recording.inputs]) for at, name in enumerate(names)}
