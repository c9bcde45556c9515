"""Finds the call in the program, a node of the source graph, that each node of a lowered graph came from.

Cached code keeps no modules, and has the line numbers of whichever program filled the cache. So the two graphs are
walked side by side. A node came from the same call as its inputs did or from the next one, which is the one before in
backward. Parameters, saved tensors, the text of the line and the operator's name decide between those.
"""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from stepscope.contract.compiled import INPUT, SourceGraph
from stepscope.costs.evaluation import formula_for
from stepscope.costs.formulas.free import VIEWS
from stepscope.ingest.derive.compiled.lowered import Lowered

# These are penalties, and the candidate with the least wins.
_NEXT_CALL, _PAST_A_CALL, _PAST_A_VIEW, _FINISHED_CALL, _OTHER_LINE, _UNRELATED = 1, 3, 0.05, 2, 4, 8
_FITTING_NAME, _FITTING_ARITHMETIC = -2, -0.5

_OFTEN_NO_WORK = {
    *(name.removeprefix("aten::") for name in VIEWS),
    *("getitem", "getattr", "reshape", "flatten", "contiguous", "to", "type_as", "float", "dropout", "clone"),
}
_ARITHMETIC = ("add", "sub", "mul", "div")
_IN_PLACE_OR_REVERSED = re.compile(r"^[ir]?(?:true)?(add|sub|mul|div)$")
_MOST_STEPS_BACK = 8
_CAST = "prims::convert_element_type"
# A node of the first kind is typical of a call of the second.
_SIGNS = [
    (re.compile(lowered), re.compile(source))
    for lowered, source in {
        "var_mean": "norm",
        "inductor_random|bernoulli": "dropout",
        "amax|prepare_softmax": "softmax|cross_entropy",
        "::(add|b|baddb)?mm$": "linear|matmul|mm|einsum",
        "convolution": "conv",
        "attention": "attention",
        "pool|::mean": "pool",
        "::cat$": "chunk|split|unbind",
        "(slice|select)_scatter": "getitem",
    }.items()
]


class Origin(NamedTuple):
    source: int
    is_finished: bool = False  # whether the node is that call's last


