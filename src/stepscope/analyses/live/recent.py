"""One rank's recent steps in detail, found and timed by the same code as a summary's."""

import contextlib
import os
from collections import deque
from pathlib import Path
from typing import Annotated, TypedDict

import msgspec
import numpy as np

from stepscope.analyses.steps import PhaseTimes, StepClock
from stepscope.contract import layout
from stepscope.contract.results import Located, all_null, select_keys
from stepscope.ingest.derive.attribution.stacks import innermost_sites, user_stacks
from stepscope.ingest.derive.steps.part_of_log import LogSteps, periods, steps_in
from stepscope.ingest.derive.steps.stalls import StallRow
from stepscope.ingest.derive.tables.ranks import frames_of
from stepscope.ingest.formats.run.log import LogFile, WatchLog
from stepscope.ingest.formats.run.records import LogLine
from stepscope.launch.log_tails import LogTail, decoded, whole_lines
from stepscope.launch.machine.readings import read_readings, readings_file
from stepscope.store.arrays import Array, pick, sum_by
from stepscope.store.schema import PHASES, STEP_KINDS

_RECENT_BYTES = 1 << 19
_LATEST_NS, _FEWEST_LATEST = 10 * 10**9, 8
_POINTS = 48
_BUSIEST = 5
_STALE_READING_NS = 10 * 10**9
_NO_LASTING_LISTS: dict[str, list[object]] = {name: [] for name in layout.LASTING_LISTS}


class BusyLine(Located):
    """A line at which the main loop was often sampled."""

    share: Annotated[float, "Its share of the host's time"]


class LiveStall(Located):
    """A step that was far slower than its neighbours."""

    start_ns: Annotated[int | None, "When it began, if it is recent"]
    step: Annotated[int | None, "Its number, if a summary has counted it"]
    duration_ns: Annotated[int, "Its length"]
    usual_ns: Annotated[int, "The median of its neighbours"]
    cause: Annotated[str, "Its cause, or else the phase with the most extra time"]


class RecentSteps(TypedDict):
    """The latest steady steps of one rank: those of the last ten seconds, and at least eight."""

    kind: Annotated[str, "The kind of those steps"]
    step_ns: Annotated[int, "Their median"]
    step_p95_ns: Annotated[int, "Their 95th percentile"]
    clock: StepClock
    samples_per_second: Annotated[float | None, "Their throughput"]
    phases: Annotated[PhaseTimes, "Their mean, by phase"]
    trend: Annotated[float | None, "How much longer their median is than that of the steps before, as a share"]
    history_ns: Annotated[list[int], "The mean step at up to 48 times, the latest last"]
    history_span_ns: Annotated[int, "The time that this history and the lines cover"]
    lines: Annotated[list[BusyLine], "The busiest lines of your own code"]


class RecentLog:
    def __init__(self, folder: Path) -> None:
        self.folder, self._tail = folder, LogTail(folder, _RECENT_BYTES)
        self.steps: RecentSteps | None = None
        self.stalls: list[LiveStall] = []
        self.counters: dict[str, float] = {}
        self._lasting: list[LogLine] = []
        self._lasting_bytes = 0
        self._recent: deque[tuple[int, LogLine]] = deque()
        self._is_from_the_start = True

    def refresh(self) -> None:
        if not (lines := self._tail.read()):
            return
        if self._tail.has_skipped:
            self._recent.clear()
            self._is_from_the_start = False
        for text in lines:
            self._recent += (
                (len(text), msgspec.structs.replace(e, **_NO_LASTING_LISTS)) for e in decoded([text], LogLine)
            )
        excess = sum(size for size, _ in self._recent) - _RECENT_BYTES
        while excess > 0 and len(self._recent) > 1:
            excess, self._is_from_the_start = excess - self._recent.popleft()[0], False
        self._read_lasting()
        log = WatchLog([LogFile(lines=[*self._lasting, *(line for _, line in self._recent)])])
        if "start_ns" not in log.facts:
            return
        found = steps_in(self.folder, log, self._is_from_the_start)
        # Through a long silence the last steps stay on show.
        self.steps = _recent_steps(found, self._is_from_the_start) or self.steps
        self.stalls = [_stall(found, each) for each in found.stalls if each["has_ended"]]
        readings = read_readings(readings_file(self.folder.parents[1], log.facts.get("launcher", "")), 1 << 12)
        is_fresh = readings and readings[-1].end_ns > (found.recording.process.end_ns or 0) - _STALE_READING_NS
        self.counters = readings[-1].seen_by(log.facts.get("gpu_uuid")) if is_fresh else {}

    def _read_lasting(self) -> None:
        with contextlib.suppress(OSError), (self.folder / layout.LOG).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            _, text = whole_lines(file.fileno(), self._lasting_bytes, size, size)
            self._lasting += LogFile(lines=decoded(text.splitlines(), LogLine)).lasting().lines
            self._lasting_bytes += len(text)


