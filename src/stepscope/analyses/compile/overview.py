"""What did compiling cost once, what does compiled code cost in each step, and does it pay?"""

import math
from collections.abc import Iterator
from typing import Annotated, Literal, TypedDict

from stepscope.analyses.common import provenance
from stepscope.analyses.common.scope import COMPILATIONS, Scope, main_scope, recorded_tables
from stepscope.analyses.compile.breaks import Break, graph_breaks, host_factor, recorded_steps
from stepscope.analyses.compile.explanations import CUDA_GRAPHS, explain
from stepscope.analyses.compile.kernels import FusedKernel, fused_kernels
from stepscope.analyses.compile.recompiles import Recompile, recompiles
from stepscope.analyses.tuning import Tuning
from stepscope.contract.compiled import Outcome
from stepscope.contract.results import Located, SourceFile, SourceLine, TableResult, select_keys, table_of
from stepscope.contract.warnings import COMPILER_NOT_RECORDED, WarningRow, warning
from stepscope.store.database import Database

COMPILE_ON, COMPILE_OFF = "torch.compile", "torch.compile off"  # the labels of `tune`'s trials

_CLEAR_DIFFERENCE = 0.1
_STAGES = ("tracing_ns", "autograd_ns", "lowering_ns", "kernels_ns")
# The steps of process $1 and kind $2, and whether anything was compiled in each.
_STEPS = """(
    SELECT steps.*, began_ns >= steps.start_ns AS compiles FROM (FROM steps WHERE process = $1 AND kind = $2) steps
    ASOF JOIN (SELECT start_ns AS began_ns FROM compilations WHERE process = $1 UNION ALL SELECT -1)
    ON steps.end_ns > began_ns
)"""
_SELECT_COMPILING = ", ".join(
    f"(sum({key}) FILTER (NOT is_earlier))::BIGINT AS {key}"
    for key in ("duration_ns", *_STAGES, "cache_hits", "cache_misses")
)


class Compiling(TypedDict):
    """Time in the compiler, by stage."""

    duration_ns: Annotated[int | None, "The time that compiling took"]
    tracing_ns: Annotated[int | None, "The part in Dynamo, which traces Python and builds guards"]
    autograd_ns: Annotated[int | None, "In AOTAutograd, which traces backward and reads the cache"]
    lowering_ns: Annotated[int | None, "In Inductor, before it generates code"]
    kernels_ns: Annotated[int | None, "In generating, building and tuning kernels"]
    cache_hits: Annotated[int | None, "Graphs that Inductor found in its cache"]
    cache_misses: Annotated[int | None, "Graphs that it looked for there in vain"]


class CompiledFunction(Located, Compiling):
    """One function, or the rest of one after a break, with all of its versions."""

    region: Annotated[str | None, "torch's number for it"]
    resumes_at: Annotated[int | None, "The line of the break after which it begins"]
    compilations: Annotated[int, "How often it was compiled"]
    outcome: Annotated[Outcome, "`limit` or `eager` if torch gave it up, and `failed` if it raised"]
    calls: Annotated[float | None, "How often a step enters it"]
    guards_ns: Annotated[int | None, "The time of its guards in a step"]


class CudaGraphCause(TypedDict):
    """A reason for which CUDA graphs were left out, or were recorded again."""

    event: Annotated[Literal["skipped", "recorded"], "Which of the two"]
    count: Annotated[int, "How often"]
    function: Annotated[str | None, "The compiled function"]
    file: SourceFile
    line: SourceLine
    reason: Annotated[str, "Why, in plain words"]
    torch_reason: Annotated[str, "torch's own words"]
    fix: Annotated[str, "What to change"]


class AgainstEager(TypedDict):
    """What `stepscope tune` measured."""

    verdict: Annotated[Literal["faster", "slower", "no_difference"], "Compiled steps against eager ones, once compiled"]
    speedup: Annotated[float, "The eager step's time over the compiled one's"]
    one_off_ns: Annotated[int, "The time that compiling took"]
    payback_step: Annotated[int | None, "The step by which faster steps have paid for that"]


