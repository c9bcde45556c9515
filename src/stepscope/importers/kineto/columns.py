"""Sorts decoded events into columns. Anything costly is done once per distinct value, not per event."""

import re
from array import array
from collections.abc import Callable, Hashable, Iterable
from dataclasses import fields
from enum import IntEnum
from itertools import compress
from operator import attrgetter
from typing import Any, Generic

import msgspec
import numpy as np

from stepscope.importers.kineto import python_names
from stepscope.importers.kineto.events import UNREADABLE, Args, Event, nanoseconds
from stepscope.store.recording import (
    Array,
    DeviceEvents,
    DeviceKind,
    EventKind,
    Events,
    Inputs,
    Recording,
    Spans,
    Table,
)


class _Row(IntEnum):
    IGNORED = 0
    UNKNOWN = 1
    HOST = 2
    DEVICE = 3
    FRAME = 4
    MODULE = 5


_CATEGORIES: dict[str, tuple[_Row, int]] = {
    **dict.fromkeys(("cpu_op", "operator"), (_Row.HOST, EventKind.OPERATOR)),
    "user_annotation": (_Row.HOST, EventKind.ANNOTATION),
    **dict.fromkeys(
        ("runtime", "cuda_runtime", "cuda_driver", "mtia_runtime", "xpu_runtime", "privateuse1_runtime"),
        (_Row.HOST, EventKind.RUNTIME),
    ),
    **dict.fromkeys(("kernel", "mtia_ccp_events"), (_Row.DEVICE, DeviceKind.KERNEL)),
    **dict.fromkeys(("memcpy", "gpu_memcpy"), (_Row.DEVICE, DeviceKind.COPY)),
    **dict.fromkeys(("memset", "gpu_memset"), (_Row.DEVICE, DeviceKind.MEMSET)),
    "python_function": (_Row.FRAME, 0),
    # These are drawn beside the work but are not work.
    **dict.fromkeys(
        ("trace", "gpu_user_annotation", "cuda_sync", "overhead", "cuda_profiler_range"), (_Row.IGNORED, 0)
    ),
}
_ANNOTATIONS_OF_2021 = ("ProfilerStep#", "Optimizer.", "enumerate(DataLoader)#")
_MTIA_BOOKKEEPING = ("event_record", "event_wait", "sync", "wait")
_IDENTITY = attrgetter("cat", "name", "pid", "tid")
_INPUTS = attrgetter("shapes", "shapes_2021", "types", "strides", "values", "call_stack")
_PLACE = attrgetter("pid", "tid", "args.device", "args.stream")
_GEOMETRY = attrgetter("grid", "block")


class _Memo(dict[Any, int]):
    """Maps each key to the integers that `describe` gives for it, asking once per distinct key."""

    def __init__(self, describe: Callable[[Any], tuple[int, ...]], width: int) -> None:
        self._describe = describe
        self._width = width
        self._descriptions = array("q")

    def __missing__(self, key: Hashable) -> int:
        self._descriptions.extend(self._describe(key))
        row = self[key] = len(self)
        return row

    def columns(self, keys: Iterable[Hashable]) -> Array:
        rows = np.fromiter(map(self.__getitem__, keys), np.intp)
        return np.frombuffer(self._descriptions, np.int64).reshape(-1, self._width)[rows].T


class _Growing(Generic[Table]):
    """Columns that grow in place; joining blocks at the end would need twice the memory."""

    def __init__(self, table: type[Table]) -> None:
        self._table = table
        self._types = {column.name: getattr(table(), column.name).dtype for column in fields(table)}
        self._bytes = {name: bytearray() for name in self._types}

    def append(self, **columns: Array) -> None:
        for name, values in columns.items():
            self._bytes[name] += values.astype(self._types[name]).data

    def finish(self, origin_ns: int) -> Table:
        table = self._table(**{name: np.frombuffer(data, self._types[name]) for name, data in self._bytes.items()})
        self._bytes = {}
        table.start += origin_ns
        table.end += origin_ns
        return table


