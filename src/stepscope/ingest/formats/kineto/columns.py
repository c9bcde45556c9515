"""Gathers batches into a recording's columns. Anything costly is done once per distinct value, not per event."""

import re
from array import array
from collections.abc import Callable
from dataclasses import fields
from typing import Generic

import msgspec
import numpy as np

from stepscope.ingest.formats.chrome_trace import UNREADABLE
from stepscope.ingest.formats.kineto import python_names
from stepscope.ingest.formats.kineto.events import FAILED_ADDRESS, Destination, classify
from stepscope.ingest.formats.kineto.scanner import Batch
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
from stepscope.store.arrays import Array, used_codes

_LARGEST_BLOCK = 1 << 52  # bytes; only a request that fails can be larger
_LONG_BEFORE_NS = 3600 * 10**9
_NEVER = np.iinfo(np.int64).max
_HOST_DEVICE_TYPES = (0, 2, 5)  # torch's CPU, MKLDNN and IDEEP
_NOT_GIVEN = -2


class _Memo(dict[bytes, int]):
    """Gives the integers that `describe` makes of the fields in a column of text, asking once per distinct value."""

    def __init__(self, column: str, describe: Callable[..., tuple[int, ...]], width: int) -> None:
        self._column = column
        self._describe = describe
        self._width = width
        self._descriptions = array("q")

    def __missing__(self, text: bytes) -> int:
        self._descriptions.extend(self._describe(*text.split(b"\0")))
        row = self[text] = len(self)
        return row

    def table(self, batch: Batch, codes: Array) -> Array:
        """Describe the values that some codes stand for. The result has a row for each integer, indexed by code."""
        texts = batch.texts(self._column)
        used, rows = used_codes(codes, len(texts)), np.zeros(len(texts), np.intp)
        rows[used] = [self[texts[code]] for code in used]
        return np.frombuffer(self._descriptions, np.int64).reshape(-1, self._width)[rows].T.copy()

    def columns(self, batch: Batch, rows: Array) -> Array:
        """Describe some rows, of which there must be one, with a column for each integer."""
        codes = batch[self._column][rows]
        return self.table(batch, codes).take(codes, axis=1)


