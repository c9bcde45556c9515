"""Leaves out all of a run but one stretch. Steps keep the numbers that they have in the whole."""

import numpy as np

from stepscope.ingest.derive.timeline import Steps
from stepscope.ingest.recording import Recording, Samples, Table, joined
from stepscope.ingest.watch_recording import Watch
from stepscope.store.arrays import Array

_SLACK_NS = 1_000  # a window opens at the moment when a step ends


def with_late_samples(watch: Watch) -> Samples:
    """The stepping thread's samples of both kinds, each standing for the time since the one before."""
    samples = joined(watch.samples.take(watch.samples.worker < 0), watch.late_samples)
    samples = samples.take(np.argsort(samples.end, kind="stable"))
    samples.start = np.append(samples.start[:1], samples.end[:-1])
    return samples


def focused(recording: Recording, watch: Watch, steps: Steps) -> Steps:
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

    def clipped(intervals: Table) -> Table:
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
