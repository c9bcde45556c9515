"""The steps of a trace that another tool recorded, from the best sign of them that it has."""

import re

import numpy as np

from stepscope.derive.arrays import distinct, pick, where_value
from stepscope.derive.backward import Backward
from stepscope.derive.intervals import containing, reached_before
from stepscope.derive.labels import BACKWARD_LABEL, FORWARD_LABEL, STEP_LABEL, labelled, named
from stepscope.derive.launches import Launches
from stepscope.derive.serving_steps import served_steps, tell_tokens_apart
from stepscope.derive.timeline import Steps
from stepscope.store.layout import AnnotationKind
from stepscope.store.recording import Array, EventKind, Recording, Spans, joined

_PROFILER_STEP = re.compile(r"ProfilerStep#\d{1,18}")
_NUMBER = re.compile(r"\d{1,18}")


def trace_steps(recording: Recording, backward: Backward, launches: Launches, thread: int) -> Steps:
    if (backward.node >= 0).any() or named(recording, "Optimizer.step#").any():  # generation is then part of a step
        return _found_steps(recording, backward, thread)
    if steps := served_steps(recording, launches, thread):
        return steps
    steps = _found_steps(recording, backward, thread)
    tell_tokens_apart(recording, steps)
    return steps


def _found_steps(recording: Recording, backward: Backward, thread: int) -> Steps:
    events = recording.events
    on_thread = events.thread == thread
    marks = on_thread & where_value(recording.names, events.code, _PROFILER_STEP.fullmatch)
    updates = np.flatnonzero(on_thread & named(recording, "Optimizer.step#"))
    steps = (
        _marked(recording, _spans(events, marks))
        or _by_labels(recording, backward, on_thread)
        or _by_optimizer(recording, updates)
    )
    if steps or len(updates):  # before a lone update, several passes are one step's accumulation
        return steps
    return _by_backward_passes(recording, backward, on_thread) or _by_forward_labels(recording, on_thread)


def _spans(spans: Spans, chosen: Array) -> Spans:
    return Spans(spans.start[chosen], spans.end[chosen], spans.thread[chosen], spans.code[chosen])


def _steps(start: Array, end: Array, number: Array) -> Steps:
    return Steps(start, end, number, np.full(len(start), -1), np.zeros(len(start), bool), np.full(len(start), -1))


def _marked(recording: Recording, marks: Spans) -> Steps:
    """They keep their own numbers, if each has a different one."""
    names, start, end = list(recording.names), marks.start, marks.end
    end[:-1] = np.minimum(end[:-1], start[1:])
    number = np.array([int(found[0]) for code in marks.code if (found := _NUMBER.search(names[code]))], np.int64)
    return _steps(start, end, number if len(distinct(number)) == len(marks) else np.arange(len(marks)))


def _between(recording: Recording, times: Array, sign: str) -> Steps:
    if len(times) < 2:
        return Steps()
    message = f"The trace marks no steps, so each runs from one {sign} to the next."
    recording.warn("steps_inferred", len(times) - 1, message)
    return _steps(times[:-1], times[1:], np.arange(len(times) - 1))


def _outermost(spans: Spans) -> Spans:
    spans = spans.take(np.lexsort((-spans.end, spans.start)))
    return spans.take(spans.end > reached_before(spans)) if spans else spans


def _by_labels(recording: Recording, backward: Backward, on_thread: Array) -> Steps:
    """Ranges such as `step 7`. The Nsight collector's own need not nest, so they are tasks."""
    events, annotations = recording.events, recording.annotations
    is_task = annotations.kind == AnnotationKind.TASK
    tasks = _spans(annotations, is_task & where_value(recording.names, annotations.code, STEP_LABEL.fullmatch))
    marks = joined(_spans(events, on_thread & labelled(recording, STEP_LABEL)), tasks)
    # Programs also put `step` around the optimizer alone, and `batch` around the loader.
    in_backward = (backward.node >= 0) | labelled(recording, BACKWARD_LABEL)
    work = events.start[in_backward if in_backward.any() else labelled(recording, FORWARD_LABEL)]
    names = list(recording.names)
    wording = np.array([_NUMBER.sub("", names[code]) for code in marks.code], str)
    alike = [_outermost(marks.take(wording == each)) for each in np.unique(wording)]
    held = [len(np.setdiff1d(containing(each, work), -1)) if len(work) else len(each) for each in alike]
    return _marked(recording, alike[int(np.argmax(held))]) if any(held) else Steps()


def _by_optimizer(recording: Recording, updates: Array) -> Steps:
    if not len(updates):
        return Steps()
    events = recording.events
    last_optimizer = events.code[updates[-1]]
    ends = distinct(events.end[updates[events.code[updates] == last_optimizer]])
    return _between(recording, ends, list(recording.names)[last_optimizer])


def _by_backward_passes(recording: Recording, backward: Backward, on_thread: Array) -> Steps:
    """A pass begins with a node whose forward ran after the last node. Its step begins with its first forward."""
    start = recording.events.start
    nodes = np.flatnonzero((backward.node == np.arange(len(start))) & (backward.forward >= 0))
    nodes = nodes[pick(backward.node, backward.forward[nodes]) < 0]  # not those of recomputed work
    if not len(nodes):
        return Steps()
    nodes = nodes[np.argsort(start[nodes], kind="stable")]
    created = start[backward.forward[nodes]]
    first = np.flatnonzero(np.append(True, created[1:] > start[nodes[:-1]]))
    begun = np.minimum.reduceat(created, first)
    operators = _outermost(_spans(recording.events, on_thread & (recording.events.kind == EventKind.OPERATOR)))
    around = containing(operators, begun)  # a node is often made by an operator that another called
    return _between(recording, distinct(np.where(around >= 0, pick(operators.start, around), begun)), "forward pass")


def _by_forward_labels(recording: Recording, on_thread: Array) -> Steps:
    forwards = _outermost(_spans(recording.events, on_thread & labelled(recording, FORWARD_LABEL)))
    if not forwards:
        return Steps()
    return _between(recording, forwards.start, f"`{list(recording.names)[forwards.code[0]]}` range")
