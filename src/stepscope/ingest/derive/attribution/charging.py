"""Decides which of the nested operators is charged with a piece of work, so that it counts once."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np

from stepscope.costs.arguments import decode
from stepscope.costs.evaluation import evaluate, formula_for
from stepscope.costs.formulas.free import only_delegates
from stepscope.costs.formulas.pointwise import OPERATIONS, SAVE_A_RESULT
from stepscope.costs.lengths import step_lengths
from stepscope.costs.model import Context, CostedCall, Family
from stepscope.ingest.derive.attribution.autograd import BackwardLinks, is_called_like, recomputed
from stepscope.ingest.derive.attribution.costing import VIEW, Costing, has_built_in
from stepscope.ingest.derive.attribution.recomputation import SAVING
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.filters import name_starts_with, named
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.recording import Recording
from stepscope.store.arrays import Array, distinct, distinct_rows, pick, where_value

COMPILING = {
    "entire_frame_compile",
    "entire_backward_compile",
    "_compile.compile_inner (dynamo_timed)",
    "_compile.<locals>.compile_inner (dynamo_timed)",
    "backward._backward_impl (dynamo_timed)",
}
_PRODUCTS = ("aten::mm", "aten::bmm", "aten::matmul")
_PRIMAL = "aten::_fw_primal"
_DISPATCH_MODE = "PythonDispatchMode"
# These are all that shows of saving a tensor, or of reusing a saved result.
_SAVING = (*SAVING, _DISPATCH_MODE)
_IN_PYTHON = {_DISPATCH_MODE, "PythonSubclass"}
_LONGEST_STOP_NS = 200_000  # Breaking a call off takes no longer than this, whatever its size.
_ALLOCATING = ("aten::empty", "aten::empty_strided", "aten::empty_permuted", "aten::as_strided")


@dataclass
class Charges:
    """Which events are charged, and with what. All arrays but the last have an entry per event."""

    calls: list[CostedCall]  # the distinct costs, of which the first is that of a view
    index: Array  # a position in `calls`, for the events that are charged
    charged_to: Array  # the charged event whose formula includes this one
    delegates: Array  # whether the event is known to leave all work to those inside it
    without_data: Array  # the rows of charged events whose tensors held no data, so that their work never ran

    def flops(self) -> Array:
        """Return the FLOPs that are charged to each event, with 0 where none are or they are unknown."""
        return np.array([*(each.cost.flops or 0 for each in self.calls), 0], np.int64).take(self.index)


def charge(
    recording: Recording,
    tree: Tree,
    backward: BackwardLinks,
    launches: Launches | None,
    known: Mapping[int, CostedCall] = {},
    delegating: Sequence[int] = (),
) -> Charges:
    """`known` has the costs of events that need no formula, and `delegating` events that do no work themselves."""
    costing = Costing(recording, tree, launches, known)
    index = costing.index
    is_compiling = tree.nearest(named(recording, COMPILING.__contains__)) >= 0
    index[is_compiling] = -1  # The compiler traces operators on tensors that hold no data.
    if len(costing.calls) == 1:
        return Charges([], index, index, np.zeros(len(index), bool), np.empty(0, np.intp))
    tree = _with_tangents_apart(recording, tree)
    charged_to = _charged_ancestors(recording, tree, costing)
    if costing.cost_like_forward(pick(charged_to, backward.forward)):
        charged_to = _charged_ancestors(recording, tree, costing)
    delegates = (index >= 0) | named(recording, only_delegates) | is_compiling
    delegates[list(delegating)] = True
    index[charged_to != np.arange(len(index), dtype=np.int32)] = -1
    # Calls that never ran become free only now, or their wrappers would have been charged in their place.
    index[_never_computed(recording, tree, backward, index > 0)] = 0
    without_data = _without_data(recording, tree, charged_to)
    return Charges(costing.calls, index, charged_to, delegates & (charged_to < 0), without_data)


def charge_by_lengths(recording: Recording, tree: Tree, charges: Charges) -> Charges:
    """Charge the attention over a cache that lies inside a server's label of the sequences' lengths."""
    events, is_label = recording.events, named(recording, step_lengths)
    if not is_label.any():
        return charges
    label = tree.nearest(is_label)
    is_open = (label >= 0) & (charges.charged_to < 0) & (events.inputs >= 0)
    rows = np.flatnonzero(has_built_in(recording, (Context.LENGTHS,)) & is_open)
    names, inputs = list(recording.names), list(recording.inputs)
    combinations, which = distinct_rows((events.code[rows], events.inputs[rows], events.code[label[rows]]))
    calls, positions = list(charges.calls) or [VIEW], []
    for code, its_inputs, its_label in combinations.tolist():
        formula = formula_for(names[code])
        assert formula
        cost = evaluate(names[code], formula.given(step_lengths(names[its_label])), decode(*inputs[its_inputs]))
        positions.append(len(calls) if cost else -1)
        if cost:
            calls.append(CostedCall(cost, formula.family))
    index = np.full(len(events), -1, np.int32)
    index[rows] = np.array(positions, np.int32)[which]
    owner = tree.nearest(tree.outermost(index >= 0))
    is_taken = owner >= 0
    index = np.where(is_taken, np.where(owner == np.arange(len(owner)), index, -1), charges.index)
    charged_to = np.where(is_taken, owner, charges.charged_to)
    return Charges(calls, index, charged_to, charges.delegates & ~is_taken, charges.without_data)


def _with_tangents_apart(recording: Recording, tree: Tree) -> Tree:
    """Move the operators that compute a tangent out to stand beside their caller, since they are further work.

    In forward-mode AD an operator computes its result and then, from `_fw_primal` on, calls others for its tangent.
    """
    if _PRIMAL not in recording.names:
        return tree
    primals = np.flatnonzero(named(recording, _PRIMAL.__eq__))
    primals = primals[tree.parent[primals] >= 0]
    count = len(tree.parent)
    first = np.full(count + 1, count)  # The spare place is for events without a parent.
    np.minimum.at(first, tree.parent[primals], primals)
    is_operator = name_starts_with(recording, "aten::")
    is_tangent = (np.arange(count) > first[tree.parent]) & is_operator[tree.parent]
    apart = copy(tree)
    apart.parent = np.where(is_tangent, tree.parent[tree.parent], tree.parent)
    apart.levels = [np.flatnonzero(apart.parent < 0), *(each[apart.parent[each] >= 0] for each in tree.levels[1:])]
    return apart


def _charged_ancestors(recording: Recording, tree: Tree, costing: Costing) -> Array:
    """Return for each event the outermost one around it that has a formula and does that work itself."""
    index = costing.index
    weight = np.array([*(each.family.weight for each in costing.calls), -1], np.int8).take(index)
    is_wrapper = where_value(costing.calls, index, lambda each: each.is_wrapper)
    heaviest_inside = np.full(len(index), -1, np.int8)
    for level in reversed(tree.levels[1:]):
        heaviest = np.maximum(heaviest_inside.take(level), weight.take(level))
        np.maximum.at(heaviest_inside, tree.parent.take(level), heaviest)
    hands_over = is_wrapper & (heaviest_inside >= np.maximum(weight, 1))
    hands_over[_dispatched_again(recording, tree, costing)] = True
    charged_to = np.where((index >= 0) & ~hands_over, np.arange(len(index), dtype=np.int32), np.int32(-1))
    for level in tree.levels[1:]:
        outer = charged_to.take(tree.parent.take(level))
        charged_to[level] = np.where(outer >= 0, outer, charged_to.take(level))
    return charged_to


def _dispatched_again(recording: Recording, tree: Tree, costing: Costing) -> Array:
    """Find the operators that autocast, sharded tensors or vmap call again, with the types and shapes that run."""
    index, code = costing.index, recording.events.code
    inner = np.flatnonzero(index > 0)
    outer = pick(tree.nearest(index > 0), tree.parent[inner])
    inner, outer = inner[outer >= 0], outer[outer >= 0]
    is_batched = where_value(costing.calls, index[outer], lambda each: each.family is Family.MATMUL)
    is_batched &= where_value(recording.names, code[inner], _PRODUCTS.__contains__)
    return outer.compress((code[inner] == code[outer]) | is_batched)


def _never_computed(recording: Recording, tree: Tree, backward: BackwardLinks, is_charged: Array) -> Array:
    """Find the calls that checkpointing answered with a saved result, or broke off once they had saved their inputs.

    Many real calls have nothing inside them either, so one counts as broken off only if the same call has something
    inside it wherever else it is made.
    """
    events = recording.events
    is_again = recomputed(events, tree, backward)
    if not (is_again.any() or _DISPATCH_MODE in recording.names):
        return is_again
    does_something = ~named(recording, _SAVING.__contains__)
    is_empty = (tree.totals(does_something.astype(np.int32)) == 1) & name_starts_with(recording, "aten::")
    is_answered = np.zeros(len(events) + 1, bool)  # The spare place is for a mode without a parent.
    is_answered[tree.parent[named(recording, _DISPATCH_MODE.__eq__)]] = True
    empty = np.flatnonzero(is_charged & is_empty & is_again)
    is_broken_off = is_called_like(events, empty, ~is_again) & ~is_called_like(events, empty, ~is_again & is_empty)
    is_broken_off |= _is_stopped_pointwise(recording, backward, empty, is_again)
    return np.concatenate([empty[is_broken_off], np.flatnonzero(is_charged & is_empty & is_answered[:-1])])


def _is_stopped_pointwise(recording: Recording, backward: BackwardLinks, rows: Array, is_again: Array) -> Array:
    """On a CPU a pointwise call has nothing inside it anyway, so go by where recomputation stops.

    That is in its last call, if this repeats the operator whose node asked for it and saves only its inputs. With
    `early_stop=False` such a call does compute, which only its length shows.
    """
    events, node = recording.events, backward.node
    numbered = np.flatnonzero(is_again & (events.sequence >= 0) & ~named(recording, _SAVING.__contains__))
    last = np.full(len(events), -1)
    np.maximum.at(last, node[numbered], numbered)
    forward, length = backward.forward[rows], events.end - events.start
    saves_inputs = {f"aten::{name}" for name in OPERATIONS.keys() - SAVE_A_RESULT}
    is_stopped: Array = where_value(recording.names, events.code[rows], saves_inputs.__contains__)
    is_stopped &= (rows == last[node[rows]]) & (pick(events.code, forward) == events.code[rows])
    is_stopped &= (length[forward] < 2 * _LONGEST_STOP_NS) | (2 * length[rows] < length[forward])
    return is_stopped


def _without_data(recording: Recording, tree: Tree, charged_to: Array) -> Array:
    """Find the charged operators that ran on meta or fake tensors, which show that they only made a result.

    A trace has no tensor's device. On the meta device a product calls `new_empty`, and other operators call
    primitives that do nothing but allocate. For fake tensors, the Python that takes the call allocates the result
    and detaches it.
    """
    names, code = recording.names, recording.events.code

    def callers_of(name: str) -> Array:
        return distinct(tree.parent[named(recording, name.__eq__) & (tree.parent >= 0)])

    signs = [np.empty(0, np.intp)]
    if "aten::new_empty" in names:
        callers = callers_of("aten::new_empty")
        products = {name for name in names if (formula := formula_for(name)) and formula.family.is_matrix_work}
        signs.append(callers[where_value(names, code[callers], products.__contains__)])
    if any(name.startswith("prims::") for name in names):
        does_no_more = tree.totals((~named(recording, _ALLOCATING.__contains__)).astype(np.int32)) == 1
        signs.append(np.flatnonzero(name_starts_with(recording, "prims::") & does_no_more))
    if _IN_PYTHON & names.keys():
        callers = np.intersect1d(callers_of("aten::empty_strided"), callers_of("aten::detach"))
        is_faking = np.zeros(len(code), bool)
        is_faking[callers[where_value(names, code[callers], _IN_PYTHON.__contains__)]] = True
        signs.append(np.flatnonzero(tree.nearest(is_faking) >= 0))
    owners = distinct(charged_to[np.concatenate(signs)])
    owners = owners[owners >= 0]
    # A range with a formula of the user's can hold real work beside such a call.
    return owners.compress(where_value(names, code[owners], lambda name: name.startswith("aten::")))