class _Growing(Generic[IntervalsT]):
    """Columns that grow in place; joining blocks at the end would need twice the memory."""

    def __init__(self, table: type[IntervalsT]) -> None:
        self._table = table
        self._types = {column.name: getattr(table(), column.name).dtype for column in fields(table)}
        self._bytes = {name: bytearray() for name in self._types}

    def append(self, **columns: Array) -> None:
        for name, values in columns.items():
            self._bytes[name] += values.astype(self._types[name], copy=False).data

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
        self._identities = _Memo("identity", self._identify, 6)
        self._inputs = _Memo("inputs", self._read_inputs, 2)
        self._places = _Memo("place", _read_place, 4)
        self._geometries = _Memo("geometry", self._read_geometry, 1)
        self._messages = _Memo("message", lambda *fields: (recording.messages[_read_message(*fields)],), 1)
        self._kernels = _Memo("kernel", self._read_kernel, 1)

    def add(self, batch: Batch) -> None:
        identity = batch["identity"]
        destinations, *described = self._identities.table(batch, identity)
        kind, code, thread, pid, tid = described
        destination = destinations.astype(np.int8).take(identity)
        start, length = batch["start"], batch["length"]
        if Destination.ALLOCATION in destinations:
            length = np.where(destination == Destination.ALLOCATION, 0, length)
        usable = self._usable(destination, start, length)

        def spans(rows: Array, **by_identity: Array) -> dict[str, Array]:
            starts, chosen = start[rows], identity[rows]
            looked_up = {name: values.take(chosen) for name, values in by_identity.items()}
            return {"start": starts, "end": starts + length[rows], **looked_up}

        def rows_of(wanted: Destination) -> Array:
            return np.flatnonzero(usable & (destination == wanted))

        if len(rows := rows_of(Destination.HOST)):
            self._add_events(batch, rows, spans(rows, code=code, kind=kind, thread=thread))
        if len(rows := rows_of(Destination.DEVICE)):
            self._add_device_events(batch, rows, spans(rows, code=code, kind=kind, device=pid, stream=tid))
        if len(rows := rows_of(Destination.ALLOCATION)):
            self._add_allocations(batch, rows, spans(rows, thread=thread), has_failed=kind[identity[rows]] > 0)
        self.frames.append(**spans(rows_of(Destination.FRAME), code=code, thread=thread))
        self.module_calls.append(**spans(rows_of(Destination.MODULE), code=code, thread=thread))
        if batch.has("message"):
            names_one = np.array([not text.startswith(b"\0") for text in batch.texts("message")])
            is_span = (destination != Destination.NO_SPAN) & (destination != Destination.ALLOCATION)
            if len(rows := np.flatnonzero(usable & is_span & names_one[batch["message"]])):
                self.message_events.append(**spans(rows, thread=thread), code=self._messages.columns(batch, rows)[0])
        if batch.has("kernel") or batch.has("node"):
            self._add_named_launches(batch, destination == Destination.HOST)
        if len(rows := np.flatnonzero(destination == Destination.SYNC)):
            self._add_syncs(batch, rows)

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

    def _add_events(self, batch: Batch, rows: Array, spans: dict[str, Array]) -> None:
        inputs, site = self._inputs.columns(batch, rows)
        given = _taken(batch, rows, "sequence", "forward_thread")
        self.events.append(**spans, **_links(batch, rows), **given, inputs=inputs, site=site)

    def _add_device_events(self, batch: Batch, rows: Array, spans: dict[str, Array]) -> None:
        """The event's pid and tid, in `spans`, stand in for a device and a stream that it does not name."""
        device, stream, *_ = self._places.columns(batch, rows)
        spans["device"] = np.where(device == _NOT_GIVEN, spans["device"], device).clip(min=0)
        spans["stream"] = np.where(stream == _NOT_GIVEN, spans["stream"], stream)
        (geometry,) = self._geometries.columns(batch, rows)
        given = _taken(batch, rows, "bytes", "node")
        self.device_events.append(**spans, **_links(batch, rows), **given, geometry=geometry)

    def _add_allocations(self, batch: Batch, rows: Array, spans: dict[str, Array], has_failed: Array) -> None:
        size, is_on_host = batch["allocation"][rows], np.isin(batch["device_type"][rows], _HOST_DEVICE_TYPES)
        columns = spans | _taken(batch, rows, "allocated", "reserved") | {"bytes": size}
        columns["device"] = np.where(is_on_host, -1, batch["device_id"][rows].clip(min=0))
        columns["address"] = np.where(has_failed, FAILED_ADDRESS, batch["address"][rows].clip(min=-1))
        if not (is_sized := ((size > -_LARGEST_BLOCK) & (size < _LARGEST_BLOCK)) | has_failed).all():
            self.unusable += int(np.count_nonzero(~is_sized))
            columns = {name: column[is_sized] for name, column in columns.items()}
        self.allocations.append(**columns)

    def _add_named_launches(self, batch: Batch, is_on_host: Array) -> None:
        if len(rows := np.flatnonzero(is_on_host & ((batch["kernel"] >= 0) | (batch["node"] != 0)))):
            (kernel,) = self._kernels.columns(batch, rows)
            self._recording.named_launches.append(
                np.stack([batch["correlation"][rows], batch["node"][rows], kernel], 1)
            )

    def _add_syncs(self, batch: Batch, rows: Array) -> None:
        """Kineto finds an awaited event only on the device of the sync."""
        *_, device, stream = self._places.columns(batch, rows)
        own, record, its_stream = _taken(batch, rows, "correlation", "event_correlation", "event_stream").values()
        self._recording.syncs.append(np.stack([own, device, stream, record, device, its_stream], axis=1))

    def _read_kernel(self, given: bytes) -> tuple[int, ...]:
        name = msgspec.json.decode(given) if given.startswith(b'"') else None
        return (self._recording.names[name] if name else -1,)

    def _identify(self, *fields: bytes) -> tuple[int, ...]:
        """Return the destination, the kind, the code and the thread, and for device work the pid and tid as numbers."""
        phase, category, name, pid, tid = (msgspec.json.decode(field) if field else "" for field in fields)
        recording = self._recording
        destination, kind = classify(phase, category, name, pid)
        if destination == Destination.UNKNOWN:
            self.unknown_categories.add(category)
        if destination == Destination.MODULE and not self._with_modules:
            destination = Destination.IGNORED
        if destination < Destination.HOST:
            return destination, 0, -1, -1, -1, -1
        if destination == Destination.DEVICE:
            return destination, kind, recording.names[name], -1, _number(pid), _number(tid)
        thread = recording.threads[str(pid), str(tid)]
        return destination, kind, self._code(destination, name), thread, -1, -1

    def _code(self, destination: Destination, name: str) -> int:
        if destination == Destination.MODULE:
            return self._recording.modules[python_names.parse_module(name)]
        if destination == Destination.FRAME:
            return self._recording.sites[python_names.parse_frame(name)]
        return self._recording.names[name] if destination == Destination.HOST else -1

    def _read_inputs(self, *fields: bytes) -> tuple[int, ...]:
        shapes, shapes_2021, types, strides, values, call_stack = map(_compact, fields)
        inputs = Inputs(_as_numbers(shapes or shapes_2021), types, _as_numbers(strides), values)
        frames = msgspec.json.decode(call_stack) if call_stack and call_stack.startswith('"') else ""
        site = python_names.innermost_user_frame(frames) if frames else None
        return self._recording.inputs[inputs], self._recording.sites[site] if site else -1

    def _read_geometry(self, grid: bytes, block: bytes) -> tuple[int, ...]:
        return (self._recording.geometries[_compact(grid), _compact(block)],)


