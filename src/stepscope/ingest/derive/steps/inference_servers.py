"""What vLLM's and SGLang's labels say about a step, and about a graph that is being captured."""

import json
import re
from typing import NamedTuple

import numpy as np

from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.steps.generation import generation_kinds
from stepscope.ingest.derive.timeline import StepIntervals
from stepscope.ingest.recording import EventKind, Inputs, Recording
from stepscope.store.arrays import Array, where_value
from stepscope.store.intervals import containing, reached_before
from stepscope.store.schema import STEP_KINDS

_NUMBER = r"(\d{1,12})"
# The detailed form puts all tokens first, and `sq` before each group's.
_GROUP = rf"{_NUMBER}\((?:sq)?{_NUMBER}\w*\)"
_VLLM = re.compile(rf"execute_(?:\d+_)?context_{_GROUP}_generation_{_GROUP}.*")
_EARLY_VLLM = re.compile(rf"execute_new_{_NUMBER}_cached_{_NUMBER}")
_SGLANG = re.compile(rf"step\[([A-Z][A-Z_\d]*) bs={_NUMBER}(?: toks={_NUMBER})?(?: .*)?\]")
_SGLANG_MODES = {
    **dict.fromkeys(("EXTEND", "SPLIT_PREFILL"), "prefill"),
    **dict.fromkeys(("DECODE", "TARGET_VERIFY"), "decode"),
    "MIXED": "mixed",
}
_CAPTURE = re.compile(rf"capture_{_NUMBER}_[A-Z_]+")


class ServedBatch(NamedTuple):
    """`size` is what the server chooses a graph by, if the label tells."""

    kind: str
    requests: int
    size: int | None


def served_batch(label: str) -> ServedBatch | None:
    if found := _VLLM.fullmatch(label):
        prompts, prompt_tokens, running, running_tokens = map(int, found.groups())
        return ServedBatch(_kind(prompts, running), prompts + running, prompt_tokens + running_tokens)
    if found := _EARLY_VLLM.fullmatch(label):
        prompts, running = map(int, found.groups())
        return ServedBatch(_kind(prompts, running), prompts + running, None)
    if found := _SGLANG.fullmatch(label):
        mode, requests, tokens = found.groups()
        size = int(tokens) if tokens else int(requests) if mode == "DECODE" else None
        return ServedBatch(_SGLANG_MODES.get(mode, "other"), int(requests), size)
    return None


def captured_size(label: str) -> int | None:
    found = _CAPTURE.fullmatch(label)
    return int(found[1]) if found else None


def _kind(prompts: int, running: int) -> str:
    return "mixed" if prompts and running else "prefill" if prompts else "decode" if running else "other"


# MERGED The steps of an imported trace of text generation, each with its kind.

_PREFILL, _DECODE, _MIXED = map(STEP_KINDS.index, ("prefill", "decode", "mixed"))


def is_served(recording: Recording) -> Array:
    """Which events are a server's label of a step."""
    events = recording.events
    chosen: Array = where_value(recording.names, events.code, served_batch) & (events.kind == EventKind.ANNOTATION)
    return chosen


def served_steps(recording: Recording, launches: Launches, thread: int) -> StepIntervals:
    """A label covers only the model's call. Sampling and scheduling follow it, and are part of a token's time."""
    events, names = recording.events, list(recording.names)
    labels = events.take(np.flatnonzero(is_served(recording) & (events.thread == thread)))
    if not labels:
        return StepIntervals()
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
    return StepIntervals(labels.start, end, np.arange(len(kind)), requests, np.zeros(len(kind), bool), kind)


def tell_tokens_apart(recording: Recording, steps: StepIntervals) -> None:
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
