"""The pieces that a step's time is cut into. No two overlap, and each can go to one finding only."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from stepscope.analyses.common.stacks import Line, StackFrame
from stepscope.costs.model import MATRIX_FAMILIES
from stepscope.diagnose import assumptions
from stepscope.diagnose.activities import Activity

Shape = tuple[int, ...]
# On a GPU an operation has two times, which fixes change separately: the host's, and that of its kernels' work.
Side = Literal["host", "work", "both"]

# Operations that agree in these fields should take equally long.
SAME_IN_LIKE_CALLS = ("name", "inputs", "place", "module", "node")
_PICKS_A_TOKEN = {"argmax", "multinomial", "topk"}


@dataclass(frozen=True, eq=False, kw_only=True, slots=True)
class Piece:
    """A part of the host's time. `ns` is its length in a mean step that no window slows."""

    phase: str
    place: Line
    ns: float = 0
    samples: float = 0  # The number of stack samples that `ns` rests on, or 0 if it was timed.


@dataclass(frozen=True, eq=False, kw_only=True, slots=True)
class SampledPiece(Piece):
    """Time outside the recorded operators, as seen in samples of one stack."""

    activity: Activity
    step_kind: str | None
    sampled_ns: float  # Its length before the recorded operators took their part of it.
    frames: tuple[StackFrame, ...] = ()  # The outermost comes first.
    callee: str | None = None
    steps: frozenset[int] = frozenset()  # The steps in which it was seen.
    seen_ns: float = 0  # Its total over those steps.
    comes_in_bursts: bool = False  # It falls in few steps, so a device's backlog cannot hide it.


@dataclass(frozen=True, eq=False, kw_only=True, slots=True)
class Operation(Piece):
    """One call of an operator by the program or by autograd, with all that it calls in turn."""

    row: int  # Its row in `RecordedSteps.events`.
    step: int  # Its step's position in `RecordedSteps.steps`.
    name: str
    module: int
    inputs: tuple[str | None, str | None]  # Shapes and strides, as JSON.
    events: int  # The number of events in it, its own included.
    host_ns: float  # This call's length in the window, without the profiler's cost.
    work_ns: float  # On a GPU this is the time of its kernels, and otherwise `host_ns`.
    node: str | None = None  # The autograd node that it runs in.
    forward: "Operation | None" = None  # The operation that made that node.
    graph: str | None = None  # As in the table `events`.
    is_compiled: bool = False
    is_left_eager: bool = False  # A graph break keeps it out of a compiled graph.
    is_recomputed: bool = False
    # The remaining fields are known only for operators that have a formula.
    family: str | None = None
    dtype: str | None = None
    precision: str | None = None
    is_aligned: bool | None = None
    flops: int | None = None
    compute_ns: float | None = None  # Its arithmetic at the device's peak.
    memory_ns: float | None = None  # Its reads and writes at the device's bandwidth.
    parts: tuple[
        tuple[str, float, float | None], ...
    ] = ()  # The charged operators in it: name, time, and time at the peak.

    @property
    def short_name(self) -> str:
        return self.name.removeprefix("aten::").removesuffix("_")

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """The shapes of its input tensors, including those in lists."""
        return _parse_shapes(self.inputs[0])

    @property
    def strides(self) -> tuple[Shape, ...]:
        return _parse_shapes(self.inputs[1])

    @property
    def largest_input(self) -> int:
        """The number of elements in its largest input."""
        return max(map(math.prod, self.shapes), default=0)

    @property
    def is_matrix_work(self) -> bool:
        return self.family in MATRIX_FAMILIES

    @property
    def picks_a_token(self) -> bool:
        return self.short_name in _PICKS_A_TOKEN

    def usual_ns(self, faster: float = 1, smaller: float = 1) -> float | None:
        """Estimate the time of a healthy call, or return None without a formula or a peak.

        `faster` and `smaller` ask about a type that computes so many times faster and is so many times smaller.
        """
        if self.compute_ns is None or self.memory_ns is None:
            return None
        efficiency = assumptions.USUAL_SHARE_OF_PEAK_FLOPS.get(
            self.family or "", assumptions.USUAL_SHARE_OF_PEAK_FLOPS_OTHERWISE
        )
        moving_ns = self.memory_ns / smaller / assumptions.USUAL_SHARE_OF_BANDWIDTH
        return max(self.compute_ns / faster / efficiency, moving_ns)

    def batched_ns(self, host: assumptions.HostCosts, share_of_peak: float) -> float:
        """Estimate its part of one large call on a CPU, which reads shared weights once."""
        working_ns = max(self.host_ns - host.dispatch_ns * self.events, 0)
        if self.compute_ns is not None and self.is_matrix_work:
            return min(working_ns, self.compute_ns / share_of_peak)
        usual_ns = self.usual_ns()
        return working_ns * assumptions.LEFT_OF_AN_UNKNOWN_OPERATOR if usual_ns is None else min(working_ns, usual_ns)


def total(pieces: Iterable[Piece]) -> float:
    return sum(each.ns for each in pieces)


@lru_cache(maxsize=4096)
def _parse_shapes(text: str | None) -> tuple[Shape, ...]:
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
