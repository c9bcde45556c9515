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
    is_call: bool  # one of PyProf's argument markers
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
    """Each list is outermost first."""

    def __init__(self, ranges: list[HostRange]) -> None:
        self.ranges = ranges
        self.calls = [each for each in ranges if each.is_call]
        torchs = [each for each in ranges if each.is_operator and not each.is_call]
        self.is_named_backward = any(_NAMED_BACKWARD.search(each.name) for each in torchs)
        node = max((at for at, each in enumerate(torchs) if each.is_node), default=-1)
        self.node = torchs[node] if node >= 0 else None
        self.operators = torchs[node + 1 :]
        # A compiled region or a custom function says less than the dispatched operators inside it.
        self.dispatched = [each for each in self.operators if _DISPATCHED.match(each.name)]

    def names(self) -> list[tuple[str, str]]:
        """Modules and operators: of the wrapped calls, or else of torch's operators, or else of any range."""
        if self.calls:
            return [_split_call(each.name) for each in self.calls]
        if self.dispatched:
            return [(each.name.partition("::")[0], each.name.partition("::")[2]) for each in self.dispatched]
        if self.node and not self.operators:
            return [("na", _BACKWARD_SUFFIX.sub("", self.node.own_name))]
        others = [each for each in self.ranges if not each.name.startswith("layer:")]
        return [("na", each.name) for each in (self.operators or others)[-1:]]

    def names_as_pyprof(self) -> list[tuple[str, str]]:
        """It knew no module for torch's own operators, and named backward work by its node."""
        if self.calls or not (self.operators or self.node):
            return self.names()
        inner = [bare(each.name) for each in self.operators]
        node = [self.node.own_name] if self.node and (self.is_named_backward or not inner) else []
        named = [_BACKWARD_SUFFIX.sub("", name) for name in inner + node if name.endswith(("_backward", "Backward"))]
        return [("na", name) for name in dict.fromkeys(named or inner[:1] + node)]

    def call_markers(self) -> list[str]:
        return [_call_marker(each.name, each.shapes, each.types, each.arguments) for each in self.calls]

    def module_markers(self) -> list[str]:
        """The importer made `LSTMCell(8, 4)` of the marker just outside the call."""
        markers = []
        for outer, inner in zip(self.ranges, self.ranges[1:], strict=False):
            if inner.is_call and outer.name.startswith(f"{(module := _split_call(inner.name)[0])}("):
                markers.append(str({"mod": module, "strRepr": outer.name[len(module) + 1 : -1]}))
        return markers

    def with_shapes(self) -> HostRange | None:
        return next((each for each in reversed(self.ranges) if each.shapes and not each.is_node), None)


def bare(name: str) -> str:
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
