"""Which functions were compiled again, and what made their guards fail?"""

from collections import defaultdict
from typing import Annotated, TypedDict

from stepscope.analyses.common.scope import ORDINARY
from stepscope.analyses.compile.explanations import BREAKS, GUARDS, SIZE_FROM_VALUES, explain
from stepscope.contract.results import SourceFile
from stepscope.store.database import Database, Row

_SET_BY_A_LINE = ("number", "value", "mode", "object", "type")


class Recompile(TypedDict):
    """The compilations of one function that one kind of guard caused."""

    file: SourceFile
    line: Annotated[int | None, "The line that changes the guarded value, or else the call that passes it"]
    kind: Annotated[str, "One of [the kinds](compile.md#recompiles)"]
    reason: Annotated[str, "What changes, in plain words"]
    guard: Annotated[str | None, "The last guard to fail, as torch words it"]
    fix: Annotated[str, "The advice for this kind of guard"]
    function: Annotated[str | None, "The function that was compiled again"]
    function_file: Annotated[str | None, "Its file"]
    function_line: Annotated[int | None, "Its first line"]
    resumes_at: Annotated[int | None, "The line of a break, if only the rest of the function after that is meant"]
    read_file: Annotated[str | None, "The file of the line in compiled code that reads the value, if torch says"]
    read_line: Annotated[int | None, "That line"]
    count: Annotated[int, "How often it was compiled again"]
    duration_ns: Annotated[int, "The time that this took, with backward"]
    warmup_ns: Annotated[int, "The part of that in steps that count as warm-up"]
    last_ns: Annotated[int, "When the last one began"]
    last_step: Annotated[int | None, "In which step"]
    hit_limit: Annotated[bool, "Whether torch gave up, so that calls which fit no earlier version run eagerly"]


def recompiles(database: Database, process: int) -> list[Recompile]:
    """List them with the costliest first."""
    rows = database.rows(
        f"""
        WITH own AS (
            SELECT compilations.*, step, NOT {ORDINARY} AS is_early
            FROM (FROM compilations WHERE process = $1) compilations
            LEFT JOIN steps ON steps.process = $1 AND NOT concurrent
                 AND compilations.start_ns >= steps.start_ns AND compilations.start_ns < steps.end_ns
        )
        SELECT own.*, own.duration_ns + coalesce(later.duration_ns, 0) AS whole_ns FROM own
        LEFT JOIN (SELECT region, sum(duration_ns) AS duration_ns FROM own WHERE part != 'forward' GROUP BY 1) later
        USING (region)
        WHERE part = 'forward' AND earlier > 0 AND (reason IS NOT NULL OR region IS NULL) ORDER BY start_ns
        """,
        [process],
    )
    groups: defaultdict[object, list[Row]] = defaultdict(list)
    breaks = database.rows("SELECT file, line, reason FROM graph_breaks WHERE process = ?", [process])
    reshaping = {(each["file"], each["line"]) for each in breaks if explain(BREAKS, each["reason"]).kind == "shape"}
    for row in rows:
        row["explanation"] = explain(GUARDS, row["reason"])
        if row["explanation"].kind == "size" and (row["file"], row["resumes_at"]) in reshaping:
            row["explanation"] = SIZE_FROM_VALUES
        groups[row["file"], row["line"], row["explanation"].kind, _cause(row)].append(row)
    return sorted(map(_described, groups.values()), key=lambda each: -each["duration_ns"])


def _cause(row: Row) -> tuple[str | None, int | None]:
    kind = row["explanation"].kind
    if kind in ("read_value", "data_size") and row["resumes_at"]:
        return row["file"], row["resumes_at"]
    if row["change_file"] and kind in _SET_BY_A_LINE:
        return row["change_file"], row["change_line"]
    return (row["caller_file"], row["caller_line"]) if row["caller_file"] else (row["file"], row["line"])


def _described(rows: list[Row]) -> Recompile:
    last, (file, line) = rows[-1], _cause(rows[-1])
    explanation, reading = last["explanation"], next((row for row in rows if row["guard_file"]), last)
    return {
        "file": file,
        "line": line,
        "kind": explanation.kind,
        "reason": explanation.reason,
        "guard": last["reason"],
        "fix": explanation.fix,
        "function": last["function"],
        "function_file": last["file"],
        "function_line": last["line"],
        "resumes_at": last["resumes_at"],
        "read_file": reading["guard_file"],
        "read_line": reading["guard_line"],
        "count": sum(row["outcome"] != "limit" for row in rows),
        "duration_ns": sum(row["whole_ns"] for row in rows),
        "warmup_ns": sum(row["whole_ns"] for row in rows if row["is_early"]),
        "last_ns": last["start_ns"],
        "last_step": last["step"],
        "hit_limit": any(row["outcome"] == "limit" for row in rows),
    }
