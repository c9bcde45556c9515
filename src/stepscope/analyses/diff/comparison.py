"""The command `diff`."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from stepscope.analyses.common.scope import Scope, main_scope
from stepscope.analyses.contention import kept_from_running, share_taken_by_others
from stepscope.analyses.diff.comparability import differences, read_setup
from stepscope.analyses.diff.parts import memory_change, part_tables
from stepscope.analyses.diff.runs import SIDES, RunFigures, align_names, has_timed_steps, read_run
from stepscope.analyses.diff.step_change import RunTiming, StepChange, step_change
from stepscope.analyses.table import Data
from stepscope.analyses.timings import CONFIDENCE
from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import (
    BUSY_MACHINE,
    BUSY_RUN_LEFT_OUT,
    FEW_STEPS_CHANGED,
    GATE_INCONCLUSIVE,
    NO_STEPS,
    NOTHING_TO_COMPARE,
    RUN_LEFT_OUT,
    TOO_FEW_STEPS,
    WarningRow,
    code_for,
    warning,
)
from stepscope.store.database import Database, Row

_NO_STEPS = Scope(None, 0, 0)
_SHARE_OF_A_CAUSE = 0.25


class NamedRun(NamedTuple):
    name: str
    database: Database


def diff(before: Sequence[NamedRun], after: Sequence[NamedRun], threshold: float | None) -> Data:
    sides = [[(source, _scope(source.database)) for source in side] for side in (before, after)]
    stepless = [source.name for side in sides for source, scope in side if not scope.kind]
    per_step = all(any(scope.kind for _, scope in side) for side in sides)
    busy: dict[str, float] = {}
    if per_step:
        sides = [[(source, scope) for source, scope in side if scope.kind] for side in sides]
        busy = {each.name: share for side in sides for each, scope in side if (share := _taken(each.database, scope))}
    undisturbed = [[(source, scope) for source, scope in side if source.name not in busy] for side in sides]
    is_judged = all(undisturbed)
    sides = undisturbed if is_judged else sides
    settings = [[read_setup(source.database, scope) for source, scope in side] for side in sides]
    old, new = ([read_run(each.database, scope if per_step else _NO_STEPS) for each, scope in side] for side in sides)
    old = align_names(old, new)
    timings = [[run.timing for run in side if run.timing] for side in (old, new)]
    measured = step_change(*timings)
    change = measured if is_judged else None
    described = [_side([source for source, _ in side], timed) for side, timed in zip(sides, timings, strict=True)]
    tables, memory = part_tables(old, new), memory_change(old, new)
    verdict, unlike = _verdict(change, described[0]["step_mean_ns"]), differences(*settings)
    return {
        **verdict,
        "gate": None if threshold is None else gate(change, threshold),
        "comparable": not unlike,
        "per_step": per_step,
        **dict(zip(SIDES, described, strict=True)),
        "causes": _causes(verdict, tables),
        **tables,
        "memory": memory,
        "total_rows": {name: len(rows) for name, rows in tables.items()},
        "warnings": busy_runs(busy, is_judged)
        + unlike
        + missing_steps(measured, stepless, per_step)
        + uneven_steps(change, *described)
        + one_sided(old, new)
        + ([] if threshold is None else gate_warnings(change, threshold))
        + of_the_runs(old, new),
    }


def limit_rows(result: Data, limit: int | None) -> Data:
    memory = result["memory"] | {name: result["memory"][name][:limit] for name in ("categories", "modules")}
    return result | {name: result[name][:limit] for name in result["total_rows"]} | {"memory": memory}


def _scope(database: Database) -> Scope:
    scope = main_scope(database)
    return scope if has_timed_steps(database, scope) else _NO_STEPS


def _taken(database: Database, scope: Scope) -> float:
    """The most that a busy machine took from any of a run's processes, or 0."""
    return max(share_taken_by_others(database, scope, each) or 0 for each in database.rows("FROM processes"))


def _side(sources: list[NamedRun], timings: list[RunTiming]) -> Row:
    means = [float(run.steps.mean()) for run in timings]
    return {
        "sources": [source.name for source in sources],
        "runs": len(sources),
        "steps": sum(len(run.steps) for run in timings) if timings else None,
        "step_ns": round(fmean(float(np.median(run.steps)) for run in timings)) if timings else None,
        "step_mean_ns": round(fmean(means)) if timings else None,
        "run_means_ns": [round(mean) for mean in means],
    }


