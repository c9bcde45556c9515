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
from stepscope.ingest.formats.run.ring import RingFile
from stepscope.ingest.recording import RecordedWindow, Recording, RunExcerpt

_BEFORE_A_TRIGGER_NS = 10_000_000_000  # for the step time at that moment, which the window itself distorts
_WINDOWS_BEFORE = 2
# They speak of windows, which are here only to lend their modules and lines.
_OF_WINDOWS = (THREADS_NOT_RECORDED, WINDOW_LOST, PROFILER_YIELDED, LINES_NOT_TRACED)


def log_beside(ring: Path) -> Path | None:
    """Of the process that saved it, unless the ring was copied out of its run."""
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
    """`stalls` gives each process's ring, and the start and end of the step."""
    ring, start_ns, end_ns = stalls[folder.name]
    yield _with_its_watch(folder, folder / ring, (start_ns, end_ns), progress)


def read_triggered(number: int, folder: Path, progress: Progress | None) -> Iterator[Recording]:
    recording = read_process(folder, progress, lambda news: news.get("trigger") == number)
    watch = recording.watch
    assert watch
    window = next((each for each in watch.windows if each.trigger == number and each.state == "saved"), None)
    if window is None or window.end_ns is None:
        raise StepscopeError(f"{folder}: it has no saved window of trigger {number}")
    before = max(_BEFORE_A_TRIGGER_NS, _WINDOWS_BEFORE * (window.end_ns - window.start_ns))
    watch.focus = RunExcerpt(
        max(window.start_ns - before, _last_end(watch.windows, window.start_ns)), window.end_ns, window
    )
    yield recording


def _with_its_watch(folder: Path, file: Path, step: tuple[int, int] | None, progress: Progress | None) -> Recording:
    lender = read_process(folder, progress, lambda news: not news.get("only_memory") and "trigger" not in news)
    watch, lender.watch = lender.watch, None
    assert watch
    ring = next((saved.ring for saved in watch.rings if saved.ring.name == file.name), None) or RingFile(file)
    start_ns, end_ns = step or (ring.since_ns, ring.until_ns)
    window = RecordedWindow(0, max(start_ns, ring.since_ns), end_ns, "stall", "saved", "Flight recorder")
    watch.focus = RunExcerpt(start_ns, end_ns, window, lender)
    recording = replace(
        lender.sharing_pools(),
        process=replace(lender.process, tool="ring"),
        devices=lender.devices,
        annotations=lender.annotations,
        counters=lender.counters,
        given_costs=lender.given_costs,
        has_subgroups=lender.has_subgroups,
        watch=watch,
        notices=[notice for notice in lender.notices if notice.code not in _OF_WINDOWS],
    )
    recording.events = ring.events(recording, start_ns, end_ns)
    return recording


def _last_end(windows: list[RecordedWindow], before_ns: int) -> int:
    """Steps in an earlier window were slowed by it."""
    return max((each.end_ns for each in windows if each.end_ns and each.end_ns < before_ns), default=0)
