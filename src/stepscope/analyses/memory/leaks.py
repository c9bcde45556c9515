"""Does memory keep growing, and which line keeps it?"""

from stepscope.contract.growth import LARGE_RISE
from stepscope.store.database import Database, Row

_SITE = ("file", "line", "function")
_EXPLAINS = 0.1  # of the growth, for a line to be blamed
# Programs collect labels and metrics on purpose. A graph is never kept on purpose.
_HARMLESS_BYTES_PER_STEP = 16 << 10
_TOO_FAST_TO_IGNORE = 256 << 10


def leaks(database: Database) -> list[Row]:
    """One for each rank's host and one for its GPU, at most."""
    grown = database.rows(
        """
        FROM growth QUALIFY row_number() OVER (PARTITION BY process, measure = 'device' ORDER BY measure) = 1
        ORDER BY bytes_per_step DESC, rank
        """
    )
    return [leak for row in grown if (leak := _explained(database, row))]


def _explained(database: Database, grown: Row) -> Row | None:
    rate, on_gpu = grown["bytes_per_step"], grown["measure"] == "device"
    window = database.value(
        'SELECT max("window") FROM memory_histories WHERE process = ? AND last_step_ns > ?',
        (grown["process"], grown["start_ns"]),
    )
    settings = {"process": grown["process"], "window": window, "on_gpu": on_gpu, "least": _EXPLAINS * rate}
    keepers = database.rows(
        """
        SELECT file, line, function, holder, has_graph, bytes FROM keepers
        WHERE process = $process AND "window" = $window AND bytes >= $least
              AND (on_gpu = $on_gpu OR (has_graph AND NOT $on_gpu))
        ORDER BY bytes DESC, file, line
        """,
        settings,
    )
    # A block that gives way to a larger one is a larger batch, unless it was made by appending.
    makers = database.rows(
        """
        WITH changes AS (
            SELECT *, (end_ns IS NULL)::INT - (start_ns <= last_step_ns AND coalesce(end_ns > last_step_ns, true))::INT
                      AS gained
            FROM blocks JOIN (
                SELECT process, history, last_step_ns FROM memory_histories
                WHERE process = $process AND "window" = $window AND (device IS NOT NULL) = $on_gpu
            ) USING (process, history)
            WHERE start_ns IS NOT NULL
        )
        SELECT file, line, function, sum(bytes * gained)::BIGINT AS bytes_per_step FROM changes GROUP BY ALL
        HAVING bytes_per_step >= $least AND (sum(gained) > 0 OR bool_or(regexp_matches(operator, '::(con)?cat|stack$')))
        ORDER BY bytes_per_step DESC, 1, 2
        """,
        settings,
    )
    blamed = next((each for each in (*keepers, *makers) if each["file"]), {})
    has_graph = any(each["has_graph"] for each in keepers)
    if not has_graph and _is_within_one_generation(database, grown):
        return None
    is_notable = has_graph or (rate >= _HARMLESS_BYTES_PER_STEP and (keepers or makers))
    if not (is_notable or rate * grown["steps"] >= LARGE_RISE or (window is None and rate >= _TOO_FAST_TO_IGNORE)):
        return None
    return {
        **{key: grown[key] for key in ("rank", "measure", "steps")},
        "bytes_per_step": round(rate),
        "was_examined": window is not None,
        **{key: blamed.get(key) for key in (*_SITE, "holder")},
        "has_graph": has_graph,
        "keepers": keepers,
        "allocated_at": makers,
    }


def _is_within_one_generation(database: Database, grown: Row) -> bool:
    """Each token then adds to the context or its cache, which is freed when the text is done."""
    query = """
        SELECT bool_and(kind = 'decode') FROM steps
        WHERE process = $1 AND start_ns > $2 AND start_ns <= (
            SELECT max(start_ns) FROM steps WHERE process = $1 AND kind != 'other'
        )
    """
    return bool(database.value(query, (grown["process"], grown["start_ns"])))
