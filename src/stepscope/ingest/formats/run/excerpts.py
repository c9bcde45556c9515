"""Reads a short stretch of a run: a saved ring, one stalled step of it, or a triggered window."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.run_folder import is_run_folder
from stepscope.contract.warnings import LINES_NOT_TRACED, PROFILER_YIELDED, THREADS_NOT_RECORDED, WINDOW_LOST
from stepscope.ingest.files import Progress
from stepscope.ingest.formats.run.process import read_process
from stepscope.ingest.formats.run.records import WindowEntry
from stepscope.ingest.formats.run.ring import RingFile
from stepscope.ingest.recording import RecordedWindow, Recording, RunExcerpt

_BEFORE_A_TRIGGER_NS = 10_000_000_000  # for the step time at that moment, which the window itself distorts
_WINDOWS_BEFORE = 2
# These do not apply to a ring, for which the windows are read only to find its operators' modules and lines.
_WARNINGS_OF_WINDOWS = (THREADS_NOT_RECORDED, WINDOW_LOST, PROFILER_YIELDED, LINES_NOT_TRACED)


def log_beside(ring: Path) -> Path | None:
    """Find the log of the process that saved a ring, unless the ring was copied out of its run."""
    log = ring.absolute().with_name(layout.LOG)
    return log if log.is_file() and is_run_folder(log.parent.parent.parent) else None


def read_ring(path: Path, progress: Progress | None) -> Iterator[Recording]:
    if log := log_beside(path):
        yield _with_its_watch(log.parent, path, None, progress)
    else:
        ring = RingFile(path)
        yield ring.recording(ring.since_ns, ring.until_ns)


def read_stall(
    stalls: Mapping[str, tuple[str, int, int]], folder: Path, progress: Progress | None
) -> Iterator[Recording]:
    """Read one stalled step. `stalls` gives each process's ring, and the start and end of the step."""
    ring, start_ns, end_ns = stalls[folder.name]
    yield _with_its_watch(folder, folder / ring, (start_ns, end_ns), progress)


def read_triggered(number: int, folder: Path, progress: Progress | None) -> Iterator[Recording]:
    recording = read_process(folder, progress, lambda entry: entry.get("trigger") == number)
    watch = recording.watch
    assert watch
    window = next((each for each in watch.windows if each.trigger == number and each.state == "saved"), None)
    if window is None or window.end_ns is None:
        raise StepscopeError(f"{folder}: it has no saved window of trigger {number}")
    before = max(_BEFORE_A_TRIGGER_NS, _WINDOWS_BEFORE * (window.end_ns - window.start_ns))
    watch.excerpt = RunExcerpt(
        max(window.start_ns - before, _last_end(watch.windows, window.start_ns)), window.end_ns, window
    )
    yield recording


def _with_its_watch(folder: Path, file: Path, step: tuple[int, int] | None, progress: Progress | None) -> Recording:
    whole_run = read_process(folder, progress, _is_the_runs_own_of_operators)
    watch, whole_run.watch = whole_run.watch, None
    assert watch
    ring = next((saved.ring for saved in watch.rings if saved.ring.name == file.name), None) or RingFile(file)
    start_ns, end_ns = step or (ring.since_ns, ring.until_ns)
    window = RecordedWindow(0, max(start_ns, ring.since_ns), end_ns, "stall", "saved", "Flight recorder")
    watch.excerpt = RunExcerpt(start_ns, end_ns, window, whole_run)
    recording = replace(
        whole_run.sharing_pools(),
        process=replace(whole_run.process, tool="ring"),
        devices=whole_run.devices,
        annotations=whole_run.annotations,
        counters=whole_run.counters,
        given_costs=whole_run.given_costs,
        has_subgroups=whole_run.has_subgroups,
        watch=watch,
        notices=[notice for notice in whole_run.notices if notice.code not in _WARNINGS_OF_WINDOWS],
    )
    recording.events = ring.events(recording, start_ns, end_ns)
    return recording


def _last_end(windows: list[RecordedWindow], before_ns: int) -> int:
    """Return when the last earlier window closed. The steps before that may have been slowed by it."""
    return max((each.end_ns for each in windows if each.end_ns and each.end_ns < before_ns), default=0)


def _is_the_runs_own_of_operators(entry: WindowEntry) -> bool:
    return not (entry.get("only_memory") or entry.get("inspects") or "trigger" in entry)
