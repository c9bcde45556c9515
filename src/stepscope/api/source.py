"""A source that has been opened, and the answers that need more than one of its databases."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from stepscope.analyses.table import capture_warnings
from stepscope.contract.warnings import ONE_RANK_SHOWN, WarningRow, warning
from stepscope.ingest.databases import Databases
from stepscope.store.database import Database

if TYPE_CHECKING:  # Each method imports what it needs, so that a command does not wait for the others' analyses.
    from stepscope.analyses.ranks.comparison import RanksResult
    from stepscope.diagnose.summary import Summary
    from stepscope.launch.hangs.verdict import Hangs
    from stepscope.peaks.peak import Peaks


class LoadedSource:
    """Wherever a method takes `rank`, None stands for all ranks."""

    def __init__(self, databases: Databases) -> None:
        self.path: Path = databases.source
        self.databases = databases

    def database(self, rank: int | None = None) -> Database:
        return self.databases.whole if rank is None else self.databases.of_rank(rank)

    def peaks(self, given: str | None = None, rank: int | None = None) -> Peaks:
        from stepscope.peaks.selection import peaks_of

        return peaks_of(self.path, self.database(rank), given)

    def warnings(self, rank: int | None = None) -> list[WarningRow]:
        """What was dropped or repaired as the source was read."""
        return capture_warnings(self.databases.overview if rank is None else self.database(rank))

    @cached_property
    def ranks(self) -> RanksResult:
        from stepscope.analyses.ranks.comparison import compare_ranks

        return compare_ranks(self.databases.overview, self.databases.of_rank)

    def hangs(self) -> Hangs:
        from stepscope.analyses.hangs import hangs

        return hangs(self.path, self.databases.overview)

    def shown_rank(self, rank: int | None = None) -> int | None:
        """Unless a rank is named, a summary or report of a large job shows the one that sets the pace."""
        from stepscope.analyses.ranks.comparison import pace_setter

        return pace_setter(self.ranks) if rank is None and self.databases.is_large else rank

    def summary(self, peak: str | None = None, rank: int | None = None) -> Summary:
        from stepscope.analyses.tuning import read_tuning
        from stepscope.diagnose.summary import summarise

        shown = self.shown_rank(rank)
        summary = summarise(
            self.database(shown), self.peaks(peak, shown), self._ranks_if_any, read_tuning(self.path), self.hangs()
        )
        summary["warnings"][:0] = self.warnings(rank)
        if shown != rank:
            message = (
                f"In a job this large, all but the comparison of ranks is of rank {shown}; --rank chooses another."
            )
            summary["warnings"].append(warning(ONE_RANK_SHOWN, message))
        return summary

    def write_report(
        self,
        output: str | os.PathLike[str],
        *,
        share: bool = False,
        peak: str | None = None,
        rank: int | None = None,
        summary: Summary | None = None,
    ) -> None:
        """Write the page. A summary that is already at hand can be given, to save working it out again."""
        from stepscope.output.files import atomic_output
        from stepscope.output.html.page import report_page
        from stepscope.output.html.view import Subject

        shown = self.shown_rank(rank)
        database, peaks = self.database(shown), self.peaks(peak, shown)
        with atomic_output(output, [self.path]) as draft:
            summary = summary or self.summary(peak, rank)
            draft.write_bytes(report_page(Subject(self.path, database, peaks, summary, share, self._ranks_if_any())))

    def _ranks_if_any(self) -> RanksResult | None:
        from stepscope.analyses.ranks.comparison import has_ranks

        return self.ranks if has_ranks(self.databases.overview) else None
