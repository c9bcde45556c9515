"""One event, and the sum of several, with the attributes that torch gives them. Times are in microseconds."""

from __future__ import annotations

import re
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from torch.profiler import DeviceType

from stepscope.compat.torch_profiler import inputs
from stepscope.compat.torch_profiler.units import time_text
from stepscope.ingest.recording import EVALUATES_A_NODE

if TYPE_CHECKING:
    from stepscope.compat.torch_profiler.trace_reader import EventColumns

# Each attribute that adds up, with the column that holds it.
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
_FUNCTION_SCOPE, _BACKWARD_SCOPE, _USER_SCOPE = 0, 1, 7  # torch's RecordScope


class RowKind(IntEnum):
    """The first three are also those of a recording."""

    ANNOTATION = 0
    OPERATOR = 1
    RUNTIME = 2
    COLLECTIVE = 3
    MEMORY = 4
    DEVICE_WORK = 5
    DEVICE_ANNOTATION = 6


class Interval(NamedTuple):
    start: float
    end: float

    def elapsed_us(self) -> float:
        return self.end - self.start


class Kernel(NamedTuple):
    name: str
    device: int
    duration: float


class _Figures:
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


class FunctionEvent(_Figures):
    """A view of one row of a window's columns."""

    count = 1
    is_python_function = False

    id: int = _column("id")
    thread: int = _column("thread")
    fwd_thread: int = _column("forward_thread")
    sequence_nr: int = _column("sequence")
    device_index: int = _column("device")
    device_resource_id: int = _column("resource")
    flops: int = _column("flops")  # 0 also where unknown, since programs add them up
    _kind: int = _column("kind")

    def __init__(self, columns: EventColumns, row: int) -> None:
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
        columns = self._columns
        return Interval(
            *((columns.values[edge].item(self._row) - columns.origin_ns) / 1000 for edge in Interval._fields)
        )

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
        """Innermost frame first."""
        return self._columns.stacks.frames(self._columns.values["stack"].item(self._row))

    @cached_property
    def input_shapes(self) -> list[list[int]]:
        return inputs.tensor_shapes(self._input("shapes"))

    @property
    def structured_input_shapes(self) -> list[Any]:
        return inputs.listed(self._input("shapes"))

    @property
    def structured_input_strides(self) -> list[Any]:
        return inputs.listed(self._input("strides"))

    @property
    def input_dtypes(self) -> list[str]:
        return inputs.listed(self._input("types"))

    @property
    def concrete_inputs(self) -> list[Any]:
        return inputs.concrete_values(self._input("values"))

    def _input(self, field: str) -> str | None:
        code = self._columns.values["inputs"].item(self._row)
        return getattr(self._columns.inputs[code], field) if code >= 0 else None

    def __repr__(self) -> str:
        return (
            f"<FunctionEvent id={self.id} name={self.name} device_type={self.device_type} thread={self.thread} "
            f"start_us={self.time_range.start} cpu_time={self.cpu_time_str} device_time={self.device_time_str} "
            f"input_shapes={self.input_shapes}>"
        )


for _attribute, _name in (TIMES | SIZES).items():
    setattr(FunctionEvent, _attribute, _column(_name, 1000 if _attribute in TIMES else None))


class FunctionEventAvg(_Figures):
    """The sum of some events. What does not add up is that of the first."""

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
