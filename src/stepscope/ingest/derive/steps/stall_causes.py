"""Where in the program a stall spent its extra time, by stack samples."""

from typing import NamedTuple

import numpy as np

from stepscope.ingest.derive.attribution.stacks import user_stacks
from stepscope.ingest.derive.device.collectives import RUNS_ON_THE_HOST
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.derive.timeline import StepTimeline
from stepscope.ingest.recording import EVALUATES_A_NODE, EventKind, Recording, Samples, WatchRecording, joined
from stepscope.store.arrays import Array, pick, sum_by, where_value
from stepscope.store.intervals import Intervals, containing

_LEAST_SHARE = 0.25  # of the extra time; a line with less may be a chance sample of ordinary work


class StallLocation(NamedTuple):
    stack: int | None = None
    callee: str | None = None
    sampled_ns: int | None = None
    unsampled_ns: int | None = None


class Places:
    def __init__(self, recording: Recording, samples: Samples, timeline: StepTimeline, ordinary: Intervals) -> None:
        """`samples` are all of the stepping thread, or all of workers."""
        self._names, self._samples = list(recording.names), samples.take(np.argsort(samples.end, kind="stable"))
        site_of_stack = np.array([site for _, site in recording.stacks], np.int64)
        self._line = pick(site_of_stack, pick(user_stacks(recording), self._samples.stack)) + 1
        self._phase = timeline.at(self._samples.end)[1]
        self._lines = len(recording.sites) + 1
        rows = containing(ordinary, self._samples.end) >= 0
        weights = (self._samples.end - self._samples.start)[rows]
        self._usual = sum_by(self._line[rows], weights, self._lines) / (len(ordinary) or 1)

    def of(
        self, start_ns: int, end_ns: int, phase: int | None, extra_ns: int, only_users: bool = False
    ) -> StallLocation:
        rows = np.arange(*np.searchsorted(self._samples.end, [start_ns, end_ns + 1]))
        if phase is not None:
            rows = rows[self._phase[rows] == phase]
        if only_users:
            rows = rows[self._line[rows] > 0]
        if not len(rows):
            return StallLocation()
        weights = self._samples.end[rows] - self._samples.start[rows].clip(min=start_ns)
        lines, line = np.unique(self._line[rows], return_inverse=True)
        beyond_usual = sum_by(line, weights, len(lines)) - self._usual[lines]
        if beyond_usual.max() < _LEAST_SHARE * extra_ns:
            return StallLocation()
        on_it = line == beyond_usual.argmax()
        row = _heaviest(rows[on_it], self._samples.stack[rows[on_it]], weights[on_it])
        callee = self._samples.callee[row]
        named = self._names[callee] if callee >= 0 else None
        return StallLocation(
            int(self._samples.stack[row]), named, min(round(beyond_usual.max()), extra_ns), int(weights[on_it].max())
        )


def _heaviest(rows: Array, stacks: Array, weights: Array) -> int:
    distinct, first, group = np.unique(stacks, return_index=True, return_inverse=True)
    return int(rows[first[sum_by(group, weights, len(distinct)).argmax()]])


def with_late_samples(watch: WatchRecording) -> Samples:
    """The stepping thread's samples of both kinds, each standing for the time since the one before."""
    samples = joined(watch.samples.take(watch.samples.worker < 0), watch.late_samples)
    samples = samples.take(np.argsort(samples.end, kind="stable"))
    samples.start = np.append(samples.start[:1], samples.end[:-1])
    return samples


# MERGED Which operators took the extra time of a stall.


class Excess(NamedTuple):
    operator: str | None = None
    operator_ns: int | None = None
    operator_usual_ns: int | None = None
    operator_calls: int | None = None
    operator_usual_calls: int | None = None
    in_operators_ns: int | None = None
    in_collectives_ns: int | None = None


class OperatorTimes:
    """Of the threads that do the step's work: the one that steps, and autograd's."""

    def __init__(self, recording: Recording, tree: Tree, thread: int) -> None:
        self._events, self._names = recording.events, list(recording.names)
        events = self._events
        is_node = where_value(self._names, events.code, lambda name: name.startswith(EVALUATES_A_NODE))
        works = np.isin(events.thread, np.append(np.unique(events.thread[is_node]), thread))
        communicates = where_value(self._names, events.code, RUNS_ON_THE_HOST.match)
        self._working = np.flatnonzero(works & (events.kind != EventKind.ANNOTATION))
        self._waiting = np.flatnonzero(communicates)
        self._self_time = tree.self_time()

    def excess(self, stall: Intervals, usual: Intervals) -> Excess:
        (time, calls, collectives), (usual_time, usual_calls, usual_collectives) = map(self._per_step, (stall, usual))
        in_collectives = max(round(collectives - usual_collectives), 0)
        if not calls.any():
            return Excess(in_operators_ns=0, in_collectives_ns=in_collectives)
        code = int(np.where(calls > 0, time - usual_time, -np.inf).argmax())
        return Excess(
            self._names[code],
            round(time[code]),
            round(usual_time[code]) if usual else None,
            round(calls[code]),
            round(usual_calls[code]) if usual else None,
            max(round(time.sum() - usual_time.sum()), 0),
            in_collectives,
        )

    def _per_step(self, steps: Intervals) -> tuple[Array, Array, float]:
        events, count, size = self._events, len(steps) or 1, len(self._names)
        rows, waits = (each[containing(steps, events.start[each]) >= 0] for each in (self._working, self._waiting))
        time, calls = sum_by(events.code[rows], self._self_time[rows], size), np.bincount(events.code[rows], None, size)
        return time / count, calls / count, float((events.end - events.start)[waits].sum()) / count
