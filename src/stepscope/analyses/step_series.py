"""How did step time move over one process's run?"""

import math

from stepscope.analyses.table import Data
from stepscope.store.database import Database, Row
from stepscope.store.schema import PHASES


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
