"""Decides which captured graph each replay ran, and which node each of its kernels is. In doubt it matches nothing."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from stepscope.costs import kernel_names
from stepscope.costs.evaluation import formula_for
from stepscope.costs.model import Family
from stepscope.ingest.derive.attribution.host_events import HostEvents
from stepscope.ingest.derive.cuda_graphs.captured import CapturedGraph
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.filters import group_slices, named
from stepscope.ingest.derive.steps.inference_servers import served_batch
from stepscope.ingest.recording import DeviceKind
from stepscope.store.arrays import Array, find, per_used_value, pick, where_value

# Where launches do not name their kernels, this share of the operators must be recognisable in them.
_LEAST_CONFIRMED = 0.5
_CONTRADICTS, _UNKNOWN, _CONFIRMS = -1, 0, 1
# Drivers replay some copies and fills as kernels of their own.
_REPLAYED_AS = {
    DeviceKind.COPY: re.compile(r"memcpy\d+(_post)?$|MEMORY_COPY_|__amd_rocclr_copyBuffer"),
    DeviceKind.MEMSET: re.compile(r"memset\d+$|__amd_rocclr_fillBuffer"),
}
_GENERATED = re.compile(r"triton_(?:poi|red|per|tem|for)_")
_WITHOUT_PRODUCTS = (Family.POINTWISE, Family.COPY, Family.REDUCTION, Family.NORMALISATION)
_WORD = re.compile(r"[a-z]{3,}")
_SAYS_NOTHING = {"native", "forward", "backward", "out", "with", "and", "kernel", "cuda", "impl"}


@dataclass
class Match:
    """The replays that ran the same kernels, with the graph that they ran."""

    graphs: list[CapturedGraph]  # more than one only if they differ just in modules and labels
    nodes: Array  # for each matched kernel of a replay, its position in the graph
    is_matched: Array  # for each kernel of a replay
    is_proven: bool  # by node ids or kernel names, as opposed to order
    is_padded: bool
    calls: list[int] = field(default_factory=list)  # the host event that launched each replay
    work: list[Array] = field(default_factory=list)  # the matched device events of each replay


def replayed_work(host: HostEvents, launches: Launches) -> Array:
    """Return the rows of the device events that a graph's replay ran."""
    events, work = host.recording.events, host.recording.device_events
    by_graph = where_value(host.recording.names, pick(events.code, launches.call), lambda name: "GraphLaunch" in name)
    return np.flatnonzero(by_graph & (work.kind != DeviceKind.GRAPH))


def match_replays(
    host: HostEvents, launches: Launches, graphs: list[CapturedGraph]
) -> tuple[list[Match], Counter[str]]:
    """Return the matches, and how many kernels were left for each reason. Each distinct replay is examined once."""
    work, names = host.recording.device_events, list(host.recording.names)
    rows = replayed_work(host, launches)
    # Ids rise in order of capture, which start times follow only on a single stream.
    rows = rows[np.lexsort((work.start[rows], work.node[rows], launches.call[rows]))]
    label = pick(host.recording.events.code, host.tree.nearest(named(host.recording, served_batch)))
    kind = np.where(work.kind == DeviceKind.KERNEL, per_used_value(names, work.code, _kind_in_disguise, -1), work.kind)
    outcomes: dict[object, Match | str] = {}
    left: Counter[str] = Counter()
    for call, among in group_slices(launches.call[rows]):
        own = rows[among]
        batch = served_batch(names[label[call]]) if label[call] >= 0 else None
        size, is_ordered = batch.size if batch else None, bool(work.node[own].all() or not np.ptp(work.stream[own]))
        key = work.code[own].tobytes(), work.node[own].tobytes(), size, is_ordered
        if key not in outcomes:
            replay = _GraphReplay(names, work.code[own], kind[own], work.node[own], size)
            try:
                outcomes[key] = replay.match(graphs, is_ordered)
            except _NoMatch as reason:
                outcomes[key] = str(reason)
        if isinstance(outcome := outcomes[key], str):
            left[outcome] += len(own)
        else:
            outcome.calls.append(call)
            outcome.work.append(own[outcome.is_matched])
            unmatched = len(own) - len(outcome.nodes)
            left["fewer copies or fills ran than were captured, so it is unknown which"] += unmatched
    return [each for each in outcomes.values() if isinstance(each, Match)], +left


class _NoMatch(Exception):
    """Its text is the reason, for the warning."""


