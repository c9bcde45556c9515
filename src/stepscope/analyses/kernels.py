"""Which kernels ran, for which operator, layer and line, and how well did they use the device?"""

import json
from functools import cache, partial
from typing import Annotated, Any, Literal, NotRequired, TypedDict, cast

from stepscope.analyses.common import roofline
from stepscope.analyses.common.provenance import graph_replay_warnings, has_unseen_device
from stepscope.analyses.common.roofline import BytesCoverage, FlopsCoverage, Work, WorkTotals
from stepscope.analyses.common.scope import COUNTED
from stepscope.analyses.common.stacks import StackTable
from stepscope.analyses.compile.kernels import KernelSource, sources_by
from stepscope.contract.results import SourceFile, SourceLine, TableResult, columns_of, table_of
from stepscope.contract.warnings import NO_KERNELS, warning
from stepscope.costs.formulas.fused import fused_operators
from stepscope.costs.kernel_names import short_name
from stepscope.costs.model import MATRIX_FAMILIES
from stepscope.peaks.peak import Peaks
from stepscope.peaks.published import tensor_core_precisions
from stepscope.store.database import Database, Row

_ONLY_BY_LAUNCH = {"index", "start_ns"}
_STORED_AS_JSON = ("labels", "input_shapes", "sizes", "grid", "block")
_IS_KERNEL = f"kind IN ('kernel', 'graph') AND coalesce({COUNTED}, true)"
# Each kernel's cause is found from ids alone, because joins and windows hold their columns in memory,
# and kernels' names are long.
_CAUSES = f"""(
    SELECT kernel.process, kernel.id, operator AS event, sub, tid,
           CASE WHEN operator IS NOT NULL THEN caller.name END AS operator,
           coalesce(charged.shapes, caller.shapes) AS input_shapes, dtype, sizes, aligned, family, precision
    FROM (
        SELECT process, id, operator, launch, charged_to, row_number() OVER (
            PARTITION BY process, coalesce(operator, launch, -1 - id) ORDER BY start_ns, id
        ) - 1 AS sub FROM device_events WHERE {_IS_KERNEL}
    ) kernel
    LEFT JOIN events caller ON caller.process = kernel.process AND caller.id = coalesce(operator, launch)
    LEFT JOIN events charged ON charged.process = kernel.process AND charged.id = charged_to
    LEFT JOIN costs ON costs.process = kernel.process AND costs.event = charged_to
    LEFT JOIN threads ON threads.process = kernel.process AND threads.thread = caller.thread
)"""


class KernelName(TypedDict):
    """A kernel's name, in full and in short."""

    name: Annotated[str, "The kernel's full name"]
    short_name: Annotated[str, "Its name without templates and arguments"]


class _KernelTimes(KernelName):
    index: NotRequired[Annotated[int, "The launch's place among all, from 1, with `--by-launch`"]]
    start_ns: NotRequired[Annotated[int, "When it began on the device, with `--by-launch`"]]
    calls: NotRequired[Annotated[int, "How often it ran"]]
    duration_ns: Annotated[int, "Its time on the device"]
    share: NotRequired[Annotated[float | None, "Its share of all kernels' time"]]
    mean_ns: NotRequired[Annotated[int, "The mean launch"]]
    min_ns: NotRequired[Annotated[int, "The shortest launch"]]
    max_ns: NotRequired[Annotated[int, "The longest launch"]]
    operators: NotRequired[Annotated[list[str] | None, "The operators that launched it, the most frequent first"]]
    flops_coverage: NotRequired[FlopsCoverage]
    bytes_coverage: NotRequired[BytesCoverage]


