"""Gathers batches into a recording's columns. Anything costly is done once per distinct value, not per event."""

import re
from array import array
from collections.abc import Callable, Hashable, Iterable
from dataclasses import fields
from typing import Any, Generic

import msgspec
import numpy as np

from stepscope.ingest.formats.chrome_trace import UNREADABLE
from stepscope.ingest.formats.kineto import python_names
from stepscope.ingest.formats.kineto.batch import EventBatch, Identity, Place
from stepscope.ingest.formats.kineto.events import FAILED_ADDRESS, Destination, classify
from stepscope.ingest.recording import (
    LONGEST_EVENT_NS,
    Allocations,
    CollectiveMessage,
    DeviceEvents,
    Events,
    Inputs,
    IntervalsT,
    Recording,
    Spans,
)
from stepscope.store.arrays import Array

_LARGEST_BLOCK = 1 << 52  # bytes; only a request that fails can be larger
_LONG_BEFORE_NS = 3600 * 10**9
_NEVER = np.iinfo(np.int64).max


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

    def columns(self, keys: Iterable[Hashable], positions: Array) -> Array:
        """Describe the key at each position, with a column for each integer of the description."""
        rows = np.fromiter(map(self.__getitem__, keys), np.intp)
        descriptions = np.frombuffer(self._descriptions, np.int64).reshape(-1, self._width)
        return descriptions[rows].T.take(positions, axis=1)


class _Growing(Generic[IntervalsT]):
    """Columns that grow in place; joining blocks at the end would need twice the memory."""

    def __init__(self, table: type[IntervalsT]) -> None:
        self._table = table
        self._types = {column.name: getattr(table(), column.name).dtype for column in fields(table)}
        self._bytes = {name: bytearray() for name in self._types}

    def append(self, kept: Array, **columns: Array) -> None:
        for name, values in columns.items():
            self._bytes[name] += values[kept].astype(self._types[name], copy=False).data

    def finish(self) -> IntervalsT:
        table = self._table(**{name: np.frombuffer(data, self._types[name]) for name, data in self._bytes.items()})
        self._bytes = {}
        return table


