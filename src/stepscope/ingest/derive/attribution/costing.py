"""Applies the formulas to a recording's events, once for each distinct operator and arguments."""

import json
from collections import Counter
from collections.abc import Callable, Container, Mapping
from functools import cache

import numpy as np

from stepscope.contract.warnings import FORMULA_FAILED
from stepscope.costs import evaluation, user
from stepscope.costs.arguments import NO_INPUTS, RecordedInputs, decode
from stepscope.costs.evaluation import TensorInfo, aten_name, can_use_result, evaluate, evaluate_by_result, formula_for
from stepscope.costs.formulas.free import VIEWS
from stepscope.costs.kernel_names import element_type
from stepscope.costs.model import Context, CostedCall, Family, OpCost
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.filters import named
from stepscope.ingest.derive.nesting import Tree, nest
from stepscope.ingest.recording import EventKind, Inputs, Recording
from stepscope.store.arrays import Array, distinct_rows, per_used_value, pick, sum_by, where_value

VIEW = CostedCall(OpCost(0, 0), Family.FREE, is_wrapper=True)
_FOLLOWING = 8  # A convolution's result is looked for among this many operators from it on.
_TYPES = ("float16", "bfloat16", "float32", "float64")


class Costing:
    """Evaluates every event that has a formula. `index` holds each event's position in `calls`.

    Position 0 is for views, which cost nothing.
    """

    def __init__(
        self, recording: Recording, tree: Tree, launches: Launches | None, known: Mapping[int, CostedCall]
    ) -> None:
        self._recording, self._events = recording, recording.events
        self._names, self._inputs = list(recording.names), list(recording.inputs)
        self._formula = cache(formula_for)
        self._failures: Counter[str] = Counter()
        self.calls = [VIEW]
        self.index = np.full(len(self._events), -1, np.int32)
        self._has_shapes = where_value(self._inputs, self._events.inputs, lambda inputs: inputs.shapes)
        self._infos, self._info = _infer_tensor_info(recording, launches)
        # A graph is captured with stand-ins for the lengths of sequences, which its replays do not share.
        self._cost_by_arguments((None, Context.LENGTHS) if launches else (None,))
        self._cost_by_inner_calls(tree)
        self._cost_by_results()
        positions: dict[int, int] = {}
        for row, call in known.items():
            if positions.setdefault(id(call), len(self.calls)) == len(self.calls):
                self.calls.append(call)
            self.index[row] = positions[id(call)]
        if len(self.calls) > 1:  # Views alone would make a total of 0 out of nothing known.
            is_view = named(recording, lambda name: aten_name(name) in VIEWS)
            self.index[is_view & (self.index < 0)] = 0
        for failure, count in self._failures.items():
            recording.warn(FORMULA_FAILED, count, failure)

    def cost_like_forward(self, forward: Array) -> bool:
        """Cost the backward operators that have no shapes, as in PyProf's markers, and say whether any got a cost."""
        rows = np.flatnonzero((forward >= 0) & ~self._has_shapes)
        rows = rows[where_value(self._names, self._events.code[rows], evaluation.COSTED_FROM_FORWARD.__contains__)]

        def like(code: int, index: int, inputs: int) -> CostedCall | None:
            return evaluation.cost_from_forward(self._names[code], self.calls[index], self._decoded(inputs))

        of_forward = self.index[forward[rows]], self._events.inputs[forward[rows]]
        self._cost_distinct(rows, like, self._events.code[rows], *of_forward)
        return bool((self.index[rows] >= 0).any())

    def _cost_by_arguments(self, contexts: Container[Context | None]) -> None:
        events, recording, own = self._events, self._recording, _costed_by_user(self._recording)
        has_formula = named(recording, own.__contains__) | has_built_in(recording, contexts)
        has_formula &= self._has_shapes
        if own:  # An annotation need not have arguments.
            has_formula |= named(recording, own.__contains__, EventKind.ANNOTATION)
        rows = np.flatnonzero(has_formula)

        def by_arguments(code: int, inputs: int, info: int) -> CostedCall | None:
            name, recorded = self._names[code], self._decoded(inputs)
            if name in own:
                return self._by_user(name, recorded)
            formula = self._formula(name)
            assert formula
            cost = evaluate(name, formula, recorded, self._infos[info])
            return CostedCall(cost, formula.family, formula.is_wrapper) if cost else None

        self._cost_distinct(rows, by_arguments, events.code[rows], events.inputs[rows], self._info[rows])

    def _cost_by_inner_calls(self, tree: Tree) -> None:
        events = self._events
        is_outer = has_built_in(self._recording, (Context.INNER_CALLS,)) & self._has_shapes
        rows = np.flatnonzero(is_outer)
        if not len(rows):
            return
        outer = pick(tree.nearest(is_outer), tree.parent)
        inner = np.flatnonzero((outer >= 0) & self._has_shapes)
        # Calls that hold the same operators and arguments get the same digest, and only the first is looked into.
        random = np.random.default_rng(0)
        of_name, of_inputs = (random.integers(1 << 62, size=len(pool)) | 1 for pool in (self._names, self._inputs))
        digest = sum_by(outer[inner], of_name[events.code[inner]] * of_inputs[events.inputs[inner]], len(events))
        _, first, which = np.unique(digest[rows], return_index=True, return_inverse=True)

        def by_inner_calls(code: int, inputs: int, example: int) -> CostedCall | None:
            name, own = self._names[code], inner[outer[inner] == example]
            called = distinct_rows((events.code[own], events.inputs[own]))[0].tolist()
            formula = self._formula(name)
            assert formula
            calls = [(self._names[each], self._decoded(its_inputs)) for each, its_inputs in called]
            cost = evaluation.evaluate_by_inner_calls(name, formula, self._decoded(inputs), calls)
            return CostedCall(cost, formula.family, formula.is_wrapper) if cost else None

        self._cost_distinct(rows, by_inner_calls, events.code[rows], events.inputs[rows], rows[first][which])

    def _by_user(self, name: str, recorded: RecordedInputs) -> CostedCall | None:
        """A formula that is registered in this process comes before the results that the job stored."""
        if own := user.REGISTERED.get(name):
            cost = user.apply(own, recorded)
            if isinstance(cost, str):
                self._failures[f"The formula for {name} failed: {cost}"] += 1
            return CostedCall(cost, own.family) if isinstance(cost, OpCost) else None
        given = self._recording.given_costs[name].get(json.dumps(recorded))
        if not given or (given.flops is None and given.bytes is None):
            return None
        return CostedCall(OpCost(*given[:3]), Family.USER_MATRIX if given.is_matrix_work else Family.USER)

    def _cost_by_results(self) -> None:
        """Cost the convolutions whose strides were not recorded, from the inputs of the operators that follow."""
        recording, events = self._recording, self._events
        rows = np.flatnonzero(named(recording, can_use_result) & self._has_shapes & (self.index < 0))
        if not len(rows):
            return
        others = np.flatnonzero(self._has_shapes & named(recording, lambda name: name not in VIEWS, EventKind.OPERATOR))
        later_inputs = []
        for distance in range(1, _FOLLOWING):
            later = others[(np.searchsorted(others, rows) + distance).clip(max=len(others) - 1)]
            follows = (events.start[later] >= events.end[rows]) & (events.thread[later] == events.thread[rows])
            later_inputs.append(np.where(follows, events.inputs[later], -1))

        def by_result(code: int, inputs: int, info: int, *following: int) -> CostedCall | None:
            name, decoded = self._names[code], [self._decoded(each) for each in following]
            cost = evaluate_by_result(name, self._decoded(inputs), decoded, self._infos[info])
            formula = self._formula(name)
            return CostedCall(cost, formula.family, formula.is_wrapper) if cost and formula else None

        self._cost_distinct(rows, by_result, events.code[rows], events.inputs[rows], self._info[rows], *later_inputs)

    def _decoded(self, inputs: int) -> RecordedInputs:
        return decode(*self._inputs[inputs]) if inputs >= 0 else NO_INPUTS

    def _cost_distinct(self, rows: Array, cost_of: Callable[..., CostedCall | None], *keys: Array) -> None:
        """Call `cost_of` once for each distinct combination of the keys, which have an entry for each of the rows."""
        combinations, which = distinct_rows(keys)
        positions = []
        for combination in combinations.tolist():
            call = cost_of(*combination)
            positions.append(len(self.calls) if call else -1)
            if call:
                self.calls.append(call)
        self.index[rows] = np.array(positions, np.int32)[which]


