"""The pieces that a step's time is cut into. No two overlap, and each can go to one finding only."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from stepscope.analyses.common.stacks import Line, StackFrame
from stepscope.costs.model import MATRIX_FAMILIES

Shape = tuple[int, ...]
PICKS_A_TOKEN = {"argmax", "multinomial", "topk"}


class Activity(Enum):
    TORCH = auto()
    PYTHON = auto()
    NUMPY = auto()  # or another library that computes
    IO = auto()
    SLEEP = auto()
    COLLECTION = auto()
    CALLED_COLLECTION = auto()
    INPUT = auto()
    COMPILING = auto()
    IMPORTING = auto()
    TRACEBACKS = auto()


@dataclass(eq=False, kw_only=True)
class Piece:
    """`ns` is its mean share of the host's time in a step that no window slows."""

    phase: str
    place: Line
    ns: float = 0
    samples: float = 0  # that `ns` rests on; 0 if it was timed
    is_claimed: bool = False


@dataclass(eq=False, kw_only=True)
class SampledPiece(Piece):
    """Time outside the recorded operators."""

    activity: Activity
    kind: str | None  # of its steps
    frames: tuple[StackFrame, ...] = ()  # outermost first
    callee: str | None = None
    steps: frozenset[int] = frozenset()  # in which it was seen
    seen_ns: float = 0  # in all of those
    sampled_ns: float = field(init=False)  # `ns`, before operators took their part of it
    comes_in_bursts: bool = False  # in few steps, so a device's backlog cannot hide it

    def __post_init__(self) -> None:
        self.sampled_ns = self.ns


@dataclass(eq=False, kw_only=True)
class Operation(Piece):
    """One call of an operator by the program or by autograd, with all that it calls in turn."""

    row: int  # of the stretch's events
    step: int
    name: str
    module: int
    inputs: tuple[str | None, str | None]  # shapes and strides, as JSON
    events: int
    host_ns: float  # in the window, without the profiler's cost
    work_ns: float  # the same, or on a GPU the time of its kernels
    node: str | None = None  # the autograd node that it runs in
    forward: "Operation | None" = None
    graph: str | None = None  # as in the table `events`
    is_compiled: bool = False
    family: str | None = None
    dtype: str | None = None
    precision: str | None = None
    is_aligned: bool | None = None
    flops: int | None = None
    bytes: int | None = None
    compute_ns: float | None = None  # at the device's peaks
    memory_ns: float | None = None
    is_work_claimed: bool = False

    @property
    def short_name(self) -> str:
        return self.name.removeprefix("aten::").removesuffix("_")

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """Of its tensors, those in lists included."""
        return _shapes(self.inputs[0])

    @property
    def strides(self) -> tuple[Shape, ...]:
        return _shapes(self.inputs[1])

    @property
    def largest_input(self) -> int:
        return max(map(math.prod, self.shapes), default=0)


@lru_cache(maxsize=4096)
def _shapes(text: str | None) -> tuple[Shape, ...]:
    def within(value: Any) -> list[Shape]:
        if not isinstance(value, list) or not value:
            return []
        if all(type(size) is int for size in value):
            return [tuple(value)]
        return [shape for inner in value for shape in within(inner)]

    try:
        return tuple(within(json.loads(text or "[]")))
    except (ValueError, RecursionError):
        return ()


# MERGED How near to the roofline healthy operators come, which is what a fixed one can be expected to reach.


_OF_PEAK_FLOPS = {"matmul": 0.6, "convolution": 0.45}
_OF_OTHER_FLOPS = 0.3
_OF_BANDWIDTH = 0.6


def is_matrix_work(operation: Operation) -> bool:
    return operation.family in MATRIX_FAMILIES


def usual_ns(operation: Operation, faster: float = 1, smaller: float = 1) -> float | None:
    """In a type that is so many times faster and smaller. None without a formula or a peak."""
    if operation.compute_ns is None or operation.memory_ns is None:
        return None
    computing = operation.compute_ns / faster / _OF_PEAK_FLOPS.get(operation.family or "", _OF_OTHER_FLOPS)
    return max(computing, operation.memory_ns / smaller / _OF_BANDWIDTH)


def repeated_calls(operations: Iterable[Operation]) -> Iterable[list[Operation]]:
    """Those that should take equally long."""
    alike = defaultdict(list)
    for each in operations:
        alike[each.name, each.inputs, each.place, each.module, each.node].append(each)
    return alike.values()
