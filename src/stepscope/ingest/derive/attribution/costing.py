"""Applies the formulas to a recording's events, once for each distinct operator and arguments."""

import json
from collections import Counter
from collections.abc import Callable
from functools import cache

import numpy as np

from stepscope.contract.warnings import FORMULA_FAILED
from stepscope.costs import evaluation, user
from stepscope.costs.arguments import NO_INPUTS, RecordedInputs, decode
from stepscope.costs.evaluation import TensorInfo, aten_name, can_use_result, evaluate, evaluate_by_result, formula_for
from stepscope.costs.formulas.free import VIEWS
from stepscope.costs.kernel_names import element_type
from stepscope.costs.model import CostedCall, Family, OpCost
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.nesting import nest
from stepscope.ingest.recording import EventKind, Inputs, Recording
from stepscope.store.arrays import Array, per_used_value, pick, where_value

_FOLLOWING = 8  # operators after a convolution, among which its result is looked for


class Costing:
    """`price` has, for each event, its place in `prices` or -1."""

    def __init__(self, recording: Recording, launches: Launches | None) -> None:
        self._recording, self._events = recording, recording.events
        self._names, self._inputs = list(recording.names), list(recording.inputs)
        self._formula = cache(formula_for)
        self._failures: Counter[str] = Counter()
        self.prices = [CostedCall(OpCost(0, 0), Family.FREE, is_wrapper=True)]
        self.price = np.full(len(self._events), -1, np.int32)
        self._has_shapes = where_value(self._inputs, self._events.inputs, lambda inputs: inputs.shapes)
        self._hints, self._hint = infer_tensor_info(recording, launches)
        self._price_by_arguments()
        self._price_by_results()
        if len(self.prices) > 1:  # views alone would make a total of 0 out of nothing known
            is_view = where_value(self._names, self._events.code, lambda name: aten_name(name) in VIEWS)
            self.price[is_view & (self.price < 0)] = 0
        for failure, count in self._failures.items():
            recording.warn(FORMULA_FAILED, count, failure)

    def price_like_forward(self, forward: Array) -> bool:
        """PyProf's markers give shapes to forward calls only. Says whether anything was priced."""
        rows = np.flatnonzero((forward >= 0) & ~self._has_shapes)
        rows = rows[where_value(self._names, self._events.code[rows], evaluation.COSTED_FROM_FORWARD.__contains__)]

        def like(code: int, price: int, inputs: int) -> CostedCall | None:
            return evaluation.cost_from_forward(self._names[code], self.prices[price], self._decoded(inputs))

        of_forward = self.price[forward[rows]], self._events.inputs[forward[rows]]
        self._price_distinct(rows, like, self._events.code[rows], *of_forward)
        return bool((self.price[rows] >= 0).any())

    def _price_by_arguments(self) -> None:
        events, recording = self._events, self._recording

        own = user.REGISTERED.keys() | recording.given_costs.keys()
        is_priced = where_value(self._names, events.code, lambda name: name in own or self._formula(name))
        is_priced &= self._has_shapes
        if own:  # an annotation need not have arguments
            is_priced |= where_value(self._names, events.code, own.__contains__) & (events.kind == EventKind.ANNOTATION)
        rows = np.flatnonzero(is_priced)

        def by_arguments(code: int, inputs: int, hint: int) -> CostedCall | None:
            name, recorded = self._names[code], self._decoded(inputs)
            if name in own:
                return self._by_user(name, recorded)
            formula = self._formula(name)
            assert formula
            cost = evaluate(name, formula, recorded, self._hints[hint])
            return cost and CostedCall(cost, formula.family, formula.is_wrapper)

        self._price_distinct(rows, by_arguments, events.code[rows], events.inputs[rows], self._hint[rows])

    def _by_user(self, name: str, recorded: RecordedInputs) -> CostedCall | None:
        """A formula registered here comes before the results that the job stored."""
        if own := user.REGISTERED.get(name):
            cost = user.apply(own, recorded)
            if isinstance(cost, str):
                self._failures[f"The formula for {name} failed: {cost}"] += 1
            return CostedCall(cost, own.family) if isinstance(cost, OpCost) else None
        given = self._recording.given_costs[name].get(json.dumps(recorded))
        if not given or (given.flops is None and given.bytes is None):
            return None
        return CostedCall(OpCost(*given[:3]), Family.USER_MATRIX if given.is_matrix_work else Family.USER)

    def _price_by_results(self) -> None:
        events = self._events
        rows = np.flatnonzero(
            where_value(self._names, events.code, can_use_result) & self._has_shapes & (self.price < 0)
        )
        if not len(rows):
            return
        is_free = where_value(self._names, events.code, VIEWS.__contains__)
        others = np.flatnonzero(self._has_shapes & (events.kind == EventKind.OPERATOR) & ~is_free)
        following = [
            others[(np.searchsorted(others, rows) + step).clip(max=len(others) - 1)] for step in range(1, _FOLLOWING)
        ]
        is_later = [
            (events.start[each] >= events.end[rows]) & (events.thread[each] == events.thread[rows])
            for each in following
        ]
        inputs = [np.where(later, events.inputs[each], -1) for each, later in zip(following, is_later, strict=True)]

        def by_result(code: int, own: int, hint: int, *later: int) -> CostedCall | None:
            name = self._names[code]
            cost = evaluate_by_result(
                name, self._decoded(own), [self._decoded(each) for each in later], self._hints[hint]
            )
            formula = self._formula(name)
            return cost and formula and CostedCall(cost, formula.family, formula.is_wrapper)

        self._price_distinct(rows, by_result, events.code[rows], events.inputs[rows], self._hint[rows], *inputs)

    def _decoded(self, inputs: int) -> RecordedInputs:
        return decode(*self._inputs[inputs]) if inputs >= 0 else NO_INPUTS

    def _price_distinct(self, rows: Array, price_of: Callable[..., CostedCall | None], *keys: Array) -> None:
        order = np.lexsort(keys)
        is_new = np.zeros(len(rows), bool)
        is_new[:1] = True
        for key in keys:
            is_new[1:] |= np.diff(key[order]) != 0
        places = []
        for distinct in zip(*(key[order[is_new]].tolist() for key in keys), strict=True):
            price = price_of(*distinct)
            places.append(len(self.prices) if price else -1)
            self.prices += [price] if price else []
        self.price[rows[order]] = np.array(places, np.int32)[np.cumsum(is_new) - 1]


# MERGED Finds out about tensors that a capture describes only in part.

_TYPES = ("float16", "bfloat16", "float32", "float64")


def infer_tensor_info(recording: Recording, launches: Launches | None) -> tuple[list[TensorInfo | None], Array]:
    """The distinct hints, and for each event its place among them. The last is None, for the place -1."""
    events, work = recording.events, recording.device_events
    known = [*(TensorInfo(0, 0, dtype) for dtype in _TYPES), *(TensorInfo(*each) for each in recording.tensor_lists)]
    place = np.full(len(events), -1, np.int32)
    if not (work or recording.list_calls):
        return [*known, None], place
    lacks_types = where_value(recording.inputs, events.inputs, _lacks_types)
    if launches:
        rows = np.flatnonzero(pick(lacks_types, launches.operator, False))
        named = per_used_value(recording.names, work.code[rows], _place_of_type, -1)
        rows, named = rows[named >= 0], named[named >= 0]
        longest_last = np.argsort((work.end - work.start)[rows])
        place[launches.operator[rows[longest_last]]] = named[longest_last]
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
