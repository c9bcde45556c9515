"""The steps of a model that many threads call. Each call is one, so they can overlap."""

import numpy as np

from stepscope.contract.layout import Call
from stepscope.ingest.derive.device.clock import on_the_clock
from stepscope.ingest.derive.timeline import FORWARD, StepIntervals, StepTimeline
from stepscope.ingest.recording import WatchRecording, joined
from stepscope.store.arrays import Array
from stepscope.store.columns import Coded, Columns, Nullable
from stepscope.store.intervals import Intervals, covered, union
from stepscope.store.schema import PHASES, STEP_KINDS

CALL = STEP_KINDS.index("call")


def served_calls(watch: WatchRecording) -> StepIntervals:
    """Those that were followed, of the module that took longest. The others become `watch.concurrent`."""
    followed = watch.calls.take(watch.calls.call == Call.FORWARD)
    if not (watch.serves and followed) or np.isin(watch.calls.call, (Call.BACKWARD, Call.OPTIMIZER, Call.STEP)).any():
        watch.concurrent = watch.concurrent.take(slice(0))
        return StepIntervals()
    keys, counts = np.unique(followed.key, return_counts=True)
    lengths = followed.end - followed.start
    # Not by the sum, which one call that compiles would decide. Modules that are made for each request never repeat.
    usual = [
        np.sort(lengths[followed.key == key])[(count - 1) // 2] if count > 1 else 0
        for key, count in zip(keys, counts, strict=True)
    ]
    key = keys[(counts * usual).argmax()]
    followed, watch.concurrent = followed.take(followed.key == key), watch.concurrent.take(watch.concurrent.key == key)
    followed.reorder(np.argsort(followed.start, kind="stable"))
    followed.end[:-1] = np.minimum(followed.end[:-1], followed.start[1:])
    watch.concurrent.reorder(np.argsort(watch.concurrent.start, kind="stable"))
    number = np.arange(len(followed)) + np.searchsorted(watch.concurrent.start, followed.start)
    count = len(followed)
    return StepIntervals(
        followed.start, followed.end, number, followed.batch, np.zeros(count, bool), np.full(count, CALL)
    )


def with_concurrent_calls(
    watch: WatchRecording, timeline: StepTimeline, steps: Columns, phases: Columns
) -> tuple[Columns, Columns]:
    """The tables of those names, with a row for each call that ran beside the followed one."""
    calls, followed = watch.concurrent, timeline.steps
    number = np.arange(len(calls)) + np.searchsorted(followed.start, calls.start, side="right")
    is_timed, on_device = on_the_clock(watch.device_clock, calls)
    duration = np.where(is_timed, on_device, calls.end - calls.start)
    warmup = calls.start < followed.end[np.asarray(steps["warmup"])].max(initial=0)
    disturbed = joined(Intervals(followed.start, followed.end).take(np.asarray(steps["recorded"]) > 0), watch.attached)
    disturbed = joined(disturbed, timeline.uncounted)
    steady = ~warmup & (covered(union(disturbed.take(np.argsort(disturbed.start))), calls) == 0)
    rows: dict[str, Array | int] = {"step": number, "kind": CALL}
    rows |= {"warmup": warmup, "steady": steady, "concurrent": True, "clock": is_timed}
    rows |= {"start_ns": calls.start, "end_ns": calls.end, "duration_ns": duration, "samples": calls.batch}
    rows |= {f"{phase}_ns": duration * (phase == "forward") for phase in PHASES}
    stretches: dict[str, Array | int] = {
        "phase": FORWARD,
        "start_ns": calls.start,
        "duration_ns": calls.end - calls.start,
    }
    phases = {**phases, "step": Nullable(np.append(followed.number, -1)[timeline.step_row])}
    return _extended(steps, rows, len(calls)), _extended(phases, {"step": number, **stretches}, len(calls))


def _extended(columns: Columns, rows: dict[str, Array | int], count: int) -> Columns:
    """A column that the rows lack is null, or else zero."""

    def longer(name: str, values: Array, missing: int) -> Array:
        return np.append(values, np.full(count, rows.get(name, missing), values.dtype))

    return {
        name: Coded(longer(name, column.codes, -1), column.values)
        if isinstance(column, Coded)
        else Nullable(longer(name, column.numbers, -1))
        if isinstance(column, Nullable)
        else longer(name, np.asarray(column), 0)
        for name, column in columns.items()
    }
