"""Reads the graphs out of a trace of their capture. A graph's nodes are the launches that ran nothing then."""

import re
from dataclasses import dataclass

import numpy as np

from stepscope.ingest.derive.attribution.host_events import HostEvents, attribute_graph_capture
from stepscope.ingest.derive.device.launches import graph_captures, operators_of
from stepscope.ingest.derive.filters import named, rows_by_start
from stepscope.ingest.derive.steps.inference_servers import captured_size
from stepscope.ingest.recording import DeviceKind, EventKind, Recording
from stepscope.store.arrays import Array, distinct, find, pick
from stepscope.store.intervals import containing

_ADDS_A_NODE = {
    DeviceKind.KERNEL: re.compile(r"Launch\w*Kernel"),
    DeviceKind.COPY: re.compile(r"Memcpy"),
    DeviceKind.MEMSET: re.compile(r"Memset"),
}


@dataclass(eq=False)
class CapturedGraph:
    """Each array has an entry per node, in order of capture."""

    host: HostEvents
    begun_ns: int
    size: int | None  # the batch's size, if a server's label gives it
    call: Array
    operator: Array
    kind: Array
    kernel: Array  # a code in the recording's names, known only from ROCm's calls
    node: Array  # the node's id, or 0


def captured_graphs(capture: Recording) -> list[CapturedGraph]:
    host = attribute_graph_capture(capture)
    events, work = capture.events, capture.device_events
    kind = np.full(len(events), -1, np.int8)
    for each, pattern in _ADDS_A_NODE.items():
        kind[named(capture, pattern.search, EventKind.RUNTIME)] = each
    # A call of the driver inside a call of the runtime adds no second node.
    calls = rows_by_start(events, (kind >= 0) & (pick(kind, host.tree.parent) < 0))

    stated = np.concatenate([np.empty((0, 3), np.int64), *capture.named_launches])
    statement = find(stated[:, 0], np.arange(len(stated)), events.correlation[calls])
    ran = find(work.correlation, np.arange(len(work)), events.correlation[calls])
    node = np.maximum(pick(stated[:, 1], statement, 0), pick(work.node, ran, 0))
    kernel = np.where(ran >= 0, pick(work.code, ran), pick(stated[:, 2], statement))
    spans = graph_captures(capture)
    span = containing(spans, events.start[calls])
    is_node = (node > 0) | ((span >= 0) & (ran < 0))  # Other threads can run real work meanwhile.
    operator = operators_of(events, host.tree, calls)

    labels = np.flatnonzero(named(capture, captured_size))
    graphs, names = [], list(capture.names)
    for each in distinct(span[is_node]).tolist():
        own = is_node & (span == each)
        first = events.start[calls[own][0]]
        begun = int(spans.start[each] if each >= 0 else events.start.min())
        around = labels[(events.start[labels] <= first) & (first < events.end[labels])]
        size = captured_size(names[events.code[around[-1]]]) if len(around) else None
        inside = np.where(pick(events.start, operator[own]) >= begun, operator[own], -1)
        graphs.append(CapturedGraph(host, begun, size, calls[own], inside, kind[calls[own]], kernel[own], node[own]))
    return graphs
