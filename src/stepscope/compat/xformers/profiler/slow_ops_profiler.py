"""`DetectSlowOpsProfiler`, in the module that xformers had it in."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from stepscope.capture.api.session import warn
from stepscope.capture.windows.settings import NamedTrace
from stepscope.capture.windows.window import ProfilerWindow
from stepscope.compat.xformers.profiler.profiler import WindowProfiler

if TYPE_CHECKING:
    from stepscope.compat.xformers.profiler.analysis import WindowReport
    from stepscope.peaks.peak import Peaks
    from stepscope.store.database import Database


class DetectSlowOpsProfiler(WindowProfiler):
    """Writes each module's and operator's time, FLOPs and bytes. A slow one is far from both of the device's peaks."""

    def __enter__(self) -> Self:
        self.main_profiler.open_window(NamedTrace(name=type(self).__name__, shapes=True, lines=True), self._on_closed)
        return self

    def _on_closed(self, window: ProfilerWindow, trace: Path) -> None:
        main = self.main_profiler
        try:
            target = main._create_output_filename("ops.json")
        except OSError as error:
            _cannot_write(error.filename, error)
        else:
            main.logged_summary.add(window, partial(_write_rows, target), main.has_model_on_a_gpu)


def _write_rows(target: Path, database: Database, peaks: Peaks) -> WindowReport:
    from stepscope.compat.xformers.profiler.analysis import WindowReport, slow_ops_rows

    rows = slow_ops_rows(database, peaks)
    try:
        target.write_text(json.dumps(rows))
    except OSError as error:
        _cannot_write(target, error)
        return WindowReport({})
    lacks_peak = not peaks.of and any(row["total_io_bytes"] for row in rows)
    return WindowReport({"OpsSummary": str(target)}, lacks_peak)


def _cannot_write(path: Path, error: OSError) -> None:
    warn(f"Cannot write {path} ({error.strerror}). `stepscope ops` gives the figures from the run folder.")