def _recent_steps(found: LogSteps, is_from_the_start: bool) -> RecentSteps | None:
    steps = found.steps | {"period_ns": periods(found.steps)}
    is_usable = steps["steady"] & (np.arange(len(steps["steady"])) >= (not is_from_the_start))
    if not is_usable.any():
        return None
    kind = steps["kind"][is_usable].min()
    steps = {name: column[is_usable & (steps["kind"] == kind)] for name, column in steps.items()}
    start, end, duration = steps["start_ns"], steps["end_ns"], steps["duration_ns"]
    first = max(min(int(np.searchsorted(start, end[-1] - _LATEST_NS)), len(start) - _FEWEST_LATEST), 0)
    median = np.median(duration[first:])
    samples, period = (steps[name][first:][steps["period_ns"][first:] >= 0] for name in ("samples", "period_ns"))
    means = {f"{phase}_ns": round(steps[f"{phase}_ns"][first:].mean()) for phase in PHASES}
    return {
        "kind": STEP_KINDS[kind],
        "step_ns": round(median),
        "step_p95_ns": round(np.quantile(duration[first:], 0.95)),
        "clock": "device" if steps["clock"][first:].any() else "host",
        "samples_per_second": float(1e9 * samples.sum() / period.sum())
        if period.any() and samples.min() >= 0
        else None,
        "phases": select_keys(PhaseTimes, means),
        "trend": float(median / max(np.median(duration[:first]), 1) - 1) if first >= _FEWEST_LATEST else None,
        "history_ns": [round(part.mean()) for part in np.array_split(duration, min(_POINTS, len(duration)))],
        "history_span_ns": int(end[-1] - start[0]),
        "lines": _busiest_lines(found, start, end),
    }


def _busiest_lines(found: LogSteps, start: Array, end: Array) -> list[BusyLine]:
    recording = found.recording
    assert recording.watch
    samples = recording.watch.samples
    samples = samples.take(samples.end < pick(end, np.searchsorted(start, samples.end, "right") - 1))
    # Position 0 stands for the samples that have no frame of the user's code.
    site = pick(innermost_sites(recording), pick(user_stacks(recording), samples.stack)) + 1
    times, sites = sum_by(site, samples.end - samples.start, len(recording.sites) + 1), list(recording.sites)
    busiest = (at for at in np.argsort(-times[1:], kind="stable")[:_BUSIEST].tolist() if times[at + 1])
    return [
        {**select_keys(Located, sites[at]._asdict()), "share": float(times[at + 1] / times.sum())} for at in busiest
    ]


def _stall(found: LogSteps, row: StallRow) -> LiveStall:
    own = next((each for each in reversed(frames_of(found.recording, row.get("stack", -1))) if each.user), None)
    return {
        **(select_keys(Located, own._asdict()) if own else all_null(Located)),
        "start_ns": row["start_ns"],
        "step": None,
        "duration_ns": row["duration_ns"],
        "usual_ns": row["usual_ns"],
        "cause": f"extra time in the phase {row['phase']}",
    }
