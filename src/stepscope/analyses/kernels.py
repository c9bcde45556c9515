"""Which kernels ran, for which operator, layer and line, and how well did they use the device?"""

import json
from collections.abc import Callable
from functools import cache, partial

from stepscope.analyses.common import roofline
from stepscope.analyses.common.provenance import graph_replay_warnings, has_unseen_device
from stepscope.analyses.common.scope import COUNTED
from stepscope.analyses.common.stacks import StackTable
from stepscope.analyses.table import Data
from stepscope.contract.warnings import NO_KERNELS, warning
from stepscope.costs.formulas.fused import fused_operators
from stepscope.costs.kernel_names import short_name
from stepscope.costs.model import MATRIX_FAMILIES
from stepscope.peaks.peak import Peaks
from stepscope.peaks.published import tensor_core_precisions
from stepscope.store.database import Database, Row

# In a row per name, each of these is null unless all the launches agree on it.
_OF_A_LAUNCH = [
    *("rank", "step", "direction", "sequence", "outer_sequence", "tid", "operator", "sub", "path", "module_type"),
    *("labels", "file", "line", "stack", "input_shapes", "dtype", "sizes", "tensor_cores", "tensor_core_eligible"),
    *("aligned", "device", "stream", "grid", "block"),
]
_AS_JSON = ("labels", "input_shapes", "sizes", "grid", "block")
_RATES = roofline.COLUMNS[: roofline.COLUMNS.index("flops_coverage")]


def kernels(database: Database, peaks: Peaks, by_launch: bool = False, limit: int | None = None) -> Data:
    """`limit` keeps the first launches, for a caller that will not sort them."""
    launches = roofline.rated(peaks, _launches(peaks))
    if by_launch:
        own = ["index", "start_ns", "duration_ns"]
        query = f"""
            SELECT {", ".join(f'any_value("{column}") AS "{column}"' for column in ["name", *own, *_OF_A_LAUNCH])},
                   process, sum(flops) AS flops, sum(bytes) AS bytes, {roofline.SELECT_SUMS}
            FROM (FROM {launches} ORDER BY "index" {"" if limit is None or limit < 0 else f"LIMIT {limit:d}"})
            GROUP BY process, "index" ORDER BY "index"
        """
    else:
        own = [
            "calls",
            "duration_ns",
            "share",
            "mean_ns",
            "min_ns",
            "max_ns",
            "operators",
            "flops_coverage",
            "bytes_coverage",
        ]
        agreed = (
            f'CASE WHEN count("{c}") = count(*) AND min("{c}") = max("{c}") THEN min("{c}") END AS "{c}"'
            for c in ["process", *_OF_A_LAUNCH]
        )
        query = f"""
            SELECT name, {", ".join(agreed)}, count(*) AS calls, sum(time_ns) AS duration_ns,
                   sum(time_ns) / nullif(sum(sum(time_ns)) OVER (), 0) AS share, avg(time_ns)::BIGINT AS mean_ns,
                   min(time_ns) AS min_ns, max(time_ns) AS max_ns, histogram(operator) AS operators,
                   sum(time_ns * (flops IS NOT NULL)::INT) / nullif(sum(time_ns), 0) AS flops_coverage,
                   sum(time_ns * (bytes IS NOT NULL)::INT) / nullif(sum(time_ns), 0) AS bytes_coverage,
                   sum(flops) AS flops, sum(bytes) AS bytes, {roofline.SELECT_SUMS}
            FROM {launches} GROUP BY name ORDER BY duration_ns DESC, name
        """
    columns = ["name", "short_name", *own, *_OF_A_LAUNCH, *_RATES, "fused"]
    rows = _described(database, database.rows(query), columns)
    table = {"columns": columns, "rows": rows, **roofline.totals(database, peaks)}
    table["warnings"] = [*table["warnings"], *graph_replay_warnings(database)]
    count = database.value(f"SELECT count(*) FROM device_events WHERE {_IS_KERNEL}")
    if not count:
        message = "The capture has no GPU kernels. `ops` shows work on the CPU."
        table["warnings"] = [] if has_unseen_device(database) else [warning(NO_KERNELS, message)]
        table["no_work"] = None
    return table | ({"total_rows": count} if by_launch else {})


