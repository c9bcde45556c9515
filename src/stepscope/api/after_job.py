"""What follows a recorded job, whoever started it: its tables, its summary and its report."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

from stepscope.api.loading import Profile, load
from stepscope.api.result import show
from stepscope.contract import layout
from stepscope.ingest.building import OnProgress, store_tables
from stepscope.output.terminal import console_on
from stepscope.peaks.choosing import measure_after_job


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
    console = console_on(sys.stderr)
    console.print()
    console.print("stepscope", style="bold cyan")
    summary = profile.summary()
    show(summary, console, console)
    return lambda: profile._report(profile.source / layout.REPORT, lambda: summary).output
