"""Finds the steps of a model that many threads call. Each call is one step, so steps can overlap.

The watch follows one call at a time. Those calls make up the timeline, and the others are added to the tables last.
"""

import numpy as np

from stepscope.contract.layout import Call
from stepscope.ingest.derive.device.clock import on_the_clock
from stepscope.ingest.derive.filters import sorted_by_start
from stepscope.ingest.derive.steps.table import TimedSteps
from stepscope.ingest.derive.timeline import FORWARD, StepIntervals
from stepscope.ingest.recording import WatchRecording, joined
from stepscope.store.arrays import Array, pick
from stepscope.store.columns import Coded, Columns, Nullable, Values
from stepscope.store.intervals import covered, times_of, union
from stepscope.store.schema import STEP_KINDS

_CALL = STEP_KINDS.index("call")

_Rows = dict[str, Array | int]  # by column; a number stands for every row


def served_calls(watch: WatchRecording) -> StepIntervals:
    """Return the followed calls of the module that took longest, and keep only its calls in `watch.concurrent`."""
    followed = watch.calls.take(watch.calls.call == Call.FORWARD)
    if not (watch.serves and followed) or np.isin(watch.calls.call, (Call.BACKWARD, Call.OPTIMIZER, Call.STEP)).any():
        watch.concurrent = watch.concurrent.take(slice(0))
        return StepIntervals()
    keys, counts = np.unique(followed.key, return_counts=True)
    lengths = followed.end - followed.start
    # One call that compiles would decide a sum of lengths. Modules that are made for each request never repeat.
    typical = [
        np.sort(lengths[followed.key == key])[(count - 1) // 2] if count > 1 else 0
        for key, count in zip(keys, counts, strict=True)
    ]
    key = keys[(counts * typical).argmax()]
    followed, watch.concurrent = followed.take(followed.key == key), watch.concurrent.take(watch.concurrent.key == key)
    followed.reorder(np.argsort(followed.start, kind="stable"))
    followed.end[:-1] = np.minimum(followed.end[:-1], followed.start[1:])
    watch.concurrent.reorder(np.argsort(watch.concurrent.start, kind="stable"))
    number = np.arange(len(followed)) + np.searchsorted(watch.concurrent.start, followed.start)
    return StepIntervals.of(followed.start, followed.end, number=number, samples=followed.batch, kind=_CALL)


def with_concurrent_calls(watch: WatchRecording, steps: TimedSteps, phases: Columns) -> tuple[Columns, Columns]:
    """Return the tables `steps` and `phases`, with a row added for each call that ran beside the followed one."""
    calls, timeline, followed = watch.concurrent, steps.timeline, steps.timeline.steps
    before = np.searchsorted(followed.start, calls.start, side="right")
    # Where a long log has gaps, the followed calls' numbers are ahead of their positions.
    ahead = followed.number - np.arange(len(followed)) - np.searchsorted(calls.start, followed.start)
    number = np.arange(len(calls)) + before + pick(ahead, before - 1, 0)
    is_timed, on_device = on_the_clock(watch.device_clock, calls)
    on_host = calls.end - calls.start
    duration = np.where(is_timed, on_device, on_host)
    warmup = calls.start < followed.end[steps.warmup].max(initial=0)
    disturbed = joined(joined(times_of(followed, steps.recorded > 0), watch.attached), timeline.uncounted)
    more_steps: _Rows = {
        "step": number,
        "kind": _CALL,
        "warmup": warmup,
        "steady": ~warmup & (covered(union(sorted_by_start(disturbed)), calls) == 0),
        "concurrent": True,
        "clock": is_timed,
        "start_ns": calls.start,
        "end_ns": calls.end,
        "duration_ns": duration,
        "forward_ns": duration,
        "samples": calls.batch,
    }
    more_phases: _Rows = {"step": number, "phase": FORWARD, "start_ns": calls.start, "duration_ns": on_host}
    phases = {**phases, "step": Nullable(pick(followed.number, timeline.step_row))}
    return _extended(steps.columns(), more_steps, len(calls)), _extended(phases, more_phases, len(calls))


def _extended(columns: Columns, rows: _Rows, count: int) -> Columns:
    """Append rows to a table. A column that they lack is null in them if it can be, and otherwise zero."""

    def longer(name: str, column: Values) -> Values:
        if isinstance(column, Coded):
            return Coded(appended(column.codes, rows.get(name, -1)), column.values)
        if isinstance(column, Nullable):
            return Nullable(appended(column.numbers, rows.get(name, -1)))
        return appended(np.asarray(column), rows.get(name, 0))

    def appended(values: Array, more: Array | int) -> Array:
        return np.append(values, np.full(count, more, values.dtype))

    return {name: longer(name, column) for name, column in columns.items()}
