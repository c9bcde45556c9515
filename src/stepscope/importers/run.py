"""Reads one process of a run folder: its watch, its windows and its loader workers."""

import json
import shlex
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from stepscope.errors import StepscopeError
from stepscope.importers.files import Progress
from stepscope.importers.kineto.trace import add_trace
from stepscope.importers.memory.run_files import add_failure, add_memory_window
from stepscope.importers.ring import Ring
from stepscope.importers.watch_log import WatchLog
from stepscope.stalling import StallRule
from stepscope.store import layout
from stepscope.store.memory_recording import memory_of
from stepscope.store.recording import (
    Array,
    Calls,
    Crash,
    GivenCost,
    Intervals,
    Module,
    Process,
    Recording,
    SavedRing,
    Site,
    Spans,
    Watch,
    Window,
    joined,
)
from stepscope.store.run_folder import read_ending, read_manifest

_PROCESS_FACTS = {field.name for field in fields(Process)}


def recorded_processes(run: Path) -> list[Path]:
    """The subfolders worth reading. Launchers and helpers import torch too, but run no model."""
    read_manifest(run)
    folders = sorted(log.parent for log in (run / layout.PROCESSES).glob(f"*/{layout.LOG}") if log.stat().st_size)
    if not folders:
        raise StepscopeError(
            f"{run}: nothing was recorded; the command started no Python 3.11+ that reads PYTHONPATH, "
            "or it could not write here"
        )
    for sign in (b'"trains":', b'"calls":', b'"torch_version":'):
        if len(folders) > 1 and (with_sign := [folder for folder in folders if _mentions(folder, sign)]):
            return with_sign
    return folders


def _mentions(folder: Path, sign: bytes) -> bool:
    with (folder / layout.LOG).open("rb") as lines:
        return any(sign in line for line in lines)


def read_process(
    folder: Path, progress: Progress | None = None, is_wanted: Callable[[dict[str, Any]], bool] = lambda news: True
) -> Recording:
    """`is_wanted` chooses, by what the log says of them, the windows whose files are read."""
    run, log = folder.parent.parent, WatchLog(folder / layout.LOG)
    if "start_ns" not in log.facts:
        raise StepscopeError(f"{folder / layout.LOG}: the log is cut short or damaged in its first line")
    manifest, ending = read_manifest(run), read_ending(run)
    process = Process(folder.name, **{key: value for key, value in log.facts.items() if key in _PROCESS_FACTS})
    process.command = shlex.join(manifest.get("command", [])) or None
    process.git_commit = manifest.get("git_commit")
    process.ending = ending.get("description") if ending else None
    recording = Recording(process)

    samples = log.samples(recording)
    for path in sorted((folder / layout.WORKERS).glob("*.jsonl")):
        worker = WatchLog(path)
        samples = joined(samples, worker.samples(recording, worker.facts.get("pid", 0)))
    call, key, start, end, mode, batch = log.rows("calls").T
    if process.command is None:  # the folder is a profile's own, so its steps are the ones that count
        key[(call == layout.Call.STEP) & (key == layout.Marker.PROFILE)] = layout.Marker.PROGRAM
    last_seen = (log.facts["start_ns"], end.max(initial=0), log.rows("samples")[:, 1].max(initial=0))
    window_ends = (news.get("end_ns", 0) for news in log.windows.values())
    process.end_ns = process.end_ns or int(max(*last_seen, log.rows("pauses").max(initial=0), *window_ends))
    recording.annotations, recording.counters = log.annotations(recording), log.counters(recording)
    windows = [news for news in log.windows.values() if news.get("collectors") != []]
    windows = [news if is_wanted(news) else news | {"superseded": True} for news in windows]
    recording.watch = Watch(
        torch_ready_ns=log.facts.get("torch_ready_ns"),
        calls=Calls(start, end, call, key, mode, batch),
        samples=samples,
        collections=log.rows("collections"),
        resident=log.rows("resident"),
        device_memory=log.rows("device_memory"),
        step_memory=log.rows("step_memory"),
        device_clock=log.rows("device_clock"),
        windows=_read_windows(recording, folder, windows, progress),
        pauses=log.pauses(process.end_ns),
        graphs=Intervals(*log.rows("graphs").T),
        cpu_time=log.rows("cpu_time"),
        tokens=log.rows("tokens"),
        input_lengths=log.rows("input_lengths"),
        described=log.described,
        is_finished="end_ns" in log.facts,
        crash=Crash(*log.facts["crash"]) if "crash" in log.facts else None,
        stall_rule=_stall_rule(run, manifest),
        rings=list(_saved_rings(recording, folder, log)),
        late_samples=log.late_samples(recording),
    )
    if "time_ns" in log.out_of_memory:
        went_on = (start[call == layout.Call.FORWARD] > log.out_of_memory["time_ns"]).any()
        has_failed = bool(ending and ending.get("status")) and not went_on
        add_failure(recording, folder, log.out_of_memory, has_failed)
    elif recording.memory:
        recording.memory.failure = None  # a window's trace has those too that cuDNN provokes and handles
    _report_gaps(recording, log, running=ending is None)
    return recording


def _stall_rule(run: Path, manifest: dict[str, Any]) -> StallRule:
    given = manifest.get("stall", {})
    try:
        return StallRule(*(float(given.get(name, usual)) for name, usual in StallRule()._asdict().items()))
    except (AttributeError, TypeError, ValueError):
        raise StepscopeError(f"{run / layout.MANIFEST}: `stall` must hold the numbers `factor` and `ms`") from None


