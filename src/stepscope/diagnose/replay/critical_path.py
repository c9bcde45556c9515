"""The chain of work that decides how long the steps take."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from stepscope.costs.kernel_names import short_name
from stepscope.diagnose.replay.graph import StepGraph
from stepscope.diagnose.replay.recorded_steps import RecordedSteps
from stepscope.diagnose.replay.simulation import HOST, Replay, replay
from stepscope.store.arrays import Array, pick
from stepscope.store.intervals import Intervals
from stepscope.store.schema import PHASES

_PHASE_CODES = len(PHASES) + 1
_BETWEEN_OPERATORS = "(between operators)"
_UNEXPLAINED = "(idle, for no recorded reason)"


class PathPart(NamedTuple):
    on: Literal["host", "device"]
    phase: str | None
    name: str


def path_as_recorded(graph: StepGraph) -> tuple[Intervals, Array]:
    """Return the host's intervals on the path, since the epoch, and the ids of the device work on it."""
    (run,) = replay([graph], [graph.unchanged()], as_recorded=True)
    on_host, on_device = _critical_path(run)
    segments, origin = graph.segments, graph.recorded.origin_ns
    working = segments.take(on_host & ~graph.is_blocked & (segments.phase >= 0) & ~segments.is_spare)
    is_first = working.start != np.append(-1, working.end)[:-1]
    intervals = Intervals(origin + working.start[is_first], origin + working.end[np.roll(is_first, -1)])
    return intervals, graph.recorded.work["id"][on_device > 0]


def parts_of_path(run: Replay) -> Counter[PathPart]:
    """Add up the path's time in a mean step. The host's goes to the outermost operator, as the program called it."""
    recorded, segments = run.graph.recorded, run.graph.segments
    on_host, on_device = _critical_path(run)
    events = recorded.events
    is_called = events["is_operator"] & ~recorded.named(events, lambda name: name.startswith("autograd::engine"))
    is_called |= events["is_runtime"]
    outermost = recorded.tree.outermost(is_called)
    name = pick(events["name"], pick(recorded.tree.nearest(outermost), segments.owner))
    parts: Counter[PathPart] = Counter()
    # What the host did while the device finished earlier work is in no step.
    before_first_step = run.first_moment if on_host[:1].any() else 0
    weights = np.minimum(run.weights, (np.cumsum(run.weights) - before_first_step).clip(min=0))
    for row, length in run.graph.unexplained.items():
        on_device[row] -= (waited := min(length, on_device[row]))
        parts[PathPart("device", None, _UNEXPLAINED)] += round(waited / len(recorded.steps))
    in_steps = np.where(on_host & (segments.step >= 0), weights, 0)
    for phase, text, ns in _totals(recorded, segments.phase, name, in_steps):
        parts[PathPart("host", phase, text)] += ns
    for phase, text, ns in _totals(recorded, recorded.work["phase"], recorded.work["name"], on_device):
        parts[PathPart("device", phase, short_name(text))] += ns
    return +parts


def _totals(
    recorded: RecordedSteps, phases: Array, names: Array, times: Array
) -> Iterator[tuple[str | None, str, int]]:
    """Yield each pair of phase and name with its time in a mean step. Either code may be -1."""
    keys, group = np.unique((names.astype(np.int64) + 1) * _PHASE_CODES + phases + 1, return_inverse=True)
    for key, ns in zip(keys.tolist(), np.bincount(group, times).tolist(), strict=True):
        name, phase = divmod(key, _PHASE_CODES)
        text = recorded.names[name - 1] if name else _BETWEEN_OPERATORS
        yield PHASES[phase - 1] if phase else None, text, round(ns / len(recorded.steps))


def _critical_path(run: Replay) -> tuple[Array, Array]:
    """Walk back from the last work. Mark the segments on the path, and give the time that each device row adds."""
    graph = run.graph
    issued_at = graph.segments.before(graph.dependencies.issued)
    on_host, on_device = np.zeros(len(graph.segments), bool), np.zeros(len(run.end))
    blocking = np.flatnonzero(run.released_by != HOST)
    row, position, waits_left = run.last_work, len(on_host), len(blocking)
    until_start = False
    while True:
        while row != HOST:
            cause = int(run.held_by[row])
            delay = graph.dependencies.latency_ns + graph.dependencies.unexplained.get(row, 0)
            since = run.start[row] - delay if cause == HOST else run.end[cause]
            on_device[row] = max((run.start if until_start else run.end)[row] - max(since, run.first_moment), 0)
            row, position, until_start = cause, int(issued_at[row]), False
        waits_left = min(waits_left, int(np.searchsorted(run.wait_positions[blocking], position, side="right")))
        if not waits_left:
            on_host[:position] = True
            return on_host, on_device
        waits_left -= 1
        wait = blocking[waits_left]
        on_host[run.wait_positions[wait] : position] = True
        row, until_start = int(run.released_by[wait]), graph.dependencies.waits[run.wait_order[wait]].for_start