def _verdict(change: StepChange | None, step_ns: int) -> Row:
    shares = {"change": "estimate", "change_low": "low", "change_high": "high"}
    return {
        "verdict": change.verdict if change else "unknown",
        **{key: change and getattr(change, field) for key, field in shares.items()},
        **{f"{key}_ns": change and round(step_ns * getattr(change, field)) for key, field in shares.items()},
        "confidence": CONFIDENCE,
        "measured_change": change and change.measured,
        "rest_change": change and change.rest,
        "alternated": change and change.alternated,
    }


def _causes(verdict: Row, tables: dict[str, list[Row]]) -> Row:
    """Of each table, the row that stands out most in the verdict's direction, if it is large enough to matter."""
    if verdict["verdict"] not in ("slower", "faster"):
        return dict.fromkeys(tables)

    def explains(row: Row) -> bool:
        return bool(row["stands_out"] and row["change_ns"] / (verdict["change_ns"] or 1) >= _SHARE_OF_A_CAUSE)

    return {name: next(filter(explains, rows), None) for name, rows in tables.items()}


# MERGED The rule of `--fail-above`.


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


def gate(change: StepChange | None, threshold: float) -> Row:
    """It fails only if the whole interval lies above the threshold."""
    status = "not_judged" if change is None else "failed" if change.low > threshold else "passed"
    return {"threshold": threshold, "status": status}


def gate_warnings(change: StepChange | None, threshold: float) -> list[Row]:
    if change is None or not change.low <= threshold < change.high:
        return []
    message = (
        f"The gate passed, but a slowdown of up to {change.high:.1%} cannot be ruled out. "
        "More runs, with the sides taking turns, narrow the interval."
    )
    return [warning(GATE_INCONCLUSIVE, message)]


# MERGED What limits a comparison of runs that are otherwise alike.

_NOUNS = {"modules": "modules", "ops": "operators", "lines": "lines"}


def missing_steps(change: StepChange | None, stepless: list[str], per_step: bool) -> list[Row]:
    names = ", ".join(dict.fromkeys(stepless))
    if not per_step:
        message = (
            f"No steps were found in {names}. Figures are totals over each whole capture, and nothing tells a change "
            "from noise or from a longer capture. Mark steps with stepscope.step(), or the profiler's step()."
        )
        return [warning(NO_STEPS, message)]
    found = [warning(RUN_LEFT_OUT, f"Left out, for having no steps: {names}.", len(stepless))] if stepless else []
    if change is None:
        message = "A side has one step, which does not show how much steps vary. Record more steps, or more runs."
        found.append(warning(TOO_FEW_STEPS, message))
    return found


def busy_runs(shares: dict[str, float], is_judged: bool) -> list[Row]:
    """`shares` has, by the name of each run on a busy machine, how much of its computing time was taken."""
    if not shares:
        return []
    names, reason = ", ".join(shares), kept_from_running(max(shares.values()))
    if is_judged:
        return [warning(BUSY_RUN_LEFT_OUT, f"Left out, for a busy machine: {names}. {reason}", len(shares))]
    message = f"The machine was busy during {names}. {reason} Record again when it is quiet."
    return [warning(BUSY_MACHINE, message, len(shares))]


def uneven_steps(change: StepChange | None, before: Row, after: Row) -> list[Row]:
    if change is None or change.verdict == "no_change":
        return []
    if (after["step_ns"] / before["step_ns"] - 1) / change.measured > 0.5:
        return []
    message = (
        "The mean moved much more than the median, so the change is in a few steps, as with a cost that comes every "
        "Nth. A window may have missed those."
    )
    return [warning(FEW_STEPS_CHANGED, message)]


def one_sided(before: list[RunFigures], after: list[RunFigures]) -> list[Row]:
    found = []
    for table, noun in _NOUNS.items():
        had, has = (any(getattr(run, table) for run in side) for side in (before, after))
        if had != has:
            message = f"Only the runs {SIDES[has]} recorded {noun}, so those are not compared."
            found.append(warning(code_for(NOTHING_TO_COMPARE, table), message))
    return found


def of_the_runs(before: list[RunFigures], after: list[RunFigures]) -> list[Row]:
    counts: Counter[tuple[str, str]] = Counter()
    for name, side in zip(SIDES, (before, after), strict=True):
        for row in (row for run in side for row in run.warnings):
            counts[row["code"], f"{name.title()}: {row['message']}"] += row["count"]
    return [WarningRow(code=code, count=count, message=message) for (code, message), count in counts.items()]
