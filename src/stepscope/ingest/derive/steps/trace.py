"""Finds the steps and phases of a trace that another tool recorded.

Ranges that the program marks are steps as they stand. All else is found from its calls, as it is for a run.
"""

import re

import numpy as np

from stepscope.contract.layout import AnnotationKind, Call
from stepscope.contract.warnings import STEPS_INFERRED
from stepscope.ingest.derive.attribution.autograd import BackwardLinks
from stepscope.ingest.derive.device.clock import device_clock, unfinished
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.filters import name_starts_with, named, spans_of
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.derive.steps.finder import find_steps
from stepscope.ingest.derive.steps.generation import tell_tokens_apart
from stepscope.ingest.derive.steps.inference_servers import served_steps
from stepscope.ingest.derive.steps.repetition import repeated_passes
from stepscope.ingest.derive.steps.trace_calls import (
    BACKWARD_LABEL,
    FORWARD_LABEL,
    STEP_LABEL,
    calls_of,
    labelled,
    trace_calls,
)
from stepscope.ingest.derive.timeline import StepIntervals, StepTimeline, phases_of
from stepscope.ingest.recording import Calls, EventKind, Recording, Spans, TracedAllocations, joined
from stepscope.store.arrays import Array, distinct, where_value
from stepscope.store.intervals import Intervals, containing, reached_before

_PROFILER_STEP = re.compile(r"ProfilerStep#\d{1,18}")
_NUMBER = re.compile(r"\d{1,18}")


def trace_timeline(
    recording: Recording, tree: Tree, backward: BackwardLinks, launches: Launches, thread: int
) -> StepTimeline:
    """Cut the stepping thread's time into steps and phases. This also sets when the process starts and ends."""
    events, on_thread = recording.events, recording.events.thread == thread
    # In a program that trains, generating text is only a part of a step.
    trains = (backward.node >= 0).any() or name_starts_with(recording, "Optimizer.step#").any()
    served = StepIntervals() if trains else served_steps(recording, launches, thread)
    marks = spans_of(events, on_thread & named(recording, _PROFILER_STEP.fullmatch))
    steps = served or _marked(recording, marks) or _by_labels(recording, backward, on_thread)
    calls = trace_calls(recording, tree, backward, thread, steps)
    if not steps and recording.process.tool != "mxnet":
        steps, calls = _unmarked(recording, tree, launches, thread, calls)
    if not (trains or served):
        tell_tokens_apart(recording, steps)

    start, end = recording.process.start_ns, recording.process.end_ns = _extent(recording)
    timeline = StepTimeline(phases_of(recording, calls, steps), steps, start, end, Intervals())
    if steps:
        timeline.device_clock = device_clock(recording, launches, timeline)
        timeline.is_unfinished = unfinished(recording, launches, steps)
    return timeline


def _extent(recording: Recording) -> tuple[int, int]:
    timed = [recording.events, recording.device_events, recording.frames, recording.annotations, recording.counters]
    if isinstance(recording.allocations, TracedAllocations):  # A memory snapshot has nothing else.
        timed.append(recording.allocations)
    start = min((int(each.start.min()) for each in timed if each), default=recording.process.start_ns or 0)
    return start, max((int(each.end.max()) for each in timed if each), default=start)


def _unmarked(
    recording: Recording, tree: Tree, launches: Launches, thread: int, calls: Calls
) -> tuple[StepIntervals, Calls]:
    """Infer the steps. The calls are returned too, since the forward passes of inference are known only now."""
    if np.isin(calls.call, (Call.BACKWARD, Call.OPTIMIZER)).any():
        steps, sign = find_steps(recording, calls), "updates" if Call.OPTIMIZER in calls.call else "backward passes"
        steps.cut_short[:1] = True  # The trace may have begun in the middle of it.
    elif np.count_nonzero(calls.call == Call.FETCH) > 1:
        steps, sign = find_steps(recording, calls), "batches"
    else:
        passes, sign = _forward_passes(recording, tree, launches, thread)
        steps = find_steps(recording, passes)
        if len(steps) > 1 and (recording.events.kind == EventKind.OPERATOR).any():  # Kernels do not show their phase.
            calls = joined(calls.take(calls.call != Call.FORWARD), passes)
    if len(steps) < 2:
        return StepIntervals(), calls
    recording.warn(STEPS_INFERRED, len(steps), f"The trace marks no steps, so they were found from its {sign}.")
    return steps, calls


def _forward_passes(recording: Recording, tree: Tree, launches: Launches, thread: int) -> tuple[Calls, str]:
    """Return the passes of a loop that does not train, and words for the sign that they were found by."""
    events, modules = recording.events, recording.module_calls
    forwards = _outermost(spans_of(events, (events.thread == thread) & labelled(recording, FORWARD_LABEL)))
    if len(forwards) > 1:
        return calls_of(forwards, Call.FORWARD), f"`{list(recording.names)[forwards.code[0]]}` ranges"
    if repeated := repeated_passes(recording, tree, launches, thread):
        return calls_of(repeated, Call.FORWARD), "repetition"
    called = _outermost(spans_of(modules, modules.thread == thread))
    return calls_of(called, Call.FORWARD, called.code), "calls of modules"


def _marked(recording: Recording, marks: Spans) -> StepIntervals:
    """Make steps of marked ranges, which keep their own numbers if each has a different one."""
    names, start, end = list(recording.names), marks.start, marks.end
    end[:-1] = np.minimum(end[:-1], start[1:])
    number = np.array([int(found[0]) for code in marks.code if (found := _NUMBER.search(names[code]))], np.int64)
    if len(distinct(number)) == len(marks):
        return StepIntervals.of(start, end, number=number)
    return StepIntervals.numbered(start, end)


def _outermost(spans: Spans) -> Spans:
    spans = spans.take(np.lexsort((-spans.end, spans.start)))
    return spans.take(spans.end > reached_before(spans)) if spans else spans


def _by_labels(recording: Recording, backward: BackwardLinks, on_thread: Array) -> StepIntervals:
    """Make steps of ranges such as `step 7`. The Nsight collector's own need not nest, so they come as tasks."""
    events, annotations = recording.events, recording.annotations
    is_task = annotations.kind == AnnotationKind.TASK
    tasks = spans_of(annotations, is_task & where_value(recording.names, annotations.code, STEP_LABEL.fullmatch))
    marks = joined(spans_of(events, on_thread & labelled(recording, STEP_LABEL)), tasks)
    # Programs also put `step` around the optimizer alone, and `batch` around the loader.
    in_backward = (backward.node >= 0) | labelled(recording, BACKWARD_LABEL)
    work = events.start[in_backward if in_backward.any() else labelled(recording, FORWARD_LABEL)]
    names = list(recording.names)
    wording = np.array([_NUMBER.sub("", names[code]) for code in marks.code], str)
    alike = [_outermost(marks.take(wording == each)) for each in np.unique(wording)]
    held = [len(np.setdiff1d(containing(each, work), -1)) if len(work) else len(each) for each in alike]
    return _marked(recording, alike[int(np.argmax(held))]) if any(held) else StepIntervals()
