"""Which operators take the time, and what do they compute? Counts and times are those of torch's `key_averages()`."""

import json

from stepscope.analyses.common import roofline
from stepscope.analyses.common.provenance import graph_replay_warnings, window_warnings
from stepscope.analyses.common.scope import COUNTED, EVERYTHING
from stepscope.analyses.table import Data, query_table
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database, Row

# An overload that repeats its parent is one call with it, and has its shapes.
_WITH_SHAPES = """(
    FROM events WHERE repeats IS NULL UNION ALL
    SELECT own.* REPLACE (outermost.shapes AS shapes)
    FROM events outermost JOIN (FROM events WHERE repeats IS NOT NULL) own
    ON (outermost.process, outermost.id) = (own.process, own.repeats)
)"""
_NAME = "CASE WHEN starts_with(name, 'ProfilerStep#') THEN 'ProfilerStep*' ELSE name END"


def operators(database: Database, peaks: Peaks, by_shape: bool = False) -> Data:
    table, overall = operator_times(database, by_shape), roofline.totals(database, peaks)
    work = _work(database, peaks, by_shape) if overall["flops_coverage"] is not None else {}
    for row in table["rows"]:
        sums = work.get((row["name"], row.get("input_shapes")), {})
        row |= {key: sums.get(key) for key in ("flops", "bytes")} | roofline.rates(sums) | roofline.coverage(sums)
        if by_shape:
            row["input_shapes"] = json.loads(row["input_shapes"] or "null")
    warnings = table["warnings"] + overall["warnings"] + graph_replay_warnings(database)
    return {**table, **overall, "columns": table["columns"] + roofline.COLUMNS, "warnings": warnings}


def operator_times(database: Database, by_shape: bool = False, where: str = EVERYTHING, events: str = "events") -> Data:
    table = query_table(
        database,
        f"""
        SELECT {_NAME} AS name,
               {"shapes AS input_shapes," if by_shape else ""}
               min(kind) AS kind,
               count(*) FILTER (repeats IS NULL) AS calls,
               sum(self_ns)::BIGINT AS self_cpu_ns,
               coalesce(sum(duration_ns) FILTER (repeats IS NULL), 0)::BIGINT AS total_cpu_ns,
               sum(self_device_ns)::BIGINT AS self_device_ns,
               (sum(device_ns) FILTER (repeats IS NULL))::BIGINT AS total_device_ns
        FROM {_WITH_SHAPES if by_shape else events}
        WHERE {COUNTED} AND NOT (replayed AND kind = 'runtime') AND {where}
        GROUP BY {"1, 2" if by_shape else "1"}
        ORDER BY self_device_ns DESC NULLS LAST, self_cpu_ns DESC, {"1, 2" if by_shape else "1"}
        """,
    )
    table["unattributed_device_ns"] = database.value(
        "SELECT (sum(duration_ns * (launch IS NULL AND operator IS NULL)::INT))::BIGINT FROM device_events"
    )
    return {**table, "warnings": window_warnings(database)}


def _work(database: Database, peaks: Peaks, by_shape: bool) -> dict[tuple[str, str | None], Row]:
    keyed = f"""(
        SELECT process, id AS event, {_NAME} AS operator, {"shapes" if by_shape else "NULL"} AS shapes, flops, bytes
        FROM {_WITH_SHAPES if by_shape else "events"} WHERE {COUNTED}
    )"""
    names = f"(SELECT process, event, operator, shapes FROM {keyed})"
    sources = {
        "sum(flops) AS flops, sum(bytes) AS bytes": keyed,
        roofline.SELECT_SUMS: f"{roofline.rated(peaks)} JOIN {names} USING (process, event)",
        roofline.SELECT_COVERED: f"{roofline.spent(database)} JOIN {names} USING (process, event)",
    }
    queries = (f"SELECT operator, shapes, {sums} FROM {rows} GROUP BY 1, 2" for sums, rows in sources.items())
    work: dict[tuple[str, str | None], Row] = {}
    for row in (row for query in queries for row in database.rows(query)):
        work.setdefault((row["operator"], row["shapes"]), {}).update(row)
    return work


# MERGED Each kind of work as a point of a roofline plot, and each operator by the line that called it.


def work_points(database: Database, peaks: Peaks, process: int, device: int | None) -> list[Row]:
    """One for each operator, shape, phase and line on one device, the most time first."""
    rows = database.rows(
        f"""
        SELECT name, shapes, precision, phase, file, line, count(*) AS calls,
               sum(time_ns)::BIGINT AS duration_ns,
               sum(flops) AS flops, sum(bytes) AS bytes, {roofline.SELECT_SUMS}
        FROM (
            FROM {roofline.rated(peaks)} WHERE process = $1 AND device IS NOT DISTINCT FROM $2 AND {COUNTED}
            AND flops > 0 AND bytes > 0 AND time_ns > 0 AND family NOT IN ('collective', 'transfer')
        ) JOIN (SELECT id AS event, shapes, file, line FROM events WHERE process = $1 AND flops > 0) USING (event)
        GROUP BY 1, 2, 3, 4, 5, 6 ORDER BY duration_ns DESC, 1, 2, 3, 4, 5, 6
        """,
        [process, device],
    )
    return [row | roofline.rates(row) | {"intensity": row["flops"] / row["bytes"]} for row in rows]


def operators_by_line(database: Database) -> list[Row]:
    return database.rows(
        f"""
        SELECT name, file, line, phase, count(*) FILTER (repeats IS NULL) AS calls, sum(self_ns)::BIGINT AS self_cpu_ns,
               sum(self_device_ns)::BIGINT AS self_device_ns, sum(flops) AS flops, sum(bytes) AS bytes
        FROM events WHERE {COUNTED} AND file IS NOT NULL AND kind != 'annotation'
        GROUP BY 1, 2, 3, 4 ORDER BY coalesce(sum(self_device_ns), 0) + sum(self_ns) DESC, 1, 2, 3, 4
        """
    )
