"""Which operator, kernel, module and line does each part of the time and of the memory belong to, all four at once?"""

from typing import NamedTuple, TypedDict

from stepscope.analyses.common.scope import COUNTED
from stepscope.analyses.memory.history import History
from stepscope.analyses.operators import OPERATOR_NAME
from stepscope.contract.results import select_keys
from stepscope.store.database import Database


class Cause(TypedDict):
    """The sums for one combination of operator, kernel, module and line. Rows can be added up in any grouping."""

    operator: str | None
    kernel: str | None
    model: str | None
    path: str | None
    file: str | None
    line: int | None
    calls: float  # A fused kernel's calls are shared among its parts, as its time is.
    self_cpu_ns: int
    flops: float
    bytes: float
    launches: float
    device_ns: int
    held_bytes: int


class NestedCall(TypedDict):
    """The calls that one operator made of another, with all that those hold."""

    caller: str
    callee: str
    cpu_ns: int
    device_ns: int


class Causes(NamedTuple):
    rows: list[Cause]
    total_rows: int


def causes(database: Database, history: History | None, most: int) -> Causes:
    """Keep the `most` rows that have the largest share of the host's time, of the device's, or of the peak."""
    held = f"process = {history['process']:d} AND history = {history['history']:d} AND at_peak" if history else "false"
    amounts = {
        "calls": "DOUBLE", "self_cpu_ns": "BIGINT", "flops": "DOUBLE", "bytes": "DOUBLE", "launches": "DOUBLE",
        "device_ns": "BIGINT", "held_bytes": "BIGINT",
    }  # fmt: skip
    sums = ", ".join(
        f"coalesce(sum(whole.{name} * coalesce({'flops_share' if name == 'flops' else 'share'}, 1)), 0)::{kind} {name}"
        for name, kind in amounts.items()
    )
    module, file, line = (f"if(part.event IS NULL, whole.{key}, part.{key})" for key in ("module", "file", "line"))
    shares = ", ".join(f"{name} / (1 + sum({name}) OVER ())" for name in ("self_cpu_ns", "device_ns", "held_bytes"))
    rows = database.rows(
        f"""
        WITH named AS (SELECT * REPLACE ({OPERATOR_NAME} AS name) FROM events), whole AS (
            SELECT process, id AS event, name AS operator, module, file, line, (repeats IS NULL)::INT AS calls,
                   self_ns AS self_cpu_ns, flops, bytes
            FROM named WHERE {COUNTED} AND NOT (replayed AND kind = 'runtime')
            UNION ALL BY NAME
            SELECT work.process, work.operator AS event, named.name AS operator, work.name AS kernel, work.module,
                   work.file, work.line, 1 AS launches, work.duration_ns AS device_ns
            FROM (FROM device_events WHERE coalesce({COUNTED}, true)) work
            LEFT JOIN named ON named.process = work.process AND named.id = coalesce(work.operator, work.launch)
            UNION ALL BY NAME
            SELECT process, operator, module, file, line, bytes AS held_bytes FROM blocks WHERE {held}
        ), summed AS (
            SELECT whole.operator, kernel, model, modules.path, {file} AS file, {line} AS line, {sums}
            FROM whole LEFT JOIN compiled_parts part USING (process, event)
            LEFT JOIN modules ON modules.process = whole.process AND modules.module = {module}
            GROUP BY 1, 2, 3, 4, 5, 6
        )
        SELECT *, count(*) OVER () AS total FROM summed ORDER BY greatest({shares}) DESC, 1, 2, 3, 4, 5, 6
        LIMIT {most:d}
        """
    )
    return Causes([select_keys(Cause, row) for row in rows], rows[0]["total"] if rows else 0)


def nested_calls(database: Database, most: int) -> list[NestedCall]:
    return database.rows_as(
        NestedCall,
        f"""
        WITH named AS (SELECT * REPLACE ({OPERATOR_NAME} AS name) FROM events WHERE {COUNTED} AND NOT replayed)
        SELECT around.name AS caller, inside.name AS callee, sum(inside.duration_ns)::BIGINT AS cpu_ns,
               coalesce(sum(inside.device_ns), 0)::BIGINT AS device_ns
        FROM named inside JOIN named around ON around.process = inside.process AND around.id = inside.parent
        WHERE around.name != inside.name GROUP BY 1, 2
        ORDER BY sum(inside.duration_ns + coalesce(inside.device_ns, 0)) DESC, 1, 2 LIMIT {most:d}
        """,
    )
