"""Which steps stalled, judged by those before and after them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stepscope.contract.criteria import FEWEST_NEIGHBOURS, NEIGHBOURS, StallRule, longest_usual
from stepscope.contract.warnings import STALLS_LEFT_OUT
from stepscope.ingest.derive.nesting import nest
from stepscope.ingest.derive.steps.stall_causes import Excess, OperatorTimes, Places, with_late_samples
from stepscope.ingest.derive.timeline import INPUT, StepTimeline
from stepscope.ingest.recording import Recording, Samples, SavedRing
from stepscope.store.arrays import Array
from stepscope.store.columns import Coded, Columns, Nullable
from stepscope.store.intervals import Intervals
from stepscope.store.schema import OWNER, PHASES, STEP_KINDS, TABLES

_STRIDE = 8  # steps that share their neighbours
_STRETCHES_A_SIDE = 3  # the quickest counts, so that a burst of slow steps is not its own measure


class Stalled(NamedTuple):
    row: int
    usual: Array  # rows of the ordinary steps near it


def stalled(rows: Array, durations: Array, phases: Sequence[Array], rule: StallRule) -> Iterator[Stalled]:
    """Of the steps of one kind. A job that turns slower for good has not stalled, so both sides must be quicker.

    Steps that vary can hide a stall, which then still stands out in its phase if that phase alone has the extra time.
    """
    if len(rows) <= FEWEST_NEIGHBOURS:
        return
    own, size = durations[rows], min(NEIGHBOURS, len(rows))
    blocks = np.arange(0, len(rows), _STRIDE)
    further = np.arange(_STRETCHES_A_SIDE)[:, None] * size
    firsts = np.stack([blocks - size - further, blocks + _STRIDE + further]).clip(0, len(rows) - size)
    starts, which = np.unique(firsts, return_inverse=True)

    def quartiles(lengths: Array) -> Array:
        return np.quantile(sliding_window_view(lengths, size)[starts], (0.25, 0.5, 0.75), axis=-1, method="lower")

    def exceeds(lengths: Array, limits: Array) -> Array:
        longest = limits[which.reshape(firsts.shape)].min(axis=1).max(axis=0)
        is_longer: Array = lengths > longest.repeat(_STRIDE)[: len(rows)]
        return is_longer

    lower, median, upper = quartiles(own)
    extra = np.vectorize(rule.least_extra, otypes=[float])(median)
    is_slow = exceeds(own, median + extra)
    is_stall = exceeds(own, np.maximum(median + extra, longest_usual(lower, upper)))
    for phase in phases if (is_slow & ~is_stall).any() else ():
        lower, median, upper = quartiles(phase[rows])
        is_stall |= is_slow & exceeds(phase[rows], np.maximum(median + extra, longest_usual(lower, upper)))
    ordinary = rows[~is_stall]
    for row in rows[is_stall].tolist():
        at = int(np.searchsorted(ordinary, row))
        yield Stalled(row, ordinary[max(at - NEIGHBOURS // 2, 0) : at + NEIGHBOURS // 2])


# MERGED The table `stalls`.

# Not those with a prompt, which take as long as it is.
_KINDS_THAT_REPEAT = [STEP_KINDS.index(kind) for kind in ("train", "decode", "inference", "eval")]
_OTHER = STEP_KINDS.index("other")  # beside steps that run a model, these are what is left over
_MOST = 1_000
_STEPS_TO_COMPARE = 4

_Row = dict[str, Any]
_Recorded = Callable[[], OperatorTimes] | None


def stall_columns(
    recording: Recording, timeline: StepTimeline, steps: Columns, samples: Samples, recorded: _Recorded
) -> Columns:
    """`steps` is the table of that name, and `recorded` gives the operators of windows or of a trace."""
    watch = recording.watch
    rule, durations = watch.stall_rule if watch else StallRule(), cast(Array, steps["duration_ns"])
    kind = cast(Coded, steps["kind"]).codes
    steady = (cast(Array, steps["steady"]) | cast(Array, steps["after_change"])) & ~timeline.steps.cut_short
    judged = _KINDS_THAT_REPEAT if (kind != _OTHER).any() else [_OTHER]
    alike = (np.flatnonzero(steady & (kind == code)) for code in judged)
    phases = [cast(Array, steps[f"{phase}_ns"]) for phase in PHASES]
    found = [each for rows in alike for each in stalled(rows, durations, phases, rule)]
    steady[[each.row for each in found]] = False
    unended = [each for each in watch.rings if each.is_ongoing] if watch else []
    if watch and (focus := watch.focus):
        found = [each for each in found if focus.start_ns <= timeline.steps.start[each.row] < focus.end_ns]
        unended = [each for each in unended if focus.start_ns <= each.start_ns < focus.end_ns]
    message = f"Only the {_MOST:,} longest stalls are listed."
    recording.warn(STALLS_LEFT_OUT, max(len(found) - _MOST, 0), message)
    found = sorted(sorted(found, key=lambda each: -durations[each.row])[:_MOST], key=lambda each: each.row)
    rows = []
    if found or unended:
        evidence = _Evidence(recording, timeline, steps, samples, recorded, steady)
        rows = [*map(evidence.of_step, found), *map(evidence.of_unended_step, unended[-1:])]
    return {column.name: [row.get(column.name) for row in rows] for column in TABLES["stalls"].columns[len(OWNER) :]}


class _Evidence:
    def __init__(
        self,
        recording: Recording,
        timeline: StepTimeline,
        steps: Columns,
        samples: Samples,
        recorded: _Recorded,
        is_ordinary: Array,
    ) -> None:
        self._recording, self._steps, self._columns = recording, timeline.steps, steps
        self._ordinary = np.flatnonzero(is_ordinary)
        self._rings = recording.watch.rings if recording.watch else []
        self._recorded = cache(recorded) if recorded else None
        own = with_late_samples(recording.watch) if recording.watch else samples
        ordinary = self._steps.take(is_ordinary)
        self._places = Places(recording, own.take(own.worker < 0), timeline, ordinary)
        self._in_workers = Places(recording, samples.take(samples.worker >= 0), timeline, ordinary)

    def of_step(self, stall: Stalled) -> _Row:
        def beyond_usual(values: Array) -> int | None:
            known = values[stall.usual][values[stall.usual] >= 0]
            return max(int(values[stall.row] - np.median(known)), 0) if values[stall.row] >= 0 and len(known) else None

        steps, durations = self._steps, self._numbers("duration_ns")
        start, end, extra = int(steps.start[stall.row]), int(steps.end[stall.row]), beyond_usual(durations) or 0
        by_phase = [beyond_usual(self._numbers(f"{phase}_ns")) or 0 for phase in PHASES]
        phase = int(np.argmax(by_phase))
        is_by_device = cast(Coded, self._columns["clock"]).codes[stall.row] > 0  # the host may then be in any phase
        row = {
            "step": int(steps.number[stall.row]),
            "duration_ns": int(durations[stall.row]),
            "usual_ns": int(durations[stall.row]) - extra,
            "has_ended": True,
            "phase": PHASES[phase],
            "in_phase_ns": by_phase[phase],
            "on_host_ns": beyond_usual(steps.end - steps.start) if is_by_device else extra,
            "in_gc_ns": beyond_usual(self._numbers("gc_ns")),
            "on_cpu_ns": beyond_usual(self._numbers("cpu_ns")),
        }
        only_phase = None if is_by_device or by_phase[phase] < extra / 2 else phase
        row |= self._in_python(start, end, only_phase, extra, waits_for_input=phase == INPUT)
        if ring := self._ring_of(start, end):
            return row | self._in_ring(ring, start, end)
        if cast(Array, self._columns["recorded"])[stall.row] > 0.99 and self._recorded and self._recording.events:
            excess = self._recorded().excess(steps.take(np.array([stall.row])), steps.take(stall.usual))
            starts = self._recording.events.start
            return row | excess._asdict() | {"operators": int(np.count_nonzero((starts >= start) & (starts < end)))}
        return row | {"operators": 0}

    def of_unended_step(self, ring: SavedRing) -> _Row:
        steps, end = self._steps, max(self._recording.process.end_ns or 0, ring.end_ns)
        ended = steps.number[~steps.cut_short & (steps.start < ring.start_ns)]
        row = {"step": int(ended.max(initial=-1)) + 1, "duration_ns": end - ring.start_ns, "usual_ns": ring.usual_ns}
        row |= self._in_python(ring.start_ns, end, None, end - ring.start_ns - ring.usual_ns, waits_for_input=True)
        return row | self._in_ring(ring, ring.start_ns, ring.ring.until_ns) | {"has_ended": False}

    def _numbers(self, name: str) -> Array:
        column = self._columns[name]
        return column.numbers if isinstance(column, Nullable) else cast(Array, column)

    def _in_python(self, start: int, end: int, phase: int | None, extra: int, waits_for_input: bool) -> _Row:
        worker = self._in_workers.of(start, end, None, extra, only_users=True).stack if waits_for_input else None
        place = self._places.of(start, end, phase, extra)
        return {"start_ns": start, "end_ns": end, "worker_stack": worker, **place._asdict()}

    def _ring_of(self, start: int, end: int) -> SavedRing | None:
        """Its own, or else one that was saved for a later stall and holds this one too."""
        own = [each for each in self._rings if min(each.end_ns, end) - max(each.start_ns, start) > (end - start) / 2]
        later = [each for each in self._rings if each.ring.since_ns <= start and end <= each.ring.until_ns]
        return own[-1] if own else next(iter(later), None)

    def _in_ring(self, saved: SavedRing, start: int, end: int) -> _Row:
        ring, steps = saved.ring, self._steps
        before = self._ordinary[: np.searchsorted(steps.start[self._ordinary], start)][-_STEPS_TO_COMPARE:]
        usual = steps.take(before[steps.start[before] >= ring.since_ns])
        excess = Excess()
        if not saved.overwritten or ring.since_ns - start < (end - start) / 2:
            near = ring.recording(int(usual.start.min(initial=start)), end)
            times = OperatorTimes(near, nest(near.events, near.events.external_id), near.threads[ring.thread])
            excess = times.excess(Intervals(np.array([start]), np.array([end])), usual)
        overwritten = saved.overwritten if start < ring.since_ns else 0
        return {"ring": ring.name, "operators": ring.operators, "overwritten": overwritten, **excess._asdict()}
