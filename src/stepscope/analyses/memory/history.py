"""Queries on one history, which is a stretch of one device's memory: its peak, who owns that, and its course."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, TypedDict

from stepscope.analyses.modules import enclosing_paths
from stepscope.contract.results import Located, Phase, Rank, columns_of
from stepscope.store.database import Database
from stepscope.store.schema import CATEGORIES

Device = Annotated[int | None, "The GPU's number, or null for the host"]
Step = Annotated[int | None, "The step's number"]
HistorySource = Literal["window", "trace", "snapshot", "timeline", "out_of_memory"]
_Category = Annotated[str, "One of [the categories](memory.md#categories)"]
_Alive = Annotated[int, "Alive at the peak"]
_Blocks = Annotated[int, "The number of blocks"]
_InCategory = Annotated[int, "The part in this category"]


class InModule(TypedDict):
    """A module of one of the program's models, as far as it is known."""

    model: Annotated[str | None, "The model that holds the module"]
    module: Annotated[str | None, "The module's path, which is empty for the model itself"]


class _Categorised(TypedDict):
    category: _Category


class Origin(_Categorised, InModule, Located):
    """What memory is for, and which module and line allocated it."""


class OwnerRow(Origin):
    """What one category, module and line hold at the peak."""

    bytes: _Alive
    blocks: _Blocks
    name: Annotated[str | None, "The parameter, state, attribute or global variable that holds the largest block"]
    operator: Annotated[str | None, "The operator that allocated the largest block"]


class CategoryRow(_Categorised):
    """What one category holds at the peak."""

    bytes: _Alive
    blocks: _Blocks


class BlockRow(Origin):
    """One block that is alive at the peak."""

    bytes: Annotated[int, "Its size"]
    name: Annotated[str | None, "The parameter, state, attribute or global variable that holds it"]
    operator: Annotated[str | None, "The operator that allocated it"]
    phase: Phase
    start_ns: Annotated[int | None, "When it was allocated, or null if that was before the history"]
    end_ns: Annotated[int | None, "When it was freed, or null if that is not in the history"]
    address: Annotated[int | None, "Its address"]


class MemoryFlows(TypedDict):
    """What some calls did to memory, with all that they called."""

    calls: Annotated[int | None, "The number of calls"]
    allocated_bytes: Annotated[int | None, "Allocated during them"]
    freed_bytes: Annotated[int | None, "Freed during them, whoever had allocated it"]
    net_bytes: Annotated[int | None, "Allocated less freed"]
    peak_bytes: Annotated[int | None, "The most that one call raised memory above its level at the start"]


class _Named(TypedDict):
    name: Annotated[str, "The operator or annotation"]


class RangeMemoryRow(_Named, MemoryFlows):
    """What the calls of one operator or annotation did to memory."""


class _TypedModule(InModule):
    type: Annotated[str | None, "The module's class"]


class ModuleMemoryRow(_TypedModule, MemoryFlows):
    """What one module's forward did to memory, and what the module holds at the peak."""

    at_peak_bytes: Annotated[int, "Alive at the peak, with its parameters and its children"]


class TimelinePoint(TypedDict):
    """The live bytes from one change until the next."""

    time_ns: Annotated[int, "When they changed"]
    step: Step
    phase: Phase
    allocated_bytes: Annotated[int, "Alive from then on"]
    reserved_bytes: Annotated[int | None, "Held by the allocator"]
    parameters_bytes: _InCategory
    gradients_bytes: _InCategory
    optimizer_bytes: _InCategory
    activations_bytes: _InCategory
    inputs_bytes: _InCategory
    temporary_bytes: _InCategory
    unknown_bytes: _InCategory


class Fragmentation(TypedDict):
    """How a GPU's allocator used what it held, at the moment of a snapshot."""

    reserved_bytes: Annotated[int, "All that it held"]
    requested_bytes: Annotated[int, "What live blocks were asked to hold"]
    rounding_bytes: Annotated[int, "The rest of those blocks"]
    stranded_bytes: Annotated[int, "Free, between live blocks"]
    releasable_bytes: Annotated[int, "In segments that are wholly free"]
    largest_free_bytes: Annotated[int, "The largest request that fits without more memory from the device"]
    segments: Annotated[int, "The number of segments"]
    share: Annotated[float, "`stranded_bytes` over `reserved_bytes`"]