def _taken(batch: Batch, rows: Array, *columns: str) -> dict[str, Array]:
    return {column: batch[column][rows] for column in columns}


def _links(batch: Batch, rows: Array) -> dict[str, Array]:
    links = _taken(batch, rows, "external_id", "correlation")
    links["external_id"] = np.where(links["external_id"] >= 0, links["external_id"], batch["external_id_2021"][rows])
    return links


def _compact(value: bytes) -> str | None:
    """Give the same JSON value the same text, however the file was indented."""
    return None if value in (b"", b"null") else msgspec.json.format(value, indent=0).decode()


def _as_numbers(sizes: str | None) -> str | None:
    """Remove the quotes that a tool may put around numbers when it saves a trace again."""
    return sizes and re.sub(r'"(-?\d+)"', r"\1", sizes)


def _read_message(*fields: bytes) -> CollectiveMessage:
    name, given, taken, dtype, group, ranks, size = ((_compact(part) or "").strip('"') for part in fields)
    return CollectiveMessage(
        name, max(_number(given), _number(taken)), dtype, f"{group} {ranks}".strip(), _number(size)
    )


def _read_place(*fields: bytes) -> tuple[int, ...]:
    """Return the device and the stream as device work gives them, and then as CUPTI's ids, which a sync needs."""
    given = [msgspec.json.decode(field) if field else None for field in fields]
    ids = (each if isinstance(each, int) and 0 <= each < 1 << 32 else -1 for each in given)
    return *(_NOT_GIVEN if each is None else _number(each) for each in given), *ids


def _number(value: object) -> int:
    digits = re.search(r"\d{1,18}", str(value))  # as in "stream 7"
    return int(digits[0]) if digits else -1
