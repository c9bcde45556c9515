"""The steps of an imported trace of text generation, each with its kind."""

import json

import numpy as np

from stepscope.ingest.derive.generation_steps import generation_kinds
from stepscope.ingest.derive.launches import Launches
from stepscope.ingest.derive.server_labels import served_batch
from stepscope.ingest.derive.timeline import Steps
from stepscope.ingest.recording import EventKind, Inputs, Recording
from stepscope.store.arrays import Array, where_value
from stepscope.store.intervals import containing, reached_before
from stepscope.store.schema import STEP_KINDS

_PREFILL, _DECODE, _MIXED = map(STEP_KINDS.index, ("prefill", "decode", "mixed"))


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


def tell_tokens_apart(recording: Recording, steps: Steps) -> None:
    """Give kinds to the steps of a program's own loop, if the tokens that they embed are those of generation."""
    events = recording.events
    lookups = np.flatnonzero(where_value(recording.names, events.code, "aten::embedding".__eq__))
    if not (steps and len(lookups)):
        return
    used, which = np.unique(events.inputs[lookups], return_inverse=True)
    inputs = list(recording.inputs)
    tokens = np.array([_tokens(inputs[code]) if code >= 0 else 0 for code in used.tolist()])[which]
    most = np.zeros(len(steps) + 1, np.int64)  # the spare place is for look-ups outside any step
    np.maximum.at(most, containing(steps, events.start[lookups]), tokens)
    steps.kind = generation_kinds(most[:-1])
    if (steps.kind >= 0).any():  # a trace can begin or end in the middle of a text
        steps.kind = np.select([steps.kind >= 0, most[:-1] > 1, most[:-1] == 1], [steps.kind, _PREFILL, _DECODE], -1)


def _tokens(inputs: Inputs) -> int:
    """0 if the indices are not laid out as sequences by tokens."""
    match json.loads(inputs.shapes or "null"):
        case [_, [_, int(tokens)], *_] if 0 < tokens < 1 << 32:
            return tokens
    return 0
