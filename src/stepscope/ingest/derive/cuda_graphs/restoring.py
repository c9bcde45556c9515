"""Repeats a graph's operators inside each call that replays it, as events that take no time on the host."""

from dataclasses import dataclass, replace

import numpy as np

from stepscope.contract import warnings
from stepscope.ingest.derive.attribution.autograd import BackwardLinks
from stepscope.ingest.derive.attribution.charging import Charges
from stepscope.ingest.derive.attribution.host_events import HostEvents
from stepscope.ingest.derive.attribution.modules_and_lines import Attribution, labels_around
from stepscope.ingest.derive.cuda_graphs.captured import CapturedGraph, captured_graphs
from stepscope.ingest.derive.cuda_graphs.matching import Match, match_replays, replayed_work
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.recording import EventKind, Events, IntervalsT, Module, Spans, concatenated
from stepscope.store.arrays import Array, distinct, find, pick


def restore_operators(host: HostEvents, launches: Launches) -> tuple[HostEvents, Launches]:
    """Return the events and launches with the restored operators added, and warn of what was left unmatched."""
    recording = host.recording
    if recording.graph_captures is None:
        return host, launches
    replayed = len(replayed_work(host, launches))
    if not replayed:
        message = "A graph capture was given, but no kernel here is recorded as part of a graph's replay."
        recording.warn(warnings.GRAPH_CAPTURE_UNUSED, 1, message)
        return host, launches
    graphs = [graph for capture in recording.graph_captures for graph in captured_graphs(capture)]
    if not graphs:
        rank = "" if recording.process.rank is None else f" (rank {recording.process.rank})"
        message = f"Replayed kernels keep no operator: no graph was captured for {recording.process.origin}{rank}."
        recording.warn(warnings.GRAPH_KERNELS_UNMATCHED, replayed, f"{message} Give a folder with each rank's capture.")
        return host, launches
    matches, left = match_replays(host, launches, graphs)
    for reason, _ in left.most_common(1):
        message = f"Replayed kernels keep no operator, because the graph capture does not fit them: {reason}."
        recording.warn(warnings.GRAPH_KERNELS_UNMATCHED, left.total(), message)
    recording.warn(
        warnings.GRAPH_MATCHED_BY_ORDER,
        _kernels([match for match in matches if not match.is_proven]),
        "The capture does not name its kernels, so replayed ones got their operators by order. Their number and kinds "
        "agree, and no name contradicts it.",
    )
    recording.warn(
        warnings.GRAPH_PADDED,
        _kernels([match for match in matches if match.is_padded]),
        "Replayed kernels have the shapes of the next larger batch that was captured, to which a server pads.",
    )
    return _graft(host, launches, matches) if matches else (host, launches)


def _kernels(matches: list[Match]) -> int:
    return sum(len(match.nodes) * len(match.calls) for match in matches)


def _graft(host: HostEvents, launches: Launches, matches: list[Match]) -> tuple[HostEvents, Launches]:
    """Append the copies to all columns. The recorded events keep their rows."""
    recording, charges = host.recording, host.charges
    costed, modules = list(charges.calls), list(host.modules)
    operator, captured = launches.operator.copy(), np.full(len(launches.call), -1, np.int32)
    events, module_calls = [recording.events], [recording.module_calls]
    columns = [_columns(host)]
    offsets: dict[int, tuple[int, int]] = {}
    for match in matches:
        source = match.graphs[0].host
        if id(source) not in offsets:
            offsets[id(source)] = len(costed), len(modules)
            costed += source.charges.calls
            modules += source.modules
        copies = _Copies(host, match, sum(map(len, events)), *offsets[id(source)])
        work = np.concatenate(match.work)
        operator[work], captured[work] = copies.of(copies.operator), copies.of(copies.origin)
        events.append(copies.events())
        columns.append(copies.columns())
        module_calls.append(copies.module_calls())

    parent, node, forward, cost, charged_to, delegates, is_recomputed, module, site = (
        np.concatenate(parts, dtype=parts[0].dtype) for parts in zip(*columns, strict=True)
    )
    recording.events, recording.module_calls = concatenated(events), concatenated(module_calls)
    outside = np.full(len(recording.module_calls) - len(host.module_calls.parent), -1, np.int32)
    grown = HostEvents(
        recording,
        Tree(recording.events, parent),
        BackwardLinks(node, forward),
        Attribution(module, site),
        is_recomputed,
        Charges(costed, cost, charged_to, delegates, charges.without_data),
        Tree(recording.module_calls, np.append(host.module_calls.parent, outside)),
        modules,
    )
    return grown, replace(launches, operator=operator, captured=captured)