class Collector:
    def __init__(self, recording: Recording) -> None:
        self.untimed = 0
        self.backwards = 0
        self.unknown = 0
        self.unknown_categories: set[str] = set()
        self.events = _Growing(Events)
        self.device_events = _Growing(DeviceEvents)
        self.frames = _Growing(Spans)
        self.module_calls = _Growing(Spans)
        self._recording = recording
        self._identities = _Memo(self._identify, 4)
        self._inputs = _Memo(self._read_inputs, 2)
        self._places = _Memo(_read_place, 2)
        self._geometries = _Memo(self._read_geometry, 1)

    def add(self, block: list[Event]) -> None:
        events = [event for event in block if event.ph == "X"]
        if not events:
            return
        row, kind, code, thread = self._identities.columns(map(_IDENTITY, events))
        start = nanoseconds([event.ts for event in events])
        length = nanoseconds([event.dur for event in events])
        self._set_aside(row, start, length)
        common = {"start": start, "end": start + length, "code": code}

        def chosen(rows: Array, **more: Array) -> dict[str, Array]:
            return {name: column[rows] for name, column in (common | more).items()}

        if (rows := row == _Row.HOST).any():
            self._add_host(list(compress(events, rows.tolist())), chosen(rows, kind=kind, thread=thread))
        if (rows := row == _Row.DEVICE).any():
            self._add_device(list(compress(events, rows.tolist())), chosen(rows, kind=kind))
        for spans, wanted in ((self.frames, _Row.FRAME), (self.module_calls, _Row.MODULE)):
            if (rows := row == wanted).any():
                spans.append(**chosen(rows, thread=thread))

    def _set_aside(self, row: Array, start: Array, length: Array) -> None:
        self.unknown += int(np.count_nonzero(row == _Row.UNKNOWN))
        untimed = (row >= _Row.HOST) & ((start == UNREADABLE) | (length == UNREADABLE))
        backwards = (row >= _Row.HOST) & (length < 0) & ~untimed
        self.untimed += int(np.count_nonzero(untimed))
        self.backwards += int(np.count_nonzero(backwards))
        row[untimed | backwards] = _Row.IGNORED

    def _add_host(self, events: list[Event], columns: dict[str, Array]) -> None:
        args = [event.args for event in events]
        inputs, site = self._inputs.columns(map(b"\0".join, map(_INPUTS, args)))
        self.events.append(
            **columns,
            **_links(args),
            inputs=inputs,
            site=site,
            sequence=np.array([each.sequence for each in args], np.int64),
            forward_thread=np.array([each.forward_thread for each in args], np.int64),
        )

    def _add_device(self, events: list[Event], columns: dict[str, Array]) -> None:
        args = [event.args for event in events]
        device, stream = self._places.columns(map(_PLACE, events))
        self.device_events.append(
            **columns,
            **_links(args),
            device=device,
            stream=stream,
            geometry=self._geometries.columns(map(b"\0".join, map(_GEOMETRY, args)))[0],
            bytes=np.array([each.bytes for each in args], np.int64),
        )

    def _identify(self, identity: tuple[str, str, int | str, int | str]) -> tuple[int, ...]:
        category, name, pid, tid = identity
        recording = self._recording
        if pid == "CPU functions":  # the autograd profiler's own export has no categories
            category = "cpu_op"
        row, kind = _CATEGORIES.get(category.lower(), (_Row.UNKNOWN, 0))
        if category == "mtia_ccp_events":
            row = _Row.IGNORED if name.startswith(_MTIA_BOOKKEEPING) else row
            kind = DeviceKind.COPY if name.startswith("dma") else kind
        if row == _Row.UNKNOWN:
            self.unknown_categories.add(category)
        if row < _Row.HOST:
            return row, 0, -1, -1
        if row == _Row.DEVICE:
            return row, kind, recording.names[name], -1
        thread = recording.threads[str(pid), str(tid)]
        if row == _Row.HOST:
            kind = EventKind.ANNOTATION if name.startswith(_ANNOTATIONS_OF_2021) else kind
            return row, kind, recording.names[name], thread
        if name.startswith(python_names.MODULE_PREFIX):
            return _Row.MODULE, 0, recording.modules[python_names.parse_module(name)], thread
        return row, 0, recording.sites[python_names.parse_frame(name)], thread

    def _read_inputs(self, joined: bytes) -> tuple[int, ...]:
        shapes, shapes_2021, types, strides, values, call_stack = map(_compact, joined.split(b"\0"))
        inputs = Inputs(shapes or shapes_2021, types, strides, values)
        site = python_names.innermost_user_frame(str(msgspec.json.decode(call_stack))) if call_stack else None
        return self._recording.inputs[inputs], self._recording.sites[site] if site else -1

    def _read_geometry(self, joined: bytes) -> tuple[int, ...]:
        grid, block = map(_compact, joined.split(b"\0"))
        return (self._recording.geometries[grid, block],)


def _links(args: list[Args]) -> dict[str, Array]:
    return {
        "external_id": np.array(
            [each.external_id if each.external_id >= 0 else each.external_id_2021 for each in args], np.int64
        ),
        "correlation": np.array([each.correlation for each in args], np.int64),
    }


def _compact(value: bytes) -> str | None:
    """The same JSON value has the same text, however the file was indented."""
    return None if value == b"null" else msgspec.json.format(value, indent=0).decode(errors="replace")


def _read_place(place: tuple[object, object, object, object]) -> tuple[int, ...]:
    pid, tid, device, stream = place
    return max(0, _number(pid if device is None else device)), _number(tid if stream is None else stream)


def _number(value: object) -> int:
    digits = re.search(r"\d{1,18}", str(value))  # as in "stream 7"
    return int(digits[0]) if digits else -1
