"""Ties each autograd node to the forward operator that created it, and finds recomputed and wasted work."""

import re
from dataclasses import dataclass

import numpy as np

from stepscope.ingest.derive.filters import group_slices, name_starts_with, named
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.recording import EVALUATES_A_NODE, EventKind, Events, Recording
from stepscope.store.arrays import Array, distinct, find, pick, where_value

_ACCUMULATE = "torch::autograd::AccumulateGrad"
_NEARLY_ALL = 0.9
# Until 2021, torch put no range around a node, and recorded it as a plain operator.
_BARE_NODE = re.compile(r"\w+Backward\d*|torch::autograd::\w+")
GRAPH_USES = ("unused", "needless", "partly_needless")


@dataclass
class BackwardLinks:
    """For each event, these hold the autograd node that it runs in, and that node's forward operator."""

    node: Array
    forward: Array


def link_backward(recording: Recording, tree: Tree) -> BackwardLinks:
    events = recording.events
    is_node = name_starts_with(recording, EVALUATES_A_NODE)
    if not is_node.any():
        is_node = named(recording, _BARE_NODE.fullmatch, EventKind.OPERATOR)
    nodes = np.flatnonzero(is_node)
    forward = np.full(len(events), -1, np.int32)
    for forward_thread in distinct(events.forward_thread[nodes]):
        alike = nodes[events.forward_thread[nodes] == forward_thread]
        forward[alike] = _creators(recording, alike, is_node)
    # AccumulateGrad has no forward, but the engine runs it right after the node that made its gradient.
    accumulates = where_value(recording.names, events.code[nodes], lambda name: _ACCUMULATE in name)
    producer = np.maximum.accumulate(np.where(accumulates, -1, nodes))
    forward[nodes[accumulates]] = pick(forward, producer[accumulates])
    node = tree.nearest(is_node)
    return BackwardLinks(node, pick(forward, node))


def recomputed(events: Events, tree: Tree, backward: BackwardLinks) -> Array:
    """Mark the forward work that backward ran again, as activation checkpointing makes it do.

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
    found[early[is_called_like(events, early, (node < 0) & (events.sequence < 0))]] = True
    return found


def graph_use(recording: Recording, backward: BackwardLinks) -> Array:
    """Return for each event a position in `GRAPH_USES` if autograd's work on it was of no use, or else -1."""
    events = recording.events
    use = np.full(len(events), -1, np.int8)
    numbered = np.flatnonzero(events.sequence >= 0)
    nodes = numbered[backward.node[numbered] == numbered]
    for name, numbers in recording.needless_nodes.items():
        use[nodes[np.isin(events.sequence[nodes], numbers)]] = GRAPH_USES.index(name)
    if recording.needless_nodes:
        use = pick(use, backward.node)
    forward = numbered[backward.node[numbered] < 0]
    ran = np.append(distinct(events.sequence[nodes]), -1)
    for _, rows in group_slices(events.thread[forward]):
        # The number goes up only after an operator that made a node.
        made = forward[rows][:-1][np.diff(events.sequence[forward[rows]]) > 0]
        number = events.sequence[made]
        use[made[ran[np.searchsorted(ran[:-1], number)] != number]] = GRAPH_USES.index("unused")
    return use


def is_called_like(events: Events, rows: Array, others: Array) -> Array:
    """Say for each of the rows whether one of the others has the same name and arguments."""
    own, theirs = ((events.code[each].astype(np.int64) << 32) + events.inputs[each] for each in (rows, others))
    return np.isin(own, distinct(theirs))


def _creators(recording: Recording, nodes: Array, is_node: Array) -> Array:
    """Find the forward operators of these nodes, on the thread that explains most of them.

    Sequence numbers are counted per thread, and nodes name that thread by an id that is found nowhere else.
    """
    events = recording.events
    best = np.full(len(nodes), -1, np.int32)
    for _, rows in group_slices(events.thread):
        is_forward = (events.sequence[rows] >= 0) & (events.forward_thread[rows] <= 0) & ~is_node[rows]
        # Operators that create no node carry the next number too, so the last to carry it is the creator.
        found = find(events.sequence, rows.start + np.flatnonzero(is_forward)[::-1], events.sequence[nodes])
        found[events.start[found] > events.start[nodes]] = -1
        if np.count_nonzero(found >= 0) > np.count_nonzero(best >= 0):
            best = found
    return best
