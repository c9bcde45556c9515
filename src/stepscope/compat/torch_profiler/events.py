"""Events and their sums, with the attributes that torch gives them. Times are in microseconds.

A window's events are kept in columns, and a `FunctionEvent` is a view of one row, made only when it is asked for.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from torch.profiler import DeviceType

from stepscope.ingest.recording import EVALUATES_A_NODE, Allocations, Inputs
from stepscope.store.arrays import Array

# These map each attribute that can be summed to the column that holds it.
TIMES = {
    "cpu_time_total": "cpu_ns",
    "self_cpu_time_total": "self_cpu_ns",
    "device_time_total": "device_ns",
    "self_device_time_total": "self_device_ns",
}
SIZES = {
    "cpu_memory_usage": "cpu_bytes",
    "self_cpu_memory_usage": "self_cpu_bytes",
    "device_memory_usage": "device_bytes",
    "self_device_memory_usage": "self_device_bytes",
}
_A_DEVICE = re.compile(r"cuda|xpu|privateuse1")
_FUNCTION_SCOPE, _BACKWARD_SCOPE, _USER_SCOPE = 0, 1, 7  # These are values of torch's RecordScope.
_AS_JSON = {"True": "true", "False": "false", "inf": "Infinity", "nan": "NaN", ".": ".0"}
_NOT_JSON = re.compile(r"True|False|inf|nan|\.(?!\d)")
_MICROSECONDS_IN = {"s": 1e6, "ms": 1e3, "us": 1.0}


class RowKind(IntEnum):
    """What a row of the columns is. The first three values equal those of `EventKind`."""

    ANNOTATION = 0
    OPERATOR = 1
    RUNTIME = 2
    COLLECTIVE = 3
    MEMORY = 4
    DEVICE_WORK = 5
    DEVICE_ANNOTATION = 6


class EventName(NamedTuple):
    trace_name: str
    name: str
    overload: str


@dataclass(eq=False)
class FunctionEventColumns:
    """The events of one window. The `parent` of a kernel is the operator that launched it."""

    values: dict[str, Array]
    order: Array  # These are the rows that torch would list, in order of time.
    labels: list[EventName]
    inputs: list[Inputs]
    frames_of: Callable[[int], list[str]]  # It gives a stack's frames, innermost first.
    allocations: Allocations
    origin_ns: int
    use_device: str | None
    with_flops: bool
    _events: dict[int, FunctionEvent] = field(default_factory=dict)

    def event(self, row: int) -> FunctionEvent:
        if row not in self._events:
            self._events[row] = FunctionEvent(self, row)
        return self._events[row]

    def below(self, row: int) -> Iterator[FunctionEvent]:
        rows, bounds = self._by_parent
        return map(self.event, rows[bounds[row] : bounds[row + 1]].tolist())

    @cached_property
    def _by_parent(self) -> tuple[Array, Array]:
        parent = self.values["parent"]
        rows = self.order[np.argsort(parent[self.order], kind="stable")]
        return rows, np.searchsorted(parent[rows], np.arange(len(parent) + 1))


class Interval(NamedTuple):
    start: float
    end: float

    def elapsed_us(self) -> float:
        return self.end - self.start


class Kernel(NamedTuple):
    name: str
    device: int
    duration: float


class _EventBase:
    """Any attribute can be asked for with `cuda` or `xpu` in place of `device`, and any time with `_str` after it."""

    count: int
    cpu_time_total: float
    self_cpu_time_total: float
    device_time_total: float
    self_device_time_total: float
    cpu_memory_usage: int
    self_cpu_memory_usage: int
    device_memory_usage: int
    self_device_memory_usage: int

    node_id = -1
    is_remote = False
    is_legacy = False

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total / self.count if self.count else 0.0

    @property
    def device_time(self) -> float:
        return self.device_time_total / self.count if self.count else 0.0

    def __getattr__(self, name: str) -> Any:
        if _A_DEVICE.search(name):
            return getattr(self, _A_DEVICE.sub("device", name))
        if name.endswith(("_time_str", "_time_total_str")):
            return time_text(getattr(self, name.removesuffix("_str")))
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def _column(name: str, per_unit: int | None = None) -> Any:
    def read(event: FunctionEvent) -> Any:
        value = event._columns.values[name].item(event._row)
        return value / per_unit if per_unit else value

    return property(read)


class FunctionEvent(_EventBase):
    """A view of one row of a window's columns."""

    count = 1
    is_python_function = False

    id: int = _column("id")
    thread: int = _column("thread")
    fwd_thread: int = _column("forward_thread")
    sequence_nr: int = _column("sequence")
    device_index: int = _column("device")
    device_resource_id: int = _column("resource")
    flops: int = _column("flops")  # An unknown count is 0, since programs add these up.
    _kind: int = _column("kind")

    def __init__(self, columns: FunctionEventColumns, row: int) -> None:
        self._columns, self._row = columns, row
        label: int = columns.values["label"].item(row)
        self.trace_name, self.name, self.overload_name = columns.labels[label]

    @property
    def key(self) -> str:
        return self.name

    @property
    def use_device(self) -> str | None:
        return self._columns.use_device

    @property
    def time_range(self) -> Interval:
        start, end = (self._columns.values[edge].item(self._row) - self._columns.origin_ns for edge in Interval._fields)
        return Interval(start / 1000, end / 1000)

    @property
    def device_type(self) -> DeviceType:
        if self._kind < RowKind.DEVICE_WORK:
            return DeviceType.CPU
        return DeviceType.__members__.get((self.use_device or "cuda").upper(), DeviceType.PrivateUse1)

    @property
    def is_async(self) -> bool:
        return self._kind == RowKind.COLLECTIVE

    @property
    def is_user_annotation(self) -> bool:
        return self._kind in (RowKind.ANNOTATION, RowKind.COLLECTIVE, RowKind.DEVICE_ANNOTATION)

    @property
    def scope(self) -> int:
        if self._kind in (RowKind.ANNOTATION, RowKind.COLLECTIVE):
            return _USER_SCOPE
        parent = self.cpu_parent
        return _BACKWARD_SCOPE if parent and parent.name == EVALUATES_A_NODE + self.name else _FUNCTION_SCOPE

    @property
    def cpu_parent(self) -> FunctionEvent | None:
        parent = self._columns.values["parent"].item(self._row)
        return self._columns.event(parent) if parent >= 0 and self._kind != RowKind.DEVICE_WORK else None

    @cached_property
    def cpu_children(self) -> list[FunctionEvent]:
        return [child for child in self._columns.below(self._row) if child._kind != RowKind.DEVICE_WORK]

    @cached_property
    def kernels(self) -> list[Kernel]:
        work = (child for child in self._columns.below(self._row) if child._kind == RowKind.DEVICE_WORK)
        return [Kernel(each.name, each.device_index, each.device_time_total) for each in work]

    @cached_property
    def stack(self) -> list[str]:
        """The Python stack, innermost frame first."""
        return self._columns.frames_of(self._columns.values["stack"].item(self._row))

    @cached_property
    def input_shapes(self) -> list[list[int]]:
        """A list of tensors has no shape here, like any other argument that is not a tensor."""
        return [[] if shape and isinstance(shape[0], list) else shape for shape in self.structured_input_shapes]

    @property
    def structured_input_shapes(self) -> list[Any]:
        return _json_list(self._input("shapes"))

    @property
    def structured_input_strides(self) -> list[Any]:
        return _json_list(self._input("strides"))

    @property
    def input_dtypes(self) -> list[str]:
        return _json_list(self._input("types"))

    @property
    def concrete_inputs(self) -> list[Any]:
        """The arguments that are numbers or lists of numbers, and None for each of the others."""
        return [_concrete_value(str(written)) for written in _json_list(self._input("values"))]

    def _input(self, part: str) -> str | None:
        code = self._columns.values["inputs"].item(self._row)
        return getattr(self._columns.inputs[code], part) if code >= 0 else None

    def __repr__(self) -> str:
        return (
            f"<FunctionEvent id={self.id} name={self.name} device_type={self.device_type} thread={self.thread} "
            f"start_us={self.time_range.start} cpu_time={self.cpu_time_str} device_time={self.device_time_str} "
            f"input_shapes={self.input_shapes}>"
        )


