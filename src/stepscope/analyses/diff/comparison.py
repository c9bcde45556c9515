"""The result of `stepscope diff`: the verdict on the mean step, the gate, what explains the change, and caveats."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Annotated, Literal, NamedTuple, TypedDict, get_args

import numpy as np

from stepscope.analyses.common.scope import Scope, main_scope
from stepscope.analyses.contention import kept_from_running, share_taken_by_others
from stepscope.analyses.diff.comparability import differences, read_setup
from stepscope.analyses.diff.parts import MemoryChange, PartChange, PartTable, PartTables, memory_change, part_tables
from stepscope.analyses.diff.runs import RunFigures, align_names, has_timed_steps, read_run
from stepscope.analyses.diff.step_change import RunTiming, StepChange, step_change
from stepscope.analyses.timings import CONFIDENCE, Verdict
from stepscope.contract import warnings as codes
from stepscope.contract.errors import StepscopeError
from stepscope.contract.results import Warnings
from stepscope.contract.units import duration
from stepscope.contract.warnings import WarningRow, code_for, warning
from stepscope.store.database import Database

SideName = Literal["before", "after"]
SIDES: tuple[SideName, ...] = get_args(SideName)
_TABLES: tuple[PartTable, ...] = get_args(PartTable)
_NO_STEPS = Scope(None, 0, 0)
_NOTABLE_EVALUATION = 0.1  # a change, as a share of the time of training and evaluation
_SHARE_OF_A_CAUSE = 0.25


class DiffSide(TypedDict):
    """The runs of one side. Figures of steps are null if it has none."""

    sources: Annotated[list[str], "The runs that were compared"]
    runs: Annotated[int, "How many they are"]
    steps: Annotated[int | None, "Their steady steps, in all"]
    step_ns: Annotated[int | None, "The runs' median steps, averaged"]
    step_mean_ns: Annotated[int | None, "The runs' mean steps, averaged"]
    run_means_ns: Annotated[list[int], "Each run's mean step"]


class GateOutcome(TypedDict):
    """The outcome of `--fail-above`."""

    threshold: Annotated[float, "The slowdown that is allowed, as a share"]
    status: Annotated[Literal["failed", "passed", "not_judged"], "It fails if the whole interval lies above that"]


class DiffResult(PartTables):
    """The result of `stepscope diff`. Changes are shares of the step before, so that 0.2 is 20% slower."""

    verdict: Annotated[Verdict, "`no_change` if the interval includes zero, and `unknown` without an interval"]
    change: Annotated[float | None, "The estimated change of the mean step"]
    change_low: Annotated[float | None, "The low end of its interval"]
    change_high: Annotated[float | None, "The high end of its interval"]
    change_ns: Annotated[int | None, "`change` as time"]
    change_low_ns: Annotated[int | None, "`change_low` as time"]
    change_high_ns: Annotated[int | None, "`change_high` as time"]
    confidence: Annotated[float, "The interval's confidence"]
    measured_change: Annotated[float | None, "The ratio of the mean steps, less 1, drift included"]
    rest_change: Annotated[float | None, "How the unchanged parts moved, where they narrowed the interval"]
    alternated: Annotated[bool | None, "Whether the sides took turns"]
    gate: Annotated[GateOutcome | None, "[The gate](../recipes/ci-gate.md), if a threshold was given"]
    comparable: Annotated[bool, "Whether nothing but the program is known to differ"]
    per_step: Annotated[bool, "Whether times and calls are per step, and not totals over each capture"]
    before: Annotated[DiffSide, "The runs before"]
    after: Annotated[DiffSide, "The runs after"]
    causes: Annotated[dict[PartTable, PartChange | None], "By table, a row that explains a quarter of the change"]
    memory: Annotated[MemoryChange, "How memory changed"]
    total_rows: Annotated[dict[PartTable, int], "Each table's number of rows before `--limit`"]
    warnings: Warnings


class NamedRun(NamedTuple):
    name: str
    database: Database


_Side = list[tuple[NamedRun, Scope]]


def compare_runs(before: Sequence[NamedRun], after: Sequence[NamedRun], threshold: float | None) -> DiffResult:
    # Runs without steps and runs on a busy machine are left out, unless that would leave a side empty.
    sides: list[_Side] = [[(run, _timed_scope(run.database)) for run in side] for side in (before, after)]
    stepless = [run.name for side in sides for run, scope in side if not scope.kind]
    with_steps = [[(run, scope) for run, scope in side if scope.kind] for side in sides]
    busy: dict[str, float] = {}
    if per_step := all(with_steps):
        sides = with_steps
        busy = {
            run.name: share for side in sides for run, scope in side if (share := _share_taken(run.database, scope))
        }
    undisturbed = [[(run, scope) for run, scope in side if run.name not in busy] for side in sides]
    if is_judged := all(undisturbed):
        sides = undisturbed

    unlike = differences(*([read_setup(run.database, scope) for run, scope in side] for side in sides))
    old, new = ([read_run(run.database, scope if per_step else _NO_STEPS) for run, scope in side] for side in sides)
    old = align_names(old, new)
    timings = [[run.timing for run in side if run.timing] for side in (old, new)]
    old_side, new_side = map(_describe, sides, timings)
    measured = step_change(*timings)
    change = measured if is_judged else None
    step_ns = old_side["step_mean_ns"] or 0
    tables = part_tables(old, new)
    return {
        "verdict": change.verdict if change else "unknown",
        "change": change.estimate if change else None,
        "change_low": change.low if change else None,
        "change_high": change.high if change else None,
        "change_ns": round(step_ns * change.estimate) if change else None,
        "change_low_ns": round(step_ns * change.low) if change else None,
        "change_high_ns": round(step_ns * change.high) if change else None,
        "confidence": CONFIDENCE,
        "measured_change": change.measured if change else None,
        "rest_change": change.rest if change else None,
        "alternated": change.alternated if change else None,
        "gate": None if threshold is None else _gate(change, threshold),
        "comparable": not unlike,
        "per_step": per_step,
        "before": old_side,
        "after": new_side,
        "causes": {name: _cause(tables[name], change, step_ns) for name in _TABLES},
        **tables,
        "memory": memory_change(old, new),
        "total_rows": {name: len(tables[name]) for name in _TABLES},
        "warnings": [
            *_busy_runs(busy, is_judged),
            *unlike,
            *_missing_steps(measured, stepless, per_step),
            *_uneven_steps(change, old_side["step_ns"], new_side["step_ns"]),
            *_other_evaluation(old, new, step_ns),
            *_one_sided_tables(old, new),
            *_inconclusive_gate(change, threshold),
            *_warnings_of_the_runs(old, new),
        ],
    }


def limit_rows(result: DiffResult, limit: int | None) -> DiffResult:
    memory = result["memory"]
    limited: DiffResult = {
        **result,
        "memory": {**memory, "categories": memory["categories"][:limit], "modules": memory["modules"][:limit]},
    }
    for name in _TABLES:
        limited[name] = result[name][:limit]
    return limited


def parse_threshold(given: str | float) -> float:
    """Text is a percentage, with or without its sign. A number is a share, like the changes that are returned."""
    try:
        share = float(given.strip().removesuffix("%")) / 100 if isinstance(given, str) else float(given)
    except (TypeError, ValueError):
        share = math.nan
    if not 0 <= share < math.inf:
        raise StepscopeError(f"the threshold must be a percentage of 0 or more, such as 5%, not {given!r}")
    # A bare 0.05 on a command line or 5 in Python is likelier a slip than a gate at 0.05% or 500%.
    if isinstance(given, str) and "%" not in given and 0 < share < 0.01:
        raise StepscopeError(f"the threshold {given} is ambiguous; write {given}% or {share * 10_000:g}%")
    if not isinstance(given, str) and share >= 1:
        raise StepscopeError(f"the threshold {given} is ambiguous; write '{given}%' or '{share * 100:g}%'")
    return share


def _timed_scope(database: Database) -> Scope:
    scope = main_scope(database)
    return scope if has_timed_steps(database, scope) else _NO_STEPS


def _share_taken(database: Database, scope: Scope) -> float:
    """Return the largest share of its computing time that a busy machine took from any process, or 0."""
    return max(share_taken_by_others(database, scope, each) or 0 for each in database.rows("FROM processes"))


def _describe(side: _Side, timings: list[RunTiming]) -> DiffSide:
    means = [float(run.steps.mean()) for run in timings]
    return {
        "sources": [run.name for run, _ in side],
        "runs": len(side),
        "steps": sum(len(run.steps) for run in timings) if timings else None,
        "step_ns": round(fmean(float(np.median(run.steps)) for run in timings)) if timings else None,
        "step_mean_ns": round(fmean(means)) if timings else None,
        "run_means_ns": [round(mean) for mean in means],
    }


def _gate(change: StepChange | None, threshold: float) -> GateOutcome:
    if change is None:
        return {"threshold": threshold, "status": "not_judged"}
    return {"threshold": threshold, "status": "failed" if change.low > threshold else "passed"}


def _cause(rows: list[PartChange], change: StepChange | None, step_ns: int) -> PartChange | None:
    """Return the first row that stands out in the verdict's direction, and is large enough to matter."""
    if change is None or change.verdict == "no_change":
        return None
    change_ns = round(step_ns * change.estimate) or 1
    return next((row for row in rows if row["stands_out"] and row["change_ns"] / change_ns >= _SHARE_OF_A_CAUSE), None)


