"""What one history shows: its peak, who owns that, and how much the allocator wastes."""

from stepscope.analyses.table import Data, query_table
from stepscope.contract.errors import StepscopeError
from stepscope.store.database import Database, Row
from stepscope.store.memory_schema import CATEGORIES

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
