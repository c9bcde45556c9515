"""Which operators take the time, and what do they compute? Counts and times are those of torch's `key_averages()`."""

import json
from collections import defaultdict
from typing import Annotated, Any, NotRequired, TypedDict

from stepscope.analyses.common import roofline
from stepscope.analyses.common.provenance import graph_replay_warnings, window_warnings
from stepscope.analyses.common.roofline import Coverage, Work, WorkTotals
from stepscope.analyses.common.scope import COUNTED, EVERYTHING
from stepscope.contract.results import TableResult, columns_of, select_keys, table_of
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database, Row

# An overload that repeats its parent is one call with it, and has its shapes.
_WITH_SHAPES = """(
    FROM events WHERE repeats IS NULL UNION ALL
    SELECT own.* REPLACE (outermost.shapes AS shapes)
    FROM events outermost JOIN (FROM events WHERE repeats IS NOT NULL) own
    ON outermost.process = own.process AND outermost.id = own.repeats
)"""
OPERATOR_NAME = "CASE WHEN starts_with(name, 'ProfilerStep#') THEN 'ProfilerStep*' ELSE name END"


class OperatorTimes(TypedDict):
    """The calls of one operator, and their time."""

    name: Annotated[str, "The operator, runtime call or annotation"]
    input_shapes: NotRequired[Annotated[Any, "The shapes of its arguments, with `--by-shape`"]]
    kind: Annotated[str, "`operator`, `runtime` or `annotation`"]
    calls: Annotated[int, "How often it ran, where an overload that only calls another of its name is one call"]
    self_cpu_ns: Annotated[int, "Host time, without the union of its children"]
    total_cpu_ns: Annotated[int, "Host time, with its children"]
    self_device_ns: Annotated[int | None, "The device work that it launched itself"]
    total_device_ns: Annotated[int | None, "The device work that it and its children launched"]


class OperatorRow(OperatorTimes, Work, Coverage):
    """One operator's time and work, over the whole capture."""


class OpsResult(TableResult[OperatorRow], WorkTotals):
    """Time, FLOPs and bytes by operator, or by operator and input shapes."""

    unattributed_device_ns: Annotated[int | None, "Device work that has no launch or operator in the capture"]


class OperatorAtLine(TypedDict):
    """The calls of one operator that one line of the user's code caused in one phase."""

    name: str
    file: str
    line: int
    phase: str
    calls: int
    self_cpu_ns: int
    self_device_ns: int | None
    flops: float | None
    bytes: float | None


class RooflinePoint(Work):
    """The calls of one operator that agree in their shapes, precision, phase and line."""

    name: str
    shapes: str | None  # JSON
    precision: str | None
    phase: str
    file: str | None
    line: int | None
    duration_ns: int
    intensity: float  # FLOPs per byte
    of_roof: float | None  # This passes 1 where the data was in a cache, which `efficiency` never does.


def operators(database: Database, peaks: Peaks, by_shape: bool = False) -> OpsResult:
    totals, work_warnings = roofline.work_totals(database, peaks)
    work = _work_sums(database, peaks, by_shape) if totals["flops_coverage"] is not None else {}
    rows: list[OperatorRow] = []
    for row in operator_times(database, by_shape):
        sums = work.get((row["name"], row.get("input_shapes")), {})
        if by_shape:
            row["input_shapes"] = json.loads(row["input_shapes"] or "null")
        rows.append({**row, **roofline.work_of(sums), **roofline.coverage_of(sums)})
    return {
        **table_of(OperatorRow, rows, window_warnings(database) + work_warnings + graph_replay_warnings(database)),
        "columns": [column for column in columns_of(OperatorRow) if by_shape or column != "input_shapes"],
        "unattributed_device_ns": database.value(
            "SELECT sum(if(launch IS NULL AND operator IS NULL, duration_ns, 0))::BIGINT FROM device_events"
        ),
        **totals,
    }


