"""The steps of an imported trace of text generation, each with its kind."""

import json

import numpy as np

from stepscope.derive.arrays import per_used_value, pick, where_value
from stepscope.derive.intervals import containing, reached_before
from stepscope.derive.launches import Launches
from stepscope.derive.server_labels import served_batch
from stepscope.derive.timeline import Steps, Timeline
from stepscope.store.recording import Array, DeviceKind, EventKind, Inputs, Recording
from stepscope.store.schema import STEP_KINDS

_PREFILL, _DECODE, _MIXED = map(STEP_KINDS.index, ("prefill", "decode", "mixed"))
_FEWEST_SINGLE_TOKENS = 2
_QUEUED_NS = 1_000_000


def is_served(recording: Recording) -> Array:
    """Which events are a server's label of a step."""
    events = recording.events
    chosen: Array = where_value(recording.names, events.code, served_batch) & (events.kind == EventKind.ANNOTATION)
    return chosen


def served_steps(recording: Recording, launches: Launches, thread: int) -> Steps:
    """A label covers only the model's call. Sampling and scheduling follow it, and are part of a token's time."""
    events, names = recording.events, list(recording.names)
    labels = events.take(np.flatnonzero(is_served(recording) & (events.thread == thread)))
    if not labels:
        return Steps()
    labels = labels.take(np.append(True, (labels.start >= reached_before(labels))[1:]))
    batches = [batch for code in labels.code.tolist() if (batch := served_batch(names[code]))]
    kind = np.array([STEP_KINDS.index(batch.kind) for batch in batches])

    calls = launches.call[launches.call >= 0]
    calls = calls[(events.thread[calls] == thread) & (events.start[calls] >= labels.start[0])]
    end = labels.end.copy()
    np.maximum.at(end, np.searchsorted(labels.start, events.start[calls], side="right") - 1, events.end[calls])
    # Before a step that only takes new requests, the server may have been waiting for them.
    is_busy = np.isin(kind[1:], (_DECODE, _MIXED))
    end[:-1] = np.where(is_busy, labels.start[1:], np.minimum(end[:-1], labels.start[1:]))
    requests = np.array([batch.requests for batch in batches])
    return Steps(labels.start, end, np.arange(len(kind)), requests, np.zeros(len(kind), bool), kind)


def device_clock(recording: Recording, launches: Launches, timeline: Timeline) -> Array | None:
    """For each cut of the timeline, when the device had finished what was launched before it.

    A server prepares a step while the device runs the one before, so the host waits for a prefill in the next step.
    """
    work = recording.device_events
    is_computing, is_launched = work.kind != DeviceKind.COPY, launches.call >= 0
    if not (is_computing & is_launched).any():
        return None
    is_queued = ~is_launched & (work.start < work.start[is_launched].min())  # before the trace began
    launched = pick(recording.events.start, launches.call)
    rows = np.flatnonzero(is_computing & (is_launched | is_queued))
    rows = rows[np.argsort(launched[rows], kind="stable")]
    cuts = np.append(timeline.stretches.start, timeline.stretches.end[-1:])
    finished = pick(np.maximum.accumulate(work.end[rows]), np.searchsorted(launched[rows], cuts) - 1)
    first = rows[is_launched[rows]][work.start[rows[is_launched[rows]]].argmin()]
    if work.start[first] - recording.events.end[launches.call[first]] > _QUEUED_NS:  # behind work that the trace lacks
        finished = np.maximum(finished, work.start[first])
    return np.stack([cuts, np.maximum(cuts, finished) - cuts[:1]], axis=1) if len(cuts) else None


def tell_tokens_apart(recording: Recording, steps: Steps) -> None:
    """Give kinds to steps that a program marked itself, if they embed whole prompts and then single tokens."""
    events = recording.events
    lookups = np.flatnonzero(where_value(recording.names, events.code, "aten::embedding".__eq__))
    if not (steps and len(lookups)):
        return
    step = containing(steps, events.start[lookups])
    tokens = per_used_value(recording.inputs, events.inputs[lookups], _one_or_more_tokens, 0)
    most = np.zeros(len(steps) + 1, np.int8)  # the spare place is for look-ups outside any step
    np.maximum.at(most, step, tokens)
    is_prompt, is_token = most[:-1] > 1, most[:-1] == 1
    if (is_prompt[:-1] & is_token[1:]).any() and np.count_nonzero(is_token) >= _FEWEST_SINGLE_TOKENS:
        steps.kind = np.select([is_prompt, is_token], [_PREFILL, _DECODE], -1)


def _one_or_more_tokens(inputs: Inputs) -> int:
    """1, 2 for more, or 0 if the indices are not laid out as sequences by tokens."""
    match json.loads(inputs.shapes or "null"):
        case [_, [_, int(tokens)], *_] if tokens > 0:
            return min(tokens, 2)
    return 0
