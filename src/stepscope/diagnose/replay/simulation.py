"""Runs graphs: everything starts as soon as what it depends on is done.

Only lengths come from the recording. The host's work between two launches is a sum over an array, so the loop here is
over device work and waits alone.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np

from stepscope.diagnose.replay.graph import GraphChange, StepGraph
from stepscope.store.arrays import Array

HOST = -1  # It stands in place of a row of device work, where the host was the cause.
_FALLS_BEHIND = 1.03  # times the host's own step


@dataclass
class Replay:
    """One run of a graph. `start`, `end` and `held_by` are by row of device work."""

    graph: StepGraph
    weights: Array  # The host's work in each segment.
    start: Array
    end: Array
    held_by: Array  # The work that it started after, or HOST.
    wait_order: Array  # The numbers of the waits that remain, in order of time. The next two follow this order.
    wait_positions: Array  # The number of segments before each.
    released_by: Array  # The work that ended each, or HOST if it did not block.
    host_steps: Array  # Each step's length on the host.
    steps: Array  # Each step's length, from the end of the last step's device work to the end of its own.
    first_moment: float  # When the first step starts, by the clock of `steps`.
    last_work: int  # The work that ends the last step, or HOST.

    @property
    def is_device_behind(self) -> bool:
        """Whether the host runs further and further ahead, so that its own steps are shorter than the job's."""
        return bool(np.median(self.steps) > _FALLS_BEHIND * np.median(self.host_steps))


def replay(graphs: Sequence[StepGraph], changes: Sequence[GraphChange], as_recorded: bool = False) -> list[Replay]:
    """Run each rank's graph with its change. `as_recorded` leaves the profiler's cost in.

    Ranks meet in their collectives, which end together, a transfer's time after the last rank has arrived.
    """
    runs = [_run(graph, change, as_recorded) for graph, change in zip(graphs, changes, strict=True)]
    together = share_collectives(graphs)
    results: list[Replay] = []
    for group in [range(len(graphs))] if together else [range(at, at + 1) for at in range(len(graphs))]:
        arrivals = [next(runs[at]) for at in group]
        for number in range(len(graphs[group[0]].collectives)):
            rows = [(graphs[at], graphs[at].collectives[number]) for at in group]
            # Their recorded ends are one moment, so the ranks' clocks need not agree.
            ends = [float(graph.recorded.work["end"][row]) for graph, row in rows]
            latest = max(arrival - end for arrival, end in zip(arrivals, ends, strict=True))
            transfer = min(graph.durations[row] for graph, row in rows)
            transfer *= changes[group[0]].device[rows[0][1]]
            arrivals = [runs[at].send(end + latest + transfer) for at, end in zip(group, ends, strict=True)]
        results += [_result(runs[at]) for at in group]
    return results


def share_collectives(graphs: Sequence[StepGraph]) -> bool:
    """Whether these are different ranks with the same steps and as many collectives, so that they can meet."""
    kinds = {(tuple(graph.recorded.steps.number), len(graph.collectives)) for graph in graphs}
    return len(kinds) == 1 and len({graph.recorded.process["rank"] for graph in graphs}) == len(graphs)


def measured_step_times(graph: StepGraph) -> Array:
    """Time the recorded steps by the same clock as replayed ones, without stepscope's own pauses."""
    segments, steps, ends = graph.segments, graph.recorded.steps, graph.recorded.work["end"]
    paused = np.bincount(segments.step + 1, (segments.end - segments.start) * (segments.phase < 0))[1:]
    first, last = (_reached_by_all(graph, moments, moments, ends) for moments in (steps.start, steps.end))
    lengths: Array = last - first - paused
    return lengths


def _result(run: Generator[float, float, Replay]) -> Replay:
    try:
        run.send(0)
    except StopIteration as finished:
        result: Replay = finished.value
    return result


