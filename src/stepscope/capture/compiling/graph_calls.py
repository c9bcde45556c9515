"""Notes which of Inductor's graphs run in a window, and for which modules. It also times their C++ kernels."""

import re
from collections.abc import Callable
from difflib import SequenceMatcher
from functools import partial
from threading import get_native_id
from time import perf_counter_ns
from typing import Any, NamedTuple

from stepscope.capture.compiling.compilations import compiler
from stepscope.capture.compiling.module_binding import ModuleBinder
from stepscope.capture.process.log import Log
from stepscope.capture.process.patch_table import PatchScope
from stepscope.capture.process.patches import End, Patches
from stepscope.capture.torch_internals import inductor
from stepscope.capture.torch_internals.dynamo import TracedGraph
from stepscope.capture.tracing.module_paths import CalledModules
from stepscope.contract.compiled import INPUT, CompiledWork, GraphCall, LoweredGraph, LoweredNode, Wrapper

_PART = "look inside compiled code"
_WORD = re.compile(r"\w+")


class _Call(NamedTuple):
    start: int
    end: int
    thread: int
    graph: int
    sizes: list[int]
    inputs: tuple[int, ...]  # Their ids, by which parameters are recognised later. No tensor is kept.
    enclosing: int | None


class GraphCalls:
    def __init__(self, log: Log, enclosing_module: Callable[[], int | None], is_overfull: Callable[[], bool]) -> None:
        self._log, self._enclosing_module, self._is_overfull = log, enclosing_module, is_overfull
        self._graphs: dict[int, Any] = {}
        self._calls: list[_Call] = []
        self._timed: set[tuple[int, str]] = set()
        self._patches = Patches(lambda error: log.failure(_PART, error))
        self._patches.apply(PatchScope.WINDOW, {"graph_called": self._graph_called})

    def stop(self) -> None:
        self._patches.undo()

    def result(self, called: CalledModules, epoch_ns: int) -> CompiledWork:
        work, binder = CompiledWork([], [], [], [], [], []), ModuleBinder(called)
        traced = {
            key: None if inductor.is_backward(it) else compiler.traced_for(it) for key, it in self._graphs.items()
        }
        numbers = {key: number for number, key in enumerate(self._graphs)}
        for key, graph in self._graphs.items():
            lowered = LoweredGraph([], [], Wrapper([], {}, {}, []), inductor.is_backward(graph), None, [])
            with self._log.guarding(_PART):
                nodes, results = inductor.lowered_graph(graph)
                lowered = lowered._replace(nodes=nodes, results=results, wrapper=inductor.wrapper(graph))
            if found := traced[key]:
                lowered = lowered._replace(source=len(work.sources), source_inputs=_source_inputs(lowered.nodes, found))
                work.sources.append(found.graph)
            work.graphs.append(lowered)
        are_sizes = [_which_are_sizes(each.nodes) for each in work.graphs]
        bindings: dict[tuple[int, ...], int] = {}
        for call in self._calls:
            number, found = numbers[call.graph], traced[call.graph]
            inputs = dict(zip(work.graphs[number].source_inputs, call.inputs, strict=False))
            binding = bindings.setdefault(binder.bind(found, inputs, call.enclosing) if found else (), len(bindings))
            sizes = [each * is_size for each, is_size in zip(call.sizes, are_sizes[number], strict=False)]
            work.graph_calls.append(
                GraphCall(call.start + epoch_ns, call.end + epoch_ns, call.thread, number, sizes, binding)
            )
        work.bindings.extend(map(list, bindings))
        return work

    def _graph_called(self, args: tuple[Any, ...], _: object) -> End | None:
        graph, inputs = args
        if self._is_overfull():
            return None
        if id(graph) not in self._graphs:
            self._graphs[id(graph)] = graph
            for module, name in inductor.cpp_kernels(graph):
                if (id(module), name) not in self._timed:
                    self._timed.add((id(module), name))
                    self._patches.wrap(module, name, partial(_in_a_range, name))
        known = get_native_id(), id(graph), [each for each in inputs if type(each) is int], tuple(map(id, inputs))
        start, enclosing = perf_counter_ns(), self._enclosing_module()
        return lambda *_: self._calls.append(_Call(start, perf_counter_ns(), *known, enclosing))


def _in_a_range(name: str, *_: object) -> End:
    timed = inductor.timed(name)
    timed.__enter__()
    return lambda *_: timed.__exit__(None, None, None)


def _which_are_sizes(nodes: list[LoweredNode]) -> list[bool]:
    """An integer among a graph's inputs that is in no tensor's shape may be a value that was read from one."""
    in_shapes = {word for node in nodes if node.dtype for size in node.shape or () for word in _WORD.findall(str(size))}
    return [node.shape[0] in in_shapes for node in nodes if node.operator == INPUT and node.shape and not node.dtype]


def _source_inputs(nodes: list[LoweredNode], traced: TracedGraph) -> list[int | None]:
    """Pair the two graphs' inputs. They differ where a tensor is passed twice, or a subclass is taken apart."""
    shapes = [str(each.shape if each.dtype else []).replace("'", "") for each in nodes if each.operator == INPUT]
    if len(shapes) == len(traced.inputs):
        return list(range(len(shapes)))
    paired: list[int | None] = [None] * len(shapes)
    for own, theirs, count in SequenceMatcher(None, shapes, traced.inputs, autojunk=False).get_matching_blocks():
        paired[own : own + count] = range(theirs, theirs + count)
    return paired
