"""Finds the steps of a process that stepscope watched, and leaves out what was paused or is not asked about.

A stall or a triggered window is read as the whole process and then cut down to an excerpt, so that its steps keep
the numbers that they have in the run.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stepscope.contract.layout import Call
from stepscope.ingest.derive.attribution.flight_recorder import copy_modules_and_lines
from stepscope.ingest.derive.steps.concurrent_calls import served_calls
from stepscope.ingest.derive.steps.finder import find_steps
from stepscope.ingest.derive.steps.folded import steps_around_gaps
from stepscope.ingest.derive.steps.generation import split_generation
from stepscope.ingest.derive.steps.stall_causes import with_late_samples
from stepscope.ingest.derive.steps.stalls import stall_columns
from stepscope.ingest.derive.steps.table import TimedSteps
from stepscope.ingest.derive.timeline import FOLDED, StepIntervals, StepTimeline, phases_of
from stepscope.ingest.recording import EventKind, IntervalsT, Recording, WatchRecording, joined
from stepscope.store.arrays import Array
from stepscope.store.columns import Columns
from stepscope.store.intervals import containing, covered, holding

_SLACK_NS = 1_000  # A window opens at the moment when a step ends, so the two times may differ by this much.


class RunSteps(NamedTuple):
    steps: StepIntervals
    stalls: Columns | None = None  # An excerpt's stalls are found before it is cut out, by the whole run's steps.


def find_run_steps(recording: Recording, watch: WatchRecording) -> RunSteps:
    """Find the steps, and remove from the recording what is paused or outside the excerpt."""
    assert recording.process.start_ns is not None
    _drop_paused(recording, watch)
    ready = watch.torch_ready_ns or recording.process.start_ns
    steps = served_calls(watch) or split_generation(find_steps(recording, watch.calls, ready), watch)
    steps, calls = _unpaused_steps(recording, watch, steps_around_gaps(watch, steps)), watch.calls
    if not watch.excerpt:
        return RunSteps(steps)
    whole = replace(recording, notices=[])
    stalls = stall_columns(whole, TimedSteps(whole, run_timeline(whole, watch, steps)), watch.samples, None)
    steps = _cut_to_excerpt(recording, watch, steps)
    if watch.excerpt.whole_run:
        copy_modules_and_lines(recording, watch.excerpt.whole_run, calls)
    return RunSteps(steps, stalls)


def run_timeline(recording: Recording, watch: WatchRecording, steps: StepIntervals) -> StepTimeline:
    process = recording.process
    assert process.start_ns is not None and process.end_ns is not None
    phases = phases_of(recording, watch.calls, steps)
    timeline = StepTimeline(phases, steps, process.start_ns, process.end_ns, watch.pauses)
    timeline.phase[containing(watch.gaps, timeline.stretches.start) >= 0] = FOLDED
    return timeline


def _drop_paused(recording: Recording, watch: WatchRecording) -> None:
    """Remove what happened between the program's `pause()` and `resume()`.

    The ends of steps stay, so that steps keep the numbers that a schedule knows them by.
    """
    if not watch.pauses:
        return

    def unpaused(times: Array) -> Array:
        return containing(watch.pauses, times) < 0

    watch.calls = watch.calls.take(unpaused(watch.calls.start) | (watch.calls.call == Call.STEP))
    annotations, counters = recording.annotations, recording.counters
    pause_at_start, pause_at_end = (containing(watch.pauses, times) for times in (annotations.start, annotations.end))
    recording.annotations = annotations.take((pause_at_start < 0) | (pause_at_start != pause_at_end))
    recording.counters = counters.take(unpaused(counters.start))
    watch.samples = watch.samples.take(unpaused(watch.samples.end))
    _keep_readings(watch, unpaused)


def _unpaused_steps(recording: Recording, watch: WatchRecording, steps: StepIntervals) -> StepIntervals:
    """A step that a pause touches is not typical, and is none at all if the pause took all of its work."""
    if not watch.pauses:
        return steps
    touched = covered(watch.pauses, steps) > 0
    work = (
        watch.calls.start[~np.isin(watch.calls.call, (Call.STEP, Call.PAUSE, Call.LOADER))],
        recording.events.start[recording.events.kind != EventKind.ANNOTATION],
    )
    has_work = holding(steps, np.concatenate(work))
    steps.cut_short = steps.cut_short | touched
    return steps.take(~touched | has_work)


def _cut_to_excerpt(recording: Recording, watch: WatchRecording, steps: StepIntervals) -> StepIntervals:
    assert watch.excerpt and recording.process.end_ns
    start, end = watch.excerpt.start_ns, min(watch.excerpt.end_ns, recording.process.end_ns)
    watch.windows, watch.is_whole, watch.folded = [watch.excerpt.window], False, None
    watch.concurrent = watch.concurrent.take(slice(0))
    steps = steps.take((steps.start >= start - _SLACK_NS) & (steps.end <= end + _SLACK_NS))
    if steps:
        start, end = int(steps.start[0]), int(steps.end[-1])
    recording.process.start_ns, recording.process.end_ns = start, end

    def inside(times: Array) -> Array:
        return (times >= start) & (times <= end)

    def clipped(intervals: IntervalsT) -> IntervalsT:
        kept = intervals.take((intervals.end >= start) & (intervals.start <= end))
        kept.start, kept.end = kept.start.clip(start, end), kept.end.clip(start, end)
        return kept

    samples = watch.samples
    if recording.process.tool == "ring":
        recording.events = recording.events.take(inside(recording.events.start))
        # Here the stall is the subject, so samples that were taken for its sake mislead nobody.
        samples = joined(with_late_samples(watch), samples.take(samples.worker >= 0))
    watch.samples = clipped(samples.take(inside(samples.end)))
    watch.calls = clipped(watch.calls.take((watch.calls.end > start) & (watch.calls.start < end)))
    watch.pauses, watch.graphs = clipped(watch.pauses), clipped(watch.graphs)
    recording.annotations, recording.counters = clipped(recording.annotations), clipped(recording.counters)
    _keep_readings(watch, inside)
    watch.described["compilations"] = [row for row in watch.described["compilations"] if start <= row[0] <= end]
    return steps


def _keep_readings(watch: WatchRecording, at_times: Callable[[Array], Array]) -> None:
    watch.collections, watch.resident, watch.device_memory, watch.step_memory = (
        readings[at_times(readings[:, 0])]
        for readings in (watch.collections, watch.resident, watch.device_memory, watch.step_memory)
    )
