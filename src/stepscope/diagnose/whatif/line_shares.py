"""Where a line's time lies, apart from its recorded operators: in Python, in a loader's workers, or in other steps."""

from collections import Counter
from functools import cached_property

import numpy as np

from stepscope.analyses.common.scope import ORDINARY
from stepscope.analyses.common.stacks import SAMPLES_WITH_LINES
from stepscope.diagnose.replay.graph import StepGraph
from stepscope.store.arrays import Array, pick
from stepscope.store.database import Database, Row
from stepscope.store.schema import PHASES

_IS_THE_LINE = "ends_with('/' || file || ':' || line, '/' || $line)"
_NAME_LINES = (SAMPLES_WITH_LINES, "events", "traced_lines", "settings", "compilations", "graph_breaks")
_UNUSUAL = 1.5  # times a phase's median length


def is_recorded(database: Database, pattern: str) -> bool:
    """Whether any process ran the line, at any time."""
    query = " OR ".join(f"EXISTS (FROM {table} WHERE {_IS_THE_LINE})" for table in _NAME_LINES)
    return bool(database.rows(f"SELECT 1 WHERE {query}", {"line": pattern}))


class LineShares:
    """Of one process. `pattern` is the end of a path, a colon and a number."""

    def __init__(self, database: Database, graph: StepGraph, pattern: str) -> None:
        self._database, self._graph, self._pattern = database, graph, pattern

    def of_segments(self, in_events: Array, removed: float) -> Array:
        """The share of each segment that is the line's, for a change that takes away the share `removed` of that."""
        segments, shares = self._graph.segments, in_events.astype(float)
        if traced := self._traced():
            self._add_python(shares, traced)
        elif not in_events.any():  # as in compiled code, or where no window opened
            for row in self._sampled:
                if row["is_usual"]:
                    shares[self._in_phase(row["phase"])] = row["share"]
        is_input = self._in_phase("input")
        if waited := self._graph.weights[is_input].sum() / (segments.step.max() + 1):
            # Workers that make batches sooner can shorten the wait only until it is gone.
            most = 1 / removed if removed > 0 else np.inf
            shares[is_input] = (shares[is_input] + self._in_workers() / waited).clip(max=most)
        return shares

    def occasional_ns(self) -> float:
        """What the line adds to the mean step beyond its time in a usual one, with other kinds of step averaged in."""
        usual = {row["phase"]: row["share"] * row["mean_ns"] for row in self._sampled if row["is_usual"]}
        return float(
            sum(
                max(row["share"] * row["mean_ns"] - usual.get(row["phase"], 0) * row["is_main"], 0) * row["per_step"]
                for row in self._sampled
            )
        )

    def _rows(self, query: str, **parameters: object) -> list[Row]:
        named = {"process": self._graph.stretch.process["process"], "line": self._pattern, **parameters}
        return self._database.rows(query, named)

    def _in_phase(self, phase: str) -> Array:
        segments = self._graph.segments
        rows: Array = (segments.phase == PHASES.index(phase)) & (segments.step >= 0)
        return rows

    def _traced(self) -> Counter[tuple[int, str]]:
        """The line's time by replayed step and phase."""
        stretch = self._graph.stretch
        timed, amount = ("traced_lines", "time_ns") if stretch.process["watched"] else (SAMPLES_WITH_LINES, "weight_ns")
        positions, times = (
            {step: at for at, step in enumerate(stretch.steps.number.tolist())},
            Counter[tuple[int, str]](),
        )
        for row in self._rows(
            f"SELECT step, phase, sum({amount}) AS ns FROM {timed} WHERE process = $process AND {_IS_THE_LINE} "
            f"AND phase IN {PHASES} GROUP BY ALL"
        ):
            if (at := 0 if stretch.is_one_pass else positions.get(row["step"])) is not None:
                times[at, row["phase"]] += row["ns"]
        return times

    def _add_python(self, shares: Array, traced: Counter[tuple[int, str]]) -> None:
        """A line's Python is known only as a total, so it is taken evenly from its phase's time between operators."""
        segments, in_events = self._graph.segments, shares > 0
        is_python, lengths = ~pick(self._graph.stretch.in_work, segments.owner, False), segments.end - segments.start
        for (step, phase), ns in traced.items():
            rows = self._in_phase(phase) & (segments.step == step)
            python_ns = ns - lengths[rows & in_events & ~is_python].sum()
            shares[rows & is_python] = np.clip(python_ns / max(lengths[rows & is_python].sum(), 1), 0, 1)

    @cached_property
    def _kind(self) -> str | None:
        stretch = self._graph.stretch
        query, first = "SELECT min(kind) FROM steps WHERE process = ? AND step = ?", int(stretch.steps.number[0])
        return None if stretch.is_one_pass else self._database.value(query, [stretch.process["process"], first])

    @cached_property
    def _sampled(self) -> list[Row]:
        """The line's `share` of a phase's samples, in the steps where that phase has its usual length and in others.

        `per_step` is how many such stretches come to a step of the replayed kind.
        """
        return self._rows(
            f"""
            WITH own AS (FROM steps WHERE process = $process), kinds AS (
                SELECT kind, count(*) / count(*) FILTER {ORDINARY}
                       / (SELECT count(*) FROM own WHERE kind = $kind) AS weight
                FROM own WHERE kind != 'other' OR kind = $kind GROUP BY kind HAVING bool_or{ORDINARY}
            ), lengths AS (
                SELECT step, kind, phase, weight, sum(phases.duration_ns) AS ns
                FROM phases JOIN own USING (process, step) JOIN kinds USING (kind)
                WHERE {ORDINARY} AND phase IN {PHASES} GROUP BY ALL
            ), stretches AS (
                SELECT *, kind = $kind AND ns <= {_UNUSUAL} * median(ns) OVER (PARTITION BY kind, phase) AS is_usual
                FROM lengths
            ), sampled AS (
                SELECT step, phase, sum(weight_ns) AS all_ns, sum(weight_ns) FILTER ({_IS_THE_LINE}) AS line_ns
                FROM {SAMPLES_WITH_LINES} WHERE process = $process AND worker IS NULL GROUP BY ALL
            )
            SELECT phase, kind = $kind AS is_main, is_usual, sum(line_ns) / sum(all_ns) AS share, avg(ns) AS mean_ns,
                   sum(weight) AS per_step
            FROM stretches LEFT JOIN sampled USING (step, phase) GROUP BY phase, kind, is_usual HAVING sum(line_ns) > 0
            """,
            kind=self._kind,
        )

    def _in_workers(self) -> float:
        """By how much the line delays each step's batch: its time in a worker, over the steps that it served."""
        (row,) = self._rows(
            f"""
            WITH own AS (FROM steps WHERE process = $process AND kind = $kind), workers AS (
                SELECT min(step) AS first, max(step) AS last, sum(weight_ns) FILTER ({_IS_THE_LINE}) AS line_ns
                FROM {SAMPLES_WITH_LINES} JOIN own USING (process, step) WHERE worker IS NOT NULL GROUP BY worker
            )
            SELECT sum(line_ns) / sum((SELECT count(*) FROM own WHERE step BETWEEN first AND last)) AS ns
            FROM workers WHERE line_ns > 0
            """,
            kind=self._kind,
        )
        return float(row["ns"] or 0)