_IS_KERNEL = f"kind IN ('kernel', 'graph') AND coalesce({COUNTED}, true)"
# Found from ids alone, because each join and window holds its columns in memory, and kernels' names are long.
_CAUSES = f"""(
    SELECT kernel.process, kernel.id, sub, tid, CASE WHEN operator IS NOT NULL THEN caller.name END AS operator,
           coalesce(charged.shapes, caller.shapes) AS input_shapes, dtype, sizes, aligned, family, precision
    FROM (
        SELECT process, id, operator, launch, charged_to, row_number() OVER (
            PARTITION BY process, coalesce(operator, launch, -1 - id) ORDER BY start_ns, id
        ) - 1 AS sub FROM device_events WHERE {_IS_KERNEL}
    ) kernel
    LEFT JOIN events caller ON (caller.process, caller.id) = (kernel.process, coalesce(operator, launch))
    LEFT JOIN events charged ON (charged.process, charged.id) = (kernel.process, charged_to)
    LEFT JOIN costs ON (costs.process, costs.event) = (kernel.process, charged_to)
    LEFT JOIN threads ON (threads.process, threads.thread) = (kernel.process, caller.thread)
)"""


def _launches(peaks: Peaks) -> str:
    taken = ", ".join(
        f"({process:d}, {device:d}, '{precision}', {is_taken})"
        for (process, device), peak in peaks.of.items()
        if device is not None
        for precision, is_taken in tensor_core_precisions(peak).items()
    )
    return f"""(
        SELECT row_number() OVER (ORDER BY kernel.rank, kernel.process, kernel.start_ns, kernel.id) AS "index",
               kernel.* EXCLUDE (operator, bytes), traffic_bytes AS bytes, kernel.duration_ns AS time_ns,
               CASE WHEN kernel.phase IN ('forward', 'backward', 'optimizer') THEN kernel.phase END AS direction,
               cause.* EXCLUDE (process, id), modules.type AS module_type,
               CASE WHEN tensor_cores THEN true
                    WHEN family IS NULL OR family IN ('fused', 'user') THEN NULL
                    WHEN family NOT IN {tuple(map(str, MATRIX_FAMILIES))} OR kernel.flops = 0 THEN false
                    ELSE is_taken END AS tensor_core_eligible
        FROM (FROM device_events WHERE {_IS_KERNEL}) kernel
        JOIN {_CAUSES} cause ON (cause.process, cause.id) = (kernel.process, kernel.id)
        LEFT JOIN modules ON (modules.process, modules.module) = (kernel.process, kernel.module)
        LEFT JOIN (VALUES {taken or "(-1, -1, '', false)"}) cores(process, device, taken, is_taken)
        ON (cores.process, cores.device, taken) = (kernel.process, kernel.device, precision)
    )"""


def _described(database: Database, rows: list[Row], columns: list[str]) -> list[Row]:
    frames_of, decode = _user_frames(database), cache(json.loads)
    for at, row in enumerate(rows):
        row |= roofline.rates(row) | {key: decode(row[key]) for key in _AS_JSON if row[key]}
        row["short_name"], row["fused"] = short_name(row["name"]), fused_operators(row["name"])
        row["stack"] = None if None in (row["process"], row["stack"]) else frames_of(row["process"], row["stack"])
        if counts := row.get("operators"):
            row["operators"] = sorted(counts, key=lambda name: -counts[name])
        rows[at] = {column: row[column] for column in columns}
    return rows


def _user_frames(database: Database) -> Callable[[int, int], list[str]]:
    """A stack as "file:line" for each frame of the user's own code, outermost first."""
    stacks_of = cache(partial(StackTable, database))

    @cache
    def frames_of(process: int, stack: int | None) -> list[str]:
        return [f"{frame.file}:{frame.line}" for frame in stacks_of(process)[stack] if frame.is_users]

    return frames_of
