"""The steps and the timeline of a process that stepscope watched."""

from dataclasses import replace
from typing import NamedTuple

from stepscope.ingest.derive.borrowing import borrow_modules_and_lines
from stepscope.ingest.derive.focus import focused
from stepscope.ingest.derive.generation_steps import split_generation
from stepscope.ingest.derive.pauses import drop_paused, unpaused_steps
from stepscope.ingest.derive.phases import phases_of
from stepscope.ingest.derive.served_calls import served_calls
from stepscope.ingest.derive.stalls.table import stall_columns
from stepscope.ingest.derive.step_finder import find_steps
from stepscope.ingest.derive.step_table import step_table
from stepscope.ingest.derive.timeline import Steps, Timeline
from stepscope.ingest.recording import Recording
from stepscope.ingest.watch_recording import Watch
from stepscope.store.writer import Columns


class Watched(NamedTuple):
    steps: Steps
    stalls: Columns | None = None  # of a focus, which could not tell them by itself


def watched_steps(recording: Recording, watch: Watch) -> Watched:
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


def watch_timeline(recording: Recording, watch: Watch, steps: Steps) -> Timeline:
    process = recording.process
    assert process.start_ns is not None and process.end_ns is not None
    return Timeline(phases_of(recording, watch.calls, steps), steps, process.start_ns, process.end_ns, watch.pauses)
