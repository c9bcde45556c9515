"""The steps and the timeline of a process that stepscope watched."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stepscope.contract.layout import Call
from stepscope.ingest.derive.attribution.flight_recorder import borrow_modules_and_lines
from stepscope.ingest.derive.steps.concurrent_calls import served_calls
from stepscope.ingest.derive.steps.finder import find_steps
from stepscope.ingest.derive.steps.generation import split_generation
from stepscope.ingest.derive.steps.stall_causes import with_late_samples
from stepscope.ingest.derive.steps.stalls import stall_columns
from stepscope.ingest.derive.steps.table import step_table
from stepscope.ingest.derive.timeline import StepIntervals, StepTimeline, phases_of
from stepscope.ingest.recording import EventKind, IntervalsT, Recording, WatchRecording, joined
from stepscope.store.arrays import Array
from stepscope.store.columns import Columns
from stepscope.store.intervals import containing, covered, holding


class Watched(NamedTuple):
    steps: StepIntervals
    stalls: Columns | None = None  # of a focus, which could not tell them by itself


def watched_steps(recording: Recording, watch: WatchRecording) -> Watched:
    """Also leaves out of the recording what is paused, or outside the focus."""
    assert recording.process.start_ns is not None
    drop_paused(recording, watch)
    ready = watch.torch_ready_ns or recording.process.start_ns
    steps = served_calls(watch) or split_generation(find_steps(recording, watch.calls, ready), watch)
    steps, calls = unpaused_steps(recording, watch, steps), watch.calls
    if not watch.focus:
        return Watched(steps)
    whole = replace(recording, notices=[])
    timeline = watch_timeline(whole, watch, steps)
    stalls = stall_columns(whole, timeline, step_table(whole, timeline), watch.samples, None)
    steps = focused(recording, watch, steps)
    if watch.focus.lender:
        borrow_modules_and_lines(recording, watch.focus.lender, calls)
    return Watched(steps, stalls)


def watch_timeline(recording: Recording, watch: WatchRecording, steps: StepIntervals) -> StepTimeline:
    process = recording.process
    assert process.start_ns is not None and process.end_ns is not None
    return StepTimeline(phases_of(recording, watch.calls, steps), steps, process.start_ns, process.end_ns, watch.pauses)


# MERGED Leaves out what happened between the program's `pause()` and `resume()`.


def drop_paused(recording: Recording, watch: WatchRecording) -> None:
    """The ends of steps stay, so that steps keep the numbers that a schedule knows them by."""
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
    watch.collections = watch.collections[unpaused(watch.collections[:, 0])]
    watch.resident = watch.resident[unpaused(watch.resident[:, 0])]
    watch.step_memory = watch.step_memory[unpaused(watch.step_memory[:, 0])]
    watch.device_memory = watch.device_memory[unpaused(watch.device_memory[:, 0])]


def unpaused_steps(recording: Recording, watch: WatchRecording, steps: StepIntervals) -> StepIntervals:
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


# MERGED Leaves out all of a run but one stretch. Steps keep the numbers that they have in the whole.

_SLACK_NS = 1_000  # a window opens at the moment when a step ends


def focused(recording: Recording, watch: WatchRecording, steps: StepIntervals) -> StepIntervals:
    assert watch.focus and recording.process.end_ns
    start, end = watch.focus.start_ns, min(watch.focus.end_ns, recording.process.end_ns)
    watch.windows, watch.is_whole = [watch.focus.window], False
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
    for readings in ("collections", "resident", "device_memory", "step_memory"):
        setattr(watch, readings, getattr(watch, readings)[inside(getattr(watch, readings)[:, 0])])
    watch.described["compilations"] = [row for row in watch.described["compilations"] if start <= row[0] <= end]
    return steps
