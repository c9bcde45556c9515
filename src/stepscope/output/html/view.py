"""What each view of the report is given, what it returns, and how it shows warnings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from stepscope.analyses.breakdown import ProcessRow
from stepscope.analyses.common.provenance import is_launched
from stepscope.analyses.common.scope import Scope, main_scope
from stepscope.analyses.common.stacks import StackTable
from stepscope.analyses.kernels import KernelsResult, kernels
from stepscope.analyses.lines import LinesResult, lines
from stepscope.analyses.memory.history import History, OwnerRow, main_history
from stepscope.analyses.memory.usage import MemoryResult, memory_usage
from stepscope.analyses.ranks.comparison import RanksResult
from stepscope.analyses.steps import StepSeries, step_series
from stepscope.contract.units import counted
from stepscope.contract.warnings import Topic, WarningRow, declaration_of
from stepscope.diagnose.summary import Summary
from stepscope.output.html.names import kernel_labels
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database

# This is JSON for the page. The component in web/src/views that draws it declares its keys.
View = Mapping[str, object]

_MOST_BARS = 400
_SHORTEST_CUT = 250


class Absent(Exception):
    """A view has no data. The message says how to record it, and is empty if there is nothing to be done."""


class Budget(NamedTuple):
    """The most that a view may hold of each thing, so that the page stays small."""

    rows: int = 1_500
    slices: int = 40_000
    frames: int = 3_000
    causes: int = 30_000
    characters: int = 1_000  # in one name

    def halved(self) -> "Budget":
        half = Budget(*(max(most // 2, 1) for most in self))
        return half._replace(characters=max(half.characters, _SHORTEST_CUT))


@dataclass
class Subject:
    """The capture that a report is about. What several views need is worked out here, once."""

    source: Path
    database: Database
    peaks: Peaks
    summary: Summary
    is_shared: bool
    ranks: RanksResult | None = None

    @cached_property
    def scope(self) -> Scope:
        return main_scope(self.database)

    @cached_property
    def process(self) -> ProcessRow:
        """Views of a single process show this one, which is the one that the findings examined."""
        basis = self.summary["findings_basis"]
        query = "SELECT process, count(*) AS steps FROM steps GROUP BY process"
        steps = {row["process"]: row["steps"] for row in self.database.rows(query)}
        candidates = [each for each in self.summary["processes"] if not basis or each["rank"] == basis["rank"]]
        return max(candidates, key=lambda each: steps.get(each["process"], 0))

    @cached_property
    def series(self) -> StepSeries:
        return step_series(self.database, self.process["process"], self.process["watched"], self.scope.kind, _MOST_BARS)

    @cached_property
    def kernels(self) -> KernelsResult:
        return kernels(self.database, self.peaks)

    @cached_property
    def memory(self) -> MemoryResult[OwnerRow]:
        return memory_usage(self.database, "owner", None)

    @cached_property
    def memory_history(self) -> History | None:
        return main_history(self.database)

    @cached_property
    def lines(self) -> LinesResult:
        return lines(self.database)

    @cached_property
    def kernel_labels(self) -> dict[str, str]:
        return kernel_labels(self.database)

    @cached_property
    def stacks(self) -> StackTable:
        return StackTable(self.database, self.process["process"])

    @property
    def is_from_ring(self) -> bool:
        return self.process["tool"] == "ring"

    @cached_property
    def totals(self) -> str:
        """A sentence that says which steps the sums over recorded operators cover."""
        query = "SELECT sum(recorded) FROM steps SEMI JOIN events USING (process, step) WHERE recorded > 0"
        if not (recorded := self.database.value(query)):
            return "Totals over the whole capture."
        steps, count = counted(round(recorded, 1), "recorded step"), len(self.summary["processes"])
        text = f"Totals over {count:,} processes, with {steps} in all" if count > 1 else f"Totals over {steps}"
        was_slowed = is_launched(self.database) and not self.is_from_ring
        return f"{text}, which ran under a profiler." if was_slowed else f"{text}."

    def with_rank(self, lead: str) -> str:
        """Add to the lead of a view of one process which rank that is, if there are others."""
        count = max(len(self.summary["processes"]), self.ranks["ranks"] if self.ranks else 0)
        if count == 1:
            return lead
        rank = self.process["rank"]
        return f"{lead} This is rank {rank}, one of {count:,} processes; `--rank` writes another's report."

    def notes(self, *topics: Topic, own: Iterable[WarningRow] = ()) -> list[str]:
        """A view's notes are the warnings of its `own` analysis, and the summary's on these topics or on none."""
        return list(dict.fromkeys(as_notes(own) + notes_on(self.summary["warnings"], *topics, None)))


def notes_on(warnings: Iterable[WarningRow], *topics: Topic | None) -> list[str]:
    """None stands for the warnings without a topic, such as that of a file cut short, which may bear on anything."""
    return as_notes(each for each in warnings if any(topic in topics for topic in _topics_of(each) or [None]))


def as_notes(warnings: Iterable[WarningRow]) -> list[str]:
    def text(warning: WarningRow) -> str:
        if warning["count"] > 1 and Topic.STEP not in _topics_of(warning):
            return f"{warning['message']} (Seen {warning['count']:,} times.)"
        return warning["message"]

    return list(dict.fromkeys(map(text, warnings)))


def _topics_of(warning: WarningRow) -> tuple[Topic, ...]:
    declared = declaration_of(warning["code"])
    return declared.topics if declared else ()
