"""The tables that `memory --by` chooses among, each of one history."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

from stepscope.analyses.memory.history import categories, owners, rows_of, with_module_paths
from stepscope.analyses.modules import enclosing
from stepscope.analyses.table import Data, query_table
from stepscope.store.database import Database, Row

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
        for path in enclosing(row["module"]) if row["module"] is not None else ():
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


VIEWS: dict[str, Callable[[Database, Row], Data]] = {
    "owner": owners,
    "category": categories,
    "block": _blocks,
    "operator": partial(_ranges, "operator"),
    "module": by_module,
    "annotation": partial(_ranges, "annotation"),
    "time": timeline,
}
