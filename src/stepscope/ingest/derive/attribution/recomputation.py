"""Finds the forward operator that each recomputed one repeats, so that it can have the same module and line.

On a GPU, backward runs on a thread of autograd's, whose modules and lines are not followed.
"""

import numpy as np

from stepscope.ingest.derive.attribution.autograd import BackwardLinks
from stepscope.ingest.derive.filters import group_slices, named
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.recording import EventKind, Recording
from stepscope.store.arrays import Array

SAVING = ("aten::detach", "detach")  # what checkpointing calls to save a tensor
_REACH = 4  # A block's first run is looked for among this many times its operators, to either side.


def causes_of_backward(recording: Recording, tree: Tree, backward: BackwardLinks, is_recomputed: Array) -> Array:
    """Return for each event in backward the forward operator that it is due to, or -1 if that is unknown.

    A node recomputes the block that holds its own forward operator. So the block's first run is the stretch around
    that operator with the same names and arguments.
    """
    if not is_recomputed.any():
        return backward.forward
    events, cause = recording.events, backward.forward.copy()
    is_call = (events.kind == EventKind.OPERATOR) & (events.forward_thread <= 0)
    # A reentrant checkpoint is an operator around its block.
    is_call &= (backward.node != np.arange(len(events))) & ~named(recording, lambda name: "Checkpoint" in name)
    is_outermost = tree.outermost(is_call) & ~named(recording, SAVING.__contains__)
    calls, outermost = np.flatnonzero(is_outermost), tree.nearest(is_outermost)
    keys = (events.code[calls].astype(np.int64) << 32) + events.inputs[calls]
    again = np.flatnonzero((is_recomputed & (cause >= 0))[calls])
    again = again[np.argsort(backward.node[calls[again]], kind="stable")]
    threads = dict(group_slices(events.thread))
    for node, part in group_slices(backward.node[calls[again]]):
        block, forward = again[part], backward.forward[node]
        forward = outermost[forward] if outermost[forward] >= 0 else forward
        own = threads[events.thread[forward]]
        after = max(own.start + np.searchsorted(events.start[own], events.end[forward]), forward + 1)
        first, stop = np.searchsorted(calls, [forward, after])
        near = np.arange(max(stop - _REACH * len(block), 0), min(stop + _REACH * len(block), len(calls)))
        near = near[np.isin(keys[near], keys[block]) & ~np.isin(near, block)]
        if len(inside := np.flatnonzero((near >= first) & (near < stop))):
            block = block[np.isin(keys[block], keys[near])]
            start = _earliest_around(inside[-1], keys[block], keys[near])
            cause[calls[block]] = -1 if start is None else calls[near[start : start + len(block)]]
    rows = np.flatnonzero(is_recomputed & (outermost >= 0))
    cause[rows] = cause[outermost[rows]]
    return cause


def _earliest_around(position: int, wanted: Array, keys: Array) -> int | None:
    """Backward comes to a block's end first, so among like layers the earliest stretch is the right one."""
    for start in range(max(position - len(wanted) + 1, 0), position + 1):
        if np.array_equal(keys[start : start + len(wanted)], wanted):
            return start
    return None
