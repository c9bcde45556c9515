"""Which modules take the time, in forward and in backward, and what do they compute?"""

from collections import Counter, defaultdict

from stepscope.analyses.common import roofline
from stepscope.analyses.common.provenance import (
    graph_replay_warnings,
    has_stacks,
    is_foreign_to_torch,
    is_from_nvtx,
    is_from_ring,
    is_launched,
    is_watched,
    window_warnings,
)
from stepscope.analyses.common.scope import COUNTED, EventTables
from stepscope.analyses.table import Data
from stepscope.contract.warnings import MODULE_PATHS_INFERRED, MODULES_BORROWED, NO_MODULES, warning
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database, Row

_HOST = ("forward_ns", "backward_ns")
_DEVICE = ("forward_device_ns", "backward_device_ns")
_BY_DIRECTION = ("forward_flops", "backward_flops")
_COLUMNS = ["model", "path", "type", "calls", *_HOST, "self_ns", *_DEVICE, "self_device_ns"]


def modules(database: Database, peaks: Peaks) -> Data:
    table, overall = module_times(database, EventTables()), roofline.totals(database, peaks)
    work: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in _own_work(database, peaks) if overall["flops_coverage"] is not None else ():
        amounts = {key: amount for key, amount in row.items() if key not in ("model", "path") and amount is not None}
        for path in enclosing_paths(row["path"]):
            work[row["model"], path].update(amounts)
    for row in table["rows"]:
        sums = work[row["model"], row["path"]]
        row |= {key: sums.get(key) for key in (*_BY_DIRECTION, "flops", "bytes")}
        row |= roofline.rates(sums) | roofline.coverage(sums)
    warnings = table["warnings"] + (overall["warnings"] if table["rows"] else []) + graph_replay_warnings(database)
    return {**table, **overall, "columns": [*_COLUMNS, *_BY_DIRECTION, *roofline.COLUMNS], "warnings": warnings}


def module_times(database: Database, tables: EventTables) -> Data:
    has_device = bool(database.value("SELECT count(*) FROM device_events"))
    own: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    total: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in _own_figures(database, tables):
        own[row["model"], row["path"]][row["measure"]] += row["amount"]
        for path in enclosing_paths(row["path"]):
            total[row["model"], path][row["measure"]] += row["amount"]
    types = {(row["model"], row["path"]): row["type"] for row in database.rows("FROM modules")}
    rows: list[Row] = [
        {
            "model": model,
            "path": path,
            "type": types.get((model, path)),
            "calls": own[model, path]["calls"],
            **{measure: figures[measure] for measure in _HOST},
            "self_ns": sum(own[model, path][measure] for measure in _HOST),
            **{measure: figures[measure] if has_device else None for measure in _DEVICE},
            "self_device_ns": sum(own[model, path][measure] for measure in _DEVICE) if has_device else None,
        }
        for (model, path), figures in total.items()
    ]
    ranked_by = _DEVICE if has_device else _HOST
    rows.sort(key=lambda row: (-sum(total[row["model"], row["path"]][each] for each in ranked_by), row["path"]))
    return {"columns": _COLUMNS, "rows": rows, "warnings": window_warnings(database) + _limits(database, rows)}


def enclosing_paths(path: str) -> list[str]:
    """A module's own path and those of its containers."""
    names = path.split(".") if path else []
    return [".".join(names[:depth]) for depth in range(len(names) + 1)]


def _own_work(database: Database, peaks: Peaks) -> list[Row]:
    by_module = "JOIN modules USING (process, module) GROUP BY model, path"
    return database.rows(
        f"""
        SELECT model, path, sum(flops) AS flops, sum(bytes) AS bytes, {roofline.SELECT_SUMS},
               sum(flops * (phase != 'backward')::INT) AS forward_flops,
               sum(flops * (phase = 'backward')::INT) AS backward_flops
        FROM (FROM {roofline.rated(peaks)} WHERE {COUNTED}) {by_module}
        """
    ) + database.rows(f"SELECT model, path, {roofline.SELECT_COVERED} FROM {roofline.spent(database)} {by_module}")


def _own_figures(database: Database, tables: EventTables) -> list[Row]:
    """Forward is the time inside a module's calls. Backward has no calls, so it is the time of its operators."""
    return database.rows(
        f"""
        WITH figures AS (
            SELECT process, module, 'calls' AS measure, 1 AS amount
            FROM {tables.module_calls} WHERE phase != 'backward'
            UNION ALL
            SELECT process, module, 'forward_ns', self_ns FROM {tables.module_calls} WHERE phase != 'backward'
            UNION ALL
            SELECT process, module, 'backward_ns', self_ns FROM {tables.events}
            WHERE phase = 'backward' AND module IS NOT NULL
            UNION ALL
            SELECT process, module,
                   CASE phase WHEN 'backward' THEN 'backward_device_ns' ELSE 'forward_device_ns' END, duration_ns
            FROM {tables.device_events} WHERE module IS NOT NULL
        )
        SELECT model, path, measure, sum(amount)::BIGINT AS amount
        FROM figures JOIN modules USING (process, module) GROUP BY ALL ORDER BY ALL
        """
    )


def _limits(database: Database, rows: list[Row]) -> list[Row]:
    if is_from_ring(database):
        return [_borrowed(rows)]
    if is_watched(database):
        is_untraced = not rows and database.value("SELECT count(*) FROM events") and not is_launched(database)
        also = "" if has_stacks(database) else ", and so does with_stack=True"
        message = f"No module calls were recorded. The Operators collector records them{also}."
        return [warning(NO_MODULES, message)] if is_untraced else []
    if is_foreign_to_torch(database):
        return []
    if is_from_nvtx(database) and not rows:
        return [warning(NO_MODULES, "Nsight and nvprof record no modules. For those, use `stepscope run`.")]
    if rows:
        message = "A trace names modules by class and counter, so paths show who called whom, not attribute names."
        return [warning(MODULE_PATHS_INFERRED, message)]
    if has_stacks(database):
        message = "The trace's stacks name no module. If the program calls any, `stepscope run` records them."
        return [warning(NO_MODULES, message)]
    return [warning(NO_MODULES, "The trace has no modules. Record it with with_stack=True, or use `stepscope run`.")]


def _borrowed(rows: list[Row]) -> Row:
    if not rows:
        return warning(NO_MODULES, "A ring takes its modules from the run's window, and none has the same operators.")
    return warning(
        MODULES_BORROWED,
        "A ring takes its modules from the run's window, in forward passes with the same operators. A module lasts "
        "from its first operator to its last.",
    )