class CompileResult(TableResult[CompiledFunction], Compiling):
    """What torch.compile did in one process. The rows are its functions."""

    rank: Annotated[int | None, "The process, which is the one that compiled for longest"]
    compilations: Annotated[int, "How many there were"]
    steps: Annotated[int, "The steps of the main kind"]
    step_ns: Annotated[int | None, "Their median, without compiling"]
    break_even_speedup: Annotated[float | None, "How many times faster than eager they must be to pay for compiling"]
    compiled_share: Annotated[float | None, "The share of a step that is spent in compiled graphs, or their kernels"]
    regions: Annotated[float | None, "How often a step enters compiled code"]
    guards_ns: Annotated[int | None, "The time of all guards in a step"]
    wrappers_ns: Annotated[int | None, "Other time that a step takes to enter and leave graphs"]
    breaks: Annotated[list[Break], "The graph breaks, the costliest first"]
    recompiles: Annotated[list[Recompile], "The causes of compiling again, the costliest first"]
    cuda_graphs: Annotated[list[CudaGraphCause], "Why CUDA graphs were left out, or recorded again"]
    fused_kernels: Annotated[list[FusedKernel], "The generated kernels of the recorded steps, the longest first"]
    against_eager: Annotated[AgainstEager | None, "The comparison with eager mode, in a folder of `stepscope tune`"]


def compile_overview(database: Database, tuning: Tuning) -> CompileResult:
    (process,) = database.rows(
        """
        SELECT process, rank, watched FROM processes
        LEFT JOIN (SELECT process, sum(duration_ns) AS ns FROM compilations GROUP BY 1) USING (process)
        ORDER BY ns DESC NULLS LAST, process IN (SELECT process FROM compiled_regions) DESC, rank, process LIMIT 1
        """
    )
    number, scope = process["process"], main_scope(database)
    steps, factor = recorded_steps(database, scope, number), host_factor(database, scope, number)
    (totals,) = database.rows(f"SELECT {_SELECT_COMPILING} FROM {COMPILATIONS} WHERE process = ?", [number])
    (entered,) = database.rows(
        "SELECT count(*) AS regions, sum(guards_ns) AS guards_ns, sum(wrappers_ns) AS wrappers_ns "
        f"FROM compiled_regions WHERE process = ? AND {scope.recorded}",
        [number],
    )
    functions, (count, step_ns) = (
        _functions(database, scope, number, factor),
        steps_once_compiled(database, scope, number),
    )
    is_seen = bool(steps and entered["regions"])
    return {
        **table_of(CompiledFunction, functions, _warnings(database, bool(functions), bool(steps))),
        **select_keys(Compiling, totals),
        "rank": process["rank"],
        "compilations": sum(each["compilations"] for each in functions),
        "steps": count,
        "step_ns": step_ns,
        "break_even_speedup": 1 + totals["duration_ns"] / (count * step_ns)
        if totals["duration_ns"] and step_ns
        else None,
        "compiled_share": _compiled_share(database, scope, number, steps) if steps and functions else None,
        "regions": entered["regions"] / steps if steps and functions else None,
        "guards_ns": round(factor * entered["guards_ns"] / steps) if is_seen else None,
        "wrappers_ns": round(factor * entered["wrappers_ns"] / steps) if is_seen else None,
        "breaks": graph_breaks(database, scope, number),
        "recompiles": recompiles(database, number),
        "cuda_graphs": _cuda_graphs(database, number),
        "fused_kernels": fused_kernels(database, number),
        "against_eager": _against_eager(tuning, totals["duration_ns"] or 0, step_ns),
    }


def steps_once_compiled(database: Database, scope: Scope, process: int) -> tuple[int, int | None]:
    """Return the number of steps, and the median of those in which nothing was compiled."""
    (found,) = database.rows(
        f"""
        SELECT count(*) AS steps, coalesce(
            median(duration_ns) FILTER (steady AND NOT compiles), median(duration_ns) FILTER (NOT compiles)
        )::BIGINT AS step_ns FROM {_STEPS}
        """,
        [process, scope.kind],
    )
    return found["steps"], found["step_ns"]


