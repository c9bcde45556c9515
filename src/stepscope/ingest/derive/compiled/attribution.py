"""Gives the kernels of compiled graphs their costs, and shares each among the calls that it was made from."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from stepscope.contract.compiled import GraphCall
from stepscope.contract.warnings import COMPILED_EARLIER
from stepscope.costs.model import CostedCall
from stepscope.ingest.derive.attribution.autograd import BackwardLinks
from stepscope.ingest.derive.attribution.modules_and_lines import Attribution
from stepscope.ingest.derive.compiled.kernels import Kernel, kernels_of
from stepscope.ingest.derive.compiled.lowered import Lowered, fused_cost
from stepscope.ingest.derive.compiled.sources import Origins
from stepscope.ingest.derive.filters import group_slices, name_starts_with, named
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.recording import CALLS_A_GRAPH, CompiledWindow, EventKind, Events, Recording, Site, Spans, joined
from stepscope.store.arrays import Array

_WRAPPERS = re.compile("CompiledFunction|Torch-Compiled Region")


class Part(NamedTuple):
    """The share of one event that one call of the program caused. `module` and `site` are -1 where it has none."""

    event: int
    operator: str | None
    module: int
    site: int
    share: float
    flops_share: float
    called_in: int = -1  # the module whose call holds the event
    called_at: int = -1  # and the line that was running


@dataclass
class CompiledKernels:
    costs: dict[int, CostedCall] = field(default_factory=dict)  # by event
    parts: list[Part] = field(default_factory=list)
    between: list[Part] = field(default_factory=list)  # the parts of the graphs' own time
    explained: list[int] = field(default_factory=list)  # graphs and their wrappers, whose own time is no work
    recomputed: list[int] = field(default_factory=list)  # kernels of backward that only redo forward work

    def redo_forward(self, tree: Tree) -> Array:
        """Mark the recomputing kernels, and the events inside them."""
        marks = np.zeros(len(tree.parent), bool)
        marks[self.recomputed] = True
        inside: Array = tree.nearest(marks) >= 0
        return inside

    def attribute(self, tree: Tree, attribution: Attribution) -> None:
        """Give each kernel the module and line of its largest part, and those of its caller to parts without any."""
        if not self.parts:
            return

        def placed(part: Part) -> Part:
            around = int(attribution.module[part.event]), int(attribution.site[part.event])
            module, site = (
                own if own >= 0 else other for own, other in zip((part.module, part.site), around, strict=True)
            )
            return part._replace(module=module, site=site, called_in=around[0], called_at=around[1])

        self.parts, self.between = list(map(placed, self.parts)), list(map(placed, self.between))
        for column, name in ((attribution.module, "module"), (attribution.site, "site")):
            shares: Counter[tuple[int, int]] = Counter()
            for part in self.parts:
                shares[part.event, getattr(part, name)] += part.share  # type: ignore[assignment]
            own = np.full(len(column), -1, np.int32)
            for (event, code), _ in reversed(shares.most_common()):
                own[event] = code
            np.copyto(column, tree.inherit(own), where=own >= 0)


class _Run(NamedTuple):
    """One call of a graph, as both the job's log and the trace have it."""

    window: CompiledWindow
    call: GraphCall
    event: int


class _KernelPlan(NamedTuple):
    cost: CostedCall | None
    parts: list[tuple[int, str, float, float]]  # source node or -1, operator, and the shares of time and of FLOPs
    is_recomputed: bool


