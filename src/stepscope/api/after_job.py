"""What follows a recorded job: its tables, the peaks of its devices, its summary and its report."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

from stepscope.api.reading import Profile, load
from stepscope.contract import layout
from stepscope.ingest.building import OnProgress, store_tables
from stepscope.output.document import BLANK, Paragraph, with_warnings
from stepscope.output.terminal import print_document
from stepscope.output.text.summary import summary_text
from stepscope.peaks.selection import measure_after_job


def load_finished(run: Path, on_progress: OnProgress | None = None) -> Profile:
    """Load a run that has just ended, and keep its tables in its folder."""
    with contextlib.suppress(OSError):  # On a full disk the tables go to the cache instead.
        store_tables(run, on_progress)
    return load(run, on_progress=on_progress)


def print_summary(profile: Profile, *, may_measure: bool) -> Callable[[], Path]:
    """Print the summary that follows a job. The returned function writes the report from the same summary."""
    loaded, report = profile._loaded, profile.source / layout.REPORT
    if may_measure:
        # The summary says that a peak is missing, and is worth having without it.
        with contextlib.suppress(Exception, KeyboardInterrupt):
            measure_after_job(loaded.path, loaded.database(loaded.shown_rank()))
    print_document(sys.stderr, [BLANK, Paragraph("stepscope", "bold cyan")])
    summary = loaded.summary()
    print_document(sys.stderr, with_warnings(summary_text(summary), summary["warnings"]))

    def write_report() -> Path:
        loaded.write_report(report, summary=summary)
        return report

    return write_report
