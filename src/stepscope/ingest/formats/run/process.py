"""Reads one process of a run folder: its watch, its windows and its loader workers."""

import contextlib
import re
import shlex
from collections.abc import Iterator
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stepscope.contract import layout, warnings
from stepscope.contract.counters import COUNTERS
from stepscope.contract.criteria import StallRule
from stepscope.contract.errors import StepscopeError
from stepscope.contract.run_folder import read_ending, read_manifest
from stepscope.ingest.files import Progress
from stepscope.ingest.folded_log import read_folded
from stepscope.ingest.formats.run.log import LogFile, WatchLog
from stepscope.ingest.formats.run.records import Manifest
from stepscope.ingest.formats.run.resident_memory import resident_of_the_job, trim_times
from stepscope.ingest.formats.run.ring import RingFile
from stepscope.ingest.formats.run.tensor_memory import add_failure
from stepscope.ingest.formats.run.windows import IsWanted, attached_intervals, read_windows
from stepscope.ingest.recording import Calls, Crash, Process, Recording, Samples, SavedRing, WatchRecording, joined
from stepscope.launch.machine.readings import read_readings, readings_file
from stepscope.store.arrays import Array
from stepscope.store.intervals import Intervals

_PROCESS_FACTS = {field.name for field in fields(Process)}


def recorded_processes(run: Path) -> list[Path]:
    """List the subfolders that are worth reading. Launchers and other tools import torch too, but run no model."""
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


def read_process(folder: Path, progress: Progress | None = None, is_wanted: IsWanted = lambda entry: True) -> Recording:
    """Read a process's folder. `is_wanted` chooses, by their entries in the log, the windows whose files are read."""
    files = {}
    # The first file is read last, since a running job adds to it the stacks that the others refer to.
    for number in reversed(layout.segments_in(folder)):
        with contextlib.suppress(*[FileNotFoundError] * bool(number)):  # it has just been folded
            files[number] = LogFile(folder / layout.log_file(number))
    spans = {number: files[number].span for number in sorted(files)}
    log = WatchLog(files.pop(number) for number in spans)
    recording = recording_of(folder, log, progress, is_wanted)
    watch = recording.watch
    assert watch
    watch.samples = _with_workers(recording, folder, watch.samples)
    _add_folded(recording, watch, folder, spans)
    if launcher := log.facts.get("launcher"):
        for each in read_readings(readings_file(folder.parent.parent, launcher)):
            values = each.seen_by(log.facts.get("gpu_uuid"))
            watch.machine.append((each.start_ns, each.end_ns - each.start_ns, *(values.get(c.name) for c in COUNTERS)))
    return recording


