"""How busy was each device, and why was it idle?"""

from stepscope.analyses.common.provenance import has_unseen_device
from stepscope.analyses.common.scope import EVERYTHING, Scope, step_time
from stepscope.analyses.table import Data
from stepscope.contract.warnings import NO_DEVICE, warning
from stepscope.store.database import Database, Row
from stepscope.store.intervals import Intervals, union_length

_COLUMNS = [
    *("rank", "device", "name", "kernels", "span_ns", "busy_ns", "compute_ns", "exposed_comm_ns", "exposed_copy_ns"),
    *("idle_ns", "idle_host_ns", "idle_sync_ns", "idle_launch_ns", "idle_unknown_ns"),
]


def device(database: Database) -> Data:
    # Two captures of one rank are added up, so the time between them is not taken for idleness.
    rows: dict[tuple[int, int], Row] = {}
    for part in _per_process(database):
        part |= _busy_time(database, part.pop("process"), part["device"])
        part["span_ns"] = part["busy_ns"] + part["idle_ns"]
        row = rows.setdefault((part["rank"], part["device"]), {})
        for column in _COLUMNS:
            row[column] = part[column] + row.get(column, 0) if column in _COLUMNS[3:] else part[column]
    found = [] if rows or has_unseen_device(database) else [warning(NO_DEVICE, "The capture has no device work.")]
    return {"columns": _COLUMNS, "rows": list(rows.values()), "warnings": found}


def devices_per_step(database: Database, scope: Scope) -> list[Row]:
    """Of the mean step. The recorded steps say how busy a device is, and why it idles for the rest."""
    step_ns = step_time(database, scope, "avg")
    rows = database.rows(
        f"""
        SELECT process, rank, device, count(*) FILTER (kind = 'kernel') AS kernels,
               -- The time before the first is no step's.
               coalesce(sum(COLUMNS('idle_.*')) FILTER (id > first), 0)::BIGINT, any_value(steps) AS steps
        FROM (SELECT *, min(id) OVER (PARTITION BY process, device) AS first FROM device_events WHERE {scope.recorded})
        JOIN (SELECT process, sum(recorded) AS steps FROM steps WHERE {scope.recorded} GROUP BY process) USING (process)
        GROUP BY process, rank, device ORDER BY rank, device
        """
    )
    found = []
    for row in rows if scope.recorded_steps and step_ns else ():
        busy = _busy_time(database, row["process"], row["device"], scope.recorded)
        fitting = min(1 / row["steps"], step_ns / max(busy["busy_ns"], 1))
        busy = {key: round(ns * fitting) for key, ns in busy.items()}
        idle_ns, seen = max(step_ns - busy["busy_ns"], 0), row["idle_ns"]
        causes = {key: row[key] for key in ("idle_sync_ns", "idle_launch_ns")}
        causes["idle_unknown_ns"] = seen - row["idle_host_ns"] - sum(causes.values())
        causes = {key: round(ns * min(1 / row["steps"], idle_ns / max(seen, 1))) for key, ns in causes.items()}
        found.append(
            {"rank": row["rank"], "device": row["device"], "kernels": round(row["kernels"] / row["steps"])}
            | {"span_ns": step_ns, **busy, "idle_ns": idle_ns, **causes}
            | {"idle_host_ns": max(idle_ns - sum(causes.values()), 0)}
        )
    return found


def _per_process(database: Database) -> list[Row]:
    return database.rows(
        """
        WITH work AS (
            SELECT process, rank, device, count(*) FILTER (kind = 'kernel') AS kernels,
                   sum(COLUMNS('idle_.*'))::BIGINT,
                   sum(idle_ns - idle_host_ns - idle_sync_ns - idle_launch_ns)::BIGINT AS idle_unknown_ns
            FROM device_events GROUP BY process, rank, device
        )
        SELECT work.*, coalesce(devices.name, processes.device_name) AS name
        FROM work LEFT JOIN devices USING (process, device) JOIN processes USING (process)
        ORDER BY work.rank, device
        """
    )


def _busy_time(database: Database, process: int, number: int, where: str = EVERYTHING) -> Row:
    """Communication is exposed while nothing computes, and a copy while neither of the two runs."""
    columns = database.arrays(
        f"""
        SELECT start_ns, duration_ns, role = 'compute' AS computes, role = 'copy' AS copies FROM device_events
        WHERE process = {process} AND device = {number} AND {where} ORDER BY id
        """
    )
    work = Intervals(columns["start_ns"], columns["start_ns"] + columns["duration_ns"])
    compute, not_copy, busy = map(union_length, (work.take(columns["computes"]), work.take(~columns["copies"]), work))
    return {
        "busy_ns": busy,
        "compute_ns": compute,
        "exposed_comm_ns": not_copy - compute,
        "exposed_copy_ns": busy - not_copy,
    }