class PeakSite(InModule, Located):
    """The allocation that made the peak."""

    step: Step
    phase: Phase
    operator: Annotated[str | None, "The operator that allocated"]


class HistoryRow(TypedDict):
    """One period in which one device's memory was followed."""

    rank: Rank
    device: Device
    source: Annotated[HistorySource, "What recorded it; `out_of_memory` is the moment of a failure"]
    window: Annotated[int | None, "The number of the window that recorded it"]
    step: Annotated[int | None, "The step of its peak"]
    peak_bytes: Annotated[int, "The most that was alive at once"]
    peak_reserved_bytes: Annotated[int | None, "The most that the allocator held"]


class History(HistoryRow, InModule, Located):
    """A row of the table `memory_histories`, with its module's path in place of the id."""

    process: int
    history: int
    start_ns: int
    end_ns: int
    is_whole: bool
    is_counted: bool
    earlier_bytes: int
    peak_ns: int
    reserved_bytes: int | None
    phase: str | None
    operator: str | None


MemoryRow = OwnerRow | CategoryRow | BlockRow | RangeMemoryRow | ModuleMemoryRow | TimelinePoint
_FLOWS = "calls, allocated_bytes, freed_bytes, allocated_bytes - freed_bytes AS net_bytes, peak_bytes"


def with_module_paths(table: str) -> str:
    """Return SQL for the table with each module's `model`, and with its path as `module`."""
    return f"""(
        SELECT own.* EXCLUDE (module), model, modules.path AS module
        FROM {table} AS own LEFT JOIN modules USING (process, module)
    )"""


def histories(database: Database) -> list[History]:
    """List GPUs' histories before the host's, the highest first. A failure that the program survived is left out."""
    return _histories(
        database,
        """
        ANTI JOIN (FROM failed_allocations WHERE NOT coalesce(is_fatal, false)) USING (process, history)
        ORDER BY device IS NULL OR peak_bytes = 0, peak_bytes DESC, rank, history
        """,
    )


def main_history(database: Database) -> History | None:
    """Return the history that is shown unless another is asked for."""
    return next(iter(histories(database)), None)


def history_by_id(database: Database, process: int, history: int) -> History:
    return _histories(database, f"WHERE process = {process:d} AND history = {history:d}")[0]


def owners(database: Database, history: History) -> list[OwnerRow]:
    return database.rows_as(
        OwnerRow,
        f"""
        SELECT category, model, module, file, line, function, sum(bytes)::BIGINT AS bytes, count(*) AS blocks,
               first(name ORDER BY bytes DESC, name) AS name, first(operator ORDER BY bytes DESC, operator) AS operator
        FROM {with_module_paths("blocks")} WHERE {_within(history)} AND at_peak
        GROUP BY category, model, module, file, line, function ORDER BY bytes DESC, 1, 2, 3, 4, 5, 6
        """,
    )


def _category_rows(database: Database, history: History) -> list[CategoryRow]:
    return database.rows_as(
        CategoryRow,
        f"""
        SELECT category, sum(bytes)::BIGINT AS bytes, count(*) AS blocks
        FROM blocks WHERE {_within(history)} AND at_peak GROUP BY 1 ORDER BY 2 DESC, 1
        """,
    )


def category_sizes(database: Database, history: History) -> dict[str, int]:
    """Return the bytes of every category at the peak, with 0 for those that hold nothing."""
    return dict.fromkeys(CATEGORIES, 0) | {row["category"]: row["bytes"] for row in _category_rows(database, history)}


def _block_rows(database: Database, history: History) -> list[BlockRow]:
    return database.rows_as(
        BlockRow,
        f"""
        SELECT {", ".join(columns_of(BlockRow))} FROM {with_module_paths("blocks")}
        WHERE {_within(history)} AND at_peak ORDER BY bytes DESC, start_ns, address
        """,
    )


