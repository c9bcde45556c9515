"""How long did each step take, and in which phases?"""

import math

from stepscope.analyses.common.provenance import is_foreign_to_torch, is_from_nvtx, is_watched
from stepscope.analyses.common.scope import Scope
from stepscope.analyses.table import Data, query_table
from stepscope.contract.warnings import NO_STEADY_STEPS, NO_STEPS, warning
from stepscope.store.database import Database, Row
from stepscope.store.schema import PHASES


def steps(database: Database) -> Data:
    table = query_table(
        database,
        """
        SELECT rank, step, kind, duration_ns, input_ns, forward_ns, backward_ns, optimizer_ns, other_ns, gc_ns,
               samples, resident_bytes, warmup, steady, recorded, clock, start_ns
        FROM steps ORDER BY rank, start_ns
        """,
    )
    return {**table, "warnings": [] if table["rows"] else [no_steps(database)]}


def no_steps(database: Database) -> Row:
    if is_foreign_to_torch(database):
        return warning(NO_STEPS, "No steps were found, so figures cover the whole capture.")
    watched = is_watched(database)
    remedy = "Call stepscope.step() in the loop" if watched else "Call the profiler's step(), under a schedule,"
    if is_from_nvtx(database):
        remedy = "Put an NVTX range named `step N` around each"
    return warning(NO_STEPS, f"No steps were found, so figures cover the whole capture. {remedy} to mark them.")


# MERGED Why the step time that is quoted may not be that of an ordinary step.


def step_time_warnings(database: Database, scope: Scope) -> list[Row]:
    if not scope.kind:
        return [no_steps(database)]
    distorted = database.value(
        f"SELECT count(*) FROM steps JOIN processes USING (process) "
        f"WHERE watched AND tool IS NULL AND (recorded > 0 OR warmup) AND {scope.steady}"
    )
    message = "Every step was warm-up or ran under a window, so the step time is higher than that of an ordinary step."
    return [warning(NO_STEADY_STEPS, message, distorted)] if distorted else []


# MERGED How did step time move over one process's run?


def step_series(database: Database, process: Row, kind: str | None, most_bars: int) -> Data:
    """A bar is the mean of `steps_per_bar` steps in a row, and keeps its slowest's length. The median is of `kind`."""
    own = f"process = {process['process']:d}"
    count = database.value(f"SELECT count(*) FROM steps WHERE {own}")
    per_bar = math.ceil(count / most_bars) or 1
    bars = database.rows(
        f"""
        SELECT arg_min(step, start_ns) AS first, arg_max(step, start_ns) AS last, mode(kind) AS kind,
               [{", ".join(f"avg({phase}_ns)::BIGINT" for phase in PHASES)}] AS phases, max(duration_ns) AS slowest_ns,
               bool_or(warmup) AS warmup, {bool(process["watched"])} AND bool_or(recorded > 0) AS window,
               count(*) FILTER (step IN (SELECT step FROM stalls WHERE {own})) AS stalls
        FROM (SELECT *, row_number() OVER (ORDER BY start_ns) - 1 AS position FROM steps WHERE {own})
        GROUP BY position // {per_bar:d} ORDER BY min(position)
        """
    )
    tops = f"SELECT quantile_disc(duration_ns, 0.9) AS ns FROM steps WHERE {own} AND steady GROUP BY kind"
    return {
        "steps": count,
        "steps_per_bar": per_bar,
        "bars": bars,
        "slowest": database.rows(f"FROM steps WHERE {own} AND steady ORDER BY duration_ns DESC, step LIMIT 1"),
        "median_ns": database.value(
            f"SELECT median(duration_ns) FROM steps WHERE {own} AND steady AND kind = ?", [kind]
        ),
        "usual_top_ns": database.value(f"SELECT max(ns) FROM ({tops})"),
    }
