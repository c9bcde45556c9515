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
from stepscope.ingest.derive.nesting import thread_slices
from stepscope.ingest.derive.steps.inference_servers import served_batch
from stepscope.ingest.recording import DeviceKind
from stepscope.store.arrays import Array, find, per_used_value, pick, where_value

# Where launches do not name their kernels, this share of the operators must be recognisable in them.
_LEAST_CONFIRMED = 0.5


@dataclass
class Match:
    """Replays that ran the same kernels."""

    graphs: list[CapturedGraph]  # several, if they differ only in modules and labels
    nodes: Array  # for each matched kernel of a replay, its position in the graph
    is_matched: Array  # for each kernel of a replay
    is_proven: bool  # by node ids or kernel names, as opposed to order
    is_padded: bool
    calls: list[int] = field(default_factory=list)
    work: list[Array] = field(default_factory=list)


class NoMatch(Exception):
    pass


def replayed_work(host: HostEvents, launches: Launches) -> Array:
    events, work = host.recording.events, host.recording.device_events
    by_graph = where_value(host.recording.names, pick(events.code, launches.call), lambda name: "GraphLaunch" in name)
    return np.flatnonzero(by_graph & (work.kind != DeviceKind.GRAPH))


def match_replays(
    host: HostEvents, launches: Launches, graphs: list[CapturedGraph]
) -> tuple[list[Match], Counter[str]]:
    """The matches, and how many kernels were left for each reason. Each distinct replay is examined once."""
    work, names = host.recording.device_events, list(host.recording.names)
    rows = replayed_work(host, launches)
    # Ids rise in order of capture, which start times follow only on a single stream.
    rows = rows[np.lexsort((work.start[rows], work.node[rows], launches.call[rows]))]
    is_label = where_value(names, host.recording.events.code, served_batch)
    label = pick(host.recording.events.code, host.tree.nearest(is_label))
    kind = np.where(work.kind == DeviceKind.KERNEL, per_used_value(names, work.code, kind_in_disguise, -1), work.kind)
    outcomes: dict[object, Match | str] = {}
    left: Counter[str] = Counter()
    for call, among in thread_slices(launches.call[rows]):
        own = rows[among]
        batch = served_batch(names[label[call]]) if label[call] >= 0 else None
        size, is_ordered = batch.size if batch else None, bool(work.node[own].all() or not np.ptp(work.stream[own]))
        key = work.code[own].tobytes(), work.node[own].tobytes(), size, is_ordered
        if key not in outcomes:
            try:
                outcomes[key] = _Replay(names, work.code[own], kind[own], work.node[own], size).match(
                    graphs, is_ordered
                )
            except NoMatch as reason:
                outcomes[key] = str(reason)
        if isinstance(outcome := outcomes[key], str):
            left[outcome] += len(own)
        else:
            outcome.calls.append(call)
            outcome.work.append(own[outcome.is_matched])
            left["fewer copies or fills ran than were captured, so it is unknown which"] += len(own) - len(
                outcome.nodes
            )
    return [each for each in outcomes.values() if isinstance(each, Match)], +left