def has_built_in(recording: Recording, contexts: Container[Context | None]) -> Array:
    """Mark the events whose built-in formula needs one of these contexts, and is not replaced by a user's."""
    own = _costed_by_user(recording)
    return named(recording, lambda name: name not in own and (found := formula_for(name)) and found.context in contexts)


def _costed_by_user(recording: Recording) -> set[str]:
    return user.REGISTERED.keys() | recording.given_costs.keys()


def _infer_tensor_info(recording: Recording, launches: Launches | None) -> tuple[list[TensorInfo | None], Array]:
    """Find out about tensors that a capture describes only in part, from kernels' names and from the job's log.

    Return a list of what was found, and each event's position in it. The list ends with None, for position -1.
    """
    events, work = recording.events, recording.device_events
    known = [*(TensorInfo(0, 0, each) for each in _TYPES), *(TensorInfo(*each) for each in recording.tensor_lists)]
    place = np.full(len(events), -1, np.int32)
    if not (work or recording.list_calls):
        return [*known, None], place
    lacks_types = where_value(recording.inputs, events.inputs, _lacks_types)
    if launches:
        rows = np.flatnonzero(pick(lacks_types, launches.operator, False))
        dtype = per_used_value(recording.names, work.code[rows], _place_of_type, -1)
        rows, dtype = rows[dtype >= 0], dtype[dtype >= 0]
        longest_last = np.argsort((work.end - work.start)[rows])
        place[launches.operator[rows[longest_last]]] = dtype[longest_last]
    if recording.list_calls:
        rows = np.flatnonzero(lacks_types)
        call = nest(recording.list_calls).innermost().at(events.thread[rows], events.start[rows])
        place[rows[call >= 0]] = len(_TYPES) + recording.list_calls.code[call[call >= 0]]
    return [*known, None], place


def _lacks_types(inputs: Inputs) -> bool:
    """NVTX markers give no types, and torch gives none for a list."""
    return bool(inputs.shapes) and (not (inputs.types or "").strip('[]", ') or "TensorList" in (inputs.types or ""))


def _place_of_type(kernel: str) -> int:
    dtype = element_type(kernel)
    return _TYPES.index(dtype) if dtype else -1
