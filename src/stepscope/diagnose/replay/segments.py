"""The host's time as one line of segments, each with the innermost event that was running.

The stepping thread hands backward to autograd's threads and waits for them, so they take their turn on the same line.
The profiler's own cost is taken out of the segments by comparing them with steps that were only watched.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from stepscope.analyses.common.scope import Scope
from stepscope.diagnose import assumptions
from stepscope.diagnose.replay.recorded_steps import RecordedSteps
from stepscope.ingest.derive.nesting import Tree
from stepscope.store.arrays import Array, column_of, distinct, pick
from stepscope.store.database import Database
from stepscope.store.intervals import Intervals, containing
from stepscope.store.schema import PHASES

SEGMENTS_PER_EVENT = 2  # Its start begins one, and its end another.

_BACKWARD = PHASES.index("backward")
_MUCH_WAITING = 0.1  # of a phase's own work
_COSTS_TRIED = 9


@dataclass
class Segments(Intervals):
    """`owner` is the innermost event of each, or -1.

    Each step ends with an empty, spare segment for every phase, which stands for whatever was not recorded of it.
    """

    owner: Array = column_of(np.int32)
    phase: Array = column_of(np.int64)
    step: Array = column_of(np.int32)
    module: Array = column_of(np.int64)
    is_spare: Array = field(default_factory=lambda: np.empty(0, bool))

    def before(self, times: Array) -> Array:
        """Count the segments that have ended by each time."""
        return np.searchsorted(self.end, times, side="right")

    def in_phase(self, phase: str) -> Array:
        """Mark the segments that lie in this phase of any step."""
        rows: Array = (self.phase == PHASES.index(phase)) & (self.step >= 0)
        return rows


def host_threads(recorded: RecordedSteps) -> list[int]:
    """List the stepping thread, found by the best sign that the capture has, and then autograd's threads."""
    events = recorded.events
    in_autograd = recorded.named(events, lambda name: name.startswith("autograd::engine") or "Backward" in name)
    in_autograd &= events["is_operator"]
    marks = recorded.named(events, lambda name: name.startswith(("ProfilerStep#", "Optimizer.step#")))
    forward = events["phase"] != _BACKWARD
    for sign in (marks, events["is_operator"] & forward, forward, events["id"] >= 0):
        if sign.any():
            thread, step = events["thread"][sign], containing(recorded.steps, events["start"][sign])
            # Each of a server's calls can have a thread of its own.
            of_steps = (thread[step == each] for each in distinct(step[step >= 0]))
            mains = dict.fromkeys(int(np.bincount(each).argmax()) for each in (thread, *of_steps))
            launches_backward = events["is_runtime"] & ~forward if not events["is_operator"].any() else in_autograd
            return [*mains, *(set(events["thread"][launches_backward].tolist()) - set(mains))]
    return []


def cut_segments(recorded: RecordedSteps, threads: list[int], extra_cuts: Array) -> Segments:
    events, steps, phases, calls = recorded.events, recorded.steps, recorded.phases, recorded.module_calls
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
    running = recorded.tree.innermost()
    for thread in threads:
        its = running.at(np.full(len(start), thread), start)
        owner = np.where((its >= 0) & ~pick(recorded.in_work, owner, False), its, owner)
    called = Tree(calls).innermost()
    for thread in threads if calls else ():
        module = np.where(module < 0, pick(calls.code, called.at(np.full(len(start), thread), start)), module)
    module = np.where(pick(recorded.in_work, owner, False), pick(events["module"], owner), module)
    is_spare = start == end
    owner[is_spare] = module[is_spare] = -1
    return Segments(start, end, owner, phase, step, module, is_spare).take(np.lexsort((is_spare, end)))


def watched_phases(database: Database, scope: Scope, process: Mapping[str, Any]) -> Array | None:
    """Return the host's time by phase in a typical step that no window touched, if there is one."""
    if not process["watched"]:
        return None
    rows = database.rows(
        f"""
        SELECT {", ".join(f"coalesce(sum(duration_ns) FILTER (phase = '{phase}'), 0)" for phase in PHASES)}
        FROM phases WHERE process = $1 AND step IN (
            SELECT step FROM steps WHERE process = $1 AND kind = $2 AND steady AND recorded = 0
        ) GROUP BY step
        """,
        [process["process"], scope.kind],
    )
    if not rows:
        return None
    steps = np.array([list(row.values()) for row in rows], float)
    medians = np.median(steps, axis=0)
    typical: Array = medians * np.median(steps.sum(axis=1)) / max(medians.sum(), 1)
    return typical


def without_profiler_cost(lengths: Array, cost_ns: float | Array) -> Array:
    lighter: Array = np.maximum(lengths - cost_ns, assumptions.LEAST_LEFT_OF_AN_EVENT * lengths)
    return lighter


def corrected_weights(
    recorded: RecordedSteps, segments: Segments, weights: Array, is_blocked: Array, watched: Array
) -> Array:
    """Bring each phase of each step to its watched length, unless that includes waiting for a device."""
    weights = weights.copy()
    is_python = ~pick(recorded.in_work, segments.owner, False)
    for step, (phase, length) in product(range(len(recorded.steps)), enumerate(watched)):
        rows = np.flatnonzero((segments.phase == phase) & (segments.step == step))
        own = weights[rows]
        blocked = float((segments.end - segments.start)[rows][is_blocked[rows]].sum())
        if not own.any():
            weights[rows] = length * segments.is_spare[rows]
        elif recorded.has_device and (blocked > _MUCH_WAITING * own.sum() or own.sum() < length):
            lighter = without_profiler_cost(own, recorded.host_costs.profiler_event_ns / SEGMENTS_PER_EVENT)
            weights[rows] = _fitted(lighter, is_python[rows], length) if lighter.sum() > length else lighter
        else:
            weights[rows] = _fitted(own, is_python[rows], length)
    return weights


def _fitted(weights: Array, is_python: Array, length: float) -> Array:
    """Take out the cost of recording events, then that of tracing Python. What is left over is the machine's noise."""
    costs = np.linspace(0, assumptions.MOST_PROFILER_EVENT_NS / SEGMENTS_PER_EVENT, _COSTS_TRIED)
    totals = [without_profiler_cost(weights, cost).sum() for cost in costs]
    weights = without_profiler_cost(weights, float(np.interp(-length, np.negative(totals), costs)))
    if (excess := weights.sum() - assumptions.PHASE_NOISE * length) > 0 and (python := weights[is_python].sum()):
        weights[is_python] *= max(1 - excess / python, assumptions.LEAST_LEFT_OF_TRACED_PYTHON)
    fitted: Array = weights * length / weights.sum()
    return fitted