@dataclass
class _Replay:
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
            raise NoMatch("a replay runs on several streams and has no node ids, so its order is not the capture's")
        aligned = self._in_order(graphs)
        first, *others = fitting = self._of_its_size(list(aligned))
        if not all(_same_work(first, other) for other in others):
            raise NoMatch("several captured graphs fit a replay, with different operators or shapes; give only its own")
        is_proven = bool(((first.kernel >= 0) | (first.kind != DeviceKind.KERNEL)).all())
        is_padded = None not in (first.size, self.size) and first.size != self.size
        nodes = aligned[first]
        return Match(fitting, nodes[nodes >= 0], nodes >= 0, is_proven, is_padded)

    def _in_order(self, graphs: list[CapturedGraph]) -> dict[CapturedGraph, Array]:
        kinds = self.kind, *(graph.kind for graph in graphs)
        count, *counts = (np.count_nonzero(kind == DeviceKind.KERNEL) for kind in kinds)
        nearest = min(counts, key=lambda each: abs(each - count))
        reason = NoMatch(f"a replay has {count:,} kernels, and the nearest captured graph has {nearest:,}")
        aligned = {}
        for graph in (graph for graph, its in zip(graphs, counts, strict=True) if its == count):
            try:
                nodes = self._aligned(graph)
                if self._confirmed(graph, nodes) < _LEAST_CONFIRMED:
                    raise NoMatch("too few kernels' names tell of their operators to confirm a match by order")
                aligned[graph] = nodes
            except NoMatch as found:
                reason = found
        if not aligned:
            raise reason
        return aligned

    def _aligned(self, graph: CapturedGraph) -> Array:
        """cuBLAS asks for many empty fills, which run nothing. Where only some ran, it is unknown which: -1."""
        own, captured = (
            np.cumsum(each.kind == DeviceKind.KERNEL) * len(DeviceKind) + each.kind for each in (self, graph)
        )
        order, ordered = np.argsort(own, kind="stable"), np.argsort(captured, kind="stable")
        own, captured = own[order], captured[ordered]
        first, own_first = np.searchsorted(captured, own), np.searchsorted(own, own)
        missing = (np.searchsorted(captured, own, "right") - first) - (np.searchsorted(own, own, "right") - own_first)
        if (missing < 0).any():
            raise NoMatch(
                f"a replay runs {self.names[self.code[order[missing.argmin()]]][:60]} where the capture has none"
            )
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
            raise NoMatch(f"a step has a batch of {self.size}, and the graphs that fit were captured for {captured}")
        return [graph for graph in graphs if graph.size in (padded, None)]

    def _confirmed(self, graph: CapturedGraph, nodes: Array) -> float:
        """The share of kernels that are recognisably their node's."""
        names = self.names
        operator = pick(graph.host.recording.events.code, graph.operator[nodes])
        pairs = np.stack([graph.kind[nodes], graph.kernel[nodes], operator, self.kind, self.code], axis=1)
        distinct, counts = np.unique(pairs[nodes >= 0], axis=0, return_counts=True)
        confirmed = 0
        for (launched, named, by, replayed, code), count in zip(distinct.tolist(), counts.tolist(), strict=True):
            kernel, caller = (names[each] if each >= 0 else None for each in (named, by))
            found = compare_with_launch(launched, kernel, caller, replayed, names[code])
            if found == CONTRADICTS:
                expected = kernel or f"a {DeviceKind(launched).name.lower()} of {caller or 'no operator'}"
                raise NoMatch(f"a replay runs {names[code][:60]} where the capture has {expected[:60]}")
            confirmed += count * (found == CONFIRMS)
        return confirmed / len(nodes)


def _same_work(one: CapturedGraph, other: CapturedGraph) -> bool:
    def described(graph: CapturedGraph) -> Array:
        events, charges = graph.host.recording.events, graph.host.charges
        rows = np.concatenate([graph.operator, pick(charges.charged_to, graph.operator)])
        return np.stack([pick(events.code, rows), pick(events.inputs, rows)])

    return np.array_equal(one.kind, other.kind) and np.array_equal(described(one), described(other))


# MERGED Whether a replayed kernel can be the one that an operator launched, going by their names.

CONTRADICTS, UNKNOWN, CONFIRMS = -1, 0, 1

# Drivers replay some copies and fills as kernels of their own.
_REPLAYED_AS = {
    DeviceKind.COPY: re.compile(r"memcpy\d+(_post)?$|MEMORY_COPY_|__amd_rocclr_copyBuffer"),
    DeviceKind.MEMSET: re.compile(r"memset\d+$|__amd_rocclr_fillBuffer"),
}
_GENERATED = re.compile(r"triton_(?:poi|red|per|tem|for)_")
_WITHOUT_PRODUCTS = (Family.POINTWISE, Family.COPY, Family.REDUCTION, Family.NORMALISATION)
_WORD = re.compile(r"[a-z]{3,}")
_SAYS_NOTHING = {"native", "forward", "backward", "out", "with", "and", "kernel", "cuda", "impl"}


def kind_in_disguise(kernel: str) -> DeviceKind:
    return next((kind for kind, pattern in _REPLAYED_AS.items() if pattern.match(kernel)), DeviceKind.KERNEL)


@lru_cache(1 << 14)
def compare_with_launch(launched: int, named: str | None, operator: str | None, replayed: int, name: str) -> int:
    """`launched` and `replayed` are kinds of device work, and `named` is the kernel that the launch call names."""
    if launched != replayed:
        return CONTRADICTS
    if launched != DeviceKind.KERNEL:
        return CONFIRMS
    if named:
        return CONFIRMS if named == name else CONTRADICTS
    if not operator:
        return UNKNOWN
    if _GENERATED.match(operator):  # torch.compile names the operator after its kernel
        return CONFIRMS if name.startswith(operator) else CONTRADICTS
    if formula := formula_for(operator):
        is_product = kernel_names.multiplies_matrices(name) and kernel_names.uses_tensor_cores(name) is not None
        if is_product and formula.family.is_matrix_work:
            return CONFIRMS
        if _GENERATED.match(name) or (is_product and formula.family in _WITHOUT_PRODUCTS):
            return CONTRADICTS
        if formula.family is Family.MATMUL and "at::native::" in name and "elementwise_kernel" in name:
            return CONTRADICTS
    words = set(_WORD.findall(operator.rpartition("::")[2].lower())) - _SAYS_NOTHING
    return CONFIRMS if any(word in name.lower() for word in words) else UNKNOWN
