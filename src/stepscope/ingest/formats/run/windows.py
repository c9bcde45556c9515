"""Reads the files that a recorded process saved of its windows, and works out how the tracing of its GPU went."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import KERNELS_LOST, TRUNCATED, WINDOW_UNREADABLE
from stepscope.ingest.files import MachineError, Progress
from stepscope.ingest.formats.kineto.trace import add_trace
from stepscope.ingest.formats.run.compiled import check_positions
from stepscope.ingest.formats.run.inspection import read_inspection
from stepscope.ingest.formats.run.records import GivenCosts, PythonTrace, WindowEntry
from stepscope.ingest.formats.run.tensor_memory import add_memory_window
from stepscope.ingest.recording import (
    CompiledWindow,
    DeviceKind,
    EventKind,
    GivenCost,
    Module,
    Process,
    RecordedWindow,
    Recording,
    Site,
    Spans,
    joined,
)
from stepscope.store.arrays import Array
from stepscope.store.intervals import Intervals

IsWanted = Callable[[WindowEntry], bool]


def read_one_window(folder: Path, entry: Mapping[str, Any]) -> Recording:
    """Read a window without the watch, like a trace that has modules and lines. `entry` is its entry in the log."""
    recording = Recording(Process(folder.name))
    _read_window(recording, folder, msgspec.convert(entry, WindowEntry), None)
    if failures := [each.message for each in recording.notices if each.code in (WINDOW_UNREADABLE, TRUNCATED)]:
        raise StepscopeError(failures[0])
    return recording


def read_windows(
    recording: Recording, folder: Path, entries: list[WindowEntry], is_wanted: IsWanted, progress: Progress | None
) -> list[RecordedWindow]:
    """Add the wanted windows to a recording, and describe all of them.

    The operators of a window that only followed memory ran more slowly, so they are kept apart from the rest.
    """
    is_apart = any(entry.get("only_memory") and _has_files(entry) for entry in filter(is_wanted, entries))
    apart = recording.sharing_pools() if is_apart else recording
    windows = []
    for entry in entries:
        if not is_wanted(entry):  # it still slowed its steps
            windows.append(_window_of(entry, "unread"))
            continue
        window = _read_window(apart if entry.get("only_memory") else recording, folder, entry, progress)
        windows.append(window)
        # The opening window has memory only in case no later one does.
        if window.state == "saved" and entry.get("has_memory") and not (is_apart and window.collectors == "Operators"):
            if is_apart and not window.only_memory:
                _read_window(apart, folder, entry, None)
            add_memory_window(recording, folder, window)
    if is_apart:
        recording.memory.apart = apart
    return windows


def attached_intervals(windows: list[WindowEntry], releases: Array, process_end: int) -> Intervals:
    """Return the times from each window's preparation until CUPTI was detached, or was left attached for good."""
    starts = sorted(entry["attached_ns"] for entry in windows if "attached_ns" in entry and entry.get("on_gpu"))
    start, releases = np.array(starts, np.int64), np.sort(releases)
    end = np.append(releases, process_end)[np.searchsorted(releases, start)]
    return Intervals(start, np.maximum(start, end))


def _has_files(entry: WindowEntry) -> bool:
    return entry.get("saved", False) and not entry.get("superseded")


def _window_of(entry: WindowEntry, state: str) -> RecordedWindow:
    start, end = entry["start_ns"], entry.get("end_ns")
    window = RecordedWindow(entry["window"], start, end and max(start, end), entry.get("ended_by"), state)
    window.only_memory, window.trigger = entry.get("only_memory", False), entry.get("trigger")
    window.collectors, window.inspects = ", ".join(entry.get("collectors", ())) or None, entry.get("inspects", False)
    return window