def _columns(host: HostEvents) -> tuple[Array, ...]:
    links, charges, causes = host.backward, host.charges, host.attribution
    costs = charges.index, charges.charged_to, charges.delegates, host.is_recomputed
    return host.tree.parent, links.node, links.forward, *costs, causes.module, causes.site


@dataclass
class _Copies:
    """The part of a capture that one match ran, once for each replay. Operators that launched nothing are left out."""

    target: HostEvents
    match: Match
    first_row: int
    first_cost: int
    first_module: int

    def __post_init__(self) -> None:
        graph, *others = self.match.graphs
        self._graph, self._source, self._calls = graph, graph.host, np.array(self.match.calls)
        # If the graphs that fit differ in modules, lines or labels, it is unknown which of those apply.
        self._is_attributed = all(_attribution_of(other) == _attribution_of(graph) for other in others)
        events, causes = self._source.recording.events, self._source.attribution
        call, self.operator = graph.call[self.match.nodes], graph.operator[self.match.nodes]
        # A launch is repeated too only where it tells more than its operator does.
        is_alike = (self.operator >= 0) & (causes.module[call] == causes.module[self.operator])
        is_alike &= causes.site[call] == causes.site[self.operator]
        self.origin = np.where(is_alike, self.operator, call)
        is_kept = _around(self._source.tree, np.append(self.origin, self.operator)) & (events.start >= graph.begun_ns)
        if not self._is_attributed:
            is_kept &= events.kind != EventKind.ANNOTATION
            self.operator = np.where(pick(is_kept, self.operator, False), self.operator, -1)
        self._is_kept, self._rows = is_kept, np.flatnonzero(is_kept)

    def of(self, rows: Array) -> Array:
        """Return the rows of each replay's copies of these events of the capture."""
        place = find(self._rows, np.arange(len(self._rows)), rows)
        first = self.first_row + len(self._rows) * np.arange(len(self._calls))
        return np.where(place >= 0, first[:, None] + place, -1).ravel()

    def events(self) -> Events:
        return self._at_the_replays(self._source.recording.events, self._rows)

    def columns(self) -> tuple[Array, ...]:
        _, node, forward, cost, charged_to, delegates, is_recomputed, module, site = (
            column[self._rows] for column in _columns(self._source)
        )
        tree, causes = self._source.tree, self.target.attribution
        parent = self.of(pick(tree.nearest(self._is_kept), tree.parent[self._rows]))
        replay, times = np.repeat(self._calls, len(self._rows)), len(self._calls)
        module, site = (
            np.tile(each if self._is_attributed else np.full(len(each), -1), times) for each in (module, site)
        )
        return (
            np.where(parent >= 0, parent, replay),
            self.of(node),
            self.of(forward),
            np.tile(np.where(cost > 0, cost + self.first_cost, cost), times),
            self.of(charged_to),
            np.tile(delegates, times),
            np.tile(is_recomputed, times),
            np.where(module >= 0, module + self.first_module, causes.module[replay]),
            np.where(site >= 0, site, causes.site[replay]),
        )

    def module_calls(self) -> Spans:
        tree, events = self._source.module_calls, self._source.recording.events
        launches = np.sort(self._graph.call[self.match.nodes])
        is_kept = _around(tree, tree.innermost().at(events.thread[launches], events.start[launches]))
        is_kept &= (tree.spans.start >= self._graph.begun_ns) & self._is_attributed
        calls = self._at_the_replays(tree.spans, np.flatnonzero(is_kept))
        return replace(calls, code=calls.code + self.first_module)

    def _at_the_replays(self, spans: IntervalsT, rows: Array) -> IntervalsT:
        events, replay = self.target.recording.events, np.repeat(self._calls, len(rows))
        times_of_replays = {"start": events.start[replay], "end": events.start[replay], "thread": events.thread[replay]}
        return replace(spans.take(np.tile(rows, len(self._calls))), **times_of_replays)


def _around(tree: Tree, rows: Array) -> Array:
    """Mark the spans that are among these, or hold one of them."""
    marks = np.zeros(len(tree.parent), np.int32)
    marks[distinct(rows[rows >= 0])] = 1
    return tree.totals(marks) > 0


def _attribution_of(graph: CapturedGraph) -> tuple[list[Module | None], list[int], list[str]]:
    """Return the module, the line and the labels of each of a graph's nodes."""
    host, events = graph.host, graph.host.recording.events
    is_label = (events.kind == EventKind.ANNOTATION) & (events.start >= graph.begun_ns)
    labels = labels_around(host.recording, host.tree, graph.call, is_label)
    return (
        [host.modules[code] if code >= 0 else None for code in host.attribution.module[graph.call].tolist()],
        host.attribution.site[graph.call].tolist(),
        [labels.values[code] for code in labels.codes.tolist()],
    )