def recording_of(
    folder: Path, log: WatchLog, progress: Progress | None = None, is_wanted: IsWanted = lambda entry: False
) -> Recording:
    """Make a recording of a process's log, or of a part of it."""
    run = folder.parent.parent
    if "start_ns" not in log.facts:
        raise StepscopeError(f"{folder / layout.LOG}: the log is cut short or damaged in its first line")
    manifest, ending = _manifest(run), read_ending(run)
    facts: dict[str, Any] = {key: value for key, value in log.facts.items() if key in _PROCESS_FACTS}
    process = Process(
        folder.name, command=shlex.join(manifest.command) or None, git_commit=manifest.git_commit, **facts
    )
    process.ending = ending.get("description") if ending else None
    recording = Recording(process)

    samples = log.samples(recording)
    call, key, start, end, mode, batch = log.rows("calls").T
    if process.command is None:  # the folder is a profile's own, so its steps are the ones that count
        key[(call == layout.Call.STEP) & (key == layout.Marker.PROFILE)] = layout.Marker.PROGRAM
    last_seen = (log.facts["start_ns"], end.max(initial=0), log.rows("samples")[:, 1].max(initial=0))
    window_ends = (entry.get("end_ns", 0) for entry in log.windows.values())
    process.end_ns = process.end_ns or int(max(*last_seen, log.rows("pauses").max(initial=0), *window_ends))
    recording.annotations, recording.counters = log.annotations(recording), log.counters(recording)
    windows = [entry for entry in log.windows.values() if "start_ns" in entry and entry.get("collectors") != []]
    # If the log does not say, kernels are expected of a window of operators in a job that was timed on a GPU.
    for entry in windows:
        is_of_operators = "Operators" in entry.get("collectors", ["Operators"])
        entry.setdefault("on_gpu", is_of_operators and len(log.rows("device_clock")) > 0)
    recording.watch = WatchRecording(
        torch_ready_ns=log.facts.get("torch_ready_ns"),
        calls=Calls(start, end, call, key, mode, batch),
        samples=samples,
        collections=log.rows("collections"),
        resident=resident_of_the_job(log, log.pauses(process.end_ns)),
        device_memory=log.rows("device_memory"),
        step_memory=log.rows("step_memory"),
        device_clock=log.rows("device_clock"),
        windows=read_windows(recording, folder, windows, is_wanted, progress),
        pauses=log.pauses(process.end_ns),
        attached=attached_intervals(windows, log.rows("cupti_releases")[:, 0], process.end_ns),
        graphs=Intervals(*log.rows("graphs").T),
        cpu_time=log.rows("cpu_time"),
        page_faults=log.rows("page_faults"),
        trims=trim_times(windows),
        tokens=log.rows("tokens"),
        input_lengths=log.rows("input_lengths"),
        described=log.described,
        is_finished="end_ns" in log.facts,
        crash=Crash(*log.facts["crash"]) if "crash" in log.facts else None,
        stall_rule=StallRule(manifest.stall.factor, manifest.stall.ms),
        rings=list(_saved_rings(recording, folder, log)),
        late_samples=log.late_samples(recording),
        serves=log.facts.get("serves", False),
        concurrent=_concurrent_calls(log),
    )
    if "time_ns" in log.out_of_memory:
        went_on = (start[call == layout.Call.FORWARD] > log.out_of_memory["time_ns"]).any()
        has_failed = bool(ending and ending.get("status")) and not went_on
        add_failure(recording, folder, log.out_of_memory, has_failed)
    else:
        recording.memory.failure = None  # a window's trace also has failures that cuDNN provokes and handles
    _report_gaps(recording, log, running=ending is None)
    return recording


def _mentions(folder: Path, sign: bytes) -> bool:
    with (folder / layout.LOG).open("rb") as lines:
        return any(sign in line for line in lines)


def _manifest(run: Path) -> Manifest:
    try:
        return msgspec.convert(read_manifest(run), Manifest)
    except ValueError as error:
        raise StepscopeError(f"{run / layout.MANIFEST}: the run's manifest is damaged ({error})") from None


def _add_folded(recording: Recording, watch: WatchRecording, folder: Path, spans: dict[int, tuple[int, int]]) -> None:
    """Note where segments are missing, and add the totals that stand for them. A whole log needs none."""
    gaps = [(spans[a][1], spans[b][0]) for a, b in pairwise(spans) if b != a + 1 and spans[a][1] < spans[b][0]]
    if not gaps:
        return
    try:
        folded, trouble = read_folded(folder), f"{layout.FOLDED} is missing"
    except StepscopeError as error:
        folded, trouble = None, str(error)
    # Before and after the folded steps, only segments without calls are deleted, which costs no step.
    ends = watch.calls.end
    first, last = (
        (folded.start_ns, folded.next.start_ns) if folded else (ends.min(initial=1 << 62), ends.max(initial=0))
    )
    gaps = [(start, end) for start, end in gaps if first < end and start < last]
    if not gaps:
        return
    watch.folded, watch.gaps = folded, Intervals(*np.array(gaps, np.int64).T)
    message = f"Segments of the log are gone and so are their totals, so most steps are not counted: {trouble}."
    recording.warn(warnings.TOTALS_UNREADABLE, not folded, message)

    def with_peak(rows: Array, peak: tuple[int, ...] | None) -> Array:
        return np.insert(rows, np.searchsorted(rows[:, 0], peak[0]), peak, axis=0) if peak else rows

    if folded:
        watch.resident = with_peak(watch.resident, folded.resident_peak)
        watch.device_memory = with_peak(watch.device_memory, folded.device_peak)


