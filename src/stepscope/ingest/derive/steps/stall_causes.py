"""Works out what a stalled step did in its extra time: in which phase, at which line, and in which operator."""

from functools import cached_property

import numpy as np

from stepscope.ingest.derive.attribution.host_events import AttributedEvents
from stepscope.ingest.derive.attribution.stacks import innermost_sites, user_stacks
from stepscope.ingest.derive.device.collectives import RUNS_ON_THE_HOST
from stepscope.ingest.derive.filters import name_starts_with, named
from stepscope.ingest.derive.nesting import Tree, nest
from stepscope.ingest.derive.steps.table import TimedSteps
from stepscope.ingest.derive.steps.trace_calls import stepping_thread
from stepscope.ingest.derive.timeline import INPUT, StepTimeline
from stepscope.ingest.recording import (
    EVALUATES_A_NODE,
    EventKind,
    Recording,
    Samples,
    SavedRing,
    WatchRecording,
    joined,
)
from stepscope.store.arrays import Array, pick, sum_by
from stepscope.store.intervals import Intervals, containing
from stepscope.store.schema import PHASES

_LEAST_SHARE = 0.25  # A line with less of the extra time than this may be a chance sample of ordinary work.
_STEPS_TO_COMPARE = 4
_WHOLLY_RECORDED = 0.99

_Cells = dict[str, object]  # some columns of one row of `stalls`; those that are left out are null


class StallCauses:
    """Makes the rows of the table `stalls`, by comparing each stall with ordinary steps."""

    def __init__(
        self,
        recording: Recording,
        steps: TimedSteps,
        is_ordinary: Array,
        samples: Samples,
        host: AttributedEvents | None,
    ) -> None:
        self._recording, self._timed, self._steps, self._host = recording, steps, steps.timeline.steps, host
        self._ordinary = self._steps.take(is_ordinary)
        self._rings = recording.watch.rings if recording.watch else []
        own = with_late_samples(recording.watch) if recording.watch else samples
        self._lines = _SampledLines(recording, own.take(own.worker < 0), steps.timeline, self._ordinary)
        self._in_workers = _SampledLines(recording, samples.take(samples.worker >= 0), steps.timeline, self._ordinary)

    def of_step(self, row: int, neighbours: Array) -> _Cells:
        def extra_of(values: Array) -> int | None:
            known = values[neighbours][values[neighbours] >= 0]
            return max(int(values[row] - np.median(known)), 0) if values[row] >= 0 and len(known) else None

        steps, timed = self._steps, self._timed
        start, end, extra = int(steps.start[row]), int(steps.end[row]), extra_of(timed.duration) or 0
        by_phase = [extra_of(in_phase) or 0 for in_phase in timed.parts.T]
        phase = int(np.argmax(by_phase))
        # While the device stalls in one phase, the host may be in any.
        only_phase = None if timed.on_device[row] or by_phase[phase] < extra / 2 else phase
        cells: _Cells = {
            "step": int(steps.number[row]),
            "duration_ns": int(timed.duration[row]),
            "usual_ns": int(timed.duration[row]) - extra,
            "has_ended": True,
            "phase": PHASES[phase],
            "in_phase_ns": by_phase[phase],
            "on_host_ns": extra_of(steps.end - steps.start) if timed.on_device[row] else extra,
            "in_gc_ns": extra_of(timed.in_gc),
            "on_cpu_ns": extra_of(timed.on_cpu),
            **self._in_python(start, end, only_phase, extra, waits_for_input=phase == INPUT),
        }
        if ring := self._ring_of(start, end):
            return cells | self._in_ring(ring, start, end)
        if timed.recorded[row] > _WHOLLY_RECORDED and self._recording.events and self._operators:
            starts = self._recording.events.start
            cells["operators"] = int(np.count_nonzero((starts >= start) & (starts < end)))
            return cells | self._operators.excess(start, end, steps.take(neighbours))
        return cells | {"operators": 0}

    def of_unended_step(self, ring: SavedRing) -> _Cells:
        steps, start, end = self._steps, ring.start_ns, max(self._recording.process.end_ns or 0, ring.end_ns)
        return {
            "step": int(steps.number[~steps.cut_short & (steps.start < start)].max(initial=-1)) + 1,
            "duration_ns": end - start,
            "usual_ns": ring.usual_ns,
            "has_ended": False,
            **self._in_python(start, end, None, end - start - ring.usual_ns, waits_for_input=True),
            **self._in_ring(ring, start, ring.ring.until_ns),
        }

    @cached_property
    def _operators(self) -> "_OperatorTimes | None":
        if not self._host:
            return None
        return _OperatorTimes(self._recording, self._host.tree, stepping_thread(self._recording, self._host.backward))

    def _in_python(self, start: int, end: int, phase: int | None, extra: int, waits_for_input: bool) -> _Cells:
        cells: _Cells = {"start_ns": start, "end_ns": end, **self._lines.excess(start, end, phase, extra)}
        if waits_for_input:
            cells["worker_stack"] = self._in_workers.excess(start, end, None, extra, only_users=True).get("stack")
        return cells

    def _ring_of(self, start: int, end: int) -> SavedRing | None:
        """Return the stall's own ring, or else one that was saved for a later stall and holds this one too."""
        own = [each for each in self._rings if min(each.end_ns, end) - max(each.start_ns, start) > (end - start) / 2]
        later = (each for each in self._rings if each.ring.since_ns <= start and end <= each.ring.until_ns)
        return own[-1] if own else next(later, None)

    def _in_ring(self, saved: SavedRing, start: int, end: int) -> _Cells:
        ring, stop = saved.ring, int(np.searchsorted(self._ordinary.start, start))
        before = self._ordinary.take(slice(max(stop - _STEPS_TO_COMPARE, 0), stop))
        before = before.take(before.start >= ring.since_ns)
        overwritten = saved.overwritten if start < ring.since_ns else 0
        cells: _Cells = {"ring": ring.name, "operators": ring.operators, "overwritten": overwritten}
        if not saved.overwritten or ring.since_ns - start < (end - start) / 2:
            near = ring.recording(int(before.start.min(initial=start)), end)
            times = _OperatorTimes(near, nest(near.events, near.events.external_id), near.threads[ring.thread])
            cells |= times.excess(start, end, before)
        return cells


