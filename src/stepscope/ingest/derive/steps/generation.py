"""Tells prefill from decode in a program that generates text, and gives each of a run's tokens a step."""

import json
from collections.abc import Iterator

import numpy as np

from stepscope.contract.layout import Call, Marker
from stepscope.ingest.derive.filters import named, sorted_by_start
from stepscope.ingest.derive.timeline import StepIntervals
from stepscope.ingest.recording import Calls, Inputs, Recording, WatchRecording, joined
from stepscope.store.arrays import Array, distinct, pick
from stepscope.store.intervals import containing, holding
from stepscope.store.schema import STEP_KINDS

_PREFILL, _DECODE = map(STEP_KINDS.index, ("prefill", "decode"))
# Inputs of other programs can be like this by chance, but not so many times in a row.
_FEWEST_SINGLE_TOKENS, _FEWEST_GROWING_INPUTS = 2, 7


def split_generation(steps: StepIntervals, watch: WatchRecording) -> StepIntervals:
    """Replace the steps that generate text by their tokens. Training steps and marked steps keep their bounds."""
    if not (len(watch.tokens) or len(watch.input_lengths) > 1):
        return steps
    calls = sorted_by_start(watch.calls)
    is_marked = ((calls.call == Call.STEP) & (calls.key == Marker.PROGRAM)).any()
    trains = holding(steps, calls.start[np.isin(calls.call, (Call.BACKWARD, Call.OPTIMIZER))])
    forwards = calls.start[calls.call == Call.FORWARD]
    start, end, is_first, samples = watch.tokens.T
    logged = StepIntervals.numbered(start, end, samples=samples, kind=np.where(is_first, _PREFILL, _DECODE))
    others = calls.take((containing(logged, calls.start) < 0) & np.isin(calls.call, (Call.FORWARD, Call.FETCH)))
    others = others.take(~pick(trains, containing(steps, others.start), True))
    tokens = sorted_by_start(joined(logged, _tokens_of_own_loop(steps, others, watch.input_lengths)))
    tokens = tokens.take(holding(tokens, forwards))
    owner = containing(steps, forwards[np.searchsorted(forwards, tokens.start)])
    is_free = ~pick(trains, owner, False)
    if is_marked:
        is_alone = is_free & (owner >= 0) & (np.bincount(owner + 1)[owner + 1] == 1)
        steps.kind[owner[is_alone]] = tokens.kind[is_alone]
        return steps
    return _in_place_of(steps, tokens.take(is_free), calls) if is_free.any() else steps


def tell_tokens_apart(recording: Recording, steps: StepIntervals) -> None:
    """Give kinds to a trace's steps, if the tokens that they embed are like those of generation."""
    events = recording.events
    lookups = np.flatnonzero(named(recording, "aten::embedding".__eq__))
    if not (steps and len(lookups)):
        return
    used, which = np.unique(events.inputs[lookups], return_inverse=True)
    inputs = list(recording.inputs)
    tokens = np.array([_sequence_length(inputs[code]) if code >= 0 else 0 for code in used.tolist()])[which]
    most = np.zeros(len(steps) + 1, np.int64)  # The spare place is for look-ups outside any step.
    np.maximum.at(most, containing(steps, events.start[lookups]), tokens)
    steps.kind = _generation_kinds(most[:-1])
    if (steps.kind >= 0).any():  # A trace can begin or end in the middle of a text.
        steps.kind = np.select([steps.kind >= 0, most[:-1] > 1, most[:-1] == 1], [steps.kind, _PREFILL, _DECODE], -1)