def _range_rows(database: Database, history: History, kind: str) -> list[RangeMemoryRow]:
    query = f"SELECT name, {_FLOWS} FROM memory_ranges WHERE {_within(history)} AND kind = ?"
    return database.rows_as(RangeMemoryRow, f"{query} ORDER BY peak_bytes DESC, name", [kind])


def module_rows(database: Database, history: History) -> list[ModuleMemoryRow]:
    """A container that is never called, such as a ModuleList, has only what its children hold at the peak."""
    held: dict[str | None, Counter[str | None]] = defaultdict(Counter)
    for owner in owners(database, history):
        if owner["module"] is not None:
            held[owner["model"]].update(dict.fromkeys(enclosing_paths(owner["module"]), owner["bytes"]))
    rows = database.rows_as(
        ModuleMemoryRow,
        f"""
        SELECT model, path AS module, type, {_FLOWS}, 0 AS at_peak_bytes
        FROM (FROM modules WHERE process = {history["process"]:d})
        LEFT JOIN (FROM memory_ranges WHERE {_within(history)}) USING (module)
        """,
    )
    for row in rows:
        row["at_peak_bytes"] = held[row["model"]][row["module"]]
    rows.sort(key=lambda row: (-row["at_peak_bytes"], -(row["peak_bytes"] or 0), row["model"], row["module"] or ""))
    return [row for row in rows if row["at_peak_bytes"] or row["calls"]]


def timeline(database: Database, history: History) -> list[TimelinePoint]:
    query = f"SELECT * EXCLUDE (process, rank, history) FROM memory_timeline WHERE {_within(history)}"
    return database.rows_as(TimelinePoint, query)


def levels_by_category(points: Sequence[Mapping[str, Any]]) -> dict[str, list[int]]:
    """Return the bytes at each `TimelinePoint`, for every category that ever holds any."""
    levels = {category: [point[f"{category}_bytes"] for point in points] for category in CATEGORIES}
    return {category: sizes for category, sizes in levels.items() if any(sizes)}


def fragmentation(database: Database, history: History) -> Fragmentation | None:
    """Free memory in a segment that is partly used is stranded: it can serve only requests that fit its gaps."""
    (sums,) = database.rows_as(
        Fragmentation,
        f"""
        SELECT *, stranded_bytes / reserved_bytes AS share FROM (
            SELECT sum(bytes)::BIGINT AS reserved_bytes, sum(requested_bytes)::BIGINT AS requested_bytes,
                   sum(used_bytes - requested_bytes)::BIGINT AS rounding_bytes,
                   sum(if(used_bytes > 0, bytes - used_bytes, 0))::BIGINT AS stranded_bytes,
                   sum(if(used_bytes = 0, bytes, 0))::BIGINT AS releasable_bytes,
                   max(largest_free_bytes) AS largest_free_bytes, count(*) AS segments
            FROM segments WHERE {_within(history)}
        )
        """,
    )
    return sums if sums["reserved_bytes"] else None


def _histories(database: Database, clauses: str) -> list[History]:
    columns = ", ".join(f'"{column}"' for column in columns_of(History))
    return database.rows_as(History, f"SELECT {columns} FROM {with_module_paths('memory_histories')} {clauses}")


def _within(history: History) -> str:
    """Return the SQL condition that picks a history's rows from any table of memory."""
    return f"process = {history['process']:d} AND history = {history['history']:d}"


# Each choice of `--by`, with the type of its rows and the query for them.
TABLES_BY: dict[str, tuple[type, Callable[[Database, History], Sequence[MemoryRow]]]] = {
    "owner": (OwnerRow, owners),
    "category": (CategoryRow, _category_rows),
    "block": (BlockRow, _block_rows),
    "operator": (RangeMemoryRow, partial(_range_rows, kind="operator")),
    "module": (ModuleMemoryRow, module_rows),
    "annotation": (RangeMemoryRow, partial(_range_rows, kind="annotation")),
    "time": (TimelinePoint, timeline),
}
