"""The command `diff`."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from stepscope.analyses.diff.comparability import differences, read_setting
from stepscope.analyses.diff.gate import gate, gate_warnings
from stepscope.analyses.diff.matching import renamed
from stepscope.analyses.diff.memory import memory_change
from stepscope.analyses.diff.noise import CONFIDENCE
from stepscope.analyses.diff.parts import part_tables
from stepscope.analyses.diff.runs import Run, has_timed_steps, read_run
from stepscope.analyses.diff.verdict import Change, Timing, step_change
from stepscope.analyses.scope import Scope, main_scope
from stepscope.analyses.table import Data, warning
from stepscope.store.database import Database, Row

SIDES = ("before", "after")
_NO_STEPS = Scope(None, 0, 0)
_SHARE_OF_A_CAUSE = 0.25
_NOUNS = {"modules": "modules", "ops": "operators", "lines": "lines"}


class Source(NamedTuple):
    name: str
    database: Database


def diff(before: Sequence[Source], after: Sequence[Source], threshold: float | None) -> Data:
    sides = [[(source, _scope(source.database)) for source in side] for side in (before, after)]
    stepless = [source.name for side in sides for source, scope in side if not scope.kind]
    per_step = all(any(scope.kind for _, scope in side) for side in sides)
    if per_step:
        sides = [[(source, scope) for source, scope in side if scope.kind] for side in sides]
    settings = [[read_setting(source.database, scope) for source, scope in side] for side in sides]
    old, new = ([read_run(each.database, scope if per_step else _NO_STEPS) for each, scope in side] for side in sides)
    old = renamed(old, new)
    timings = [[run.timing for run in side if run.timing] for side in (old, new)]
    change = step_change(*timings)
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
        "warnings": unlike
        + _step_warnings(change, stepless, per_step)
        + _uneven_steps(change, *described)
        + _one_sided(old, new)
        + ([] if threshold is None else gate_warnings(change, threshold))
        + _of_the_runs(old, new),
    }


def limited(result: Data, limit: int | None) -> Data:
    memory = result["memory"] | {name: result["memory"][name][:limit] for name in ("categories", "modules")}
    return result | {name: result[name][:limit] for name in result["total_rows"]} | {"memory": memory}


def _scope(database: Database) -> Scope:
    scope = main_scope(database)
    return scope if has_timed_steps(database, scope) else _NO_STEPS


def _side(sources: list[Source], timings: list[Timing]) -> Row:
    means = [float(run.steps.mean()) for run in timings]
    return {
        "sources": [source.name for source in sources],
        "runs": len(sources),
        "steps": sum(len(run.steps) for run in timings) if timings else None,
        "step_ns": round(fmean(float(np.median(run.steps)) for run in timings)) if timings else None,
        "step_mean_ns": round(fmean(means)) if timings else None,
        "run_means_ns": [round(mean) for mean in means],
    }


def _verdict(change: Change | None, step_ns: int) -> Row:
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


def _step_warnings(change: Change | None, stepless: list[str], per_step: bool) -> list[Row]:
    names = ", ".join(dict.fromkeys(stepless))
    if not per_step:
        message = (
            f"No steps were found in {names}. Figures are totals over each whole capture, and nothing tells a change "
            "from noise or from a longer capture. Mark steps with stepscope.step(), or the profiler's step()."
        )
        return [warning("no_steps", message)]
    found = [warning("run_left_out", f"Left out, for having no steps: {names}.", len(stepless))] if stepless else []
    if change is None:
        message = "A side has one step, which does not show how much steps vary. Record more steps, or more runs."
        found.append(warning("too_few_steps", message))
    return found


def _uneven_steps(change: Change | None, before: Row, after: Row) -> list[Row]:
    if change is None or change.verdict == "no_change":
        return []
    if (after["step_ns"] / before["step_ns"] - 1) / change.measured > 0.5:
        return []
    message = (
        "The mean moved much more than the median, so the change is in a few steps, as with a cost that comes every "
        "Nth. A window may have missed those."
    )
    return [warning("few_steps_changed", message)]


def _one_sided(before: list[Run], after: list[Run]) -> list[Row]:
    found = []
    for table, noun in _NOUNS.items():
        had, has = (any(getattr(run, table) for run in side) for side in (before, after))
        if had != has:
            message = f"Only the runs {SIDES[has]} recorded {noun}, so those are not compared."
            found.append(warning(f"no_{table}_to_compare", message))
    return found


def _of_the_runs(before: list[Run], after: list[Run]) -> list[Row]:
    counts: Counter[tuple[str, str]] = Counter()
    for name, side in zip(SIDES, (before, after), strict=True):
        for row in (row for run in side for row in run.warnings):
            counts[row["code"], f"{name.title()}: {row['message']}"] += row["count"]
    return [warning(code, message, count) for (code, message), count in counts.items()]
