"""Leaves out what happened between the program's `pause()` and `resume()`."""

import numpy as np

from stepscope.contract.layout import Call
from stepscope.ingest.derive.timeline import Steps
from stepscope.ingest.recording import EventKind, Recording
from stepscope.ingest.watch_recording import Watch
from stepscope.store.arrays import Array
from stepscope.store.intervals import containing, covered, holding


def drop_paused(recording: Recording, watch: Watch) -> None:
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


def unpaused_steps(recording: Recording, watch: Watch, steps: Steps) -> Steps:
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