def explain_kernels(recording: Recording, tree: Tree, backward: BackwardLinks) -> CompiledKernels:
    """This also adds a call of no length for each time that a module ran inside a graph."""
    found = CompiledKernels()
    if not any(window.work.graph_calls for window in recording.compiled):
        return found
    events, names = recording.events, list(recording.names)
    is_graph = name_starts_with(recording, CALLS_A_GRAPH)
    graph = tree.nearest(is_graph)
    inside = np.flatnonzero(tree.outermost((events.kind == EventKind.OPERATOR) & (graph >= 0) & ~is_graph))
    inside = inside[np.argsort(graph[inside], kind="stable")]
    children = {int(event): inside[rows] for event, rows in group_slices(graph[inside])}
    runs = list(_runs(recording, np.flatnonzero(is_graph)))
    # A graph's forward is called by the operator whose node then calls its backward.
    numbered = tree.nearest(events.sequence >= 0)
    forwards = {
        int(numbered[run.event]): run for run in runs if backward.node[run.event] < 0 and numbered[run.event] >= 0
    }
    is_wrapper = named(recording, _WRAPPERS.match)
    plans, calls, unknown = _Plans(), [], 0
    for run in runs:
        is_backward = run.window.work.graphs[run.call.graph].is_backward
        forward = forwards.get(int(backward.forward[run.event])) if is_backward else run
        rows = children.get(run.event, inside[:0]).tolist()
        kernels, planned = plans.of(run, forward)
        causes = _Causes(recording, forward)
        unknown += not causes.is_known and not is_backward
        found.explained += _with_wrappers(tree, is_wrapper, run.event)
        first_part = len(found.parts)
        shown = [names[code] for code in events.code[rows]]
        for at, position in _matched(shown, [each.call.name for each in kernels]):
            row = rows[at]
            cost, parts, is_recomputed = planned[position]
            found.recomputed += [row] * is_recomputed
            if cost and (kernels[position].call.is_generated or events.inputs[row] < 0):
                found.costs[row] = cost
            found.parts += [Part(row, name, *causes.of(node), share, of_flops) for node, name, share, of_flops in parts]
        found.between += _between_kernels(events, run.event, found.parts[first_part:])
        if not is_backward:
            moment, seen = events.start[run.event], recording.module_calls
            under_way = set(seen.code[(seen.start <= moment) & (moment < seen.end)].tolist())
            calls += [
                (moment, events.thread[run.event], each) for each in causes.module_calls() if each not in under_way
            ]
    if calls:
        start, thread, code = np.array(calls, np.int64).T
        recording.module_calls = joined(recording.module_calls, Spans.of(start, start, thread=thread, code=code))
    message = "Code that was compiled before the recording began has FLOPs, but only its caller's module and line."
    recording.warn(COMPILED_EARLIER, unknown, message)
    return found


def _with_wrappers(tree: Tree, is_wrapper: Array, event: int) -> Iterator[int]:
    yield event
    while (event := tree.parent[event]) >= 0 and is_wrapper[event]:
        yield event


def _between_kernels(events: Events, graph: int, parts: list[Part]) -> list[Part]:
    """The wrapper's time before a kernel goes into its allocations and its launch, so it is shared as the kernel is."""
    times: dict[tuple[int, int], float] = defaultdict(float)
    reached = events.start[graph]
    for event, of_kernel in groupby(parts, lambda part: part.event):
        before, reached = max(int(events.start[event] - reached), 0) + 1, events.end[event]
        for part in of_kernel:
            times[part.module, part.site] += part.share * before
    total = sum(times.values())
    return [Part(graph, None, *cause, time / total, 0) for cause, time in times.items()]


def _runs(recording: Recording, rows: Array) -> Iterator[_Run]:
    """Pair each event of a graph with the logged call of its thread that lies around its middle."""
    events, threads = recording.events, list(recording.threads)
    by_thread: defaultdict[str, list[tuple[CompiledWindow, GraphCall]]] = defaultdict(list)
    for window in recording.compiled:
        for call in window.work.graph_calls:
            by_thread[str(call.thread)].append((window, call))
    for calls in by_thread.values():
        calls.sort(key=lambda each: each[1].start_ns)
    for row in rows.tolist():
        calls, middle = by_thread[threads[events.thread[row]][1]], (int(events.start[row]) + int(events.end[row])) // 2
        if (at := bisect_right(calls, middle, key=lambda each: each[1].start_ns)) and middle <= calls[at - 1][1].end_ns:
            yield _Run(*calls[at - 1], row)


