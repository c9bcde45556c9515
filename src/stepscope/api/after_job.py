"""What follows a recorded job, whoever started it: its tables, its summary and its report."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

from stepscope.api.loading import Profile, load
from stepscope.api.result import text_with_warnings
from stepscope.contract import layout
from stepscope.ingest.building import OnProgress, store_tables
from stepscope.output.document import BLANK, Paragraph
from stepscope.output.terminal import print_document
from stepscope.peaks.selection import measure_after_job


def load_finished(run: Path, on_progress: OnProgress | None = None) -> Profile:
    with contextlib.suppress(OSError):  # on a full disk the tables go to the cache instead
        store_tables(run, on_progress)
    return load(run, on_progress=on_progress)


def summarise(profile: Profile, *, may_measure: bool) -> Callable[[], str]:
    """Prints the summary, and returns what writes the report from it."""
    if may_measure:
        # The summary says that a peak is missing, and is worth having without it.
        with contextlib.suppress(Exception, KeyboardInterrupt):
            measure_after_job(profile.source, profile._database(profile._shown(None)))
    print_document(sys.stderr, [BLANK, Paragraph("stepscope", "bold cyan")])
    summary = profile.summary()
    print_document(sys.stderr, text_with_warnings(summary))
    return lambda: profile._report(profile.source / layout.REPORT, lambda: summary).output