class Origins:
    """`of` has the source of each node that one was found for."""

    def __init__(self, source: SourceGraph, graph: Lowered) -> None:
        self.of: dict[int, Origin] = {}
        self.recomputed: set[int] = set()
        self._source, self._graph = source, graph
        self._on_line: defaultdict[int, list[int]] = defaultdict(list)
        users: list[list[int]] = [[] for _ in source.nodes]
        for at, node in enumerate(source.nodes):
            self._on_line[node.line_key].append(at)
            for each in node.inputs:
                users[each].append(at)
        self._names = [_plain_name(node.operator) for node in source.nodes]
        self._after = _reach(users, lambda at: self._names[at] in _OFTEN_NO_WORK)
        self._carried: dict[int, list[int]] = {}  # the sources behind a node that waits for its user's

    def operator(self, source: int) -> str:
        return self._names[source]

    def follow_forward(self) -> "Origins":
        graph, source = self._graph, self._source
        self.of = {at: Origin(each, True) for at, each in enumerate(graph.graph.source_inputs) if each is not None}
        for node in graph.work:
            origins, operator = self._origins_of_inputs(node), graph.nodes[node].operator
            if not origins or (operator == _CAST and all(source.nodes[each].operator == INPUT for each, _ in origins)):
                self._carried[node] = [each for each, _ in origins]
                continue
            chosen = self._choose(node, [_from(each, self._after) for each in origins])
            others, inputs = {each for each, _ in origins} - {chosen}, source.nodes[chosen].inputs
            takes_the_last = len(inputs) > 1 and any(
                each == inputs[-1] or inputs[-1] in self._after(each) for each in others
            )
            is_finished = takes_the_last or _plain_name(operator) == self._names[chosen]
            self.of[node] = Origin(chosen, is_finished or (operator == _CAST and Origin(chosen, True) in origins))
        return self._with_the_waiting()

    def follow_backward(self, forward: "Origins") -> "Origins":
        graph, source, earlier = self._graph, self._source, forward._graph
        same = {node.name: at for at, node in enumerate(earlier.nodes)}
        sizes = Counter(origin.source for at, origin in forward.of.items() if earlier.nodes[at].operator != _CAST)
        before = _reach([node.inputs for node in source.nodes], lambda at: not sizes[at] or self._names[at] == "add")
        gradients = {at for at, node in enumerate(graph.nodes) if node.name.startswith("tangents")}
        for at, (name, operator, *_) in enumerate(graph.nodes):
            if gradients.intersection(graph.inputs[at]):
                gradients.add(at)
            elif (twin := same.get(name)) is not None and operator in (INPUT, earlier.nodes[twin].operator):
                if origin := forward.of.get(earlier.base[twin]):
                    self.of[at] = origin
                if operator != INPUT:
                    self.recomputed.add(at)
        serves = self._parameters_served(earlier.graph.source_inputs)
        for node in graph.work:
            inputs = graph.inputs[node]
            saved = [each for each, _ in self._origins_of(each for each in inputs if each not in gradients)]
            if node not in gradients:
                if node not in self.of and saved and _is_matrix_work(graph.nodes[node].operator):
                    # Checkpointing renames an operator that may draw random numbers.
                    self.of[node] = Origin(self._choose(node, [_from(Origin(it, True), self._after) for it in saved]))
                    self.recomputed.add(node)
                elif node not in self.of:
                    self._carried[node] = saved
                continue
            flowing = self._origins_of(each for each in inputs if each in gradients)
            evidence = [_from(each, before) for each in flowing]
            evidence += [{**self._after(each), each: _NEXT_CALL} for each in {*saved, *serves.get(node, ())}]
            near = min((each for each, _ in flowing), default=len(source.nodes))
            if (chosen := self._choose(node, evidence, near)) >= 0:
                self.of[node] = Origin(chosen, sizes[chosen] == 1)
        return self._with_the_waiting()

    def _parameters_served(self, source_inputs: Sequence[int | None]) -> dict[int, list[int]]:
        """Backward has a result for each input of forward."""
        graph, served = self._graph, {}
        for result, source in zip(graph.graph.results, source_inputs, strict=False):
            if result is not None and source is not None:
                node = graph.base[result]
                if graph.nodes[node].operator == _CAST and graph.inputs[node]:
                    served[graph.inputs[node][0]] = [source]
                served[node] = [source]
        return served

    def _origins_of_inputs(self, node: int) -> list[Origin]:
        return self._origins_of(self._graph.inputs[node])

    def _origins_of(self, nodes: Iterable[int]) -> list[Origin]:
        found: list[Origin] = []
        for each in nodes:
            found += [self.of[each]] if each in self.of else [Origin(it, True) for it in self._carried.get(each, ())]
        return list(dict.fromkeys(found))

    def _choose(self, node: int, evidence: list[dict[int, float]], near: int | None = None) -> int:
        graph, nodes = self._graph, self._source.nodes
        key = graph.nodes[node].line_key
        candidates = {each for known in evidence for each in known if nodes[each].operator != INPUT}
        if key and not any(nodes[each].line_key == key for each in candidates):
            candidates.update(self._on_line[key])
        operators = [graph.nodes[each].operator for each in self._with_waiting_inputs(node)]
        around = max((min(known, default=0) for known in evidence), default=0) if near is None else near

        def penalty(each: int) -> tuple[float, int]:
            distance = sum(known.get(each, _UNRELATED) for known in evidence)
            fit = min(_fit(operator, self._names[each]) for operator in operators)
            return distance + fit + _OTHER_LINE * (nodes[each].line_key != key), abs(each - around)

        return min(sorted(candidates), key=penalty, default=-1 if near is not None else around)

    def _with_waiting_inputs(self, node: int) -> list[int]:
        """Dropout's product shows what it is only by the random numbers that it is given."""
        found = [node]
        for each in islice(found, _MOST_STEPS_BACK):
            found += [it for it in self._graph.inputs[each] if it in self._carried and it not in found]
        return found[:_MOST_STEPS_BACK]

    def _with_the_waiting(self) -> "Origins":
        """A cast of a weight, a mask or the like belongs to its user, unless a call just before that is on its line."""
        graph, nodes = self._graph, self._source.nodes
        for node in reversed(self._carried):
            users = [self.of[each].source for each in graph.users[node] if each in self.of]
            near = users[:1] or self._carried[node][:1]
            on_its_line = self._on_line[key] if (key := graph.nodes[node].line_key) else []
            if on_its_line and not (users and nodes[users[0]].line_key == key):
                near = [min(on_its_line, key=lambda each: abs(each - sum(near)))]
            if near:
                self.of[node] = Origin(near[0])
        return self


def _is_matrix_work(operator: str) -> bool:
    return bool((formula := formula_for(operator)) and formula.family.is_matrix_work)


def _from(origin: Origin, reach: Callable[[int], dict[int, float]]) -> dict[int, float]:
    return {**reach(origin.source), origin.source: _FINISHED_CALL * origin.is_finished}


def _reach(edges: Sequence[Sequence[int]], is_free: Callable[[int], bool]) -> Callable[[int], dict[int, float]]:
    """Return a function that gives the penalty of getting from a source node to each of those nearby."""

    @cache
    def reach(start: int) -> dict[int, float]:
        found: dict[int, float] = {}
        waiting = sorted((float(_NEXT_CALL), each) for each in edges[start])
        while waiting:
            penalty, node = heapq.heappop(waiting)
            if node not in found and penalty < _NEXT_CALL + 2 * _PAST_A_CALL:
                found[node] = penalty + _NEXT_CALL / 4 * is_free(node)
                for each in edges[node]:
                    heapq.heappush(waiting, (penalty + (_PAST_A_VIEW if is_free(node) else _PAST_A_CALL), each))
        return found

    return reach


@cache
def _plain_name(operator: str) -> str:
    return _IN_PLACE_OR_REVERSED.sub(r"\1", operator.rpartition("::")[2].strip("_").lower())


@cache
def _fit(lowered: str, source: str) -> float:
    if _plain_name(lowered) == source:
        return _FITTING_ARITHMETIC if source in _ARITHMETIC else _FITTING_NAME
    if lowered == "aten::clone":
        return _FITTING_ARITHMETIC * (source in ("contiguous", "reshape", "flatten"))
    return _FITTING_NAME * any(own.search(lowered) and theirs.search(source) for own, theirs in _SIGNS)
