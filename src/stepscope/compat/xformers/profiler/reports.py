"""Analyses each window as it closes, and again after the stop if the CPU's peak had yet to be measured."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from stepscope.capture.api.session import warn
from stepscope.capture.torch_internals.program import place_among_ranks
from stepscope.capture.windows.window import ProfilerWindow
from stepscope.compat.xformers.profiler.logs import logger

if TYPE_CHECKING:
    from stepscope.compat.xformers.profiler.profiler import _Profiler
    from stepscope.ingest.recording import Recording
    from stepscope.peaks.peak import Peaks
    from stepscope.store.database import Database

    Analysis = Callable[[Database, Peaks], "Findings"]

_REMEDY = "`stepscope peaks --measure` stores one for later runs."


class Findings(NamedTuple):
    entries: Mapping[str, str]  # for the summary
    lacks_peak: bool = False
    gaps: Sequence[str] = ()  # what the entries leave out


class _Unfinished(NamedTuple):
    window: ProfilerWindow
    analysis: Analysis
    entries: list[tuple[str, str]]


def read(window: ProfilerWindow) -> Recording:
    """Alone, so that the job's pause does not grow with the run."""
    from stepscope.ingest.formats.run.windows import read_one_window

    return read_one_window(window.folder, window.news)


class Reports:
    def __init__(self, main_profiler: _Profiler) -> None:
        self._main = main_profiler
        self._unfinished: list[_Unfinished] = []

    def add(self, window: ProfilerWindow, analysis: Analysis, recording: Recording | None = None) -> None:
        """`recording` is the window's, if it has been read already."""
        with self.guarding(window):
            recording = recording or read(window)
            on_a_gpu = bool(recording.device_events) or self._main.has_model_on_a_gpu
            findings = _analyse(recording, analysis, on_a_gpu)
            entries = list(findings.entries.items())
            self._main.summary.extend(entries)
            for gap in findings.gaps:
                logger.warning("%s", gap)
            if not findings.lacks_peak:
                return
            if on_a_gpu and not recording.device_events:
                warn("The GPU's work was not recorded, so shares of its peak are unknown.")
            elif on_a_gpu:
                warn(f"No peak is known for {recording.process.device_name or 'this GPU'}. {_REMEDY}")
            elif place_among_ranks().get("world_size", 1) > 1:
                warn(f"No peak is known for this CPU, and it is not measured while other ranks may run. {_REMEDY}")
            else:
                logger.info("The CPU's peak is measured when the profiler stops. Until then, shares of it are unknown.")
                self._unfinished.append(_Unfinished(window, analysis, entries))

    def complete(self) -> None:
        """For when the profile has stopped."""
        unfinished, self._unfinished = self._unfinished, []
        if not unfinished:
            return
        with self.guarding(unfinished[0].window):
            from stepscope.peaks.measuring import measured_peak

            if not measured_peak(None):
                return
            for window, analysis, entries in unfinished:
                whole = _analyse(read(window), analysis, on_a_gpu=False).entries
                # By identity: other windows have the same titles, and a trigger may have begun a new summary.
                replacing = {id(entry): (entry[0], whole.get(entry[0], entry[1])) for entry in entries}
                self._main.summary[:] = [replacing.get(id(entry), entry) for entry in self._main.summary]
            logger.info("The CPU's peak has been measured. %s", self._main.format_summary())

    @contextlib.contextmanager
    def guarding(self, window: ProfilerWindow) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._main.summary.append(("TraceAnalysis", "Error"))
            logger.warning("The trace %s could not be analysed.", window.trace, exc_info=True)


def _analyse(recording: Recording, analysis: Analysis, on_a_gpu: bool) -> Findings:
    from stepscope.compat.xformers.profiler import window_tables

    with window_tables.opened(recording, on_a_gpu) as (database, peaks):
        return analysis(database, peaks)
