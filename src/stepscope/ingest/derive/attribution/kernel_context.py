"""Says where in the program each piece of device work was issued: its sequence numbers, labels and stack."""

import json

import numpy as np

from stepscope.ingest.derive.attribution.autograd import BackwardLinks
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.nesting import Track, Tree
from stepscope.ingest.recording import EventKind, Recording
from stepscope.store.arrays import Array, pick
from stepscope.store.columns import Coded, Columns, Nullable


def kernel_context(
    recording: Recording, tree: Tree, backward: BackwardLinks, launches: Launches, stacks: Track
) -> Columns:
    """Build those columns of `device_events`. Sequence numbers are dropped soon after, so this is called early."""
    events, origin = recording.events, launches.origin
    if not len(origin):
        return {"sequence": origin, "outer_sequence": origin, "labels": Coded(origin, []), "stack": origin}
    origin = np.where(launches.operator >= 0, launches.operator, origin)
    node, cause = pick(backward.node, origin), _causes(backward, launches)
    around = tree.nearest(events.sequence >= 0)
    numbered = np.where(node >= 0, node, pick(around, origin))
    is_outermost = (events.sequence >= 0) & (pick(around, tree.parent) < 0)
    sequence, outer = pick(events.sequence, numbered), pick(events.sequence, pick(tree.nearest(is_outermost), origin))
    return {
        "sequence": Nullable(sequence),
        "outer_sequence": Nullable(np.where(outer == sequence, -1, outer)),
        "labels": kernel_labels(recording, tree, backward, launches),
        "stack": Nullable(pick(stacks.at(events.thread, events.start), cause)),
    }


def kernel_labels(recording: Recording, tree: Tree, backward: BackwardLinks, launches: Launches) -> Coded:
    return labels_around(recording, tree, _causes(backward, launches), recording.events.kind == EventKind.ANNOTATION)


def labels_around(recording: Recording, tree: Tree, rows: Array, is_label: Array) -> Coded:
    """Return the names of the labels around each of these events as a JSON list, outermost first."""
    events, names = recording.events, list(recording.names)
    around = tree.nearest(is_label)
    current = pick(around, rows)
    chain = np.zeros(len(rows), np.int64)
    chains: list[tuple[str, ...]] = [()]
    while len(inside := np.flatnonzero(current >= 0)):
        pairs, pair = np.unique(chain[inside] * len(names) + events.code[current[inside]], return_inverse=True)
        chain[inside] = len(chains) + pair
        chains += [(names[key % len(names)], *chains[key // len(names)]) for key in pairs.tolist()]
        current[inside] = pick(around, tree.parent[current[inside]])
    used, chain = np.unique(chain, return_inverse=True)
    return Coded(chain, [json.dumps(chains[each], ensure_ascii=False) for each in used])


def _causes(backward: BackwardLinks, launches: Launches) -> Array:
    """Return the event that issued each piece of work, or for work in backward that event's forward operator."""
    origin = np.where(launches.operator >= 0, launches.operator, launches.origin)
    forward = pick(backward.forward, origin)
    return np.where(forward >= 0, forward, origin)