@dataclass
class _GraphReplay:
    """One replay. Each array has an entry per kernel, copy or fill that it ran."""

    names: list[str]
    code: Array
    kind: Array
    node: Array
    size: int | None

    def match(self, graphs: list[CapturedGraph], is_ordered: bool) -> Match:
        for graph in graphs if self.node.all() else ():
            nodes = find(graph.node, np.arange(len(graph.node)), self.node)
            if (nodes >= 0).all():
                self._confirmed(graph, nodes)
                return Match([graph], nodes, np.ones(len(nodes), bool), is_proven=True, is_padded=False)
        if not is_ordered:
            raise _NoMatch("a replay runs on several streams and has no node ids, so its order is not the capture's")
        aligned = self._in_order(graphs)
        first, *others = fitting = self._of_its_size(list(aligned))
        if not all(_same_work(first, other) for other in others):
            raise _NoMatch(
                "several captured graphs fit a replay, with different operators or shapes; give only its own"
            )
        is_proven = bool(((first.kernel >= 0) | (first.kind != DeviceKind.KERNEL)).all())
        is_padded = None not in (first.size, self.size) and first.size != self.size
        nodes = aligned[first]
        return Match(fitting, nodes[nodes >= 0], nodes >= 0, is_proven, is_padded)

    def _in_order(self, graphs: list[CapturedGraph]) -> dict[CapturedGraph, Array]:
        """Align the replay with each graph that has as many kernels, and return those that fit."""
        kinds = self.kind, *(graph.kind for graph in graphs)
        count, *counts = (np.count_nonzero(kind == DeviceKind.KERNEL) for kind in kinds)
        nearest = min(counts, key=lambda each: abs(each - count))
        reason = _NoMatch(f"a replay has {count:,} kernels, and the nearest captured graph has {nearest:,}")
        aligned = {}
        for graph in (graph for graph, its in zip(graphs, counts, strict=True) if its == count):
            try:
                nodes = self._aligned(graph)
                if self._confirmed(graph, nodes) < _LEAST_CONFIRMED:
                    raise _NoMatch("too few kernels' names tell of their operators to confirm a match by order")
                aligned[graph] = nodes
            except _NoMatch as found:
                reason = found
        if not aligned:
            raise reason
        return aligned

    def _aligned(self, graph: CapturedGraph) -> Array:
        """Return the node of each piece of work, going by their order.

        cuBLAS asks for many empty fills, which run nothing. If only some ran, it is unknown which, and they get -1.
        """
        own, captured = (
            np.cumsum(each.kind == DeviceKind.KERNEL) * len(DeviceKind) + each.kind for each in (self, graph)
        )
        order, ordered = np.argsort(own, kind="stable"), np.argsort(captured, kind="stable")
        own, captured = own[order], captured[ordered]
        first, own_first = np.searchsorted(captured, own), np.searchsorted(own, own)
        missing = (np.searchsorted(captured, own, "right") - first) - (np.searchsorted(own, own, "right") - own_first)
        if (missing < 0).any():
            name = self.names[self.code[order[missing.argmin()]]]
            raise _NoMatch(f"a replay runs {name[:60]} where the capture has none")
        nodes = np.empty(len(own), np.int64)
        nodes[order] = np.where(missing == 0, ordered[first + np.arange(len(own)) - own_first], -1)
        return nodes

    def _of_its_size(self, graphs: list[CapturedGraph]) -> list[CapturedGraph]:
        """A server pads a batch to the next size that it captured, and those lie at most a factor of two apart."""
        sizes = sorted({graph.size for graph in graphs if graph.size})
        if not (self.size and sizes):
            return graphs
        padded = next((size for size in sizes if self.size <= size < 2 * self.size), None)
        if padded is None:
            captured = ", ".join(map(str, sizes[:5]))
            raise _NoMatch(f"a step has a batch of {self.size}, and the graphs that fit were captured for {captured}")
        return [graph for graph in graphs if graph.size in (padded, None)]

    def _confirmed(self, graph: CapturedGraph, nodes: Array) -> float:
        """Return the share of kernels that are recognisably their node's. Raise if one cannot be."""
        names = self.names
        operator = pick(graph.host.recording.events.code, graph.operator[nodes])
        pairs = np.stack([graph.kind[nodes], graph.kernel[nodes], operator, self.kind, self.code], axis=1)
        distinct, counts = np.unique(pairs[nodes >= 0], axis=0, return_counts=True)
        confirmed = 0
        for (launched, stated, by, replayed, code), count in zip(distinct.tolist(), counts.tolist(), strict=True):
            kernel, caller = (names[each] if each >= 0 else None for each in (stated, by))
            found = _compare_with_launch(launched, kernel, caller, replayed, names[code])
            if found == _CONTRADICTS:
                expected = kernel or f"a {DeviceKind(launched).name.lower()} of {caller or 'no operator'}"
                raise _NoMatch(f"a replay runs {names[code][:60]} where the capture has {expected[:60]}")
            if found == _CONFIRMS:
                confirmed += count
        return confirmed / len(nodes)


def _same_work(one: CapturedGraph, other: CapturedGraph) -> bool:
    def described(graph: CapturedGraph) -> Array:
        events, charges = graph.host.recording.events, graph.host.charges
        rows = np.concatenate([graph.operator, pick(charges.charged_to, graph.operator)])
        return np.stack([pick(events.code, rows), pick(events.inputs, rows)])

    return np.array_equal(one.kind, other.kind) and np.array_equal(described(one), described(other))


def _kind_in_disguise(kernel: str) -> DeviceKind:
    return next((kind for kind, pattern in _REPLAYED_AS.items() if pattern.match(kernel)), DeviceKind.KERNEL)


@lru_cache(1 << 14)
def _compare_with_launch(launched: int, stated: str | None, operator: str | None, replayed: int, name: str) -> int:
    """Judge by their names whether a replayed kernel can be the one that an operator launched.

    `launched` and `replayed` are kinds of device work, and `stated` is the kernel that the launch names, if any.
    """
    if launched != replayed:
        return _CONTRADICTS
    if launched != DeviceKind.KERNEL:
        return _CONFIRMS
    if stated:
        return _CONFIRMS if stated == name else _CONTRADICTS
    if not operator:
        return _UNKNOWN
    if _GENERATED.match(operator):  # torch.compile names the operator after its kernel.
        return _CONFIRMS if name.startswith(operator) else _CONTRADICTS
    if formula := formula_for(operator):
        is_product = kernel_names.multiplies_matrices(name) and kernel_names.uses_tensor_cores(name) is not None
        if is_product and formula.family.is_matrix_work:
            return _CONFIRMS
        if _GENERATED.match(name) or (is_product and formula.family in _WITHOUT_PRODUCTS):
            return _CONTRADICTS
        if formula.family is Family.MATMUL and "at::native::" in name and "elementwise_kernel" in name:
            return _CONTRADICTS
    words = set(_WORD.findall(operator.rpartition("::")[2].lower())) - _SAYS_NOTHING
    return _CONFIRMS if any(word in name.lower() for word in words) else _UNKNOWN
