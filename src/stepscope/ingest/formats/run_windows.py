"""Reads the files that a recorded process saved of its windows."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import TRUNCATED, WINDOW_UNREADABLE
from stepscope.ingest.files import Progress
from stepscope.ingest.formats.kineto.trace import add_trace
from stepscope.ingest.formats.memory.run_files import add_memory_window
from stepscope.ingest.formats.run_gpu_tracing import report_lost_kernels
from stepscope.ingest.formats.run_records import GivenCosts, Traced, WindowNews
from stepscope.ingest.memory_recording import memory_of
from stepscope.ingest.recording import GivenCost, Module, Process, Recording, Site, Spans, joined
from stepscope.ingest.watch_recording import Window

IsWanted = Callable[[WindowNews], bool]


def read_one_window(folder: Path, news: Mapping[str, Any]) -> Recording:
    """Without the watch, like a trace that has modules and lines. `news` is what the log says of the window."""
    recording = Recording(Process(folder.name))
    _read_window(recording, folder, msgspec.convert(news, WindowNews), None)
    if failures := [each.message for each in recording.notices if each.code in (WINDOW_UNREADABLE, TRUNCATED)]:
        raise StepscopeError(failures[0])
    return recording


def read_windows(
    recording: Recording, folder: Path, all_news: list[WindowNews], is_wanted: IsWanted, progress: Progress | None
) -> list[Window]:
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


def _has_files(news: WindowNews) -> bool:
    return news.get("saved", False) and not news.get("superseded")


def _described(news: WindowNews, state: str) -> Window:
    start, end = news["start_ns"], news.get("end_ns")
    window = Window(news["window"], start, end and max(start, end), news.get("ended_by"), state)
    window.only_memory, window.trigger = news.get("only_memory", False), news.get("trigger")
    window.collectors = ", ".join(news.get("collectors", ())) or None
    return window


def _read_window(recording: Recording, folder: Path, news: WindowNews, progress: Progress | None) -> Window:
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
            _add_python(recording, msgspec.convert(json.loads(file.read_bytes()), Traced))
        if (file := folder / layout.window_costs(window.window)).exists():
            for row in msgspec.convert(json.loads(file.read_bytes()), GivenCosts):
                recording.given_costs.setdefault(row[0], {})[json.dumps(row[1])] = GivenCost(*row[2:])
    except (OSError, StepscopeError) as error:
        recording.warn(WINDOW_UNREADABLE, 1, f"A window's file could not be read: {error}")
    except (ValueError, RecursionError) as error:
        recording.warn(WINDOW_UNREADABLE, 1, f"A window's file could not be read: {file}: {error}")
    return window


def _add_python(recording: Recording, traced: Traced) -> None:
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