def _missing_steps(change: StepChange | None, stepless: list[str], per_step: bool) -> list[WarningRow]:
    names = ", ".join(dict.fromkeys(stepless))
    if not per_step:
        message = (
            f"No steps were found in {names}. Figures are totals over each whole capture, and nothing tells a change "
            "from noise or from a longer capture. Mark steps with stepscope.step(), or the profiler's step()."
        )
        return [warning(codes.NO_STEPS, message)]
    found = [warning(codes.RUN_LEFT_OUT, f"Left out, for having no steps: {names}.", len(stepless))] if stepless else []
    if change is None:
        message = "A side has one step, which does not show how much steps vary. Record more steps, or more runs."
        found.append(warning(codes.TOO_FEW_STEPS, message))
    return found


def _busy_runs(shares: dict[str, float], is_judged: bool) -> list[WarningRow]:
    """`shares` has, by the name of each run on a busy machine, how much of its computing time was taken."""
    if not shares:
        return []
    names, reason = ", ".join(shares), kept_from_running(max(shares.values()))
    if is_judged:
        return [warning(codes.BUSY_RUN_LEFT_OUT, f"Left out, for a busy machine: {names}. {reason}", len(shares))]
    message = f"The machine was busy during {names}. {reason} Record again when it is quiet."
    return [warning(codes.BUSY_MACHINE, message, len(shares))]