class FunctionEventAvg(_EventBase):
    """The sum of some events. An attribute that cannot be summed is that of the first event."""

    def __init__(self) -> None:
        self.key: str = ""
        self.count = self.flops = 0
        vars(self).update(dict.fromkeys(TIMES | SIZES, 0))
        self.overload_name = ""
        self.input_shapes: list[list[int]] | str = ""
        self.stack: list[str] = []
        self.use_device: str | None = None
        self.device_type = DeviceType.CPU
        self.is_async = self.is_user_annotation = False
        self._first: FunctionEvent | None = None

    def add(self, other: FunctionEvent | FunctionEventAvg) -> Self:
        if not self.count:
            self.key, self.overload_name = other.key, other.overload_name
            self.input_shapes, self.stack = other.input_shapes, other.stack
            self.use_device, self.device_type = other.use_device, other.device_type
            self.is_async, self.is_user_annotation = other.is_async, other.is_user_annotation
            self._first = other if isinstance(other, FunctionEvent) else other._first
        own = vars(self)
        for name in (*TIMES, *SIZES, "count", "flops"):
            own[name] += getattr(other, name)
        return self

    __iadd__ = add

    @property
    def scope(self) -> int | None:
        return self._first.scope if self._first else None

    @property
    def cpu_parent(self) -> FunctionEvent | None:
        return self._first.cpu_parent if self._first else None

    @property
    def cpu_children(self) -> list[FunctionEvent]:
        return self._first.cpu_children if self._first else []

    def __repr__(self) -> str:
        return (
            f"<FunctionEventAvg key={self.key} count={self.count} self_cpu_time={self.self_cpu_time_total_str} "
            f"cpu_time={self.cpu_time_str} self_device_time={self.self_device_time_total_str} "
            f"input_shapes={self.input_shapes} cpu_memory_usage={self.cpu_memory_usage}>"
        )


def _json_list(text: str | None) -> list[Any]:
    return json.loads(text) if text else []


def _concrete_value(written: str) -> Any:
    try:
        return json.loads(_NOT_JSON.sub(lambda word: _AS_JSON[word[0]], written))
    except ValueError:
        return written or None


def time_text(microseconds: float, unit: str | None = None) -> str:
    """Write a time as torch's tables do."""
    if unit not in _MICROSECONDS_IN:
        unit = next((name for name, size in _MICROSECONDS_IN.items() if microseconds >= size), "us")
    return f"{microseconds / _MICROSECONDS_IN[unit]:.3f}{unit}"


for _attribute, _name in TIMES.items():
    setattr(FunctionEvent, _attribute, _column(_name, per_unit=1000))
for _attribute, _name in SIZES.items():
    setattr(FunctionEvent, _attribute, _column(_name))