def _run(graph: StepGraph, change: GraphChange, as_recorded: bool) -> Generator[float, float, Replay]:
    """Run one rank. It yields the start of each collective and is sent the end, and yields once more before it returns.

    Its nodes are the rows of device work and then the waits. `delay` is how long waits have blocked the host so far.
    """
    found, segments, work = graph.dependencies, graph.segments, graph.recorded.work
    weights = (graph.as_recorded if as_recorded else graph.weights) * change.host
    worked = np.append(0, np.cumsum(weights))
    count, waits = len(graph.durations), found.waits
    times = np.append(found.issued, [wait.until for wait in waits]).astype(np.int64)
    order = np.lexsort((np.append(work["start"], np.zeros(len(waits))), np.arange(len(times)) >= count, times))
    order = order[np.append(np.ones(count, bool), change.waits)[order]]
    positions = segments.before(times)

    is_launched = work["launch"] >= 0
    host_time = (worked[positions] + times.clip(max=0)).astype(float)
    host_time[:count] += found.latency_ns * is_launched
    reached, previous = host_time.tolist(), found.previous.tolist()
    durations, gaps = (graph.durations * change.device).tolist(), (found.gap_ns * (change.device > 0)).tolist()
    start, end, held_by = [0.0] * count, [0.0] * count, [HOST] * count
    meets, others = set(graph.collectives.tolist()), found.others
    unusual = {*meets, *others, *found.not_before, *found.unexplained}
    delay, delays, released_by = 0.0, [0.0], []
    for node in order.tolist():
        ready, cause = reached[node] + delay, HOST
        if node >= count:
            wait = waits[node - count]
            for row in wait.work:
                if (done := start[row] if wait.for_start else end[row]) > ready:
                    ready, cause = done, row
            delay = ready - reached[node]
            delays.append(delay)
            released_by.append(cause)
            continue
        if node not in unusual:  # Nearly all work waits only for its launch and its stream, and this is far quicker.
            if (row := previous[node]) >= 0 and (free := end[row] + gaps[node]) > ready:
                ready, held_by[node] = free, row
            start[node], end[node] = ready, ready + durations[node]
            continue
        ready = max(ready, found.not_before.get(node, ready))
        for row in (previous[node], *others.get(node, ())):
            if row >= 0 and end[row] + gaps[node] > ready:
                ready, cause = end[row] + gaps[node], row
        ready += found.unexplained.get(node, 0)
        start[node], held_by[node] = ready, cause
        end[node] = (yield ready) if node in meets else ready + durations[node]
    yield 0

    wait_order = order[order >= count]
    steps, ends = graph.recorded.steps, np.array(end)

    def host_at(moments: Array) -> Array:
        waited = np.array(delays)[np.searchsorted(times[wait_order], moments, side="right")]
        clock: Array = worked[segments.before(moments)] + waited
        return clock

    began, ended = host_at(steps.start), host_at(steps.end)
    first, finished = _reached_by_all(graph, steps.start, began, ends), _reached_by_all(graph, steps.end, ended, ends)
    last = np.flatnonzero((graph.step_of_work >= 0) & graph.sets_the_pace & (ends > ended[-1]))
    return Replay(
        graph=graph,
        weights=weights,
        start=np.array(start),
        end=ends,
        held_by=np.array(held_by, np.int64),
        wait_order=wait_order - count,
        wait_positions=positions[wait_order],
        released_by=np.array(released_by, np.int64),
        host_steps=ended - began,
        steps=finished - first,
        first_moment=float(first[0]),
        last_work=int(last[ends[last].argmax()]) if len(last) else HOST,
    )


def _reached_by_all(graph: StepGraph, moments: Array, on_host: Array, work_ends: Array) -> Array:
    """Return when both the host had reached each recorded moment and the device had done what was issued before."""
    issued, work_ends = graph.dependencies.issued[graph.sets_the_pace], work_ends[graph.sets_the_pace]
    order = np.argsort(issued, kind="stable")
    done = np.append(-np.inf, np.maximum.accumulate(work_ends[order]))[np.searchsorted(issued[order], moments)]
    reached: Array = np.maximum(on_host, done).clip(min=graph.unseen_backlog_ns)
    return reached
