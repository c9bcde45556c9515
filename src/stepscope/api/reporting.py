"""Joins results to the report's page."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from stepscope.analyses.diff.comparison import NamedRun, limit_rows
from stepscope.analyses.table import Data
from stepscope.api.result import Result
from stepscope.contract import __version__
from stepscope.output.exports.results import map_strings
from stepscope.output.html.diff_content import diff_content
from stepscope.output.html.page import page, report_content
from stepscope.output.html.privacy import without_folders, without_source
from stepscope.output.html.view import Subject
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database

_PLAIN_ROWS = 10


def report_page(
    source: Path, database: Database, peaks: Peaks, summary: Result, share: bool, ranks: Data | None
) -> bytes:
    scrub: Callable[[str], str] = without_folders([(source, database)]) if share else str
    subject = Subject(source, database, peaks, without_source(summary) if share else summary, share, ranks)
    plain = Result("summary", map_strings(subject.summary, scrub))._repr_html_()
    return page(partial(report_content, subject), plain, scrub, __version__)


def diff_page(result: Result, sides: Sequence[Sequence[NamedRun]], summaries: Sequence[Result], share: bool) -> bytes:
    """`summaries` are of each side's first run."""
    sources = [(Path(source.name), source.database) for side in sides for source in side]
    scrub: Callable[[str], str] = without_folders(sources) if share else str
    shown = [without_source(each) if share else each for each in summaries]
    plain = Result("diff", map_strings(limit_rows(result, _PLAIN_ROWS), scrub))._repr_html_()
    return page(partial(diff_content, result, shown, share), plain, scrub, __version__)
