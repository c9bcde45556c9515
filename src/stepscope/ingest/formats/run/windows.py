"""Reads the files that a recorded process saved of its windows."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import KERNELS_LOST, TRUNCATED, WINDOW_UNREADABLE
from stepscope.ingest.files import Progress
from stepscope.ingest.formats.kineto.trace import add_trace
from stepscope.ingest.formats.run.records import GivenCosts, PythonTrace, WindowEntry
from stepscope.ingest.formats.run.tensor_memory import add_memory_window
from stepscope.ingest.recording import (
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
    memory_of,
)
from stepscope.store.arrays import Array
from stepscope.store.intervals import Intervals

IsWanted = Callable[[WindowEntry], bool]


def read_one_window(folder: Path, news: Mapping[str, Any]) -> Recording:
    """Without the watch, like a trace that has modules and lines. `news` is what the log says of the window."""
    recording = Recording(Process(folder.name))
    _read_window(recording, folder, msgspec.convert(news, WindowEntry), None)
    if failures := [each.message for each in recording.notices if each.code in (WINDOW_UNREADABLE, TRUNCATED)]:
        raise StepscopeError(failures[0])
    return recording


def read_windows(
    recording: Recording, folder: Path, all_news: list[WindowEntry], is_wanted: IsWanted, progress: Progress | None
) -> list[RecordedWindow]:
    """The operators of a window that only served memory ran more slowly, so they are kept apart from the rest."""
    is_apart = any(news.get("only_memory") and _has_files(news) for news in filter(is_wanted, all_news))
    apart = recording.sharing_pools() if is_apart else recording
    windows = []
    for news in all_news:
        if not is_wanted(news):  # it still slowed its steps
            windows.append(_described(news, "unread"))
            continue
        window = _read_window(apart if news.get("only_memory") else recording, folder, news, progress)
        windows.append(window)
        # The opening window has memory only in case no later one does.
        if window.state == "saved" and news.get("has_memory") and not (is_apart and window.collectors == "Operators"):
            if is_apart and not window.only_memory:
                _read_window(apart, folder, news, None)
            add_memory_window(recording, folder, window)
    if is_apart:
        memory_of(recording).apart = apart
    return windows


def _has_files(news: WindowEntry) -> bool:
    return news.get("saved", False) and not news.get("superseded")


def _described(news: WindowEntry, state: str) -> RecordedWindow:
    start, end = news["start_ns"], news.get("end_ns")
    window = RecordedWindow(news["window"], start, end and max(start, end), news.get("ended_by"), state)
    window.only_memory, window.trigger = news.get("only_memory", False), news.get("trigger")
    window.collectors = ", ".join(news.get("collectors", ())) or None
    return window


def _read_window(recording: Recording, folder: Path, news: WindowEntry, progress: Progress | None) -> RecordedWindow:
    window = _described(news, "superseded" if news.get("superseded") else "lost")
    if not _has_files(news):
        return window
    file, has_lines = folder / layout.window_trace(window.window), news.get("has_lines", True)
    try:
        if news.get("has_trace", True):
            file = file if file.exists() else file.with_suffix(".json.gz")
            known = len(recording.events), len(recording.device_events)
            add_trace(recording, file, progress, news.get("shift_ns", 0), with_modules=not has_lines)
            if news.get("on_gpu") and not window.only_memory:
                report_lost_kernels(recording, news, *known)
        window.state = "saved"
        if has_lines:
            file = folder / layout.window_python(window.window)
            _add_python(recording, msgspec.convert(json.loads(file.read_bytes()), PythonTrace))
        if (file := folder / layout.window_costs(window.window)).exists():
            for row in msgspec.convert(json.loads(file.read_bytes()), GivenCosts):
                recording.given_costs.setdefault(row[0], {})[json.dumps(row[1])] = GivenCost(*row[2:])
    except (OSError, StepscopeError) as error:
        recording.warn(WINDOW_UNREADABLE, 1, f"A window's file could not be read: {error}")
    except (ValueError, RecursionError) as error:
        recording.warn(WINDOW_UNREADABLE, 1, f"A window's file could not be read: {file}: {error}")
    return window


def _add_python(recording: Recording, traced: PythonTrace) -> None:
    thread = recording.threads[str(traced.pid), str(traced.tid)]

    def spans(flat: Sequence[int], codes: list[int]) -> Spans:
        start, end, number = np.array(flat, np.int64).reshape(-1, 3).T.copy()
        if (number >= len(codes)).any() or (end < start).any():
            raise ValueError("a stretch ends before it starts, or names a line or module that is not listed")
        return Spans(start, end, np.full(len(start), thread, np.int32), np.array(codes, np.int32)[number])

    sites = [recording.sites[Site(*site, user=True)] for site in traced.sites]
    modules = [recording.modules[Module(*module)] for module in traced.modules]
    recording.lines = joined(recording.lines, spans(traced.lines, sites))
    recording.module_calls = joined(recording.module_calls, spans(traced.module_calls, modules))
    for use, numbers in (("needless", traced.needless_nodes), ("partly_needless", traced.partly_needless_nodes)):
        if numbers:
            recording.needless_nodes.setdefault(use, []).extend(numbers)
    lists = [recording.tensor_lists[each[2:]] for each in traced.tensor_lists]
    times = [value for row, each in enumerate(traced.tensor_lists) for value in (*each[:2], row)]
    recording.list_calls = joined(recording.list_calls, spans(times, lists))


# MERGED How the tracing of a run's GPU went: when CUPTI was attached, and whether it delivered.

_REMEDY = "`stepscope doctor` checks this machine."


def attached_intervals(windows: list[WindowEntry], releases: Array, process_end: int) -> Intervals:
    """From each window's preparation until CUPTI was detached, or was left attached for good."""
    starts = sorted(news["attached_ns"] for news in windows if "attached_ns" in news and news.get("on_gpu"))
    start, releases = np.array(starts, np.int64), np.sort(releases)
    end = np.append(releases, process_end)[np.searchsorted(releases, start)]
    return Intervals(start, np.maximum(start, end))


def report_lost_kernels(recording: Recording, news: WindowEntry, first_event: int, first_device_event: int) -> None:
    """For a window on a GPU, whose trace has just added the events from those positions on.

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
    cause = f" CUPTI said {error}." if (error := news.get("cupti_error")) else ""
    message = f"The recording of the GPU failed: a window has no kernels, so device time is unknown.{cause} {_REMEDY}"
    recording.warn(KERNELS_LOST, 1, message)
