"""The summary that xformers logs, to which the analysis of each window adds entries as the window closes.

A CPU's peak is not measured while the job runs, so entries that need it are computed again once the profiler stops.
The imports of `analysis` and of the readers are late, because they load NumPy, msgspec and DuckDB into the job.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from stepscope.capture.api.session import warn
from stepscope.capture.torch_internals.program import place_among_ranks
from stepscope.capture.windows.window import ProfilerWindow

if TYPE_CHECKING:
    from stepscope.compat.xformers.profiler.analysis import Analysis
    from stepscope.ingest.recording import Recording

logger = logging.getLogger("xformers.profiler.profiler")  # Programs have already set a level for this name.

_REMEDY = "`stepscope peaks --measure` stores one for later runs."


class _AwaitingPeak(NamedTuple):
    window: ProfilerWindow
    analysis: Analysis
    entries: list[tuple[str, str]]


class LoggedSummary:
    def __init__(self) -> None:
        self.entries: list[tuple[str, Any]] = []
        self._awaiting_peak: list[_AwaitingPeak] = []

    def __str__(self) -> str:
        if not self.entries:
            return ""
        width = max(len(title) for title, _ in self.entries)
        return "\n".join(["summary:", *(f"  {title:<{width}}: {value}" for title, value in self.entries)])

    def add(
        self, window: ProfilerWindow, analysis: Analysis, has_model_on_a_gpu: bool, recording: Recording | None = None
    ) -> None:
        """Analyse a window and add the entries. `recording` is the window's, if it has been read already."""
        with self.guarding(window):
            from stepscope.compat.xformers.profiler.analysis import analyse

            recording = recording or read_window(window)
            on_a_gpu = bool(recording.device_events) or has_model_on_a_gpu
            report = analyse(recording, analysis, on_a_gpu)
            entries = list(report.entries.items())
            self.entries.extend(entries)
            for gap in report.gaps:
                logger.warning("%s", gap)
            if not report.lacks_peak:
                return
            if on_a_gpu and not recording.device_events:
                warn("The GPU's work was not recorded, so shares of its peak are unknown.")
            elif on_a_gpu:
                warn(f"No peak is known for {recording.process.device_name or 'this GPU'}. {_REMEDY}")
            elif place_among_ranks().get("world_size", 1) > 1:
                warn(f"No peak is known for this CPU, and it is not measured while other ranks may run. {_REMEDY}")
            else:
                logger.info("The CPU's peak is measured when the profiler stops. Until then, shares of it are unknown.")
                self._awaiting_peak.append(_AwaitingPeak(window, analysis, entries))

    def complete(self) -> None:
        """Measure the CPU's peak if any entries lack it, and compute those again."""
        awaiting, self._awaiting_peak = self._awaiting_peak, []
        if not awaiting:
            return
        with self.guarding(awaiting[0].window):
            from stepscope.compat.xformers.profiler.analysis import analyse
            from stepscope.peaks.measuring import measured_peak

            if not measured_peak(None):
                return
            for window, analysis, entries in awaiting:
                whole = analyse(read_window(window), analysis, on_a_gpu=False).entries
                # Entries are matched by identity: other windows have the same titles, and a trigger clears the list.
                replacing = {id(entry): (entry[0], whole.get(entry[0], entry[1])) for entry in entries}
                self.entries[:] = [replacing.get(id(entry), entry) for entry in self.entries]
            logger.info("The CPU's peak has been measured. %s", str(self))

    @contextlib.contextmanager
    def guarding(self, window: ProfilerWindow) -> Iterator[None]:
        """Turn a failure of an analysis into an entry, so that it never reaches the job."""
        try:
            yield
        except Exception:
            self.entries.append(("TraceAnalysis", "Error"))
            logger.warning("The trace %s could not be analysed.", window.trace, exc_info=True)


def read_window(window: ProfilerWindow) -> Recording:
    """Read this window alone, so that the job's pause does not grow with the run."""
    from stepscope.ingest.formats.run.windows import read_one_window

    return read_one_window(window.folder, window.news)
