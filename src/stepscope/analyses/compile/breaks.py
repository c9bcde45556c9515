"""Where do graphs break, how often, and at what cost?"""

from itertools import groupby
from typing import Annotated, Literal, TypedDict

from stepscope.analyses.common.provenance import is_watched
from stepscope.analyses.common.scope import Scope
from stepscope.analyses.compile.explanations import BREAKS, explain
from stepscope.contract.results import SourceFunction
from stepscope.store.database import Database, Row

_MOST_LEFT_OF_A_WINDOW = 0.7  # A window slows the Python of wrappers even where it hardly slows the step.


class Break(TypedDict):
    """One line at which torch.compile ends a graph. Its figures are for a step, and null without a window."""

    file: Annotated[str, "Its file, which may be a library's"]
    line: Annotated[int | None, "Its line"]
    function: SourceFunction
    kind: Annotated[str, "One of [the kinds](compile.md#graph-breaks)"]
    reason: Annotated[str, "Why, in plain words"]
    torch_reason: Annotated[str | None, "torch's own title for it"]
    fix: Annotated[str, "The usual rewrite"]
    crossings: Annotated[float | None, "How often it is crossed"]
    cost_ns: Annotated[int | None, "The estimated time of the guards and wrappers of the regions that it adds"]
    eager_ns: Annotated[int | None, "The time of the operators that it leaves uncompiled, on the GPU if there is one"]
    fallback: Annotated[Literal["function", "rest"] | None, "Whether all or the rest of a function runs eagerly"]
    eager_function: Annotated[str | None, "That function"]
    eager_file: Annotated[str | None, "Its file"]
    eager_line: Annotated[int | None, "Its first line"]
    caller_file: Annotated[str | None, "For a break in a library, the file of your line that leads there"]
    caller_line: Annotated[int | None, "That line"]


def graph_breaks(database: Database, scope: Scope, process: int) -> list[Break]:
    """List them with the costliest first."""
    steps, factor = recorded_steps(database, scope, process), host_factor(database, scope, process)
    crossed = {
        (row["file"], row["line"]): row
        for row in database.rows(
            f"""
            SELECT file, line, count(*) AS crossings, sum(entry_ns) AS entry_ns,
                   coalesce(sum(eager_device_ns), sum(eager_ns)) AS eager_ns
            FROM crossings WHERE process = ? AND {scope.recorded} GROUP BY ALL
            """,
            [process],
        )
    }
    rows = database.rows(
        "FROM graph_breaks WHERE process = ? ORDER BY file, line, fallback, frame_line, reason", [process]
    )
    # An earlier release's run names no compiled function, and counted no crossing.
    is_traced = crossed or (
        any(row["frame_file"] for row in rows)
        and database.rows("FROM traced_lines WHERE process = ? LIMIT 1", [process])
    )
    found = []
    for place, alike in groupby(rows, lambda row: (row["file"], row["line"])):
        each, seen = _described(list(alike)), crossed.get(place, {"crossings": 0, "entry_ns": 0, "eager_ns": 0})
        if steps and is_traced:
            each["crossings"] = seen["crossings"] / steps
            each["cost_ns"] = round(factor * seen["entry_ns"] / steps)
            each["eager_ns"] = round(seen["eager_ns"] / steps)
        found.append(each)
    return sorted(found, key=lambda each: -(each["cost_ns"] or 0) - (each["eager_ns"] or 0))


def host_factor(database: Database, scope: Scope, process: int) -> float:
    """Return the factor that takes a window's slowing out of the time of guards and wrappers."""
    if not is_watched(database):
        return 1
    ratio = database.value(
        f"""
        SELECT median(ns) FILTER ({scope.steady}) / nullif(median(ns) FILTER ({scope.recorded}), 0) FROM (
            SELECT process, step, sum(duration_ns) AS ns FROM phases
            WHERE process = ? AND phase IN ('forward', 'backward') GROUP BY ALL
        )
        """,
        [process],
    )
    return min(float(ratio or 1), _MOST_LEFT_OF_A_WINDOW)


def recorded_steps(database: Database, scope: Scope, process: int) -> float:
    """A trace without steps stands as one."""
    if not (scope.kind or is_watched(database)):
        return 1
    query = f"SELECT sum(recorded) FROM steps WHERE process = ? AND {scope.recorded}"
    return float(database.value(query, [process]) or 0) if scope.recorded_steps else 0


def _described(rows: list[Row]) -> Break:
    """A break is met once for each function around it. The first row has the fallback, if any has."""
    first = rows[0]
    explained = [(explain(BREAKS, f"{row['reason']} | {row['callee'] or ''}"), row) for row in rows]
    explanation, row = min(explained, key=lambda each: BREAKS.index(each[0]))
    eager = first if first["fallback"] else {}
    return {
        "file": first["file"],
        "line": first["line"],
        "function": first["function"],
        "kind": explanation.kind,
        "reason": explanation.reason.replace("{callee}", row["callee"] or "a function that this line calls"),
        "torch_reason": row["reason"],
        "fix": explanation.fix,
        "crossings": None,
        "cost_ns": None,
        "eager_ns": None,
        "fallback": first["fallback"],
        "eager_function": eager.get("frame_function"),
        "eager_file": eager.get("frame_file"),
        "eager_line": eager.get("frame_line"),
        "caller_file": first["caller_file"],
        "caller_line": first["caller_line"],
    }