def with_late_samples(watch: WatchRecording) -> Samples:
    """Merge the stepping thread's regular samples with those that were taken because a step was late."""
    samples = joined(watch.samples.take(watch.samples.worker < 0), watch.late_samples)
    samples = samples.take(np.argsort(samples.end, kind="stable"))
    samples.start = np.append(samples.start[:1], samples.end[:-1])
    return samples


class _SampledLines:
    """The user's lines in stack samples that are all of the stepping thread, or all of workers."""

    def __init__(self, recording: Recording, samples: Samples, timeline: StepTimeline, ordinary: Intervals) -> None:
        samples = samples.take(np.argsort(samples.end, kind="stable"))
        self._names, self._samples, self._phase = list(recording.names), samples, timeline.at(samples.end)[1]
        # Line 0 stands for the samples that have no frame of the user's code.
        self._line = pick(innermost_sites(recording), pick(user_stacks(recording), samples.stack)) + 1
        rows = containing(ordinary, samples.end) >= 0
        in_ordinary_steps = sum_by(self._line[rows], (samples.end - samples.start)[rows], len(recording.sites) + 1)
        self._per_step = in_ordinary_steps / (len(ordinary) or 1)

    def excess(self, start: int, end: int, phase: int | None, extra: int, only_users: bool = False) -> _Cells:
        """Describe the line that took the most time beyond what it takes in an ordinary step, if one stands out."""
        samples = self._samples
        rows = np.arange(*np.searchsorted(samples.end, [start, end + 1]))
        if phase is not None:
            rows = rows[self._phase[rows] == phase]
        if only_users:
            rows = rows[self._line[rows] > 0]
        if not len(rows):
            return {}
        weights = samples.end[rows] - samples.start[rows].clip(min=start)
        lines, line = np.unique(self._line[rows], return_inverse=True)
        excess = sum_by(line, weights, len(lines)) - self._per_step[lines]
        if excess.max() < _LEAST_SHARE * extra:
            return {}
        rows, weights = rows[line == excess.argmax()], weights[line == excess.argmax()]
        _, first, stack = np.unique(samples.stack[rows], return_index=True, return_inverse=True)
        heaviest = rows[first[sum_by(stack, weights, len(first)).argmax()]]
        return {
            "stack": int(samples.stack[heaviest]),
            "callee": self._names[samples.callee[heaviest]] if samples.callee[heaviest] >= 0 else None,
            "sampled_ns": min(round(excess.max()), extra),
            "unsampled_ns": int(weights.max()),
        }


class _OperatorTimes:
    """The operators of the threads that do a step's work, which are the one that steps and autograd's."""

    def __init__(self, recording: Recording, tree: Tree, thread: int) -> None:
        events = recording.events
        self._events, self._names, self._self_time = events, list(recording.names), tree.self_time()
        threads = np.append(np.unique(events.thread[name_starts_with(recording, EVALUATES_A_NODE)]), thread)
        self._working = np.flatnonzero(np.isin(events.thread, threads) & (events.kind != EventKind.ANNOTATION))
        self._waiting = np.flatnonzero(named(recording, RUNS_ON_THE_HOST.match))

    def excess(self, start: int, end: int, ordinary: Intervals) -> _Cells:
        """Describe the operator that took the most time beyond what it takes in the ordinary steps."""
        time, calls, collectives = self._per_step(Intervals(np.array([start]), np.array([end])))
        usual_time, usual_calls, usual_collectives = self._per_step(ordinary)
        cells: _Cells = {"in_operators_ns": 0, "in_collectives_ns": max(round(collectives - usual_collectives), 0)}
        if not calls.any():
            return cells
        code = int(np.where(calls > 0, time - usual_time, -np.inf).argmax())
        return cells | {
            "operator": self._names[code],
            "operator_ns": round(time[code]),
            "operator_usual_ns": round(usual_time[code]) if ordinary else None,
            "operator_calls": round(calls[code]),
            "operator_usual_calls": round(usual_calls[code]) if ordinary else None,
            "in_operators_ns": max(round(time.sum() - usual_time.sum()), 0),
        }

    def _per_step(self, steps: Intervals) -> tuple[Array, Array, float]:
        """Return the mean step's self time and calls for each name, and its time in collectives."""
        events, count, size = self._events, len(steps) or 1, len(self._names)
        rows, waits = (each[containing(steps, events.start[each]) >= 0] for each in (self._working, self._waiting))
        time, calls = sum_by(events.code[rows], self._self_time[rows], size), np.bincount(events.code[rows], None, size)
        return time / count, calls / count, float((events.end - events.start)[waits].sum()) / count