def _read_window(recording: Recording, folder: Path, entry: WindowEntry, progress: Progress | None) -> RecordedWindow:
    window = _window_of(entry, "superseded" if entry.get("superseded") else "lost")
    if not _has_files(entry):
        return window
    file, has_lines = folder / layout.window_trace(window.window), entry.get("has_lines", True)
    try:
        if entry.get("has_trace", True):
            file = file if file.exists() else file.with_suffix(".json.gz")
            known = len(recording.events), len(recording.device_events)
            add_trace(recording, file, progress, entry.get("shift_ns", 0), with_modules=not has_lines)
            if entry.get("on_gpu") and not window.only_memory:
                _report_lost_kernels(recording, entry, *known)
        window.state = "saved"
        if has_lines:
            file = folder / layout.window_python(window.window)
            traced = recording.sharing_pools() if window.inspects else recording
            _add_python(traced, msgspec.convert(json.loads(file.read_bytes()), PythonTrace))
            if (file := folder / layout.window_inspection(window.window)).exists():
                recording.inspection = read_inspection(file, window.window, entry.get("shift_ns", 0)), traced
        if (file := folder / layout.window_costs(window.window)).exists():
            for row in msgspec.convert(json.loads(file.read_bytes()), GivenCosts):
                recording.given_costs.setdefault(row[0], {})[json.dumps(row[1])] = GivenCost(*row[2:])
    except MachineError:
        raise
    except (OSError, StepscopeError) as error:
        recording.warn(WINDOW_UNREADABLE, 1, f"A window's file could not be read: {error}")
    except (ValueError, RecursionError) as error:
        recording.warn(WINDOW_UNREADABLE, 1, f"A window's file could not be read: {file}: {error}")
    return window


def _add_python(recording: Recording, traced: PythonTrace) -> None:
    thread = recording.threads[str(traced.pid), str(traced.tid)]

    def spans(flat: Sequence[int], codes: list[int]) -> Spans:
        start, end, number = np.array(flat, np.int64).reshape(-1, 3).T
        if (number >= len(codes)).any() or (end < start).any():
            raise ValueError("a stretch ends before it starts, or names a line or module that is not listed")
        return Spans.of(start, end, thread=thread, code=np.array(codes, np.int32)[number])

    sites = [recording.sites[Site(*site, user=True)] for site in traced.sites]
    modules = [recording.modules[Module(*module)] for module in traced.modules]
    if traced.compiled:
        check_positions(traced.compiled, len(modules))
        recording.compiled.append(CompiledWindow(traced.compiled, modules))
    recording.lines = joined(recording.lines, spans(traced.lines, sites))
    recording.module_calls = joined(recording.module_calls, spans(traced.module_calls, modules))
    for use, numbers in (("needless", traced.needless_nodes), ("partly_needless", traced.partly_needless_nodes)):
        if numbers:
            recording.needless_nodes.setdefault(use, []).extend(numbers)
    lists = [recording.tensor_lists[each[2:]] for each in traced.tensor_lists]
    times = [value for row, each in enumerate(traced.tensor_lists) for value in (*each[:2], row)]
    recording.list_calls = joined(recording.list_calls, spans(times, lists))


def _report_lost_kernels(recording: Recording, entry: WindowEntry, first_event: int, first_device_event: int) -> None:
    """Warn if CUPTI delivered no kernels for the window whose trace has just added the events from these positions on.

    A stretch of code may launch nothing. But a working CUPTI then still has the calls with which the window closed.
    """
    if np.isin(recording.device_events.kind[first_device_event:], (DeviceKind.KERNEL, DeviceKind.GRAPH)).any():
        return
    events = recording.events
    codes = np.unique(events.code[first_event:][events.kind[first_event:] == EventKind.RUNTIME])
    names = list(recording.names)
    calls = [names[code] for code in codes]
    if calls and (any("BeginCapture" in name for name in calls) or not any("Launch" in name for name in calls)):
        return
    cause = f" CUPTI said {error}." if (error := entry.get("cupti_error")) else ""
    remedy = "`stepscope doctor` checks this machine."
    message = f"The recording of the GPU failed: a window has no kernels, so device time is unknown.{cause} {remedy}"
    recording.warn(KERNELS_LOST, 1, message)
