"""Which modules take the time, in forward and in backward, and what do they compute?"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Annotated, Any, Generic, NamedTuple, TypedDict

from stepscope.analyses.common import provenance, roofline
from stepscope.analyses.common.fused import BY_MODULE, by_source, tables_by_source
from stepscope.analyses.common.roofline import Coverage, Work, WorkTotals
from stepscope.analyses.common.scope import COUNTED, EventTables
from stepscope.contract.results import RowType, TableResult, table_of
from stepscope.contract.warnings import MODULE_PATHS_INFERRED, MODULES_BORROWED, NO_MODULES, WarningRow, warning
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database, Row

ModuleKey = tuple[str, str]  # A module is known by its model and its path.
_ByModule = dict[ModuleKey, Counter[str]]


class _ModuleName(TypedDict):
    model: Annotated[str, "The outermost module"]
    path: Annotated[str, "Its name in that model's `named_modules()`"]
    type: Annotated[str | None, "Its class"]


class ModuleAmounts(TypedDict):
    """The calls and times that one module has, or a group of them."""

    calls: Annotated[int, "How often it was called, outside backward"]
    forward_ns: Annotated[int, "Host time inside its calls, with its children"]
    backward_ns: Annotated[int, "Host time of the backward operators that those calls caused"]
    self_ns: Annotated[int, "The sum of those two, without its children"]
    forward_device_ns: Annotated[int | None, "The device work that its forward launched, with its children"]
    backward_device_ns: Annotated[int | None, "The device work that its backward launched, with its children"]
    self_device_ns: Annotated[int | None, "The sum of those two, without its children"]


class ModuleTimes(_ModuleName, ModuleAmounts):
    """The calls of one module, and their time."""


class _FlopsByDirection(TypedDict):
    forward_flops: Annotated[float | None, "The part of `flops` outside backward"]
    backward_flops: Annotated[float | None, "The part of `flops` in backward"]


class ModuleWork(_FlopsByDirection, Work, Coverage):
    """What one module computes, or a group of them."""


class ModuleRow(ModuleTimes, ModuleWork):
    """One module's time and work, over the whole capture."""


class ModulesResult(TableResult[RowType], WorkTotals, Generic[RowType]):
    """Forward and backward time, FLOPs and bytes by module, by class or by role."""


class MeasuredModules(NamedTuple):
    times: list[ModuleTimes]
    work: _ByModule  # These are the roofline's sums, with each module's children.
    totals: WorkTotals
    warnings: list[WarningRow]


def modules(database: Database, peaks: Peaks) -> ModulesResult[ModuleRow]:
    return module_table(measure_modules(database, peaks))


def module_table(measured: MeasuredModules) -> ModulesResult[ModuleRow]:
    times, work, totals, warnings = measured
    rows: list[ModuleRow] = [{**row, **module_work(work[row["model"], row["path"]])} for row in times]
    return {**table_of(ModuleRow, rows, warnings), **totals}


def measure_modules(database: Database, peaks: Peaks) -> MeasuredModules:
    totals, work_warnings = roofline.work_totals(database, peaks)
    work = _with_children(_own_work(database, peaks) if totals["flops_coverage"] is not None else {})
    times = module_times(database, EventTables())
    warnings = provenance.window_warnings(database) + _warnings(database, bool(times))
    warnings += (work_warnings if times else []) + provenance.graph_replay_warnings(database)
    return MeasuredModules(times, work, totals, warnings)


def module_work(sums: Mapping[str, Any]) -> ModuleWork:
    flops = _FlopsByDirection(forward_flops=sums.get("forward_flops"), backward_flops=sums.get("backward_flops"))
    return {**flops, **roofline.work_of(sums), **roofline.coverage_of(sums)}


def module_times(database: Database, tables: EventTables) -> list[ModuleTimes]:
    """The modules without their work, the longest first."""
    on_device = provenance.has_device_work(database)
    own_times = _own_times(database, tables)
    types = {(row["model"], row["path"]): row["type"] for row in database.rows("FROM modules")}
    rows: list[ModuleTimes] = []
    for (model, path), total in _with_children(own_times).items():
        own = own_times[model, path]
        rows.append(
            {
                "model": model,
                "path": path,
                "type": types.get((model, path)),
                "calls": own["calls"],
                "forward_ns": total["forward"],
                "backward_ns": total["backward"],
                "self_ns": own["forward"] + own["backward"],
                "forward_device_ns": total["forward_device"] if on_device else None,
                "backward_device_ns": total["backward_device"] if on_device else None,
                "self_device_ns": own["forward_device"] + own["backward_device"] if on_device else None,
            }
        )
    return sorted(rows, key=lambda row: (-total_time(row), row["path"]))


def call_sites(database: Database) -> dict[ModuleKey, Row]:
    """The `file` and `line` of the user's code that called each module most often."""
    rows = database.rows(
        """
        SELECT model, path, first(struct_pack(file, line) ORDER BY calls DESC, file, line) AS site FROM (
            SELECT model, path, file, line, count(*) AS calls FROM module_calls JOIN modules USING (process, module)
            WHERE file IS NOT NULL GROUP BY ALL
        ) GROUP BY model, path
        """
    )
    return {(row["model"], row["path"]): row["site"] for row in rows}


