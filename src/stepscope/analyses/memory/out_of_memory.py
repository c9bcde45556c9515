"""Did the job run out of memory, and what was alive then?"""

from stepscope.analyses.memory.history import owners, peak, rows_of, with_module_paths
from stepscope.contract.warnings import UNFINISHED
from stepscope.store.database import Database, Row

_LARGEST = 10


def out_of_memory(database: Database) -> Row | None:
    """Of several ranks, the first that it ended."""
    failed = with_module_paths("failed_allocations")
    failures = database.rows(f"SELECT * EXCLUDE (path) FROM {failed} ORDER BY is_fatal DESC, time_ns LIMIT 1")
    if not failures:
        return None
    failure = failures[0]
    alive: Row = dict.fromkeys(("alive_bytes", "reserved_bytes", "categories", "fragmentation")) | {"largest": []}
    if failure["history"] is not None:
        (history,) = database.rows(f"FROM {with_module_paths('memory_histories')} WHERE {rows_of(failure)}")
        state = peak(database, history)
        state |= {"alive_bytes": state["peak_bytes"], "largest": owners(database, history)["rows"][:_LARGEST]}
        alive = {key: state[key] for key in alive}
    return {key: value for key, value in failure.items() if key not in ("process", "history")} | alive


def last_sample(database: Database) -> Row | None:
    """Of the largest process that was ended before it could close its log."""
    sizes = ", ".join(
        f"arg_max(bytes, time_ns) FILTER (measure = '{measure}') AS {measure}_bytes"
        for measure in ("resident", "device_allocated", "device_reserved")
    )
    samples = database.rows(
        f"""
        SELECT rank, ending, max(time_ns) AS time_ns, max(time_ns) - start_ns AS elapsed_ns, {sizes}
        FROM memory_readings JOIN processes USING (process, rank)
        WHERE ending IS NOT NULL AND process IN (SELECT process FROM warnings WHERE code = '{UNFINISHED}')
        GROUP BY process, rank, ending, start_ns ORDER BY resident_bytes DESC LIMIT 1
        """
    )
    return samples[0] if samples else None
