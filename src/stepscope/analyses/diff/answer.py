"""The command `diff`."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from stepscope.analyses.contention import share_taken_by_others
from stepscope.analyses.diff.comparability import differences, read_setting
from stepscope.analyses.diff.doubts import busy_runs, missing_steps, of_the_runs, one_sided, uneven_steps
from stepscope.analyses.diff.gate import gate, gate_warnings
from stepscope.analyses.diff.matching import renamed
from stepscope.analyses.diff.memory import memory_change
from stepscope.analyses.diff.noise import CONFIDENCE
from stepscope.analyses.diff.parts import part_tables
from stepscope.analyses.diff.runs import SIDES, has_timed_steps, read_run
from stepscope.analyses.diff.verdict import Change, Timing, step_change
from stepscope.analyses.scope import Scope, main_scope
from stepscope.analyses.table import Data
from stepscope.store.database import Database, Row

_NO_STEPS = Scope(None, 0, 0)
_SHARE_OF_A_CAUSE = 0.25


class Source(NamedTuple):
    name: str
    database: Database


def diff(before: Sequence[Source], after: Sequence[Source], threshold: float | None) -> Data:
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
    settings = [[read_setting(source.database, scope) for source, scope in side] for side in sides]
    old, new = ([read_run(each.database, scope if per_step else _NO_STEPS) for each, scope in side] for side in sides)
    old = renamed(old, new)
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


def limited(result: Data, limit: int | None) -> Data:
    memory = result["memory"] | {name: result["memory"][name][:limit] for name in ("categories", "modules")}
    return result | {name: result[name][:limit] for name in result["total_rows"]} | {"memory": memory}


def _scope(database: Database) -> Scope:
    scope = main_scope(database)
    return scope if has_timed_steps(database, scope) else _NO_STEPS


def _taken(database: Database, scope: Scope) -> float:
    """The most that a busy machine took from any of a run's processes, or 0."""
    return max(share_taken_by_others(database, scope, each) or 0 for each in database.rows("FROM processes"))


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
