"""What one history shows: its peak, who owns that, and how much the allocator wastes."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

from stepscope.analyses.modules import enclosing_paths
from stepscope.analyses.table import Data, query_table
from stepscope.contract.errors import StepscopeError
from stepscope.store.database import Database, Row
from stepscope.store.schema import CATEGORIES

_OF_THE_PEAK = ("step", "phase", "operator", "model", "module", "file", "line", "function")


def with_module_paths(table: str) -> str:
    """The table with its modules' paths as `module`, and their `model`."""
    return f"""(
        SELECT own.* EXCLUDE (module), model, modules.path AS module
        FROM {table} AS own LEFT JOIN modules USING (process, module)
    )"""


def rows_of(history: Row) -> str:
    """A condition on any table of memory."""
    return f"process = {history['process']:d} AND history = {history['history']:d}"


def histories(database: Database) -> list[Row]:
    """The largest first, and a GPU's before the host's. A failure that the program got over is no peak."""
    return database.rows(
        f"""
        SELECT * EXCLUDE (path) FROM {with_module_paths("memory_histories")}
        ANTI JOIN (FROM failed_allocations WHERE NOT coalesce(is_fatal, false)) USING (process, history)
        ORDER BY device IS NULL OR peak_bytes = 0, peak_bytes DESC, rank, history
        """
    )


def main_history(database: Database) -> Row | None:
    """The one that is shown unless another is asked for."""
    return next(iter(histories(database)), None)


def on_device(found: list[Row], device: int | str | None) -> list[Row]:
    if device is None:
        return found
    wanted = str(device).removeprefix("cuda:")
    chosen = [each for each in found if device_name(each) == wanted]
    if found and not chosen:
        names = ", ".join(sorted(set(map(device_name, found))))
        raise StepscopeError(f"no memory was recorded on device {str(device)!r}; there is some on: {names}")
    return chosen


def device_name(row: Row) -> str:
    return "cpu" if row["device"] is None else str(row["device"])


def peak(database: Database, history: Row) -> Row:
    sizes = {row["category"]: row["bytes"] for row in categories(database, history)["rows"]}
    same = ("peak_bytes", "rank", "device", "source", "peak_ns", "reserved_bytes", "peak_reserved_bytes")
    return {
        **{key: history[key] for key in same},
        "categories": {name: sizes.get(name, 0) for name in CATEGORIES},
        "reached": {key: history[key] for key in _OF_THE_PEAK},
        "capacity_bytes": database.value(
            "SELECT memory_bytes FROM devices WHERE process = ? AND device = ?", (history["process"], history["device"])
        ),
        "fragmentation": _fragmentation(database, history),
    }


def categories(database: Database, history: Row) -> Data:
    return query_table(
        database,
        f"""
        SELECT category, sum(bytes)::BIGINT AS bytes, count(*) AS blocks
        FROM blocks WHERE {rows_of(history)} AND at_peak GROUP BY 1 ORDER BY 2 DESC, 1
        """,
    )


def owners(database: Database, history: Row) -> Data:
    return query_table(
        database,
        f"""
        SELECT category, model, module, file, line, function, sum(bytes)::BIGINT AS bytes, count(*) AS blocks,
               first(name ORDER BY bytes DESC, name) AS name, first(operator ORDER BY bytes DESC, operator) AS operator
        FROM {with_module_paths("blocks")} WHERE {rows_of(history)} AND at_peak
        GROUP BY category, model, module, file, line, function ORDER BY bytes DESC, 1, 2, 3, 4, 5, 6
        """,
    )


def _fragmentation(database: Database, history: Row) -> Row | None:
    """Free memory in a segment that is partly used can serve only requests that fit its gaps."""
    (sums,) = database.rows(
        f"""
        SELECT sum(bytes)::BIGINT AS reserved_bytes, sum(requested_bytes)::BIGINT AS requested_bytes,
               sum(used_bytes - requested_bytes)::BIGINT AS rounding_bytes,
               sum((bytes - used_bytes) * (used_bytes > 0)::INT)::BIGINT AS stranded_bytes,
               sum(bytes * (used_bytes = 0)::INT)::BIGINT AS releasable_bytes,
               max(largest_free_bytes) AS largest_free_bytes, count(*) AS segments
        FROM segments WHERE {rows_of(history)}
        """
    )
    return sums | {"share": sums["stranded_bytes"] / sums["reserved_bytes"]} if sums["reserved_bytes"] else None


# MERGED The tables that `memory --by` chooses among, each of one history.

_FLOWS = "calls, allocated_bytes, freed_bytes, allocated_bytes - freed_bytes AS net_bytes, peak_bytes"


def _blocks(database: Database, history: Row) -> Data:
    return query_table(
        database,
        f"""
        SELECT category, model, module, file, line, function, bytes, name, operator, phase, start_ns, end_ns, address
        FROM {with_module_paths("blocks")} WHERE {rows_of(history)} AND at_peak ORDER BY bytes DESC, start_ns, address
        """,
    )


def _ranges(kind: str, database: Database, history: Row) -> Data:
    own = f"{rows_of(history)} AND kind = '{kind}'"
    return query_table(database, f"SELECT name, {_FLOWS} FROM memory_ranges WHERE {own} ORDER BY peak_bytes DESC, 1")


def by_module(database: Database, history: Row) -> Data:
    """A container that is never called, such as a ModuleList, has only what its children hold at the peak."""
    held: dict[str, Counter[str]] = defaultdict(Counter)
    for row in owners(database, history)["rows"]:
        for path in enclosing_paths(row["module"]) if row["module"] is not None else ():
            held[row["model"]][path] += row["bytes"]
    table = query_table(
        database,
        f"""
        SELECT model, path AS module, type, {_FLOWS}, 0 AS at_peak_bytes
        FROM (FROM modules WHERE process = {history["process"]:d})
        LEFT JOIN (FROM memory_ranges WHERE {rows_of(history)}) USING (module)
        """,
    )
    rows = [row | {"at_peak_bytes": held[row["model"]][row["module"]]} for row in table["rows"]]
    rows.sort(key=lambda row: (-row["at_peak_bytes"], -(row["peak_bytes"] or 0), row["model"], row["module"] or ""))
    return table | {"rows": [row for row in rows if row["at_peak_bytes"] or row["calls"]]}


def timeline(database: Database, history: Row) -> Data:
    return query_table(
        database, f"SELECT * EXCLUDE (process, rank, history) FROM memory_timeline WHERE {rows_of(history)}"
    )


def readings(database: Database, process: int, measure: str, most: int) -> list[Row]:
    """Over the whole run. Of a longer series, the highest of each stretch."""
    return database.rows(
        f"""
        SELECT arg_max(time_ns, bytes) AS time_ns, max(bytes) AS bytes FROM (
            SELECT *, ntile({most:d}) OVER (ORDER BY time_ns) AS stretch FROM memory_readings
            WHERE process = ? AND measure = ?
        ) GROUP BY stretch ORDER BY 1
        """,
        [process, measure],
    )


TABLES_BY: dict[str, Callable[[Database, Row], Data]] = {
    "owner": owners,
    "category": categories,
    "block": _blocks,
    "operator": partial(_ranges, "operator"),
    "module": by_module,
    "annotation": partial(_ranges, "annotation"),
    "time": timeline,
}
