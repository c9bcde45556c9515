"""Finds a loop in a trace that has no other sign of steps.

A model's layers repeat too, and false steps are worse than none. So a pass must hold every kind of the model's work,
and something that layers lack, such as a choice of token. A weaker sign will do if no work is left over.
"""

import re
from collections.abc import Iterator

import numpy as np

from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.filters import rows_by_start
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.recording import DeviceKind, EventKind, Recording
from stepscope.store.arrays import Array, distinct, sum_by, where_value
from stepscope.store.intervals import Intervals, times_of

# These patterns match the names of both operators and kernels.
MODEL_WORK = re.compile(
    r"mm(?![a-z])|matmul|linear|conv(?!er)|einsum|embedding|attention|lstm|gru|rnn|gemv|nvjet|flash|fmha|^Cijk_"
    r"|^Torch-Compiled Region|^CompiledFunction$|GraphLaunch",
    re.IGNORECASE,
)
_ATTENDS = re.compile(r"attention|bmm")
_CONVOLVES, _IS_DENSE = re.compile(r"^aten::conv"), re.compile(r"^aten::(?:linear|addmm)$")
_CHOOSES = re.compile(r"^aten::(?:argmax|multinomial)$")
_LOOKUP = re.compile(r"^aten::embedding(?:_bag)?$")
_ONCE_IN_A_PASS = re.compile(
    r"^aten::(?:argmax|multinomial|randn?|randint)$|_loss|DeviceSynchronize|GraphLaunch|DtoH"
    r"|^Torch-Compiled Region: 0/|multi_tensor_apply"
)
_MOST_IN_A_PASS = 8  # The name by which passes are cut may occur this often in each.
_MOST_NAMES = 64
_MOST_IN_A_LAYER, _MANY_LAYERS = 12, 10
_ALIKE = 2 / 3


def repeated_passes(recording: Recording, tree: Tree, launches: Launches, thread: int) -> Intervals:
    """Find the passes of a model from the thread's operators, or else from the device's work."""
    events, names = recording.events, list(recording.names)
    is_operator = (events.thread == thread) & (events.kind == EventKind.OPERATOR)
    if not is_operator.any():
        return _of_kernels(recording, launches)
    is_call = is_operator | ((events.thread == thread) & (events.kind == EventKind.RUNTIME))
    outermost = tree.nearest(tree.outermost(is_call))
    code = events.code.copy()
    reads = (recording.device_events.kind == DeviceKind.COPY) & (launches.call >= 0)
    code[launches.call[reads]] = recording.device_events.code[reads]  # Only the copy says which way it goes.
    rows = np.flatnonzero(is_call)
    calls = distinct(outermost[rows])
    call = np.searchsorted(calls, outermost[rows])
    return _passes(names, code[rows], call, events.code[calls], times_of(events, calls))


def _of_kernels(recording: Recording, launches: Launches) -> Intervals:
    events, work, names = recording.events, recording.device_events, list(recording.names)
    if not (launches.call >= 0).any():
        rows = np.flatnonzero(work.device == work.device[:1])
        return _passes(names, work.code[rows], np.arange(len(rows)), work.code[rows], times_of(work, rows))
    calls = rows_by_start(events, events.kind == EventKind.RUNTIME)
    # A call goes by the name of what it launched. A graph's has many kernels, by which graphs are told apart.
    code, is_graph = events.code.copy(), where_value(names, events.code, lambda name: "GraphLaunch" in name)
    code[launches.call[launches.call >= 0]] = work.code[launches.call >= 0]
    graphs, which = np.unique(sum_by(launches.call, work.code + 1, len(events))[is_graph], return_inverse=True)
    code[is_graph] = len(names) + which
    names += ["GraphLaunch"] * len(graphs)
    return _passes(names, code[calls], np.arange(len(calls)), code[calls], times_of(events, calls))


def _passes(names: list[str], code: Array, call: Array, code_of_call: Array, calls: Intervals) -> Intervals:
    """`code` has each event's name in order of time, and `call` the outermost call that it lies in."""
    kept = where_value(names, code, lambda name: MODEL_WORK.search(name) or _ONCE_IN_A_PASS.search(name))
    work = _Work(names, code[kept], call[kept])
    if len(firsts := distinct(work.call[work.is_model][work.first_of_each_pass()])) < 2:
        return Intervals()
    model_calls = distinct(work.call[work.is_model])
    gaps = firsts - np.append(-1, model_calls)[np.searchsorted(model_calls, firsts)] - 1
    # The calls that lead up to the first pass as they do to the second prepare its input.
    firsts -= _common_prefix(*(code_of_call[first - gaps.min() : first][::-1] for first in firsts[:2]))
    # The last pass goes on for as long as it does what the one before did.
    last, former = (model_calls[np.searchsorted(model_calls, firsts[at]) :] for at in (-1, -2))
    size = min(len(former) - len(last), len(last))
    ending = code_of_call[former[size - 1] : firsts[-1]]
    stops = np.append(firsts[1:], last[size - 1] + max(_common_prefix(code_of_call[last[size - 1] :], ending), 1))
    start = calls.start[firsts]
    return Intervals(start, np.minimum(calls.end[stops - 1], np.append(start[1:], calls.end.max())))


