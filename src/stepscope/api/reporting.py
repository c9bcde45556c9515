"""Joins results to the report's page."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from stepscope.analyses.diff.answer import Source, limited
from stepscope.analyses.table import Data
from stepscope.api.result import Result
from stepscope.contract import __version__
from stepscope.output.exports.data import with_texts
from stepscope.output.html.content import content
from stepscope.output.html.diff_content import diff_content
from stepscope.output.html.page import page
from stepscope.output.html.privacy import without_folders, without_source
from stepscope.output.html.subject import Subject
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database

_PLAIN_ROWS = 10


def report_page(
    source: Path, database: Database, peaks: Peaks, summary: Result, share: bool, ranks: Data | None
) -> bytes:
    scrub: Callable[[str], str] = without_folders([(source, database)]) if share else str
    subject = Subject(source, database, peaks, without_source(summary) if share else summary, share, ranks)
    plain = Result("summary", with_texts(subject.summary, scrub))._repr_html_()
    return page(partial(content, subject), plain, scrub, __version__)


def diff_page(result: Result, sides: Sequence[Sequence[Source]], summaries: Sequence[Result], share: bool) -> bytes:
    """`summaries` are of each side's first run."""
    sources = [(Path(source.name), source.database) for side in sides for source in side]
    scrub: Callable[[str], str] = without_folders(sources) if share else str
    shown = [without_source(each) if share else each for each in summaries]
    plain = Result("diff", with_texts(limited(result, _PLAIN_ROWS), scrub))._repr_html_()
    return page(partial(diff_content, result, shown, share), plain, scrub, __version__)
