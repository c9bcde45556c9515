"""The chain of work that decides how long the steps take."""

from collections import Counter

import numpy as np

from stepscope.costs.kernel_names import short_name
from stepscope.diagnose.replay.graph import StepGraph
from stepscope.diagnose.replay.simulation import HOST, Replay, replay
from stepscope.store.arrays import Array, pick
from stepscope.store.intervals import Intervals
from stepscope.store.schema import PHASES

Part = tuple[str, str | None, str]  # host or device, phase, name
_PHASE_CODES = len(PHASES) + 1
_BETWEEN_OPERATORS = "(between operators)"
_UNEXPLAINED = "(idle, for no recorded reason)"


def critical_path(run: Replay) -> tuple[Array, Array]:
    """Which segments are on it, and the time that each piece of device work adds to it."""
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


def path_as_recorded(graph: StepGraph) -> tuple[Intervals, Array]:
    """The host's stretches on the path, since the epoch, and the ids of the device work on it."""
    (run,) = replay([graph], [graph.unchanged()], as_recorded=True)
    on_host, on_device = critical_path(run)
    segments, origin = graph.segments, graph.stretch.origin_ns
    working = segments.take(on_host & ~graph.is_blocked & (segments.phase >= 0) & ~segments.is_spare)
    is_first = working.start != np.append(-1, working.end)[:-1]
    stretches = Intervals(origin + working.start[is_first], origin + working.end[np.roll(is_first, -1)])
    return stretches, graph.stretch.work["id"][on_device > 0]


def parts_of_path(run: Replay) -> Counter[Part]:
    """Per step. Host time goes to the outermost operator, as the program called it."""
    stretch, segments = run.graph.stretch, run.graph.segments
    on_host, on_device = critical_path(run)
    events = stretch.events
    is_called = events["is_operator"] & ~stretch.named(events, lambda name: name.startswith("autograd::engine"))
    is_called |= events["is_runtime"]
    outermost = stretch.tree.outermost(is_called)
    name = pick(events["name"], pick(stretch.tree.nearest(outermost), segments.owner))
    parts: Counter[Part] = Counter()
    # What the host did while the device finished earlier work is in no step.
    weights = np.minimum(run.weights, (np.cumsum(run.weights) - run.first_moment * on_host[:1].sum()).clip(min=0))
    for row, length in run.graph.unexplained.items():
        on_device[row] -= (waited := min(length, on_device[row]))
        parts["device", None, _UNEXPLAINED] += round(waited / len(stretch.steps))
    for place, phase, code, time in (
        ("host", segments.phase, name, weights * on_host * (segments.step >= 0)),
        ("device", stretch.work["phase"], stretch.work["name"], on_device),
    ):
        # One number for each pair of name and phase, either of which may be -1.
        keys, group = np.unique((code.astype(np.int64) + 1) * _PHASE_CODES + phase + 1, return_inverse=True)
        for key, total in zip(keys.tolist(), np.bincount(group, time).tolist(), strict=True):
            of_name, of_phase = divmod(key, _PHASE_CODES)
            text = stretch.names[of_name - 1] if of_name else _BETWEEN_OPERATORS
            part = (place, PHASES[of_phase - 1] if of_phase else None, short_name(text) if place == "device" else text)
            parts[part] += round(total / len(stretch.steps))
    return +parts
