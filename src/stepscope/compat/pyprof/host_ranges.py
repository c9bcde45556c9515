"""The host ranges around a kernel's launch, and what PyProf's keys say of them."""

import json
import re
from functools import lru_cache
from typing import Any, NamedTuple

from stepscope.ingest.recording import EVALUATES_A_NODE

_NODE = re.compile(rf"{EVALUATES_A_NODE}.*|\w+Backward\d*|torch::autograd::\w+")
_NAMED_BACKWARD = re.compile(r"(?:[bB]ackward|Backward\d+)$|^autograd::engine::")
_DISPATCHED = re.compile(r"(?!torch::)[\w.]+::")
_BACKWARD_SUFFIX = re.compile(r"_backward$|Backward\d*$")


class HostRange(NamedTuple):
    """A row of `events`."""

    id: int
    parent: int | None
    forward: int | None
    name: str
    is_operator: bool
    is_call: bool  # It comes from PyProf's marker of a wrapped call.
    shapes: str | None
    types: str | None
    arguments: str | None

    @property
    def is_node(self) -> bool:
        return self.is_operator and bool(_NODE.fullmatch(self.name))

    @property
    def own_name(self) -> str:
        return self.name.removeprefix(EVALUATES_A_NODE)


class EnclosingRanges:
    """The ranges around one launch, sorted into wrapped calls, autograd node and operators. All are outermost first."""

    def __init__(self, ranges: list[HostRange]) -> None:
        self.ranges = ranges
        self.calls = [each for each in ranges if each.is_call]
        of_torch = [each for each in ranges if each.is_operator and not each.is_call]
        self.is_named_backward = any(_NAMED_BACKWARD.search(each.name) for each in of_torch)
        node = max((at for at, each in enumerate(of_torch) if each.is_node), default=-1)
        self.node = of_torch[node] if node >= 0 else None
        self.operators = of_torch[node + 1 :]
        # A compiled region or a custom function says less than the dispatched operators inside it.
        self.dispatched = [each for each in self.operators if _DISPATCHED.match(each.name)]

    @property
    def main_operator(self) -> HostRange | None:
        """The outermost dispatched operator, or else the innermost operator of any kind."""
        if self.dispatched:
            return self.dispatched[0]
        return self.operators[-1] if self.operators else None

    def names(self) -> list[tuple[str, str]]:
        """Return the module and operator of each wrapped call, or else of torch's operators, or else of any range."""
        if self.calls:
            return [_split_call(each.name) for each in self.calls]
        if self.dispatched:
            return [(each.name.partition("::")[0], each.name.partition("::")[2]) for each in self.dispatched]
        if self.node and not self.operators:
            return [("na", _BACKWARD_SUFFIX.sub("", self.node.own_name))]
        others = [each for each in self.ranges if not each.name.startswith("layer:")]
        return [("na", each.name) for each in (self.operators or others)[-1:]]

    def names_as_pyprof(self) -> list[tuple[str, str]]:
        """Like `names`, by PyProf's rules: torch's operators have no module, and backward is named by its node."""
        if self.calls or not (self.operators or self.node):
            return self.names()
        inner = [without_aten(each.name) for each in self.operators]
        node = [self.node.own_name] if self.node and (self.is_named_backward or not inner) else []
        named = [_BACKWARD_SUFFIX.sub("", name) for name in inner + node if name.endswith(("_backward", "Backward"))]
        return [("na", name) for name in dict.fromkeys(named or inner[:1] + node)]

    def call_markers(self) -> list[str]:
        return [_call_marker(each.name, each.shapes, each.types, each.arguments) for each in self.calls]

    def module_markers(self) -> list[str]:
        """Rebuild the modules' markers, which the importer turned into ranges named like `LSTMCell(8, 4)`."""
        markers = []
        for outer, inner in zip(self.ranges, self.ranges[1:], strict=False):
            if inner.is_call and outer.name.startswith(f"{(module := _split_call(inner.name)[0])}("):
                markers.append(str({"mod": module, "strRepr": outer.name[len(module) + 1 : -1]}))
        return markers

    def with_shapes(self) -> HostRange | None:
        return next((each for each in reversed(self.ranges) if each.shapes and not each.is_node), None)


def without_aten(name: str) -> str:
    return name.removeprefix("aten::")


def _split_call(name: str) -> tuple[str, str]:
    module, _, operator = name.rpartition(".")
    return module, operator


@lru_cache(1 << 12)
def _call_marker(name: str, *columns: str | None) -> str:
    module, operator = _split_call(name)
    described = map(_argument, *(json.loads(column or "[]") for column in columns))
    return str({"mod": module, "op": operator, "args": list(described)})


def _argument(shape: list[int], kind: str, value: Any) -> dict[str, object]:
    keyword, value = (value["keyword"], value["value"]) if isinstance(value, dict) else ("", value)
    if kind not in ("", "Scalar", "ScalarList"):
        return {"name": keyword, "type": "tensor", "shape": tuple(shape), "dtype": kind}
    value = tuple(value) if isinstance(value, list) else value
    is_not_finite = kind == "Scalar" and isinstance(value, str)
    return {"name": keyword, "type": "float" if is_not_finite else type(value).__name__, "value": value}