def total_time(row: ModuleAmounts) -> int:
    """The time with its children, on the device if the capture has one."""
    if row["forward_device_ns"] is None:
        return row["forward_ns"] + row["backward_ns"]
    return row["forward_device_ns"] + (row["backward_device_ns"] or 0)


def enclosing_paths(path: str) -> list[str]:
    """The paths of a module's containers, outermost first, and then its own."""
    names = path.split(".") if path else []
    return [".".join(names[:depth]) for depth in range(len(names) + 1)]


def _with_children(own: _ByModule) -> _ByModule:
    total: _ByModule = defaultdict(Counter)
    for (model, path), amounts in own.items():
        for container in enclosing_paths(path):
            total[model, container].update(amounts)
    return total


def _own_times(database: Database, tables: EventTables) -> _ByModule:
    """Forward is the time inside a module's calls. Backward has no calls, so it is the time of its operators.

    Neither have the modules inside a compiled graph, whose operators' time is taken from the call around them.
    """
    own: _ByModule = defaultdict(Counter)
    shared = tables_by_source(database, tables, BY_MODULE)
    for row in database.rows(
        f"""
        WITH inlined AS (
            SELECT process, part.module, called_in, (if(operator IS NULL, self_ns, duration_ns) * share)::BIGINT AS ns
            FROM compiled_parts part
            JOIN (SELECT process, id AS event, self_ns, duration_ns FROM {tables.events} WHERE phase != 'backward')
            USING (process, event)
        ), figures AS (
            SELECT process, module, 'calls' AS measure, 1 AS amount
            FROM {tables.module_calls} WHERE phase != 'backward'
            UNION ALL
            SELECT process, module, 'forward', self_ns FROM {tables.module_calls} WHERE phase != 'backward'
            UNION ALL
            SELECT process, module, 'forward', ns FROM inlined
            UNION ALL
            SELECT process, called_in, 'forward', -ns FROM inlined
            UNION ALL
            SELECT process, module, 'backward', self_ns FROM {shared.events}
            WHERE phase = 'backward' AND module IS NOT NULL
            UNION ALL
            SELECT process, module,
                   CASE phase WHEN 'backward' THEN 'backward_device' ELSE 'forward_device' END, duration_ns
            FROM {shared.device_events} WHERE module IS NOT NULL
        )
        SELECT model, path, measure, sum(amount)::BIGINT AS amount
        FROM figures JOIN modules USING (process, module) GROUP BY ALL ORDER BY ALL
        """
    ):
        own[row["model"], row["path"]][row["measure"]] = row["amount"]
    return own


def _own_work(database: Database, peaks: Peaks) -> _ByModule:
    """The roofline's sums for each module, without its children and without those that are unknown."""
    by_module = "JOIN modules USING (process, module) GROUP BY model, path"
    costs = by_source(database, "costs", "event", BY_MODULE, ("time_ns", "bytes"), flops=("flops",))
    spent = by_source(database, roofline.spent(database), "event", BY_MODULE, ("spent_ns",))
    rows: list[Row] = database.rows(
        f"""
        SELECT model, path, sum(flops) AS flops, sum(bytes) AS bytes, {roofline.SELECT_SUMS},
               sum(flops * (phase != 'backward')::INT) AS forward_flops,
               sum(flops * (phase = 'backward')::INT) AS backward_flops
        FROM (FROM {roofline.rated(peaks, costs)} WHERE {COUNTED}) {by_module}
        """
    )
    rows += database.rows(f"SELECT model, path, {roofline.SELECT_COVERED} FROM {spent} {by_module}")
    own: _ByModule = defaultdict(Counter)
    for row in rows:
        module = row.pop("model"), row.pop("path")
        own[module].update({key: amount for key, amount in row.items() if amount is not None})
    return own


def _warnings(database: Database, has_modules: bool) -> list[WarningRow]:
    if not has_modules:
        reason = _why_no_modules(database)
        return [warning(NO_MODULES, reason)] if reason else []
    if provenance.is_from_ring(database):
        message = (
            "A saved stall's modules are taken from a profiled forward pass that has the same operators. "
            "A module lasts from its first operator to its last."
        )
        return [warning(MODULES_BORROWED, message)]
    if provenance.is_watched(database) or provenance.is_foreign_to_torch(database):
        return []
    message = "A trace names modules by class and counter, so paths show who called whom, not attribute names."
    return [warning(MODULE_PATHS_INFERRED, message)]


def _why_no_modules(database: Database) -> str | None:
    if provenance.is_from_ring(database):
        return "A saved stall has no modules, since no profiled forward pass has the same operators."
    if provenance.is_watched(database):
        if provenance.is_launched(database) or not database.has_rows("events"):
            return None
        also = "" if provenance.has_stacks(database) else ", and so does with_stack=True"
        return f"No module calls were recorded. The Operators collector records them{also}."
    if provenance.is_foreign_to_torch(database):
        return None
    if provenance.is_from_nvtx(database):
        return "Nsight and nvprof record no modules. For those, use `stepscope run`."
    if provenance.has_stacks(database):
        return "The trace's stacks name no module. If the program calls any, `stepscope run` records them."
    return "The trace has no modules. Record it with with_stack=True, or use `stepscope run`."
