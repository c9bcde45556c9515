"""What a report is about, and how much of it fits."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from stepscope.analyses.common.provenance import is_launched
from stepscope.analyses.common.scope import Scope, main_scope
from stepscope.analyses.common.stacks import StackTable
from stepscope.analyses.memory.usage import memory_usage
from stepscope.analyses.steps import step_series
from stepscope.analyses.table import Data
from stepscope.contract.units import counted
from stepscope.contract.warnings import Topic, declaration_of
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database, Row

_MOST_BARS = 400
_SHORTEST_CUT = 250


class Absent(Exception):
    """A view has no data. The message says how to record it, and is empty if there is nothing to be done."""


class Budget(NamedTuple):
    rows: int = 1_500
    slices: int = 40_000
    frames: int = 3_000
    characters: int = 1_000  # of one name

    def halved(self) -> "Budget":
        rows, slices, frames, characters = (max(most // 2, 1) for most in self)
        return Budget(rows, slices, frames, max(characters, _SHORTEST_CUT))


@dataclass
class Subject:
    source: Path
    database: Database
    peaks: Peaks
    summary: Data
    is_shared: bool
    ranks: Data | None = None  # their comparison

    @cached_property
    def scope(self) -> Scope:
        return main_scope(self.database)

    @cached_property
    def process(self) -> Row:
        """The one that views of a single process show: the one that findings examined."""
        basis, processes = self.summary["findings_basis"], self.summary["processes"]
        query = "SELECT process, count(*) AS steps FROM steps GROUP BY process"
        steps = {row["process"]: row["steps"] for row in self.database.rows(query)}
        candidates: list[Row] = [each for each in processes if not basis or each["rank"] == basis["rank"]]
        return max(candidates, key=lambda each: steps.get(each["process"], 0))

    @cached_property
    def series(self) -> Data:
        return step_series(self.database, self.process, self.scope.kind, _MOST_BARS)

    @cached_property
    def memory(self) -> Data:
        return memory_usage(self.database, "owner", None)

    @cached_property
    def stacks(self) -> StackTable:
        return StackTable(self.database, self.process["process"])

    def notes(self, *topics: str, own: Iterable[Row] = ()) -> list[str]:
        """For a view: the warnings of its `own` analysis, and the summary's on these topics or on the whole capture."""
        return list(dict.fromkeys(as_notes(own) + notes_on(self.summary["warnings"], *topics, EVERYTHING)))

    @property
    def is_of_a_ring(self) -> bool:
        return bool(self.process["tool"] == "ring")

    @property
    def of_one_process(self) -> str:
        """A sentence for such a view, if there are others."""
        count = max(len(self.summary["processes"]), self.ranks["ranks"] if self.ranks else 0)
        text = f" This is rank {self.process['rank']}, one of {count:,} processes; `--rank` writes another's report."
        return text * (count > 1)

    @cached_property
    def totals(self) -> str:
        """What the sums over recorded operators are of."""
        steps = self.database.value(
            "SELECT sum(recorded) FROM steps SEMI JOIN events USING (process, step) WHERE recorded > 0"
        )
        if not steps:
            return "Totals over the whole capture."
        count = len(self.summary["processes"])
        text = "Totals over " + f"{count:,} processes, with " * (count > 1) + counted(round(steps, 1), "recorded step")
        text += " in all" * (count > 1)
        return text + (", which ran under a profiler." if is_launched(self.database) and not self.is_of_a_ring else ".")


# MERGED Which figures each warning bears on, so that it can stand beside them.

# A warning without a topic, such as of a file cut short, may bear on anything.
EVERYTHING = "capture"


def notes_on(warnings: Iterable[Row], *topics: str) -> list[str]:
    return as_notes(each for each in warnings if _topics_of(each["code"]).intersection(topics))


def as_notes(warnings: Iterable[Row]) -> list[str]:
    def text(warning: Row) -> str:
        is_counted = warning["count"] > 1 and Topic.STEP not in _topics_of(warning["code"])
        return f"{warning['message']}" + f" (Seen {warning['count']:,} times.)" * is_counted

    return list(dict.fromkeys(map(text, warnings)))


def _topics_of(code: str) -> set[str]:
    declared = declaration_of(code)
    return set(declared.topics) if declared and declared.topics else {EVERYTHING}