def _saved_rings(recording: Recording, folder: Path, log: WatchLog) -> Iterator[SavedRing]:
    for number, news in log.rings.items():
        if news.get("removed"):
            continue
        try:
            ring = Ring(folder / layout.ring_file(number))
        except (OSError, StepscopeError) as error:
            recording.warn("ring_unreadable", 1, f"A saved ring could not be read: {error}")
            continue
        start, end = news["start_ns"], news["end_ns"]
        overwritten = max(news["begun"] - ring.begun_between(start, end), 0) if start < ring.since_ns else 0
        yield SavedRing(ring, start, end, news["usual_ns"], overwritten, news["is_ongoing"])


def read_one_window(folder: Path, news: dict[str, Any]) -> Recording:
    """Without the watch, like a trace that has modules and lines. `news` is what the log says of the window."""
    recording = Recording(Process(folder.name))
    _read_window(recording, folder, news, None)
    if failures := [each.message for each in recording.notices if each.code in ("window_unreadable", "truncated")]:
        raise StepscopeError(failures[0])
    return recording


def _read_windows(
    recording: Recording, folder: Path, all_news: list[dict[str, Any]], progress: Progress | None
) -> list[Window]:
    """The operators of a window that only served memory ran more slowly, so they are kept apart from the rest."""
    is_apart = any(news.get("only_memory") and news.get("saved") and not news.get("superseded") for news in all_news)
    apart = recording.sharing_pools() if is_apart else recording
    windows = []
    for news in all_news:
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


def _read_window(recording: Recording, folder: Path, news: dict[str, Any], progress: Progress | None) -> Window:
    window = Window(news["window"], news["start_ns"], news.get("end_ns"), news.get("ended_by"))
    window.only_memory, window.trigger = bool(news.get("only_memory")), news.get("trigger")
    window.collectors = ", ".join(news.get("collectors", ())) or None
    if news.get("superseded"):
        window.state = "superseded"
    elif news.get("saved"):
        trace, has_lines = folder / layout.window_trace(window.window), news.get("has_lines", True)
        try:
            if news.get("has_trace", True):
                trace = trace if trace.exists() else trace.with_suffix(".json.gz")
                add_trace(recording, trace, progress, news["shift_ns"], with_modules=not has_lines)
            window.state = "saved"
            if has_lines:
                _add_python(recording, json.loads((folder / layout.window_python(window.window)).read_bytes()))
            if (costs := folder / layout.window_costs(window.window)).exists():
                for name, inputs, *cost in json.loads(costs.read_bytes()):
                    recording.given_costs.setdefault(name, {})[json.dumps(inputs)] = GivenCost(*cost)
        except (OSError, ValueError, StepscopeError) as error:
            recording.warn("window_unreadable", 1, f"A window's file could not be read: {error}")
    return window


def _add_python(recording: Recording, traced: dict[str, Any]) -> None:
    thread = recording.threads[str(traced["pid"]), str(traced["tid"])]

    def spans(flat: list[int], codes: list[int]) -> Spans:
        rows: Array = np.array(flat, np.int64).reshape(-1, 3)
        code = np.array(codes, np.int32)[rows[:, 2]]
        return Spans(rows[:, 0].copy(), rows[:, 1].copy(), np.full(len(rows), thread, np.int32), code)

    sites = [recording.sites[Site(file, line, function, user=True)] for file, line, function in traced["sites"]]
    modules = [recording.modules[Module(*module)] for module in traced["modules"]]
    recording.lines = joined(recording.lines, spans(traced["lines"], sites))
    recording.module_calls = joined(recording.module_calls, spans(traced["module_calls"], modules))
    for use in ("needless", "partly_needless"):
        if numbers := traced.get(f"{use}_nodes"):
            recording.needless_nodes.setdefault(use, []).extend(numbers)
    list_calls = traced.get("tensor_lists", [])
    lists = [recording.tensor_lists[length, elements, dtype] for _, _, length, elements, dtype in list_calls]
    times = [value for row, (start, end, *_) in enumerate(list_calls) for value in (start, end, row)]
    recording.list_calls = joined(recording.list_calls, spans(times, lists))


def _report_gaps(recording: Recording, log: WatchLog, running: bool) -> None:
    for code, message in log.notices:
        recording.warn(code, 1, message)
    if "end_ns" not in log.facts:
        cause = "It is still running, or was killed" if running else "It was killed, or its log could not be written"
        recording.warn("unfinished", 1, f"The process's log has no end. {cause}. The last moments may be missing.")
    recording.warn(
        "truncated",
        log.unreadable_bytes > 0 and not (running and log.is_mid_line),
        f"The last {log.unreadable_bytes:,} bytes of the log are cut short or damaged, and were left out.",
    )
    recording.warn(
        "threads_not_recorded",
        any(news.get("other_threads") and not news.get("superseded") for news in log.windows.values()),
        "Other Python threads ran the program's code during the window. Their operators are not recorded.",
    )
    unsaved = sum(not news.get("saved") and not news.get("superseded") for news in log.windows.values())
    lost = "A window was open when the recording stopped, or could not be saved. Its operators are lost."
    still_open = "A window had not been saved where the log ends, so its operators are missing."
    recording.warn("window_lost", unsaved, still_open if running and "end_ns" not in log.facts else lost)