def _common_prefix(one: Array, other: Array) -> int:
    return int(np.append(one[: len(other)] != other[: len(one)], True).argmax())


class _Work:
    """The model's work and the signs of a pass, in order. Cuts are positions in it, one in each pass."""

    def __init__(self, names: list[str], code: Array, call: Array) -> None:
        self._names, self.code, self.call = names, code, call
        self.is_model, self._is_lookup = (where_value(names, code, pattern.search) for pattern in (MODEL_WORK, _LOOKUP))
        self._model_before = np.cumsum(self.is_model) - self.is_model
        # Sums of random weights are equal where two stretches have the same names in the same places.
        weights = np.where(self.is_model, np.random.default_rng(0).integers(1, 1 << 30, len(names))[code], 0)
        self._sums_before = [np.cumsum(each) - each for each in (weights, weights * self._model_before)]

    def first_of_each_pass(self) -> Array:
        """Return where each pass begins, as a position among the model's work. The shortest repetition counts."""
        total = int(self.is_model.sum())
        for cuts, has_layers in sorted(self._candidate_cuts(), key=lambda each: -len(each[0])):
            is_commonest = self._commonest_stretches(cuts)
            unit = slice(*cuts[is_commonest.argmax() :][:2])
            size, at = int(self.is_model[unit].sum()), int(self._model_before[unit.start])
            if (
                is_commonest.mean() >= _ALIKE
                and size * len(cuts) > total / 2
                and self._is_a_pass(unit, has_layers, total % size == 0)
            ):
                # Work that is left over may end a pass in which the trace began. A lookup begins the next.
                start = int(self._is_lookup[self.is_model].argmax()) if total % size else 0
                firsts = self._model_before[cuts] - (at - start) % size
                firsts = np.concatenate([firsts[:1] - size, firsts, firsts[-1:] + size])
                return firsts.compress((firsts >= 0) & (firsts + size <= total))
        return np.empty(0, np.int64)

    def _candidate_cuts(self) -> Iterator[tuple[Array, bool]]:
        """Yield cuts at every so many of one name, with False, and at breaks in a long row of layers, with True."""
        counts = np.bincount(self.code)
        for name in [name for name in np.argsort(counts, kind="stable") if counts[name] > 1][:_MOST_NAMES]:
            places = np.flatnonzero(self.code == name)
            yield from ((places[::stride], False) for stride in range(1, min(_MOST_IN_A_PASS + 1, len(places))))
            breaks = np.flatnonzero(~self._commonest_stretches(places))
            if len(breaks) > 2 and np.ptp(np.diff(breaks)) == 0 and breaks[1] - breaks[0] >= _MANY_LAYERS:
                yield places[breaks], True

    def _commonest_stretches(self, cuts: Array) -> Array:
        """Mark the stretches between cuts that hold the commonest sequence of the model's work."""
        plain, placed = (np.diff(sums[cuts]) for sums in self._sums_before)
        marks = placed - plain * (self._model_before[cuts[:-1]] - 1)
        _, which, alike = np.unique(marks, return_inverse=True, return_counts=True)
        is_commonest: Array = which == alike.argmax()
        return is_commonest

    def _is_a_pass(self, unit: slice, has_layers: bool, leaves_nothing_over: bool) -> bool:
        names = [self._names[code] for code in distinct(self.code[unit]).tolist()]

        def has(pattern: re.Pattern[str]) -> bool:
            return any(map(pattern.search, names))

        if not np.isin(self.code[self.is_model], self.code[unit]).all():
            return has(_LOOKUP) and has(_CHOOSES)  # This is decoding, after an encoder of another kind.
        lookups, calls = int(self._is_lookup[unit].sum()), len(distinct(self.call[unit]))
        # Some transformers look positions up in each layer.
        embeds = 0 < lookups < calls and not (has(_ATTENDS) and calls <= _MOST_IN_A_LAYER * lookups)
        has_a_head = has(_CONVOLVES) and has(_IS_DENSE)
        return has(_ONCE_IN_A_PASS) or (leaves_nothing_over and (has_layers or embeds or has_a_head))
