"""Reads what vLLM's and SGLang's labels say about a step, and about a graph that is being captured."""

import re
from typing import NamedTuple

import numpy as np

from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.filters import named
from stepscope.ingest.derive.timeline import StepIntervals
from stepscope.ingest.recording import EventKind, Recording
from stepscope.store.arrays import Array
from stepscope.store.intervals import reached_before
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
_DECODE, _MIXED = map(STEP_KINDS.index, ("decode", "mixed"))


class ServedBatch(NamedTuple):
    """One step's batch. `size` is what the server chooses a graph by, if the label tells."""

    kind: str
    requests: int
    size: int | None


def served_steps(recording: Recording, launches: Launches, thread: int) -> StepIntervals:
    """Make a step of each label, extended by the sampling and scheduling that follow the model's call."""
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
    return StepIntervals.numbered(labels.start, end, samples=requests, kind=kind)


def is_served(recording: Recording) -> Array:
    """Mark the events that are a server's label of a step."""
    return named(recording, served_batch, EventKind.ANNOTATION)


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
    if prompts:
        return "mixed" if running else "prefill"
    return "decode" if running else "other"
