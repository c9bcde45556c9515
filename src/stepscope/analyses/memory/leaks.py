"""Does memory keep growing over the run, and which line keeps it?"""

from typing import Annotated, Literal, TypedDict

from stepscope.contract.growth import LARGE_RISE
from stepscope.contract.results import Located, Rank, all_null, select_keys
from stepscope.store.database import Database

# A line is blamed only if it accounts for this share of the growth.
_LEAST_SHARE = 0.1
# Programs collect labels and metrics on purpose. A graph is never kept on purpose.
_HARMLESS_BYTES_PER_STEP = 16 << 10
_TOO_FAST_TO_IGNORE = 256 << 10

_Measure = Literal["device", "heap", "resident"]
_Holder = Annotated[str | None, "The class of the container that grows, or `graph` for autograd's graph"]
_HasGraph = Annotated[bool, "Whether autograd's graph is kept"]


class RetainingLine(Located):
    """A line that was seen to keep what a step made."""

    holder: _Holder
    has_graph: _HasGraph
    bytes: Annotated[int, "About how much one step added"]


class GrowingAllocation(Located):
    """A line that allocates more in a step than is freed."""

    bytes_per_step: Annotated[int, "What stays of it"]


class Leak(Located):
    """Memory that was still growing when the run ended, with the line that is blamed."""

    rank: Rank
    measure: Annotated[_Measure, "What grows: the GPU's allocated bytes, malloc's heap or resident memory"]
    steps: Annotated[int, "Over how many steps it grew"]
    bytes_per_step: Annotated[int, "The median slope"]
    was_examined: Annotated[bool, "Whether a window looked for the cause"]
    holder: _Holder
    has_graph: _HasGraph
    keepers: Annotated[list[RetainingLine], "The lines that keep it, the largest first"]
    allocated_at: Annotated[list[GrowingAllocation], "The lines that allocate it, the largest first"]


class _Growth(TypedDict):
    """A row of the table `growth`."""

    process: int
    rank: int
    measure: _Measure
    bytes_per_step: float
    steps: int
    start_ns: int


class MemoryReading(TypedDict):
    time_ns: int
    bytes: int


def leaks(database: Database) -> list[Leak]:
    """List at most one leak for each rank's host and one for its GPU, the fastest first."""
    grown = database.rows_as(
        _Growth,
        """
        FROM growth QUALIFY row_number() OVER (PARTITION BY process, measure = 'device' ORDER BY measure) = 1
        ORDER BY bytes_per_step DESC, rank
        """,
    )
    return [leak for growth in grown if (leak := _as_leak(database, growth))]


def readings(database: Database, process: int, measure: str, most: int) -> list[MemoryReading]:
    """Return one measure over the whole run. A series of more than `most` keeps the highest of each stretch."""
    return database.rows_as(
        MemoryReading,
        f"""
        SELECT arg_max(time_ns, bytes) AS time_ns, max(bytes) AS bytes FROM (
            SELECT *, ntile({most:d}) OVER (ORDER BY time_ns) AS stretch FROM memory_readings
            WHERE process = ? AND measure = ?
        ) GROUP BY stretch ORDER BY 1
        """,
        [process, measure],
    )


def _as_leak(database: Database, growth: _Growth) -> Leak | None:
    """Find the lines behind some growth, or return None if it is harmless."""
    rate, on_gpu = growth["bytes_per_step"], growth["measure"] == "device"
    window = database.value(
        'SELECT max("window") FROM memory_histories WHERE process = ? AND last_step_ns > ?',
        (growth["process"], growth["start_ns"]),
    )
    parameters = {"process": growth["process"], "window": window, "on_gpu": on_gpu, "least": _LEAST_SHARE * rate}
    keepers = database.rows_as(
        RetainingLine,
        """
        SELECT file, line, function, holder, has_graph, bytes FROM keepers
        WHERE process = $process AND "window" = $window AND bytes >= $least
              AND (on_gpu = $on_gpu OR (has_graph AND NOT $on_gpu))
        ORDER BY bytes DESC, file, line
        """,
        parameters,
    )
    # A block that gives way to a larger one is a larger batch, unless it was made by appending.
    allocations = database.rows_as(
        GrowingAllocation,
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
        parameters,
    )
    has_graph = any(each["has_graph"] for each in keepers)
    if not has_graph and _is_within_one_generation(database, growth):
        return None
    is_notable = has_graph or (rate >= _HARMLESS_BYTES_PER_STEP and (keepers or allocations))
    if not (is_notable or rate * growth["steps"] >= LARGE_RISE or (window is None and rate >= _TOO_FAST_TO_IGNORE)):
        return None
    keeper = next((each for each in keepers if each["file"]), None)
    blamed = keeper or next((each for each in allocations if each["file"]), None)
    return {
        "rank": growth["rank"],
        "measure": growth["measure"],
        "steps": growth["steps"],
        "bytes_per_step": round(rate),
        "was_examined": window is not None,
        **(select_keys(Located, blamed) if blamed else all_null(Located)),
        "holder": keeper["holder"] if keeper else None,
        "has_graph": has_graph,
        "keepers": keepers,
        "allocated_at": allocations,
    }


def _is_within_one_generation(database: Database, growth: _Growth) -> bool:
    """While one text is generated, each token adds to the context or its cache, which is freed at the end."""
    query = """
        SELECT bool_and(kind = 'decode') FROM steps
        WHERE process = $1 AND start_ns > $2 AND start_ns <= (
            SELECT max(start_ns) FROM steps WHERE process = $1 AND kind != 'other'
        )
    """
    return bool(database.value(query, (growth["process"], growth["start_ns"])))
