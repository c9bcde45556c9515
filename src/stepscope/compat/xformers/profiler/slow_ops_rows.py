"""The rows of `ops.json`: the core's costs and roofline, added up by module and by operator."""

import json
from collections import Counter, defaultdict

from stepscope.analyses.common import roofline
from stepscope.costs.model import Family
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database, Row

_ROOT = "Global"
_SUMS = ("num", "time_ns", "flops", "bytes", "flops_ns", "inexact", "memory_ns", "moving_ns", "compute_ns", "rated_ns")


def slow_ops_rows(database: Database, peaks: Peaks) -> list[Row]:
    """Modules and then operators, each with the longest time first."""
    paths = _module_paths(database)
    by_module: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    by_operator: defaultdict[str, Counter[str]] = defaultdict(Counter)
    places: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for calls in _charged_calls(database, peaks) + _calls_without_a_formula(database):
        sums = {key: calls[key] for key in _SUMS if calls.get(key) is not None}
        path, operator = paths.get(calls["module"], (_ROOT,)), _operator_name(calls)
        for depth in range(len(path)):
            by_module[path[: depth + 1]].update(sums)
        by_operator[operator].update(sums)
        places[operator][".".join(path)] += calls["num"]
    rows = [_row(sums, "module", list(path), name=path[-1]) for path, sums in by_module.items()]
    for operator, sums in by_operator.items():
        commonest, count = max(sorted(places[operator].items()), key=lambda place: place[1])
        rows.append(_row(sums, "opname", f"{commonest} (x{count})", op=operator))
    return sorted(rows, key=lambda row: (row["agg"], -row["total_time_ms"], row["path"], row["op"]))


def _charged_calls(database: Database, peaks: Peaks) -> list[Row]:
    is_moving = f"memory_ns IS NOT NULL AND family NOT IN ('{Family.COLLECTIVE}', '{Family.TRANSFER}')"
    return database.rows(
        f"""
        SELECT module, name, CASE family WHEN '{Family.MATMUL}' THEN sizes END AS sizes,
               count(*) AS num, sum(time_ns) AS time_ns, sum(flops) AS flops, sum(bytes) AS bytes,
               sum(time_ns) FILTER (flops IS NOT NULL) AS flops_ns,
               count(*) FILTER (flops IS NULL OR assumed) AS inexact,
               sum(least(memory_ns, time_ns)) FILTER ({is_moving}) AS memory_ns,
               sum(time_ns) FILTER ({is_moving}) AS moving_ns,
               sum(least(compute_ns, time_ns)) FILTER (ideal_ns IS NOT NULL) AS compute_ns,
               sum(time_ns) FILTER (ideal_ns IS NOT NULL) AS rated_ns
        FROM {roofline.rated(peaks)} WHERE time_ns IS NOT NULL GROUP BY 1, 2, 3
        """
    )


def _calls_without_a_formula(database: Database) -> list[Row]:
    """They can be as slow as any. A kernel that no operator launched goes by its own name."""
    return database.rows(
        f"""
        SELECT spent.module, CASE WHEN kind != 'runtime' THEN events.name ELSE spent.name END AS name,
               count(DISTINCT coalesce(repeats, id)) + count(*) FILTER (id IS NULL) AS num,
               sum(spent_ns) AS time_ns, count(*) AS inexact
        FROM {roofline.spent(database)} spent LEFT JOIN events ON events.id = spent.event
        WHERE NOT (spent.flops_known OR spent.bytes_known) GROUP BY 1, 2
        """
    )


def _module_paths(database: Database) -> dict[int, tuple[str, ...]]:
    """xformers follows one model, and leaves its name out. Only the names keep several apart."""
    modules = database.rows("FROM modules")
    models = {row["model"] for row in modules if row["path"]}
    return {
        row["module"]: (_ROOT, *[row["model"]] * (len(models) > 1), *filter(None, row["path"].split(".")))
        for row in modules
        if row["model"] in models
    }


def _operator_name(calls: Row) -> str:
    name: str = calls["name"].removeprefix("aten::")
    sizes = json.loads(calls.get("sizes") or "{}")
    if not sizes.keys() >= set("MNK"):
        return name
    return f"{name}_{sizes.get('B', 1) * sizes['M']}x{sizes['N']}x{sizes['K']}"


def _row(sums: Counter[str], agg: str, path: str | list[str], name: str = "", op: str = "") -> Row:
    """Each rate is over the calls for which it is known."""
    return {
        "is_exact_flop": not sums["inexact"],
        "total_flop_count": sums.get("flops"),
        "total_time_ms": sums["time_ns"] / 1e6,
        "total_io_bytes": sums.get("bytes"),
        "num": sums["num"],
        "Tflops": sums["flops"] / sums["flops_ns"] / 1e3 if sums["flops_ns"] else None,
        "mem_bound": sums["memory_ns"] / sums["moving_ns"] if sums["moving_ns"] else None,
        "compute_bound": sums["compute_ns"] / sums["rated_ns"] if sums["rated_ns"] else None,
        "agg": agg,
        "path": path,
        "name": name,
        "op": op,
    }
