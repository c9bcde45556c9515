"""Finds and times the steps in a part of a log, as the tables would, for folding that part or showing it live."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from stepscope.ingest.derive.steps.concurrent_calls import with_concurrent_calls
from stepscope.ingest.derive.steps.run import find_run_steps, run_timeline
from stepscope.ingest.derive.steps.stalls import StallRow, stall_rows
from stepscope.ingest.derive.steps.table import TimedSteps
from stepscope.ingest.formats.run.log import WatchLog
from stepscope.ingest.formats.run.process import recording_of
from stepscope.ingest.recording import Recording
from stepscope.store.arrays import Array
from stepscope.store.columns import Coded, Nullable
from stepscope.store.schema import STEP_KINDS

_CALL = STEP_KINDS.index("call")


class LogSteps(NamedTuple):
    recording: Recording
    timed: TimedSteps
    steps: dict[str, Array]  # the columns of the table `steps` in order of time, with codes for text and -1 for null
    stalls: list[StallRow]


def steps_in(folder: Path, log: WatchLog, is_from_the_start: bool) -> LogSteps:
    recording = recording_of(folder, log)
    watch = recording.watch
    assert watch
    watch.is_whole = is_from_the_start
    timed = TimedSteps(recording, run_timeline(recording, watch, find_run_steps(recording, watch).steps))
    has_concurrent = watch.concurrent and timed.timeline.steps
    columns = with_concurrent_calls(watch, timed, {})[0] if has_concurrent else timed.columns()
    plain = {
        name: np.asarray(each[0] if isinstance(each, Coded | Nullable) else each) for name, each in columns.items()
    }
    order = np.argsort(plain["start_ns"], kind="stable")
    stalls = stall_rows(recording, timed, watch.samples, None, most=None)
    return LogSteps(recording, timed, {name: each[order] for name, each in plain.items()}, stalls)


def periods(steps: dict[str, Array]) -> Array:
    """Return the time that each step counts for in the throughput, or -1. A server's goes by its next call."""
    until_next = np.where(np.append(steps["steady"][1:], False), np.diff(steps["start_ns"], append=0), -1)
    return np.where(steps["steady"], np.where(steps["kind"] == _CALL, until_next, steps["duration_ns"]), -1)
