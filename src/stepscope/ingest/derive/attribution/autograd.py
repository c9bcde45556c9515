"""Ties each autograd node to the forward operator that created it."""

import re
from dataclasses import dataclass

import numpy as np

from stepscope.ingest.derive.nesting import Tree, thread_slices
from stepscope.ingest.recording import EVALUATES_A_NODE, EventKind, Recording
from stepscope.store.arrays import Array, distinct, find, pick, where_value

_ACCUMULATE = "torch::autograd::AccumulateGrad"
_NODE_OF_2021 = re.compile(r"\w+Backward\d*|torch::autograd::\w+")


@dataclass
class BackwardLinks:
    """For each event, the autograd node it runs in and that node's forward operator; -1 where none."""

    node: Array
    forward: Array


def link_backward(recording: Recording, tree: Tree) -> BackwardLinks:
    events, names = recording.events, recording.names
    is_node = where_value(names, events.code, lambda name: name.startswith(EVALUATES_A_NODE))
    if not is_node.any():
        is_node = where_value(names, events.code, _NODE_OF_2021.fullmatch) & (events.kind == EventKind.OPERATOR)
    nodes = np.flatnonzero(is_node)
    forward = np.full(len(events), -1, np.int32)
    for forward_thread in distinct(events.forward_thread[nodes]):
        alike = nodes[events.forward_thread[nodes] == forward_thread]
        forward[alike] = _creators(recording, alike, is_node)
    _lend_to_accumulations(recording, nodes, forward)
    node = tree.nearest(is_node)
    return BackwardLinks(node, pick(forward, node))


def _creators(recording: Recording, nodes: Array, is_node: Array) -> Array:
    """Sequence numbers are counted per thread, and nodes name that thread by an id found nowhere else.

    So take the thread that explains most of these nodes.
    """
    events = recording.events
    best = np.full(len(nodes), -1, np.int32)
    for _, rows in thread_slices(events.thread):
        is_forward = (events.sequence[rows] >= 0) & (events.forward_thread[rows] <= 0) & ~is_node[rows]
        # Operators that create no node carry the next number too, so the last to carry it is the creator.
        found = find(events.sequence, rows.start + np.flatnonzero(is_forward)[::-1], events.sequence[nodes])
        found[events.start[found] > events.start[nodes]] = -1
        if np.count_nonzero(found >= 0) > np.count_nonzero(best >= 0):
            best = found
    return best


def _lend_to_accumulations(recording: Recording, nodes: Array, forward: Array) -> None:
    """AccumulateGrad has no forward, but the engine runs it right after the node that made its gradient."""
    accumulates = where_value(recording.names, recording.events.code[nodes], lambda name: _ACCUMULATE in name)
    producer = np.maximum.accumulate(np.where(accumulates, -1, nodes))
    forward[nodes[accumulates]] = pick(forward, producer[accumulates])


# MERGED Which of autograd's work was of no use.

GRAPH_USES = ("unused", "needless", "partly_needless")


def graph_use(recording: Recording, backward: BackwardLinks) -> Array:
    """A position in `GRAPH_USES` for each event, or -1."""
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
    for _, rows in thread_slices(events.thread[forward]):
        # The number goes up only after an operator that made a node.
        made = forward[rows][:-1][np.diff(events.sequence[forward[rows]]) > 0]
        number = events.sequence[made]
        use[made[ran[np.searchsorted(ran[:-1], number)] != number]] = GRAPH_USES.index("unused")
    return use
