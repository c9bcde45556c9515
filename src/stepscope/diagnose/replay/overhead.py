"""Takes the profiler's own cost out of recorded steps, by comparing them with steps that were only watched."""

from itertools import product

import numpy as np

from stepscope.analyses.scope import Scope
from stepscope.diagnose.replay.host import Segments
from stepscope.diagnose.replay.stretch import Stretch
from stepscope.store.arrays import Array, pick
from stepscope.store.database import Database
from stepscope.store.schema import PHASES

# Every event begins two segments. Recording one, with its shapes, takes from one to a few microseconds.
USUAL_NS_PER_SEGMENT = 700
_MOST_NS_PER_SEGMENT = 2_000
_LEAST_LEFT = 0.25
_LEAST_LEFT_OF_PYTHON = 0.05  # tracing can slow a tight loop twentyfold
_NOISE = 1.1


def watched_phases(database: Database, scope: Scope, process: int) -> Array | None:
    """The host's time by phase in a typical step that no window touched."""
    rows = database.rows(
        f"""
        SELECT {", ".join(f"coalesce(sum(duration_ns) FILTER (phase = '{phase}'), 0)" for phase in PHASES)}
        FROM phases WHERE process = $1 AND step IN (
            SELECT step FROM steps WHERE process = $1 AND kind = $2 AND steady AND recorded = 0
        ) GROUP BY step
        """,
        [process, scope.kind],
    )
    if not rows:
        return None
    steps = np.array([list(row.values()) for row in rows], float)
    medians = np.median(steps, axis=0)
    typical: Array = medians * np.median(steps.sum(axis=1)) / max(medians.sum(), 1)
    return typical


def less_per_event(weights: Array, nanoseconds: float | Array) -> Array:
    lighter: Array = np.maximum(weights - nanoseconds, _LEAST_LEFT * weights)
    return lighter


def corrected(stretch: Stretch, segments: Segments, weights: Array, is_blocked: Array, watched: Array) -> Array:
    """Each phase is brought to its watched length, unless that includes waiting for a device."""
    weights = weights.copy()
    is_python = ~pick(stretch.in_work, segments.owner, False)
    for step, (phase, length) in product(range(len(stretch.steps)), enumerate(watched)):
        rows = np.flatnonzero((segments.phase == phase) & (segments.step == step))
        own = weights[rows]
        blocked = float((segments.end - segments.start)[rows][is_blocked[rows]].sum())
        if not own.any():
            weights[rows] = length * segments.is_spare[rows]
        elif stretch.has_device and (blocked > 0.1 * own.sum() or own.sum() < length):
            lighter = less_per_event(own, USUAL_NS_PER_SEGMENT)
            weights[rows] = _fitted(lighter, is_python[rows], length) if lighter.sum() > length else lighter
        else:
            weights[rows] = _fitted(own, is_python[rows], length)
    return weights


def _fitted(weights: Array, is_python: Array, length: float) -> Array:
    """First goes the cost of recording events, then that of tracing Python. What is left is the machine's noise."""
    costs = np.linspace(0, _MOST_NS_PER_SEGMENT, 9)
    totals = [less_per_event(weights, cost).sum() for cost in costs]
    weights = less_per_event(weights, float(np.interp(-length, np.negative(totals), costs)))
    if (excess := weights.sum() - _NOISE * length) > 0 and (python := weights[is_python].sum()):
        weights[is_python] *= max(1 - excess / python, _LEAST_LEFT_OF_PYTHON)
    fitted: Array = weights * length / weights.sum()
    return fitted
