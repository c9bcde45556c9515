"""How busy was each device, and why was it idle?"""

from collections.abc import Iterable
from typing import Annotated, TypedDict

from stepscope.analyses.common.provenance import has_unseen_device
from stepscope.analyses.common.scope import EVERYTHING, Scope
from stepscope.contract.results import Rank, TableResult, select_keys, table_of
from stepscope.contract.warnings import NO_DEVICE, warning
from stepscope.store.database import Database, Row
from stepscope.store.intervals import Intervals, union_length

# The table gives each piece of work the idle time before it, and the part of that time that each cause explains.
_SELECT_IDLE = """
    count(*) FILTER (kind = 'kernel') AS kernels, coalesce(sum(COLUMNS('idle_.*')) FILTER ({counted}), 0)::BIGINT,
    coalesce(sum(idle_ns - idle_host_ns - idle_sync_ns - idle_launch_ns) FILTER ({counted}), 0) AS idle_unknown_ns
"""


class _DeviceNumber(TypedDict):
    rank: Rank
    device: Annotated[int, "The device's number"]


class _DeviceName(_DeviceNumber):
    name: Annotated[str | None, "The device's name"]


class DeviceUsage(_DeviceNumber):
    """How one device of one rank spent a period."""

    kernels: Annotated[int, "How many kernels it ran"]
    span_ns: Annotated[int, "The time from the first work to the last of each window, or else the mean step"]
    busy_ns: Annotated[int, "The union of all its work"]
    compute_ns: Annotated[int, "The time in which it computed"]
    exposed_comm_ns: Annotated[int, "The time in which it communicated, and computed nothing"]
    exposed_copy_ns: Annotated[int, "The time in which it only copied"]
    idle_ns: Annotated[int, "The time in which it ran nothing"]
    idle_host_ns: Annotated[int, "Idle time before the host launched the next work, apart from syncs"]
    idle_sync_ns: Annotated[int, "Idle time after the host was blocked on the device, up to as long as it had waited"]
    idle_launch_ns: Annotated[int, "Idle time after the launch of the next work began"]
    idle_unknown_ns: Annotated[int, "Idle time before work whose launch is not in the capture"]


class DeviceRow(_DeviceName, DeviceUsage):
    """How one device of one rank spent the whole capture."""


class DeviceResult(TableResult[DeviceRow]):
    """How busy each GPU was, and why it was idle."""


def device(database: Database) -> DeviceResult:
    # Two captures of one rank are added up, so the time between them is not taken for idleness.
    rows: list[DeviceRow] = []
    for row in database.rows(
        f"""
        WITH work AS (
            SELECT rank, device, list(DISTINCT process) AS processes, max(process) AS process,
                   {_SELECT_IDLE.format(counted=EVERYTHING)}
            FROM device_events GROUP BY rank, device
        )
        SELECT work.*, coalesce(devices.name, processes.device_name) AS name
        FROM work LEFT JOIN devices USING (process, device) JOIN processes USING (process)
        ORDER BY work.rank, device
        """
    ):
        busy = _busy_time(database, row["processes"], row["device"], EVERYTHING)
        rows.append(select_keys(DeviceRow, row | busy | {"span_ns": busy["busy_ns"] + row["idle_ns"]}))
    warnings = [] if rows or has_unseen_device(database) else [warning(NO_DEVICE, "The capture has no device work.")]
    return table_of(DeviceRow, rows, warnings)


def devices_per_step(database: Database, scope: Scope) -> list[DeviceUsage]:
    """Each device in a mean step. The recorded steps say how long it is busy, and why it idles for the rest."""
    if not (scope.recorded_steps and scope.mean_step_ns):
        return []
    where = _during_recorded_steps(database, scope)
    # The idle time before the first work belongs to no step.
    rows = database.rows(
        f"""
        SELECT process, rank, device, {_SELECT_IDLE.format(counted="id > first")},
               count(launch) AS launches, any_value(steps) AS steps
        FROM (SELECT *, min(id) OVER (PARTITION BY process, device) AS first FROM device_events WHERE {where})
        JOIN (SELECT process, sum(recorded) AS steps FROM steps WHERE {scope.recorded} GROUP BY process) USING (process)
        GROUP BY process, rank, device ORDER BY rank, device
        """
    )
    return [_in_mean_step(database, scope, row, where) for row in rows]


def _during_recorded_steps(database: Database, scope: Scope) -> str:
    """In a server, other threads' work is in no recorded call, and yet keeps the device busy during it."""
    if scope.kind != "call":
        return scope.recorded
    return f"""({scope.recorded} OR step IS NULL AND EXISTS (
        FROM (FROM steps WHERE {scope.recorded}) steps WHERE steps.process = device_events.process
        AND device_events.start_ns - steps.start_ns BETWEEN 0 AND steps.duration_ns
    ))"""


def _in_mean_step(database: Database, scope: Scope, row: Row, where: str) -> DeviceUsage:
    recorded = _busy_time(database, [row["process"]], row["device"], where)
    busy_scale = min(1 / row["steps"], scope.mean_step_ns / max(recorded["busy_ns"], 1))
    busy = {key: round(ns * busy_scale) for key, ns in recorded.items()}
    idle_ns = max(scope.mean_step_ns - busy["busy_ns"], 0)
    idle_scale = min(1 / row["steps"], idle_ns / max(row["idle_ns"], 1))
    causes = {key: round(row[key] * idle_scale) for key in ("idle_sync_ns", "idle_launch_ns", "idle_unknown_ns")}
    # The rest is time in which the host had launched nothing, which only a capture with launches can show.
    rest = max(idle_ns - sum(causes.values()), 0)
    causes["idle_host_ns"] = 0
    causes["idle_host_ns" if row["launches"] else "idle_unknown_ns"] += rest
    totals = {"kernels": round(row["kernels"] / row["steps"]), "span_ns": scope.mean_step_ns, "idle_ns": idle_ns}
    return select_keys(DeviceUsage, row | totals | busy | causes)


def _busy_time(database: Database, processes: Iterable[int], number: int, where: str) -> dict[str, int]:
    """Communication is exposed while nothing computes, and a copy while neither of the two runs."""
    total = compute = without_copies = 0
    for process in processes:
        columns = database.arrays(
            f"""
            SELECT start_ns, duration_ns, role = 'compute' AS computes, role = 'copy' AS copies FROM device_events
            WHERE process = {process} AND device = {number} AND {where} ORDER BY id
            """
        )
        work = Intervals(columns["start_ns"], columns["start_ns"] + columns["duration_ns"])
        total += union_length(work)
        compute += union_length(work.take(columns["computes"]))
        without_copies += union_length(work.take(~columns["copies"]))
    exposed = {"exposed_comm_ns": without_copies - compute, "exposed_copy_ns": total - without_copies}
    return {"busy_ns": total, "compute_ns": compute, **exposed}