class _LaunchDetails(TypedDict):
    rank: Annotated[int | None, "The process's rank"]
    step: Annotated[int | None, "The step that launched it"]
    direction: Annotated[Literal["forward", "backward", "optimizer"] | None, "The phase that launched it"]
    sequence: Annotated[int | None, "Autograd's sequence number of its operator"]
    outer_sequence: Annotated[int | None, "That of the outermost operator around it, where it differs"]
    tid: Annotated[str | None, "The system's id of the thread that launched it"]
    operator: Annotated[str | None, "The operator that launched it"]
    sub: Annotated[int | None, "Its place among that operator's kernels, from 0"]
    path: Annotated[str | None, "The module, which for a backward kernel is that of its forward"]
    module_type: Annotated[str | None, "That module's class"]
    labels: Annotated[list[str] | None, "The annotations around it"]
    file: SourceFile
    line: SourceLine
    stack: Annotated[list[str] | None, "Each frame of your own code as `file:line`, outermost first"]
    input_shapes: Annotated[Any, "The shapes of its operator's arguments"]
    dtype: Annotated[str | None, "The type of its operator's data"]
    sizes: Annotated[dict[str, Any] | None, "The sizes that its formula names, such as M, N and K"]
    tensor_cores: Annotated[bool | None, "Whether it used Tensor Cores, as far as its name tells"]
    tensor_core_eligible: Annotated[bool | None, "Whether it is matrix work in a type that the Tensor Cores take"]
    aligned: Annotated[bool | None, "Whether the sizes are multiples of 16 bytes, as Tensor Cores need"]
    device: Annotated[int | None, "The device's number"]
    stream: Annotated[int | None, "The stream's number"]
    grid: Annotated[list[int] | None, "The size of the grid, in blocks"]
    block: Annotated[list[int] | None, "The size of a block, in threads"]


class KernelRow(_KernelTimes, _LaunchDetails, Work):
    """One launch, or all of one name, in which case a key that describes a launch is null unless they all agree."""

    fused: Annotated[str | None, "The operators that torch.compile fused into it, as its name lists them"]
    sources: Annotated[list[KernelSource] | None, "The calls, modules and lines that a fused kernel was made from"]


class KernelsResult(TableResult[KernelRow], WorkTotals):
    """Each GPU kernel with its operator, layer, line, FLOPs and bytes."""


class CopyRow(TypedDict):
    """The copies or memsets of one name."""

    name: str
    calls: int
    duration_ns: int
    mean_ns: int
    bytes: int | None
    bytes_per_second: float | None


def kernels(database: Database, peaks: Peaks, by_launch: bool = False, limit: int | None = None) -> KernelsResult:
    """With `by_launch`, `limit` keeps only the first launches, which suits a caller that will not sort them."""
    launches = roofline.rated(peaks, _launches(peaks))
    query = _by_launch(launches, limit) if by_launch else _by_name(launches)
    left_out = KernelRow.__optional_keys__ - _ONLY_BY_LAUNCH if by_launch else _ONLY_BY_LAUNCH
    columns = [column for column in columns_of(KernelRow) if column not in left_out]
    rows = _finished(database, database.rows(query), columns)
    totals, warnings = roofline.work_totals(database, peaks)
    count = database.value(f"SELECT count(*) FROM device_events WHERE {_IS_KERNEL}")
    if count:
        warnings += graph_replay_warnings(database)
    else:
        message = "The capture has no GPU kernels. `ops` shows work on the CPU, and `compile` its fused kernels."
        warnings = [] if has_unseen_device(database) else [warning(NO_KERNELS, message)]
        totals["no_work"] = None
    result: KernelsResult = {**table_of(KernelRow, rows, warnings), "columns": columns, **totals}
    if by_launch:
        result["total_rows"] = count
    return result


def copies(database: Database) -> list[CopyRow]:
    """The device's work that is no kernel, the longest first."""
    return database.rows_as(
        CopyRow,
        f"""
        SELECT name, count(*) AS calls, sum(duration_ns)::BIGINT AS duration_ns, avg(duration_ns)::BIGINT AS mean_ns,
               sum(bytes)::BIGINT AS bytes,
               1e9 * sum(bytes) / nullif(sum(duration_ns) FILTER (bytes IS NOT NULL), 0) AS bytes_per_second
        FROM device_events WHERE kind IN ('copy', 'memset') AND coalesce({COUNTED}, true)
        GROUP BY name ORDER BY 3 DESC, name
        """,
    )


