"""Finds the nodes of a lowered graph that each call in its wrapper computes.

torch keeps no such record by default, and none at all in its cache. But the graph's inputs, its results and the
arguments of library calls tie buffers to nodes, and a generated kernel computes what lies between the buffers that it
reads and those that it writes.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from stepscope.contract.compiled import INPUT, KernelCall
from stepscope.costs.arguments import Tensor
from stepscope.ingest.derive.compiled.lowered import Lowered

# The wrapper may call any of these for any other, as when a convolution of one pixel becomes a product.
_PRODUCTS = frozenset(f"aten::{name}" for name in ("mm", "addmm", "bmm", "baddbmm", "convolution"))
_LOOKS_UP = re.compile(r"aten::(embedding|index|_unsafe_index|gather|index_select)$")
_BUFFERS_NUMBER = re.compile(r"buf(\d+)")


@dataclass
class Kernel:
    call: KernelCall
    nodes: list[int] = field(default_factory=list)
    repeated: set[int] = field(default_factory=set)  # those that an earlier kernel computed too
    # For each buffer that it only copies, as into another layout: the node that needs the copy, and its elements.
    copies: list[tuple[int, int]] = field(default_factory=list)
    bytes: int | None = None


def kernels_of(graph: Lowered) -> list[Kernel]:
    return _Finder(graph).find()


class _Finder:
    def __init__(self, graph: Lowered) -> None:
        self._graph, self._wrapper = graph, graph.graph.wrapper
        self._kernels = [Kernel(call) for call in self._wrapper.calls]
        self._inputs = {node.name: at for at, node in enumerate(graph.nodes) if node.operator == INPUT}
        self._holds = {name: {at} for name, at in self._inputs.items()}  # the nodes that a buffer may hold by now
        self._meant: dict[str, int] = {}  # the node that a buffer is known to be made for
        self._reader: dict[str, int] = {}  # the library call that reads it
        self._last_writer = {each: it for it in self._kernels if it.call.is_generated for each in it.call.writes}
        self._done: set[int] = set()
        self._in_libraries: set[int] = set()
        self._from_nothing: set[int] = set()  # such as a range or a constant, which any kernel can make

    def find(self) -> list[Kernel]:
        graph = self._graph
        self._match_library_calls()
        for buffer, node in zip(self._wrapper.results, graph.graph.results, strict=False):
            if buffer and node is not None:
                self._meant.setdefault(self._whole(buffer), graph.base[node])
        for node in graph.work:
            if graph.nodes[node].operator == "aten::copy_" and graph.inputs[node]:  # an update of an input
                self._meant[graph.nodes[graph.inputs[node][0]].name] = node
            if node not in self._in_libraries and self._from_nothing.issuperset(graph.inputs[node]):
                self._from_nothing.add(node)
        for kernel in self._kernels:
            if kernel.call.is_generated:
                self._fill(kernel)
            elif kernel.nodes:
                self._holds |= {self._whole(each): set(kernel.nodes) for each in kernel.call.writes}
        return self._kernels

    def _match_library_calls(self) -> None:
        """Buffers are numbered in the graph's order, which the calls need not keep."""
        graph, waiting = self._graph, defaultdict(list)
        for at in graph.work:
            waiting[_kind(graph.nodes[at].operator)].append(at)
        calls = (each for each in self._kernels if not each.call.is_generated)
        for kernel in sorted(calls, key=lambda each: _last_number(each.call)):
            candidates = waiting[_kind(kernel.call.name)]
            if (node := next((each for each in candidates if self._fits(kernel.call, each)), None)) is None:
                continue
            candidates.remove(node)
            kernel.nodes.append(node)
            self._in_libraries.add(node)
            for buffer, argument in self._paired(kernel.call.reads, node):
                self._meant.setdefault(self._whole(buffer), argument)
                self._reader.setdefault(self._whole(buffer), node)

    def _fits(self, call: KernelCall, node: int) -> bool:
        graph = self._graph
        if not {self._inputs[each] for each in call.reads if each in self._inputs} <= set(graph.inputs[node]):
            return False
        written = self._elements(call.writes[0]) if call.writes and call.name in _PRODUCTS else None
        return written is None or graph.elements(node) in (None, written)

    def _paired(self, buffers: list[str], node: int) -> Iterator[tuple[str, int]]:
        """Pair a call's buffers with its node's tensors, in order as far as their sizes allow."""
        graph, named = self._graph, {self._inputs.get(each) for each in buffers}
        left = [each for each in graph.inputs[node] if each not in named]
        for buffer in dict.fromkeys(each for each in buffers if each not in self._inputs):
            if left:
                size = self._elements(buffer)
                left.remove(argument := next((each for each in left if graph.elements(each) == size), left[0]))
                yield buffer, argument

    def _fill(self, kernel: Kernel) -> None:
        graph, call = self._graph, kernel.call
        given = set().union(*(self._holds.get(self._whole(each), ()) for each in call.reads))
        possible, nodes = self._computable(given), set()
        for buffer in call.writes:
            whole = self._whole(buffer)
            made = {self._meant[whole]} if whole in self._meant else self._guess(buffer, possible)
            own = self._between(given, made, possible)
            # Several kernels can write one buffer, as with the parts of a concatenation or a sum into zeros.
            if whole != buffer or self._last_writer[buffer] is not kernel:
                own &= possible | self._from_nothing | (made if whole != buffer else set())
            if not own and whole in self._reader:
                kernel.copies.append((self._reader[whole], self._elements(buffer) or 1))
            nodes |= own
            self._holds[whole] = made or given
        if not (nodes or kernel.copies):  # It finishes a reduction, or copies a result.
            nodes = {each for each in given if graph.inputs[each]}
        kernel.nodes = sorted(nodes)
        kernel.repeated = nodes & (self._done | self._in_libraries)
        kernel.bytes = self._bytes(call, nodes)
        self._done |= nodes

    def _computable(self, given: set[int]) -> set[int]:
        graph, possible, waiting = self._graph, set(given), list(given)
        while waiting:
            for user in graph.users[waiting.pop()]:
                is_ready = all(each in possible or each in self._from_nothing for each in graph.inputs[user])
                if is_ready and user not in possible and user not in self._in_libraries:
                    possible.add(user)
                    waiting.append(user)
        return possible - given

    def _guess(self, buffer: str, possible: set[int]) -> set[int]:
        """Choose by size for a buffer that only other generated kernels read. Partial sums fit no node's."""
        graph, size = self._graph, self._elements(buffer)
        new = possible - self._done
        if alike := {each for each in (possible or self._from_nothing) if graph.elements(each) == size}:
            return alike
        return {each for each in new if graph.node_work(each).weight > (graph.elements(each) or 0)}

    def _between(self, given: set[int], made: Iterable[int], possible: set[int]) -> set[int]:
        graph, seen, waiting = self._graph, set(), list(made)
        while waiting:
            node = waiting.pop()
            is_elsewhere = node in given or node in self._in_libraries or graph.nodes[node].operator == INPUT
            can_be_here = node in possible or node in self._from_nothing or node not in self._done
            if can_be_here and not is_elsewhere and node not in seen:
                seen.add(node)
                waiting += graph.inputs[node]
        return seen

    def _bytes(self, call: KernelCall, nodes: set[int]) -> int | None:
        graph, moved = self._graph, 0.0
        for buffer, is_read in chain(((each, True) for each in call.reads), ((each, False) for each in call.writes)):
            if not (tensor := self._tensor(buffer)):
                return None
            held = self._holds.get(self._whole(buffer), ()) if is_read else ()
            readers = [(each, user) for each in held for user in graph.users[each] if user in nodes]
            # Of a table, only the rows that are looked up are read.
            if readers and all(
                _LOOKS_UP.match(graph.nodes[it].operator) and graph.inputs[it][0] == each for each, it in readers
            ):
                moved += min(tensor.numel(), sum(graph.elements(it) or 0 for _, it in readers)) * tensor.itemsize
            else:
                moved += tensor.dense_bytes
        return None if math.isnan(moved) else round(moved)

    def _tensor(self, buffer: str) -> Tensor | None:
        graph = self._graph
        if buffer in self._inputs:
            return graph.result(self._inputs[buffer])
        dtype, shape = self._wrapper.buffers.get(buffer, (None, None))
        node = min(self._holds.get(self._whole(buffer)) or [-1])
        if shape is None:
            return graph.result(node) if node >= 0 else None if buffer.startswith("buf") else Tensor((0,), "bool")
        types = (graph.nodes[each].dtype for each in ((node, *graph.inputs[node]) if node >= 0 else ()))
        return graph.tensor(dtype or next(filter(None, types), None), shape)

    def _elements(self, buffer: str) -> int | None:
        tensor = self._graph.tensor(*self._wrapper.buffers.get(buffer, (None, None)))
        return tensor.numel() if tensor else None

    def _whole(self, buffer: str) -> str:
        return self._wrapper.parts.get(buffer, buffer)


def _kind(operator: str) -> str:
    return "product" if operator in _PRODUCTS else operator.rstrip("_")


def _last_number(call: KernelCall) -> int:
    found = map(_BUFFERS_NUMBER.fullmatch, (*call.reads, *call.writes))
    return max((int(each[1]) for each in found if each), default=0)