def _functions(database: Database, scope: Scope, process: int, factor: float) -> list[CompiledFunction]:
    """A trace's compilations name no region, so they make one row, and each of its regions another."""
    rows = database.rows(
        f"""
        WITH compiled AS (
            SELECT split_part(region, '/', 1) AS number, {_SELECT_COMPILING},
                   arg_min(file, start_ns) AS file, arg_min(line, start_ns) AS line,
                   arg_min(function, start_ns) AS function, min(resumes_at) AS resumes_at,
                   count(*) FILTER (part = 'forward' AND outcome = 'compiled' AND NOT is_earlier) AS compilations,
                   max(outcome) AS outcome
            FROM {COMPILATIONS} WHERE process = $1 GROUP BY number, if(region IS NULL, (file, line), NULL)
        ), entered AS (
            SELECT split_part(coalesce(region, '?'), '/', 1) AS number, count(*) / nullif($2, 0) AS calls,
                   (sum(guards_ns) * $3 / nullif($2, 0))::BIGINT AS guards_ns
            FROM compiled_regions WHERE process = $1 AND {scope.recorded} GROUP BY 1
        )
        SELECT * REPLACE (coalesce(compilations, 0) AS compilations, coalesce(outcome, 'compiled') AS outcome),
               nullif(number, '?') AS region
        FROM compiled FULL JOIN entered USING (number) ORDER BY duration_ns DESC NULLS LAST, number, file, line
        """,
        [process, recorded_steps(database, scope, process), factor],
    )
    return [select_keys(CompiledFunction, row) for row in rows]


def _compiled_share(database: Database, scope: Scope, process: int, steps: float) -> float | None:
    tables = recorded_tables(database, scope)
    inside = f"SELECT sum(self_ns) FROM {tables.events} WHERE process = $1 AND compiled"
    if provenance.has_device_work(database):
        inside = f"""
            SELECT sum(duration_ns) FROM {tables.device_events}
            WHERE process = $1 AND coalesce(launch, operator) IN (SELECT id FROM events WHERE process = $1 AND compiled)
        """
    spent_ns = database.value(inside, [process]) or 0
    step_ns = database.value(
        f"SELECT avg(duration_ns) FROM {_STEPS} WHERE steady AND NOT compiles", [process, scope.kind]
    )
    return min(spent_ns / steps / step_ns, 1) if step_ns else None


def _cuda_graphs(database: Database, process: int) -> list[CudaGraphCause]:
    rows = database.rows(
        """
        SELECT event, count(*) AS count, function, note.file, note.line, note.reason AS torch_reason
        FROM (FROM cuda_graph_notes WHERE process = $1 AND reason IS NOT NULL) note
        LEFT JOIN (SELECT region, function FROM compilations WHERE process = $1 AND part = 'forward')
        USING (region) GROUP BY ALL ORDER BY count DESC, event, torch_reason, note.file, note.line, function
        """,
        [process],
    )
    explained = ((row, explain(CUDA_GRAPHS, row["torch_reason"])) for row in rows)
    return [select_keys(CudaGraphCause, {**row, "reason": it.reason, "fix": it.fix}) for row, it in explained]


def _against_eager(tuning: Tuning, compile_ns: int, step_ns: int | None) -> AgainstEager | None:
    """`tune` tries eager mode for a program that compiles, and compiling for one that does not."""
    tried = (row for row in tuning["trials"] if row["label"] in (COMPILE_ON, COMPILE_OFF) and not row["on_top_of"])
    if not ((row := next(tried, None)) and (measured := row.get("steady_speedup") or row["speedup"])):
        return None
    # Steps in which the baseline compiled make the whole trial's interval wide, and are no part of this comparison.
    is_clear = (
        abs(math.log(measured)) > _CLEAR_DIFFERENCE
        if row.get("steady_speedup")
        else row["status"] in ("faster", "slower")
    )
    speedup = measured if row["label"] == COMPILE_ON else 1 / measured
    verdict: Literal["faster", "slower", "no_difference"]
    verdict = "no_difference" if not is_clear else "faster" if speedup > 1 else "slower"
    if row["label"] == COMPILE_ON:
        return AgainstEager(
            verdict=verdict, speedup=speedup, one_off_ns=row["one_off_ns"], payback_step=row["payback_step"]
        )
    step_ns = step_ns if row.get("steady_speedup") or not tuning["tuning"] else tuning["tuning"]["step_ns"]
    payback = math.ceil(compile_ns / (step_ns * (speedup - 1))) if verdict == "faster" and step_ns else None
    return AgainstEager(verdict=verdict, speedup=speedup, one_off_ns=compile_ns, payback_step=payback)


def _warnings(database: Database, has_functions: bool, has_window: bool) -> Iterator[WarningRow]:
    if has_functions and not provenance.is_watched(database):
        yield warning(COMPILER_NOT_RECORDED, "A trace names no functions, graph breaks or guards.")
    elif has_functions and not has_window:
        yield warning(COMPILER_NOT_RECORDED, "No step was profiled, so the costs in a step are unknown.")