def _by_launch(launches: str, limit: int | None) -> str:
    kept = ["name", "index", "start_ns", "duration_ns", "event", *columns_of(_LaunchDetails)]
    return f"""
        SELECT {", ".join(f'any_value("{column}") AS "{column}"' for column in kept)},
               process, sum(flops) AS flops, sum(bytes) AS bytes, {roofline.SELECT_SUMS}
        FROM (FROM {launches} ORDER BY "index" {"" if limit is None or limit < 0 else f"LIMIT {limit:d}"})
        GROUP BY process, "index" ORDER BY "index"
    """


def _by_name(launches: str) -> str:
    agreed = (
        f'CASE WHEN count("{key}") = count(*) AND min("{key}") = max("{key}") THEN min("{key}") END AS "{key}"'
        for key in ["process", *columns_of(_LaunchDetails)]
    )
    return f"""
        SELECT name, {", ".join(agreed)}, count(*) AS calls, sum(time_ns) AS duration_ns,
               sum(time_ns) / nullif(sum(sum(time_ns)) OVER (), 0) AS share, avg(time_ns)::BIGINT AS mean_ns,
               min(time_ns) AS min_ns, max(time_ns) AS max_ns, histogram(operator) AS operators,
               sum(if(flops IS NULL, 0, time_ns)) / nullif(sum(time_ns), 0) AS flops_coverage,
               sum(if(bytes IS NULL, 0, time_ns)) / nullif(sum(time_ns), 0) AS bytes_coverage,
               sum(flops) AS flops, sum(bytes) AS bytes, {roofline.SELECT_SUMS}
        FROM {launches} GROUP BY name ORDER BY duration_ns DESC, name
    """


def _launches(peaks: Peaks) -> str:
    """SQL for one row per launch, with its cause and whether Tensor Cores could have taken it."""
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
        JOIN {_CAUSES} cause ON cause.process = kernel.process AND cause.id = kernel.id
        LEFT JOIN modules ON modules.process = kernel.process AND modules.module = kernel.module
        LEFT JOIN (VALUES {taken or "(-1, -1, '', false)"}) cores(process, device, taken, is_taken)
        ON (cores.process, cores.device, taken) = (kernel.process, kernel.device, precision)
    )"""


def _finished(database: Database, rows: list[Row], columns: list[str]) -> list[KernelRow]:
    """Add what SQL cannot compute to the query's rows, and narrow them to `columns`.

    Each row is replaced where it lies, because there can be a million launches.
    """
    stacks_of, decode = cache(partial(StackTable, database)), cache(json.loads)

    by_launch = "index" in columns
    sources = sources_by(database, "(process, event)" if by_launch else "name")

    @cache
    def user_frames(process: int | None, stack: int | None) -> list[str] | None:
        if process is None or stack is None:
            return None
        return [f"{frame.file}:{frame.line}" for frame in stacks_of(process)[stack] if frame.is_users]

    for position, row in enumerate(rows):
        row |= roofline.work_of(row)
        row |= {key: decode(row[key]) for key in _STORED_AS_JSON if row[key]}
        row["short_name"], row["fused"] = short_name(row["name"]), fused_operators(row["name"])
        row["sources"] = sources.get((row["process"], row["event"]) if by_launch else row["name"])
        row["stack"] = user_frames(row["process"], row["stack"])
        if counts := row.get("operators"):
            row["operators"] = sorted(counts, key=counts.get, reverse=True)
        rows[position] = {column: row[column] for column in columns}
    return cast(list[KernelRow], rows)  # The columns are KernelRow's own keys, so a missing one has raised above.