def operator_times(
    database: Database, by_shape: bool = False, where: str = EVERYTHING, events: str = "events"
) -> list[OperatorTimes]:
    """The operators without their work, the longest first. Their `input_shapes` are left as JSON text."""
    keys = "1, 2" if by_shape else "1"
    rows = database.rows_as(
        OperatorTimes,
        f"""
        SELECT {OPERATOR_NAME} AS name, {"shapes" if by_shape else "NULL"} AS input_shapes, min(kind) AS kind,
               count(*) FILTER (repeats IS NULL) AS calls,
               sum(self_ns)::BIGINT AS self_cpu_ns,
               coalesce(sum(duration_ns) FILTER (repeats IS NULL), 0)::BIGINT AS total_cpu_ns,
               sum(self_device_ns)::BIGINT AS self_device_ns,
               (sum(device_ns) FILTER (repeats IS NULL))::BIGINT AS total_device_ns
        FROM {_WITH_SHAPES if by_shape else events}
        WHERE {COUNTED} AND NOT (replayed AND kind = 'runtime') AND {where}
        GROUP BY {keys} ORDER BY self_device_ns DESC NULLS LAST, self_cpu_ns DESC, {keys}
        """,
    )
    if not by_shape:
        for row in rows:
            del row["input_shapes"]
    return rows


def operators_by_line(database: Database) -> list[OperatorAtLine]:
    return database.rows_as(
        OperatorAtLine,
        f"""
        SELECT name, file, line, phase, count(*) FILTER (repeats IS NULL) AS calls, sum(self_ns)::BIGINT AS self_cpu_ns,
               sum(self_device_ns)::BIGINT AS self_device_ns, sum(flops) AS flops, sum(bytes) AS bytes
        FROM events WHERE {COUNTED} AND file IS NOT NULL AND kind != 'annotation'
        GROUP BY 1, 2, 3, 4 ORDER BY coalesce(sum(self_device_ns), 0) + sum(self_ns) DESC, 1, 2, 3, 4
        """,
    )


def roofline_points(database: Database, peaks: Peaks, process: int, device: int | None) -> list[RooflinePoint]:
    """The work that one process did on one device, the longest first."""
    rows = database.rows(
        f"""
        SELECT name, shapes, precision, phase, file, line, sum(time_ns)::BIGINT AS duration_ns,
               sum(flops) AS flops, sum(bytes) AS bytes, sum(flops) / sum(bytes) AS intensity, {roofline.SELECT_SUMS},
               sum(work.ideal_ns) / sum(time_ns) AS of_roof
        FROM (
            FROM {roofline.rated(peaks)} WHERE process = $1 AND device IS NOT DISTINCT FROM $2 AND {COUNTED}
            AND flops > 0 AND bytes > 0 AND time_ns > 0 AND family NOT IN ('collective', 'transfer')
        ) work JOIN (SELECT id AS event, shapes, file, line FROM events WHERE process = $1 AND flops > 0) USING (event)
        GROUP BY 1, 2, 3, 4, 5, 6 ORDER BY duration_ns DESC, 1, 2, 3, 4, 5, 6
        """,
        [process, device],
    )
    return [select_keys(RooflinePoint, {**row, **roofline.work_of(row)}) for row in rows]


def _work_sums(database: Database, peaks: Peaks, by_shape: bool) -> dict[tuple[str, str | None], Row]:
    """The roofline's sums, by operator and shapes."""
    keyed = f"""(
        SELECT process, id AS event, {OPERATOR_NAME} AS operator, flops, bytes,
               {"shapes" if by_shape else "NULL"} AS shapes
        FROM {_WITH_SHAPES if by_shape else "events"} WHERE {COUNTED}
    )"""
    names = f"(SELECT process, event, operator, shapes FROM {keyed})"
    work: dict[tuple[str, str | None], Row] = defaultdict(dict)
    for sums, rows in (
        ("sum(flops) AS flops, sum(bytes) AS bytes", keyed),
        (roofline.SELECT_SUMS, f"{roofline.rated(peaks)} JOIN {names} USING (process, event)"),
        (roofline.SELECT_COVERED, f"{roofline.spent(database)} JOIN {names} USING (process, event)"),
    ):
        for row in database.rows(f"SELECT operator, shapes, {sums} FROM {rows} GROUP BY 1, 2"):
            work[row["operator"], row["shapes"]].update(row)
    return work
