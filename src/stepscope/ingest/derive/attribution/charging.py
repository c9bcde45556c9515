"""Decides which of the nested operators is charged with a piece of work, so that it counts once."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass

import numpy as np

from stepscope.costs.evaluation import formula_for
from stepscope.costs.formulas.free import only_delegates
from stepscope.costs.model import CostedCall, Family
from stepscope.ingest.derive.attribution.autograd import BackwardLinks
from stepscope.ingest.derive.attribution.costing import Costing
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.recording import Events, Recording
from stepscope.store.arrays import Array, distinct, pick, where_value

_NEARLY_ALL = 0.9
_COMPILING = {
    *("entire_frame_compile", "entire_backward_compile", "_compile.compile_inner (dynamo_timed)"),
    *("_compile.<locals>.compile_inner (dynamo_timed)", "backward._backward_impl (dynamo_timed)"),
}
_PRODUCTS = ("aten::mm", "aten::bmm", "aten::matmul")
_PRIMAL = "aten::_fw_primal"
_DISPATCH_MODE = "PythonDispatchMode"
_SAVING = ("aten::detach", "detach", _DISPATCH_MODE)  # all that shows of saving a tensor, or of reusing a saved result
_IN_PYTHON = {_DISPATCH_MODE, "PythonSubclass"}
_ALLOCATING = ("aten::empty", "aten::empty_strided", "aten::empty_permuted", "aten::as_strided")


@dataclass
class Charges:
    """Each array has an entry per event, with -1 for none."""

    prices: list[CostedCall]
    price: Array  # into `prices`, for the events that are charged
    charged_to: Array  # the charged event whose formula includes this one
    delegates: Array  # whether it is known to leave all work to the events inside it
    without_data: Array  # the rows of charged events whose tensors held no data, so that their work never ran

    def flops(self) -> Array:
        """Return the FLOPs that are charged to each event, with 0 where none are or they are unknown."""
        return np.array([*(each.cost.flops or 0 for each in self.prices), 0], np.int64).take(self.price)


def charge(recording: Recording, tree: Tree, backward: BackwardLinks, launches: Launches | None) -> Charges:
    pricing = Costing(recording, launches)
    price = pricing.price
    if _COMPILING & recording.names.keys():  # the compiler traces operators on tensors that hold no data
        price[tree.nearest(where_value(recording.names, recording.events.code, _COMPILING.__contains__)) >= 0] = -1
    if len(pricing.prices) == 1:
        return Charges([], price, price, np.zeros(len(price), bool), np.empty(0, np.intp))
    tree = _with_tangents_apart(recording, tree)
    charged_to = _charged_ancestors(recording, tree, pricing)
    if pricing.price_like_forward(pick(charged_to, backward.forward)):
        charged_to = _charged_ancestors(recording, tree, pricing)
    delegates = (price >= 0) | where_value(recording.names, recording.events.code, only_delegates)
    price[charged_to != np.arange(len(price), dtype=np.int32)] = -1
    price[_never_computed(recording, tree, backward, price > 0)] = 0  # only now, or their wrappers would be charged
    without_data = _without_data(recording, tree, charged_to)
    return Charges(pricing.prices, price, charged_to, delegates & (charged_to < 0), without_data)


def _without_data(recording: Recording, tree: Tree, charged_to: Array) -> Array:
    """A trace has no tensor's device, but an operator on meta or fake tensors shows that it only made a result.

    On the meta device a product calls `new_empty`, and other operators call primitives that do nothing but allocate.
    For fake tensors, the Python that takes the call itself allocates the result and detaches it.
    """
    names, code = recording.names, recording.events.code

    def called(test: Callable[[str], bool]) -> Array:
        return where_value(names, code, test)

    def callers_of(name: str) -> Array:
        return distinct(tree.parent[called(name.__eq__) & (tree.parent >= 0)])

    signs = [np.empty(0, np.intp)]
    if "aten::new_empty" in names:
        callers = callers_of("aten::new_empty")
        products = {name for name in names if (formula := formula_for(name)) and formula.family.is_matrix_work}
        signs.append(callers[where_value(names, code[callers], products.__contains__)])
    if any(name.startswith("prims::") for name in names):
        does_no_more = tree.totals((~called(_ALLOCATING.__contains__)).astype(np.int32)) == 1
        signs.append(np.flatnonzero(called(lambda name: name.startswith("prims::")) & does_no_more))
    if _IN_PYTHON & names.keys():
        callers = np.intersect1d(callers_of("aten::empty_strided"), callers_of("aten::detach"))
        is_faking = np.zeros(len(code), bool)
        is_faking[callers[where_value(names, code[callers], _IN_PYTHON.__contains__)]] = True
        signs.append(np.flatnonzero(tree.nearest(is_faking) >= 0))
    owners = distinct(charged_to[np.concatenate(signs)])
    owners = owners[owners >= 0]
    # A range with a formula of the user's can hold real work beside such a call.
    rows: Array = owners[where_value(names, code[owners], lambda name: name.startswith("aten::"))]
    return rows


def _with_tangents_apart(recording: Recording, tree: Tree) -> Tree:
    """In forward-mode AD an operator computes its result and then, from `_fw_primal` on, calls others for its tangent.

    Those are further work, so they move out to stand beside it.
    """
    if _PRIMAL not in recording.names:
        return tree
    primals = np.flatnonzero(where_value(recording.names, recording.events.code, lambda name: name == _PRIMAL))
    primals = primals[tree.parent[primals] >= 0]
    count = len(tree.parent)
    first = np.full(count + 1, count)  # the spare place is for events without a parent
    np.minimum.at(first, tree.parent[primals], primals)
    is_operator = where_value(recording.names, recording.events.code, lambda name: name.startswith("aten::"))
    is_tangent = (np.arange(count) > first[tree.parent]) & is_operator[tree.parent]
    apart = copy(tree)
    apart.parent = np.where(is_tangent, tree.parent[tree.parent], tree.parent)
    apart.levels = [np.flatnonzero(apart.parent < 0), *(each[apart.parent[each] >= 0] for each in tree.levels[1:])]
    return apart


def _charged_ancestors(recording: Recording, tree: Tree, pricing: Costing) -> Array:
    """For each event, the outermost one around it that has a formula and does that work itself."""
    price = pricing.price
    weight = np.array([*(each.family.weight for each in pricing.prices), -1], np.int8).take(price)
    is_wrapper = np.array([*(each.is_wrapper for each in pricing.prices), False]).take(price)
    heaviest_inside = np.full(len(price), -1, np.int8)
    for level in reversed(tree.levels[1:]):
        np.maximum.at(
            heaviest_inside, tree.parent.take(level), np.maximum(heaviest_inside.take(level), weight.take(level))
        )
    hands_over = is_wrapper & (heaviest_inside >= np.maximum(weight, 1))
    hands_over[_dispatched_again(recording, tree, pricing)] = True
    charged_to = np.where((price >= 0) & ~hands_over, np.arange(len(price), dtype=np.int32), np.int32(-1))
    for level in tree.levels[1:]:
        outer = charged_to.take(tree.parent.take(level))
        charged_to[level] = np.where(outer >= 0, outer, charged_to.take(level))
    return charged_to


def _dispatched_again(recording: Recording, tree: Tree, pricing: Costing) -> Array:
    """Autocast, sharded tensors and vmap call an operator again, with the types and shapes that really run."""
    price, code = pricing.price, recording.events.code
    inner = np.flatnonzero(price > 0)
    outer = pick(tree.nearest(price > 0), tree.parent[inner])
    inner, outer = inner[outer >= 0], outer[outer >= 0]
    is_batched = where_value(pricing.prices, price[outer], lambda each: each.family is Family.MATMUL)
    is_batched &= where_value(recording.names, code[inner], _PRODUCTS.__contains__)
    again: Array = outer[(code[inner] == code[outer]) | is_batched]
    return again


def _never_computed(recording: Recording, tree: Tree, backward: BackwardLinks, is_charged: Array) -> Array:
    """Calls that checkpointing answered with a saved result, or broke off once they had saved their inputs.

    Many real calls have nothing inside them either, so one counts as broken off only if the same call has something
    inside it wherever else it is made.
    """
    events, names = recording.events, recording.names
    is_again = recomputed(events, tree, backward)
    if not (is_again.any() or _DISPATCH_MODE in names):
        return is_again
    does_something = ~where_value(names, events.code, _SAVING.__contains__)
    is_empty = tree.totals(does_something.astype(np.int32)) == 1
    is_empty &= where_value(names, events.code, lambda name: name.startswith("aten::"))
    is_answered = np.zeros(len(events) + 1, bool)  # the spare place is for a mode without a parent
    is_answered[tree.parent[where_value(names, events.code, lambda name: name == _DISPATCH_MODE)]] = True
    suspects = np.flatnonzero(is_charged & is_empty & is_again)
    broken_off = suspects[_is_among(events, suspects, ~is_again) & ~_is_among(events, suspects, ~is_again & is_empty)]
    return np.concatenate([broken_off, np.flatnonzero(is_charged & is_empty & is_answered[:-1])])


def _is_among(events: Events, rows: Array, others: Array) -> Array:
    """Whether each row has the name and the arguments of one of the others."""
    own, theirs = ((events.code[each].astype(np.int64) << 32) + events.inputs[each] for each in (rows, others))
    return np.isin(own, distinct(theirs))


def recomputed(events: Events, tree: Tree, backward: BackwardLinks) -> Array:
    """Which events are forward work that backward ran again, as activation checkpointing makes it do.

    Autograd numbers an operator only while it records a graph. In backward it does that to recompute, or for a
    second derivative, and only in that case is the graph run after the node has ended.
    """
    node = backward.node
    is_inside = (node >= 0) & (events.forward_thread <= 0) & (node != np.arange(len(node)))
    is_numbered = is_inside & (events.sequence >= 0)
    # Early versions of torch numbered every operator.
    if not is_numbered.any() or len(distinct(node[is_numbered])) >= _NEARLY_ALL * len(distinct(node[is_inside])):
        return np.zeros(len(node), bool)
    later = np.flatnonzero((backward.forward >= 0) & (events.sequence >= 0))
    maker = node[backward.forward[later]]
    is_numbered &= ~np.isin(node, maker[(maker >= 0) & (events.start[later] >= events.end[maker])])
    found: Array = tree.nearest(is_numbered) > node
    # A node recomputes before it does its own work, so a forward call that comes that early ran under no_grad.
    until = np.full(len(node), np.iinfo(np.int64).min)
    np.maximum.at(until, node[is_numbered], events.start[is_numbered])
    early = np.flatnonzero(is_inside & ~found & (events.end <= until[node]))
    found[early[_is_among(events, early, (node < 0) & (events.sequence < 0))]] = True
    return found
