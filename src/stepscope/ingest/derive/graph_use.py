"""Which of autograd's work was of no use."""

import numpy as np

from stepscope.ingest.derive.backward import Backward
from stepscope.ingest.derive.nesting import thread_slices
from stepscope.ingest.recording import Recording
from stepscope.store.arrays import Array, distinct, pick

GRAPH_USES = ("unused", "needless", "partly_needless")


def graph_use(recording: Recording, backward: Backward) -> Array:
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