def _matched(events: Sequence[str], calls: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Pair a graph's events with its wrapper's calls by name. Some events only allocate, and some calls leave none."""
    surplus = Counter(events)
    surplus.subtract(calls)
    event = call = 0
    while event < len(events) and call < len(calls):
        if events[event] == calls[call]:
            yield event, call
            event, call = event + 1, call + 1
        elif surplus[events[event]] > 0 or surplus[calls[call]] >= 0:
            surplus[events[event]] -= 1
            event += 1
        else:
            surplus[calls[call]] += 1
            call += 1


class _Causes:
    """The modules and lines of one forward call's source nodes."""

    def __init__(self, recording: Recording, forward: _Run | None) -> None:
        number = forward.window.work.graphs[forward.call.graph].source if forward else None
        self.is_known = number is not None
        if forward and number is not None:
            self._source = forward.window.work.sources[number]
            bound = forward.window.work.bindings[forward.call.modules]
            self._modules = [forward.window.modules[each] if each >= 0 else -1 for each in bound]
            self._sites = [recording.sites[Site(*place, user=True)] for place in self._source.places]

    def of(self, source: int) -> tuple[int, int]:
        if source < 0:
            return -1, -1
        node = self._source.nodes[source]
        return self._modules[node.module] if node.module >= 0 else -1, self._sites[
            node.place
        ] if node.place >= 0 else -1

    def module_calls(self) -> Iterator[int]:
        if self.is_known:
            for module, count in zip(self._modules, self._source.module_calls, strict=True):
                yield from [module] * count if module >= 0 else ()


class _Plans:
    """Works each graph out once for each set of sizes."""

    def __init__(self) -> None:
        self._plans: dict[object, tuple[list[Kernel], list[_KernelPlan]]] = {}
        self._origins: dict[object, Origins | None] = {}

    def of(self, run: _Run, forward: _Run | None) -> tuple[list[Kernel], list[_KernelPlan]]:
        key = id(run.window), run.call.graph, forward and forward.call.graph, tuple(run.call.sizes)
        if key not in self._plans:
            graph = Lowered(run.window.work.graphs[run.call.graph], run.call.sizes)
            kernels, origins = kernels_of(graph), self._origins_of(run, forward)
            self._plans[key] = kernels, [_plan(graph, each, origins) for each in kernels]
        return self._plans[key]

    def _origins_of(self, run: _Run, forward: _Run | None) -> Origins | None:
        if not forward or (number := forward.window.work.graphs[forward.call.graph].source) is None:
            return None
        key = id(run.window), run.call.graph, forward.call.graph
        if key not in self._origins:
            origins = Origins(forward.window.work.sources[number], Lowered(run.window.work.graphs[run.call.graph], []))
            earlier = None if run is forward else self._origins_of(forward, forward)
            self._origins[key] = origins.follow_backward(earlier) if earlier else origins.follow_forward()
        return self._origins[key]


def _plan(graph: Lowered, kernel: Kernel, origins: Origins | None) -> _KernelPlan:
    """A node's FLOPs count in the first kernel that computes it, as they would once in eager mode."""

    def cause(node: int) -> tuple[int, str]:
        if origins and (origin := origins.of.get(node)):
            return origin.source, origins.operator(origin.source)
        return -1, graph.nodes[node].operator.rpartition("::")[2]

    weights: Counter[tuple[int, str]] = Counter()
    flops: Counter[tuple[int, str]] = Counter()
    new = {node: graph.node_work(node) for node in kernel.nodes if node not in kernel.repeated}
    for node in kernel.nodes:
        weights[cause(node)] += graph.node_work(node).weight
        flops[cause(node)] += (new[node].flops or 0) if node in new else 0
    for node, elements in kernel.copies:
        weights[cause(node)] += elements
    is_known = bool(weights) and all(work.flops is not None for work in new.values())
    of_flops = flops if flops.total() else weights
    parts = [(*key, weight / weights.total(), of_flops[key] / of_flops.total()) for key, weight in weights.items()]
    calls = [work.call for work in new.values() if work.call]
    if kernel.call.is_generated:
        matrix = next((each for each in calls if each.family.is_matrix_work), None)
        cost: CostedCall | None = fused_cost(flops.total() if is_known else None, kernel.bytes, matrix)
    else:
        cost = next(iter(calls), None)
    if cost and is_known and origins:
        redone = sum(work.flops or 0 for node, work in new.items() if node in origins.recomputed)
        cost = cost._replace(cost=cost.cost._replace(recomputed=cost.cost.recomputed + redone))
    return _KernelPlan(cost, parts, bool(origins and kernel.nodes and origins.recomputed.issuperset(kernel.nodes)))