class TraceColumns:
    """The tables of one trace while its batches arrive, with counts of the events that were left out."""

    def __init__(self, recording: Recording, with_modules: bool) -> None:
        self.unusable = 0  # without a usable time or size
        self.backwards = 0  # that end before they start
        self.unstamped = 0  # whose time is 0
        self.unknown = 0
        self.unknown_categories: set[str] = set()
        self.events = _Growing(Events)
        self.device_events = _Growing(DeviceEvents)
        self.allocations = _Growing(Allocations)
        self.frames = _Growing(Spans)
        self.module_calls = _Growing(Spans)
        self.message_events = _Growing(Spans)
        self._first_ns, self._last_ns = _NEVER, 0  # of the starts after 0
        self._recording = recording
        self._with_modules = with_modules
        self._identities = _Memo(self._identify, 4)
        self._inputs = _Memo(self._read_inputs, 2)
        self._places = _Memo(_read_place, 2)
        self._geometries = _Memo(self._read_geometry, 1)
        self._messages = _Memo(lambda joined: (recording.messages[_read_message(joined)],), 1)
        self._kernels = _Memo(self._read_kernel, 1)

    def add(self, batch: EventBatch) -> None:
        destination, kind, code, thread = self._identities.columns(batch.identities, batch.identity)
        usable = self._usable(destination, batch.start, batch.length)
        common = {"start": batch.start, "end": batch.start + batch.length, "code": code}

        def chosen(rows: Array, **more: Array) -> dict[str, Array]:
            return {name: column[rows] for name, column in (common | more | {"kept": usable}).items()}

        host, device = destination == Destination.HOST, destination == Destination.DEVICE
        self.events.append(**chosen(host, kind=kind, thread=thread), **self._host_columns(batch))
        self.device_events.append(**chosen(device, kind=kind), **self._device_columns(batch))
        self._add_named_launches(batch)
        if len(batch.syncs):
            self._recording.syncs.append(batch.syncs)
        rows = destination == Destination.ALLOCATION
        details = dict(zip(("device", "bytes", "address", "allocated", "reserved"), batch.allocations.T, strict=True))
        moment, size = batch.start[rows], details["bytes"]
        is_sized = ((size > -_LARGEST_BLOCK) & (size < _LARGEST_BLOCK)) | (details["address"] == FAILED_ADDRESS)
        self.unusable += int(np.count_nonzero(usable[rows] & ~is_sized))
        self.allocations.append(usable[rows] & is_sized, start=moment, end=moment, thread=thread[rows], **details)
        self.frames.append(usable & (destination == Destination.FRAME), **common, thread=thread)
        self.module_calls.append(usable & (destination == Destination.MODULE), **common, thread=thread)
        if batch.messages:
            positions, texts = zip(*batch.messages, strict=True)
            described = chosen(np.array(positions), thread=thread)
            (described["code"],) = self._messages.columns(texts, np.arange(len(texts)))
            self.message_events.append(**described)

    def finish(self, growing: _Growing[IntervalsT], origin_ns: int) -> IntervalsT:
        """Count times from the epoch, and leave out the events that have none.

        A profiler writes 0 for a time that it could not take. Only its distance from all others tells it from a
        real 0.
        """
        table, span = growing.finish(), self._last_ns - self._first_ns
        if span >= 0 and (lost := table.start <= min(0, self._first_ns - max(_LONG_BEFORE_NS, 10 * span))).any():
            if growing is not self.message_events:  # which repeat rows of the other tables
                self.unstamped += int(np.count_nonzero(lost))
            table.reorder(~lost)
        table.start += origin_ns
        table.end += origin_ns
        return table

    def close(self) -> None:
        """Drop the memos. They refer back to this object, and the cycle would keep a rank's recording alive."""
        del self._identities, self._inputs, self._geometries, self._kernels

    def _usable(self, destination: Array, start: Array, length: Array) -> Array:
        wanted = destination >= Destination.HOST
        timed = (start != UNREADABLE) & (length != UNREADABLE) & (length <= LONGEST_EVENT_NS)
        self.unknown += int(np.count_nonzero(destination == Destination.UNKNOWN))
        self.unusable += int(np.count_nonzero(wanted & ~timed))
        self.backwards += int(np.count_nonzero(wanted & timed & (length < 0)))
        usable: Array = timed & (length >= 0)
        stamps = start[wanted & usable & (start > 0)]
        self._first_ns, self._last_ns = int(stamps.min(initial=self._first_ns)), int(stamps.max(initial=self._last_ns))
        return usable

    def _host_columns(self, batch: EventBatch) -> dict[str, Array]:
        *links, sequence, forward_thread, given = batch.host.T
        inputs, site = self._inputs.columns(batch.inputs, given)
        return _links(*links) | {"sequence": sequence, "forward_thread": forward_thread, "inputs": inputs, "site": site}

    def _device_columns(self, batch: EventBatch) -> dict[str, Array]:
        *links, size, place, given, node = batch.device.T
        device, stream = self._places.columns(batch.places, place)
        (geometry,) = self._geometries.columns(batch.geometries, given)
        return _links(*links) | {"bytes": size, "device": device, "stream": stream, "geometry": geometry, "node": node}

    def _add_named_launches(self, batch: EventBatch) -> None:
        if len(batch.named_launches):
            correlation, node, given = batch.named_launches.T
            (kernel,) = self._kernels.columns(batch.kernels, given)
            self._recording.named_launches.append(np.stack([correlation, node, kernel], axis=1))

    def _read_kernel(self, given: bytes) -> tuple[int, ...]:
        name = msgspec.json.decode(given.decode(errors="replace")) if given.startswith(b'"') else None
        return (self._recording.names[name] if name else -1,)

    def _identify(self, identity: Identity) -> tuple[int, ...]:
        category, name, pid, tid = identity
        recording = self._recording
        destination, kind = classify(category, name, pid)
        if destination == Destination.UNKNOWN:
            self.unknown_categories.add(category)
        if destination == Destination.MODULE and not self._with_modules:
            destination = Destination.IGNORED
        if destination < Destination.HOST:
            return destination, 0, -1, -1
        if destination == Destination.DEVICE:
            return destination, kind, recording.names[name], -1
        thread = recording.threads[str(pid), str(tid)]
        if destination == Destination.HOST:
            return destination, kind, recording.names[name], thread
        if destination == Destination.ALLOCATION:
            return destination, 0, -1, thread
        if destination == Destination.MODULE:
            return destination, 0, recording.modules[python_names.parse_module(name)], thread
        return destination, 0, recording.sites[python_names.parse_frame(name)], thread

    def _read_inputs(self, joined: bytes) -> tuple[int, ...]:
        shapes, shapes_2021, types, strides, values, call_stack = map(_compact, joined.split(b"\0"))
        inputs = Inputs(_as_numbers(shapes or shapes_2021), types, _as_numbers(strides), values)
        site = python_names.innermost_user_frame(str(msgspec.json.decode(call_stack))) if call_stack else None
        return self._recording.inputs[inputs], self._recording.sites[site] if site else -1

    def _read_geometry(self, joined: bytes) -> tuple[int, ...]:
        grid, block = map(_compact, joined.split(b"\0"))
        return (self._recording.geometries[grid, block],)


def _links(external_id: Array, external_id_2021: Array, correlation: Array) -> dict[str, Array]:
    return {"external_id": np.where(external_id >= 0, external_id, external_id_2021), "correlation": correlation}


def _compact(value: bytes) -> str | None:
    """Give the same JSON value the same text, however the file was indented."""
    return None if value == b"null" else msgspec.json.format(value, indent=0).decode(errors="replace")


def _as_numbers(sizes: str | None) -> str | None:
    """Remove the quotes that a tool may put around numbers when it saves a trace again."""
    return sizes and re.sub(r'"(-?\d+)"', r"\1", sizes)


def _read_message(joined: bytes) -> CollectiveMessage:
    name, given, taken, dtype, group, ranks, size = ((_compact(part) or "").strip('"') for part in joined.split(b"\0"))
    return CollectiveMessage(
        name, max(_number(given), _number(taken)), dtype, f"{group} {ranks}".strip(), _number(size)
    )


def _read_place(place: Place) -> tuple[int, ...]:
    pid, tid, device, stream = place
    return max(0, _number(pid if device is None else device)), _number(tid if stream is None else stream)


def _number(value: object) -> int:
    digits = re.search(r"\d{1,18}", str(value))  # as in "stream 7"
    return int(digits[0]) if digits else -1
