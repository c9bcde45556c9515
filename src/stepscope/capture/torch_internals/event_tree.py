"""Reads from torch's tree of events what its trace leaves out: the memory that each operator's inputs lie in."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch as _torch

torch: Any = _torch  # much of what follows has no type stubs

LOOK = "stepscope look"  # the range around the inspection's own operators; its argument numbers it
# torch leaves a free of GPU memory out of its tree unless some range is around it, so this one spans the window.
WHOLE_WINDOW = "stepscope inspection"
_NODE = "autograd::engine::evaluate_function"


class Serials(dict[Any, int]):
    """Numbers things in the order in which they are first asked for, so that only their equality is kept."""

    def __missing__(self, key: object) -> int:
        self[key] = number = len(self)
        return number


class DataFlow:
    """The rows of an inspection's file that come from torch's profiler. See docs/reference/run-folder.md."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.look_times: dict[int, int] = {}
        self._names, self._shapes, self._arguments, self._tensors = Serials(), Serials(), Serials(), Serials()
        self._operators: list[tuple[object, ...]] = []
        self._nodes: list[tuple[object, ...]] = []
        self._allocations: list[tuple[int, ...]] = []
        self._kinds, self._metadata = torch._C._profiler._EventType, torch._C._profiler._TensorMetadata
        waiting = list(roots)
        while waiting:
            if not self._is_call(event := waiting.pop()):
                continue
            if event.name.startswith(_NODE):
                self._add_node(event)
            elif event.extra_fields.scope == torch._C._profiler.RecordScope.USER_SCOPE:
                waiting += event.children
            else:
                self._add_operator(event)

    def rows(self) -> dict[str, object]:
        pools = {"names": list(self._names), "shapes": list(self._shapes)}
        return {**pools, "operators": self._operators, "nodes": self._nodes, "allocations": self._allocations}

    def _is_call(self, event: Any) -> bool:
        """Say whether an event is a call of the program's, and note it if it is an allocation or a look of ours."""
        if (kind := event.tag) == self._kinds.Allocation:
            fields = event.extra_fields
            device = -1 if fields.device.type == "cpu" else fields.device.index or 0
            self._allocations.append(
                (event.start_time_ns, fields.ptr, fields.alloc_size, device, fields.total_allocated)
            )
        elif kind == self._kinds.TorchOp and event.name == LOOK:
            self.look_times.update((number, event.start_time_ns) for number in event.extra_fields.inputs[:1])
            return False
        return bool(kind == self._kinds.TorchOp)

    def _inside(self, event: Any) -> Iterator[Any]:
        waiting = event.children
        while waiting:
            if self._is_call(inner := waiting.pop()):
                yield inner
                waiting += inner.children

    def _add_operator(self, event: Any) -> None:
        name, fields, inner = event.name, event.extra_fields, list(self._inside(event))
        given = fields.inputs
        inputs = [
            (address, self._tensors[each.impl_ptr], self._shapes[_shape(each)], each.dtype.itemsize)
            for address, each in self._tensors_among(given)
        ]
        # torch does not record indices, nor what a custom function closes over. The operators inside show them.
        hidden = self._read_by(inner) if "index" in name or not name.startswith("aten::") else []
        arguments = self._arguments[repr([each for each in given if isinstance(each, int | float | complex)])]
        times = event.start_time_ns, event.end_time_ns
        self._operators.append((*times, self._names[name], arguments, fields.sequence_number, inputs, hidden))

    def _add_node(self, event: Any) -> None:
        inner = [each for each in self._inside(event) if each.name.startswith("aten::")]
        # In backward, torch numbers only the operators that record a graph, as recomputed ones do.
        again = [each for each in inner if each.extra_fields.sequence_number >= 0]
        span = (min(each.start_time_ns for each in again), max(each.end_time_ns for each in again)) if again else None
        outermost = [each for each in inner if not each.parent.name.startswith("aten::")]
        self._nodes.append((event.start_time_ns, event.extra_fields.sequence_number, self._read_by(outermost), span))

    def _read_by(self, events: list[Any]) -> list[int]:
        return sorted({address for each in events for address, _ in self._tensors_among(each.extra_fields.inputs)})

    def _tensors_among(self, inputs: list[Any]) -> Iterator[tuple[int, Any]]:
        """A tensor without a storage of its own, such as a sparse one, has the address 0."""
        for given in inputs:
            for each in given if type(given) is list else [given]:
                if type(each) is self._metadata:
                    yield each.storage_data_ptr or 0, each


def _shape(tensor: Any) -> tuple[int, ...]:
    """Return the shape of what is read, in which an axis that only repeats its elements counts once."""
    with contextlib.suppress(ValueError):  # only dense tensors have strides
        return tuple(size if stride else 1 for size, stride in zip(tensor.sizes, tensor.strides, strict=True))
    return tuple(tensor.sizes)