def _uneven_steps(change: StepChange | None, old_median: int | None, new_median: int | None) -> list[WarningRow]:
    if not (change and old_median and new_median) or change.verdict == "no_change":
        return []
    if (new_median / old_median - 1) / change.measured > 0.5:
        return []
    message = (
        "The mean moved much more than the median, so the change is in a few steps, as with a cost that comes every "
        "Nth. The profiled steps may not include those."
    )
    return [warning(codes.FEW_STEPS_CHANGED, message)]


def _other_evaluation(before: list[RunFigures], after: list[RunFigures], step_ns: int) -> list[WarningRow]:
    old, new = (fmean(run.evaluation_ns for run in side) for side in (before, after))
    if abs(new - old) <= _NOTABLE_EVALUATION * (step_ns + max(old, new)):
        return []
    message = (
        "Only training steps are compared, but evaluation changed too. For each training step it took "
        f"{duration(old)} before and {duration(new)} after."
    )
    return [warning(codes.EVALUATION_CHANGED, message)]


def _one_sided_tables(before: list[RunFigures], after: list[RunFigures]) -> list[WarningRow]:
    found = []
    for table, noun in (("modules", "modules"), ("ops", "operators"), ("lines", "lines")):
        had, has = (any(getattr(run, table) for run in side) for side in (before, after))
        if had != has:
            message = f"Only the runs {'after' if has else 'before'} recorded {noun}, so those are not compared."
            found.append(warning(code_for(codes.NOTHING_TO_COMPARE, table), message))
    return found


def _inconclusive_gate(change: StepChange | None, threshold: float | None) -> list[WarningRow]:
    if change is None or threshold is None or not change.low <= threshold < change.high:
        return []
    message = (
        f"The gate passed, but a slowdown of up to {change.high:.1%} cannot be ruled out. "
        "More runs, with the sides taking turns, narrow the interval."
    )
    return [warning(codes.GATE_INCONCLUSIVE, message)]


def _warnings_of_the_runs(before: list[RunFigures], after: list[RunFigures]) -> list[WarningRow]:
    counts: Counter[tuple[str, str]] = Counter()
    for name, side in zip(SIDES, (before, after), strict=True):
        for row in (row for run in side for row in run.warnings):
            counts[row["code"], f"{name.title()}: {row['message']}"] += row["count"]
    return [WarningRow(code=code, count=count, message=message) for (code, message), count in counts.items()]
