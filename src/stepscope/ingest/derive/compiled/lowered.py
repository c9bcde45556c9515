"""A lowered graph with its sizes filled in, and the work of each of its nodes."""

import ast
import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from stepscope.contract.compiled import INPUT, LoweredGraph, Size
from stepscope.costs.arguments import Tensor
from stepscope.costs.evaluation import evaluate_arguments, formula_for
from stepscope.costs.formulas.free import VIEWS
from stepscope.costs.model import CostedCall, Family, OpCost

_VIEWS = VIEWS - {"aten::empty", "aten::empty_strided"} | {"aten::reshape", "getitem"}
_ONLY_MOVES = (
    "convert_element_type", "iota", "full", "empty", "scalar_tensor", "constant", "inductor_", "device_put", "scatter",
    "offsets_to_indices", "pad", "index", "clone", "copy", "cat", "repeat", "rev", "flip",
)  # fmt: skip
_FLOPS_OF_AN_INPUT = {"prims::fma": 2, "prims::prepare_softmax_online": 4}
_LARGEST_SIZE = 1 << 62
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Div", "IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("floor", "FloorToInt"), math.floor),
    **dict.fromkeys(("ceil", "ceiling", "CeilToInt"), math.ceil),
    **dict.fromkeys(("trunc", "TruncToInt"), math.trunc),
    **dict.fromkeys(("float", "ToFloat"), float),
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Pow": math.pow,
    "USub": operator.neg,
    "Max": max,
    "max": max,
    "Min": min,
    "min": min,
}


class NodeWork(NamedTuple):
    call: CostedCall | None  # what the operator would cost alone, if it has a formula
    flops: int | None
    weight: int  # the elements that it goes through, by which a kernel's time is shared


class Lowered:
    """Views compute nothing, so each stands for the node that it is a view of, here called its base."""

    def __init__(self, graph: LoweredGraph, sizes: Sequence[int]) -> None:
        self.graph, self.nodes = graph, graph.nodes
        is_size = [node.dtype is None and node.shape is not None for node in graph.nodes]
        given = (
            str(node.shape) for node, it in zip(graph.nodes, is_size, strict=True) if it and node.operator == INPUT
        )
        self._symbols = dict(zip((each.strip("[]'") for each in given), sizes, strict=False))
        self.size = cache(self._size)
        self.base: list[int] = []
        self.inputs: list[list[int]] = []  # the bases of each node's tensors
        self.users: list[list[int]] = [[] for _ in graph.nodes]
        self.work: list[int] = []  # the nodes that are neither inputs, sizes nor views
        self._shapes = [node.shape for node in graph.nodes]
        for at, node in enumerate(graph.nodes):
            self.inputs.append(list(dict.fromkeys(self.base[each] for each in node.inputs if not is_size[each])))
            is_view = node.operator in _VIEWS and self.inputs[at]
            self.base.append(self.inputs[at][0] if is_view else at)
            if is_view and self._shapes[self.base[at]] is None:  # Of several results, the first gives the size.
                self._shapes[self.base[at]] = node.shape
            if not (is_view or is_size[at] or node.operator == INPUT):
                self.work.append(at)
                for each in self.inputs[at]:
                    self.users[each].append(at)
        self.node_work = cache(self._node_work)

    def tensor(self, dtype: str | None, shape: Sequence[Size] | None) -> Tensor | None:
        sizes = [self.size(each) for each in shape or ()]
        return None if shape is None or None in sizes else Tensor(tuple(each or 0 for each in sizes), dtype)

    def result(self, node: int) -> Tensor | None:
        return self.tensor(self.nodes[node].dtype, self._shapes[node])

    def elements(self, node: int) -> int | None:
        return tensor.numel() if (tensor := self.result(node)) else None

    def _node_work(self, at: int) -> NodeWork:
        node, written = self.nodes[at], self.elements(at)
        formula, arguments = formula_for(node.operator), self._argument(node.arguments)
        cost = formula and evaluate_arguments(formula, arguments)
        call = CostedCall(cost, formula.family) if cost and formula else None
        read = max((each.numel() for each in arguments if isinstance(each, Tensor)), default=0)
        reduces = (
            formula and formula.family in (Family.REDUCTION, Family.POOLING)
        ) or "prepare_softmax" in node.operator
        weight = max(written or 0, read if reduces else 0, 1)
        if cost and cost.flops is not None:
            flops: int | None = int(cost.flops)
        elif any(word in node.operator for word in _ONLY_MOVES):
            flops = 0
        elif written is None:
            flops = None
        elif "max_pool" in node.operator and len(arguments) > 1 and isinstance(window := arguments[1], list):
            flops = weight = written * math.prod(each for each in window if type(each) is int)
        else:
            flops = weight * _FLOPS_OF_AN_INPUT.get(node.operator, 1)
        return NodeWork(call, flops, max(weight, flops or 0) if call and call.family.is_matrix_work else weight)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._argument(each) for each in value]
        if not isinstance(value, str):
            return value
        node = self.nodes[int(value)]
        return self.size(node.shape[0]) if node.dtype is None and node.shape else self.tensor(node.dtype, node.shape)

    def _size(self, size: Size) -> int | None:
        """A size that depends on a tensor's values is unknown."""
        try:
            value = size if isinstance(size, int) else int(self._evaluate(ast.parse(size, mode="eval").body))
        except (SyntaxError, ValueError, TypeError, KeyError, ArithmeticError, RecursionError):
            return None
        return value if 0 <= value < _LARGEST_SIZE else None

    def _evaluate(self, expression: ast.expr) -> Any:
        match expression:
            case ast.Constant(value=int(number) | float(number)):
                return number
            case ast.Name(id=name):
                return self._symbols[name]
            case ast.BinOp(left=left, op=sign, right=right):
                return _FUNCTIONS[type(sign).__name__](self._evaluate(left), self._evaluate(right))
            case ast.UnaryOp(op=unary, operand=operand):
                return _FUNCTIONS[type(unary).__name__](self._evaluate(operand))
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=arguments):
                return _FUNCTIONS[name](*map(self._evaluate, arguments))
        raise ValueError


def fused_cost(flops: int | None, moved: float | None, matrix: CostedCall | None) -> CostedCall:
    """A kernel that holds a product is held against that product's peak."""
    if matrix:
        return CostedCall(matrix.cost._replace(flops=flops, bytes=moved), matrix.family)
    return CostedCall(OpCost(flops, moved), Family.FUSED)
