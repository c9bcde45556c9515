"""`MemSnapshotsProfiler`."""

from typing import Self

from stepscope.capture.api.session import warn
from stepscope.capture.windows.collectors import MAX_EVENTS
from stepscope.capture.windows.window import ProfilerWindow
from stepscope.compat.xformers.profiler.sub_profilers import NamedTrace, WindowProfiler


class MemSnapshotsProfiler(WindowProfiler):
    """Writes a page of the live bytes over time by category, and of what is alive at the peak."""

    def __enter__(self) -> Self:
        settings = NamedTrace(
            name=type(self).__name__,
            memory=True,
            lines=True,
            owners=True,
            only_memory=True,
            max_events=MAX_EVENTS,
        )
        self.main_profiler.open_window(settings, self._on_closed)
        return self

    def _on_closed(self, window: ProfilerWindow) -> None:
        if window.trace is None:  # the session has said why
            return
        main = self.main_profiler
        with main.reports.guarding(window):
            main.flush()
            page = _page_of(window)
            if page is None:
                main.summary.append(("MemTrace", "(No allocation recorded)"))
                return
            try:
                target = main._create_output_filename("memory_trace_plot.html")
                target.write_text(page, "utf-8", "replace")
            except OSError as error:
                warn(f"Cannot write {error.filename} ({error.strerror}). `stepscope memory` reads the run folder.")
            else:
                main.summary.append(("MemTrace", str(target)))


def _page_of(window: ProfilerWindow) -> str | None:
    # Late, since they load DuckDB into the job.
    from stepscope.analyses.memory.usage import memory_usage
    from stepscope.compat.xformers.profiler.window_tables import database_of
    from stepscope.ingest.formats.run.process import read_process
    from stepscope.output.html.memory_page import memory_page

    recording = read_process(window.folder, is_wanted=lambda news: news["window"] == window.number)
    if not (recording.memory and recording.memory.apart and recording.memory.apart.allocations):
        return None
    with database_of(recording) as (database, _):
        return memory_page(memory_usage(database, "owner", None))
