"""The host's time as one line of segments, each with the innermost event that was running.

The stepping thread hands backward to autograd's threads and waits for them, so they take their turn on the same line.
"""

from dataclasses import dataclass, field
from itertools import product

import numpy as np

from stepscope.analyses.common.scope import Scope
from stepscope.diagnose.replay.recorded_steps import RecordedSteps
from stepscope.ingest.derive.nesting import Tree
from stepscope.store.arrays import Array, column_of, distinct, pick
from stepscope.store.database import Database
from stepscope.store.intervals import Intervals, containing
from stepscope.store.schema import PHASES

_BACKWARD = PHASES.index("backward")


@dataclass
class Segments(Intervals):
    """Each step ends with an empty segment for every phase, which stands for whatever was not recorded of it."""

    owner: Array = column_of(np.int32)
    phase: Array = column_of(np.int64)
    step: Array = column_of(np.int32)
    module: Array = column_of(np.int64)
    is_spare: Array = field(default_factory=lambda: np.empty(0, bool))

    def before(self, times: Array) -> Array:
        """How many segments have ended by each time."""
        return np.searchsorted(self.end, times, side="right")


def host_threads(stretch: RecordedSteps) -> list[int]:
    """The stepping thread, then autograd's."""
    events = stretch.events
    in_autograd = stretch.named(events, lambda name: name.startswith("autograd::engine") or "Backward" in name)
    in_autograd &= events["is_operator"]
    marks = stretch.named(events, lambda name: name.startswith(("ProfilerStep#", "Optimizer.step#")))
    forward = events["phase"] != _BACKWARD
    for sign in (marks, events["is_operator"] & forward, forward, events["id"] >= 0):
        if sign.any():
            thread, step = events["thread"][sign], containing(stretch.steps, events["start"][sign])
            # Each of a server's calls can have a thread of its own.
            of_steps = (thread[step == each] for each in distinct(step[step >= 0]))
            mains = dict.fromkeys(int(np.bincount(each).argmax()) for each in (thread, *of_steps))
            launches_backward = events["is_runtime"] & ~forward if not events["is_operator"].any() else in_autograd
            return [*mains, *(set(events["thread"][launches_backward].tolist()) - set(mains))]
    return []


def cut_segments(stretch: RecordedSteps, threads: list[int], extra_cuts: Array) -> Segments:
    events, steps, phases, calls = stretch.events, stretch.steps, stretch.phases, stretch.module_calls
    on_line = np.isin(events["thread"], threads)
    bounds = (events["start"][on_line], events["end"][on_line], phases["start"], calls.start, calls.end)
    cuts = distinct(np.concatenate([*bounds, steps.start, steps.end, extra_cuts]).clip(0, steps.end[-1]))
    spare = np.repeat(steps.end, len(PHASES))
    start, end = np.append(cuts[:-1], spare), np.append(cuts[1:], spare)
    phase = pick(phases["phase"], containing(Intervals(phases["start"], phases["end"]), start))
    phase[len(cuts) - 1 :] = np.tile(np.arange(len(PHASES)), len(steps))
    step = containing(steps, start)
    step[len(cuts) - 1 :] = np.repeat(np.arange(len(steps)), len(PHASES))

    owner, module = np.full(len(start), -1, np.int32), np.full(len(start), -1)
    running = stretch.tree.innermost()
    for thread in threads:
        its = running.at(np.full(len(start), thread), start)
        owner = np.where((its >= 0) & ~pick(stretch.in_work, owner, False), its, owner)
    called = Tree(calls).innermost()
    for thread in threads if calls else ():
        module = np.where(module < 0, pick(calls.code, called.at(np.full(len(start), thread), start)), module)
    module = np.where(pick(stretch.in_work, owner, False), pick(events["module"], owner), module)
    is_spare = start == end
    owner[is_spare] = module[is_spare] = -1
    return Segments(start, end, owner, phase, step, module, is_spare).take(np.lexsort((is_spare, end)))


# MERGED Takes the profiler's own cost out of recorded steps, by comparing them with steps that were only watched.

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


def corrected(stretch: RecordedSteps, segments: Segments, weights: Array, is_blocked: Array, watched: Array) -> Array:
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