def _with_workers(recording: Recording, folder: Path, samples: Samples) -> Samples:
    """Join the process's stack samples with those of its DataLoader workers."""
    for path in sorted((folder / layout.WORKERS).glob("*.jsonl")):
        try:
            worker = WatchLog([LogFile(path)])
        except OSError as error:
            recording.warn(warnings.WORKER_UNREADABLE, 1, f"A DataLoader worker's samples could not be read: {error}")
            continue
        own = worker.samples(recording, worker.facts.get("pid", 0))
        if loader := re.fullmatch(r"\d+-([1-9]\d{0,8})", path.stem):
            own.loader[:] = int(loader[1])
        samples = joined(samples, own)
    return samples


def _concurrent_calls(log: WatchLog) -> Calls:
    start, end, key, batch = log.rows("concurrent_calls").T
    return Calls.of(start, end, call=layout.Call.FORWARD, key=key, mode=0, batch=batch)


def _saved_rings(recording: Recording, folder: Path, log: WatchLog) -> Iterator[SavedRing]:
    for number, entry in log.rings.items():
        if entry.get("removed"):
            continue
        if not entry.keys() >= {"start_ns", "end_ns", "usual_ns", "begun", "is_ongoing"}:
            message = f"The log does not say which stall ring {number} was saved for."
            recording.warn(warnings.RING_UNREADABLE, 1, message)
            continue
        try:
            ring = RingFile(folder / layout.ring_file(number))
        except (OSError, StepscopeError) as error:
            recording.warn(warnings.RING_UNREADABLE, 1, f"A stall's saved operators could not be read: {error}")
            continue
        start, end = entry["start_ns"], entry["end_ns"]
        overwritten = max(entry["begun"] - ring.begun_between(start, end), 0) if start < ring.since_ns else 0
        yield SavedRing(ring, start, end, entry["usual_ns"], overwritten, entry["is_ongoing"])


def _report_gaps(recording: Recording, log: WatchLog, running: bool) -> None:
    for code, message in log.notices:
        if not (code == warnings.WINDOW_WITHHELD and recording.events):  # a later window may have made up for it
            recording.warn(warnings.Code(code), 1, message)
    if "end_ns" not in log.facts:
        stopped = "It was killed, left by exec or os._exit, or could not write"
        cause = "It is still running, or was killed" if running else stopped
        message = f"The process did not finish its recording. {cause}. The last moments may be missing."
        recording.warn(warnings.UNFINISHED, 1, message)
    recording.warn(
        warnings.TRUNCATED,
        log.unreadable_bytes > 0 and not (running and log.is_mid_line),
        f"The last {log.unreadable_bytes:,} bytes of the log are cut short or damaged, and were left out.",
    )
    recording.warn(
        warnings.UNREADABLE_EVENTS,
        log.impossible + sum("start_ns" not in entry for entry in log.windows.values()),
        "Entries of the log that end before they start, or lack a start or a stack, were left out.",
    )
    recording.warn(
        warnings.THREADS_NOT_RECORDED,
        any(entry.get("other_threads") and not entry.get("superseded") for entry in log.windows.values()),
        "Other Python threads ran the program's code during the profiled steps. Their operators are not recorded.",
    )
    recording.warn(
        warnings.TRANSFORMS_NOT_RECORDED,
        any(entry.get("hides_transforms") and not entry.get("superseded") for entry in log.windows.values()),
        "Operators inside vmap or other transforms are missing, and so are their FLOPs. To record "
        "their shapes, torch would have kept their tensors in memory.",
    )
    unsaved = sum(not entry.get("saved") and not entry.get("superseded") for entry in log.windows.values())
    lost = "A window was open when the recording stopped, or could not be saved. Its operators are lost."
    still_open = "A window had not been saved where the log ends, so its operators are missing."
    recording.warn(warnings.WINDOW_LOST, unsaved, still_open if running and "end_ns" not in log.facts else lost)