def _tokens_of_own_loop(steps: StepIntervals, calls: Calls, changes: Array) -> StepIntervals:
    """Find the tokens of a hand-written loop, by the first module whose inputs are like those of generation."""
    lengths = pick(changes[:, 1], np.searchsorted(changes[:, 0], calls.start, side="right") - 1)
    lengths[calls.call == Call.FETCH] = -1  # A new batch continues no text.
    keys, firsts, counts = np.unique(calls.key[lengths > 0], return_index=True, return_counts=True)
    repeats = counts > _FEWEST_SINGLE_TOKENS
    for key in keys[repeats][np.argsort(firsts[repeats])]:
        is_own = (calls.key == key) | (calls.call == Call.FETCH)
        kind = _generation_kinds(lengths[is_own])
        if (kind >= 0).any():
            is_forward = calls.call[is_own] == Call.FORWARD
            return _cut_at(steps, calls.take(is_own).take(is_forward), kind[is_forward])
    return StepIntervals()


def _generation_kinds(lengths: Array) -> Array:
    """Give each call of a model the kind prefill, decode or -1, by the lengths of their inputs."""
    kind = np.full(len(lengths), -1)
    for first, stop in _generations(lengths.tolist()):
        kind[first], kind[first + 1 : stop] = _PREFILL, _DECODE
    return kind


def _generations(lengths: list[int]) -> Iterator[tuple[int, int]]:
    """Yield the first call of each generated text, and the call after its last."""

    def stop_of(at: int, growth: int) -> int:
        while at + 1 < len(lengths) and lengths[at + 1] == lengths[at] + growth:
            at += 1
        return at + 1

    first = 0
    while first + 1 < len(lengths):
        is_cached = lengths[first] > 1 and lengths[first + 1] == 1
        stop = stop_of(first + 1, 0) if is_cached else stop_of(first, 1)
        if stop - first <= (_FEWEST_SINGLE_TOKENS if is_cached else _FEWEST_GROWING_INPUTS):
            first += 1
            continue
        # With no cache the model gets the whole text each time, until that fills its context.
        stop = stop if is_cached else stop_of(stop - 1, 0)
        yield first, stop
        first = stop


def _cut_at(steps: StepIntervals, forwards: Calls, kind: Array) -> StepIntervals:
    step = containing(steps, forwards.start)
    start = np.where(np.diff(step, prepend=-1) != 0, steps.start[step], forwards.start)
    end = np.minimum(np.append(start[1:], steps.end[-1]), steps.end[step])
    is_last = np.append(kind[1:], -1) != _DECODE  # A text's last step also holds whatever the program did next.
    samples = np.where(forwards.batch >= 0, forwards.batch, steps.samples[step])
    return StepIntervals(start, end, step, samples, is_last, kind).take(kind >= 0)


def _in_place_of(steps: StepIntervals, tokens: StepIntervals, calls: Calls) -> StepIntervals:
    """Cut the tokens out of the steps.

    What is left of a step stays one if a model runs in it. If it only loads the prompt, it joins the prefill.
    """
    cuts = distinct(np.concatenate([steps.start, steps.end, tokens.start, tokens.end]))
    step = containing(steps, cuts[:-1])
    is_left = (step >= 0) & (containing(tokens, cuts[:-1]) < 0)
    whole, left = steps.take(step[is_left]), steps.take(step[is_left])
    left.start, left.end = cuts[:-1][is_left], cuts[1:][is_left]
    stays = (left.start == whole.start) & (left.end == whole.end)
    stays |= holding(left, calls.start[np.isin(calls.call, (Call.FORWARD, Call.BACKWARD, Call.OPTIMIZER))])
    loads = ~stays & holding(left, calls.start[calls.call == Call.FETCH]) & np.isin(left.end, tokens.start)
    tokens.start[np.searchsorted(tokens.start, left.end[loads])] = left.start[loads]
    result = sorted_by_start(joined(left.take(stays), tokens))
    result.number = np.arange(len(result))
    return result


def _sequence_length(inputs: Inputs) -> int:
    """Return the length of an embedding's indices, or 0 if they are not laid out as sequences by tokens."""
    match json.loads(inputs.shapes or "null"):
        case [_, [_, int(tokens)], *_] if 0 < tokens < 1 << 32:
            return tokens
    return 0
