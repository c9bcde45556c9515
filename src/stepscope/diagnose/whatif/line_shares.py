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
_TABLES_WITH_LINES = (SAMPLES_WITH_LINES, "events", "traced_lines", "settings", "compilations", "graph_breaks")
_UNUSUAL = 1.5  # times a phase's median length


def is_recorded(database: Database, pattern: str) -> bool:
    """Whether any process ran the line, at any time."""
    query = " OR ".join(f"EXISTS (FROM {table} WHERE {_IS_THE_LINE})" for table in _TABLES_WITH_LINES)
    return bool(database.rows(f"SELECT 1 WHERE {query}", {"line": pattern}))


class LineShares:
    """Finds one line's time in one process. `pattern` is the end of a path, a colon and a number."""

    def __init__(self, database: Database, graph: StepGraph, pattern: str) -> None:
        self._database, self._graph, self._pattern = database, graph, pattern

    def of_segments(self, in_events: Array, removed: float) -> Array:
        """Return the share of each segment that is the line's.

        `in_events` marks the segments inside its operators, and `removed` is the share that the change takes away.
        """
        segments, shares = self._graph.segments, in_events.astype(float)
        if traced := self._traced():
            self._add_python(shares, traced)
        elif not in_events.any():  # The line is in compiled code, or no window opened.
            for row in self._sampled:
                if row["is_usual"]:
                    shares[segments.in_phase(row["phase"])] = row["share"]
        is_input = segments.in_phase("input")
        if waited := self._graph.weights[is_input].sum() / (segments.step.max() + 1):
            # Workers that make batches sooner can shorten the wait only until it is gone.
            most = 1 / removed if removed > 0 else np.inf
            shares[is_input] = (shares[is_input] + self._in_workers() / waited).clip(max=most)
        return shares

    def occasional_ns(self) -> float:
        """Return what the line adds to the mean step beyond its time in a usual one, over all kinds of step."""
        usual = {row["phase"]: row["share"] * row["mean_ns"] for row in self._sampled if row["is_usual"]}
        occasional_ns = 0.0
        for row in self._sampled:
            replayed_ns = usual.get(row["phase"], 0) if row["is_main"] else 0
            occasional_ns += max(row["share"] * row["mean_ns"] - replayed_ns, 0) * row["per_step"]
        return occasional_ns

    def _rows(self, query: str, **parameters: object) -> list[Row]:
        named = {"process": self._graph.recorded.process["process"], "line": self._pattern, **parameters}
        return self._database.rows(query, named)

    def _traced(self) -> Counter[tuple[int, str]]:
        """Return the line's time by the position of the replayed step and by phase."""
        recorded = self._graph.recorded
        timed, amount = (
            ("traced_lines", "time_ns") if recorded.process["watched"] else (SAMPLES_WITH_LINES, "weight_ns")
        )
        positions = {step: at for at, step in enumerate(recorded.steps.number.tolist())}
        times: Counter[tuple[int, str]] = Counter()
        for row in self._rows(
            f"SELECT step, phase, sum({amount}) AS ns FROM {timed} WHERE process = $process AND {_IS_THE_LINE} "
            f"AND phase IN {PHASES} GROUP BY ALL"
        ):
            if (at := positions.get(row["step"]) if recorded.kind else 0) is not None:
                times[at, row["phase"]] += row["ns"]
        return times

    def _add_python(self, shares: Array, traced: Counter[tuple[int, str]]) -> None:
        """A line's Python is known only as a total, so it is taken evenly from its phase's time between operators."""
        segments, in_events = self._graph.segments, shares > 0
        is_python, lengths = ~pick(self._graph.recorded.in_work, segments.owner, False), segments.end - segments.start
        for (step, phase), ns in traced.items():
            rows = segments.in_phase(phase) & (segments.step == step)
            python_ns = ns - lengths[rows & in_events & ~is_python].sum()
            shares[rows & is_python] = np.clip(python_ns / max(lengths[rows & is_python].sum(), 1), 0, 1)

    @cached_property
    def _sampled(self) -> list[Row]:
        """The line's `share` of a phase's samples, in the steps where that phase has its usual length and in others.

        `per_step` is how many such phases come to a step of the replayed kind.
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
            ), judged AS (
                SELECT *, kind = $kind AND ns <= {_UNUSUAL} * median(ns) OVER (PARTITION BY kind, phase) AS is_usual
                FROM lengths
            ), sampled AS (
                SELECT step, phase, sum(weight_ns) AS all_ns, sum(weight_ns) FILTER ({_IS_THE_LINE}) AS line_ns
                FROM {SAMPLES_WITH_LINES} WHERE process = $process AND worker IS NULL GROUP BY ALL
            )
            SELECT phase, kind = $kind AS is_main, is_usual, sum(line_ns) / sum(all_ns) AS share, avg(ns) AS mean_ns,
                   sum(weight) AS per_step
            FROM judged LEFT JOIN sampled USING (step, phase) GROUP BY phase, kind, is_usual HAVING sum(line_ns) > 0
            """,
            kind=self._graph.recorded.kind,
        )

    def _in_workers(self) -> float:
        """Return by how much the line delays each step's batch: its time in a worker, over the steps that it served."""
        (row,) = self._rows(
            f"""
            WITH own AS (FROM steps WHERE process = $process AND kind = $kind), workers AS (
                SELECT min(step) AS first, max(step) AS last, sum(weight_ns) FILTER ({_IS_THE_LINE}) AS line_ns
                FROM {SAMPLES_WITH_LINES} JOIN own USING (process, step) WHERE worker IS NOT NULL GROUP BY worker
            )
            SELECT sum(line_ns) / sum((SELECT count(*) FROM own WHERE step BETWEEN first AND last)) AS ns
            FROM workers WHERE line_ns > 0
            """,
            kind=self._graph.recorded.kind,
        )
        return float(row["ns"] or 0)
