"""Adds CUPTI's activities to a recording: CUDA calls, device work and syncs, named as torch.profiler names them."""

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from operator import index

import numpy as np

from stepscope.contract.layout import AnnotationKind
from stepscope.contract.warnings import MANGLED_NAMES, UNREADABLE_EVENTS
from stepscope.ingest.formats.nvidia.sqlite import Key, Rows, SqliteFile, text
from stepscope.ingest.recording import (
    LONGEST_EVENT_NS,
    Device,
    DeviceEvents,
    DeviceKind,
    EventKind,
    Events,
    IntervalsT,
    Recording,
    joined,
)
from stepscope.store.arrays import Array

UNNAMED = "(unnamed)"
GEOMETRY = ("gridX", "gridY", "gridZ", "blockX", "blockY", "blockZ")
SYNCS, EVENT_RECORDS = "CUPTI_ACTIVITY_KIND_SYNCHRONIZATION", "CUPTI_ACTIVITY_KIND_CUDA_EVENT"

NO_SYNCS = Rows([np.empty(0, np.int64)] * 3, np.empty(0, np.int32), [])

_FARTHEST = 1 << 62  # beyond it, sums and differences of times would overflow
_DIRECTIONS = dict(enumerate(("HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"), 1))
_DIRECTIONS |= {11: "HtoD", 12: "DtoH", 13: "DtoD"}  # migrations of unified memory
_MEMORIES = dict(enumerate(("Pageable", "Pinned", "Device", "Array", "Managed", "Device Static", "Managed Static")))
_MANGLED = "_Z"
_CXX_RUNTIMES = ("libstdc++.so.6", "libc++abi.so.1")


def add_calls(recording: Recording, rows: Rows, name: Callable[[int], str]) -> None:
    """Add runtime calls. The numbers are start, end and correlation. The keys are pid, tid and what `name` takes."""
    start, end, correlation = rows.numbers
    calls = Events.of(
        start,
        end,
        thread=rows.described(lambda pid, tid, _: recording.threads[str(pid), str(tid)]),
        code=rows.described(lambda _pid, _tid, call: recording.names[name(call)]),
        kind=EventKind.RUNTIME,
        correlation=correlation,
    )
    recording.events = joined(recording.events, calls)


def add_kernels(recording: Recording, rows: Rows, name: Callable[[int], str | None]) -> None:
    """Add kernels. The numbers are as for calls. The keys are device, stream, what `name` takes, and GEOMETRY."""

    def geometry(_device: int, _stream: int, _kernel: int, *sizes: int) -> int:
        grid, block = (str(list(map(index, each))) for each in (sizes[:3], sizes[3:]))
        return recording.geometries[grid, block]

    readable = cache(lambda kernel: _demangled(name(kernel) or UNNAMED))
    work = _work(recording, rows, DeviceKind.KERNEL, lambda kernel, *_: readable(kernel))
    recording.warn(
        MANGLED_NAMES,
        int(rows.described(lambda _device, _stream, kernel, *_: readable(kernel).startswith(_MANGLED)).sum()),
        "Kernels keep their mangled names, which this machine's C++ runtime could not read.",
    )
    work.geometry = rows.described(geometry)
    recording.device_events = joined(recording.device_events, work)


def add_work(recording: Recording, rows: Rows, kind: DeviceKind, name: Callable[..., str]) -> None:
    """Add other device work. The numbers also have bytes. The keys are device, stream and what `name` takes."""
    work = _work(recording, rows, kind, name)
    work.bytes = rows.numbers[3]
    recording.device_events = joined(recording.device_events, work)


def read_syncs(database: SqliteFile, table: str, *owner: str) -> Rows:
    """Read syncs or event records, which both tools have: correlation, stream and event, by `owner` and context."""
    ids = "correlationId", "streamId", "cudaEventId" if database.has(table, "cudaEventId") else "eventId"
    if not database.has(table, *ids, "contextId"):
        return NO_SYNCS
    return database.rows(table, [f"ifnull({name}, -1) & {0xFFFF_FFFF}" for name in ids], [*owner, "contextId"])


def add_syncs(recording: Recording, syncs: Rows, event_records: Rows, devices: Mapping[int, int]) -> None:
    """Add what each sync waited for. `devices` is by context, as the device's work has it.

    nvprof gives a sync no device, and Nsight can give it the wrong one.
    """
    waits, records = (_sync_rows(rows, devices) for rows in (syncs, event_records))
    both = np.concatenate([records, waits])
    # Events are used again and again, and a sync means the latest record before it.
    order = np.lexsort((both[:, 0], both[:, 3]))
    latest = np.empty_like(order)
    latest[order] = order[np.maximum.accumulate(np.where(order < len(records), np.arange(len(order)), 0))]
    latest = latest[len(records) :]
    is_recorded = (latest < len(records)) & (both[latest, 3] == waits[:, 3])
    recording.syncs.append(np.hstack([waits[:, :3], np.where(is_recorded[:, None], both[latest, :3], -1)]))


def settle_times(recording: Recording, origin_ns: int, earliest: int = -_FARTHEST) -> None:
    """Leave out what has no usable time, and count the rest from the epoch."""

    def settled(table: IntervalsT) -> IntervalsT:
        usable = (table.start >= earliest) & (table.start <= table.end) & (table.end < _FARTHEST)
        usable &= table.end - table.start <= LONGEST_EVENT_NS
        table = table if usable.all() else table.take(usable)
        table.start += origin_ns
        table.end += origin_ns
        return table

    def count() -> int:
        unnested = np.count_nonzero(recording.annotations.kind != AnnotationKind.RANGE)
        return len(recording.events) + len(recording.device_events) + len(recording.whole_stacks) + int(unnested)

    before = count()
    recording.events, recording.device_events = settled(recording.events), settled(recording.device_events)
    recording.annotations = settled(recording.annotations)
    recording.whole_stacks, recording.lines = settled(recording.whole_stacks), settled(recording.lines)
    recording.warn(
        UNREADABLE_EVENTS,
        before - count(),
        "Events that have no usable time, or end before they start, were left out.",
    )


def devices(rows: Iterable[Key]) -> list[Device]:
    """Make devices from rows of number, name, memory and multiprocessors."""

    def size(value: object) -> int | None:
        return value if isinstance(value, int) and value > 0 else None

    listed = {
        number: Device(number, text(name) or None, size(memory), size(multiprocessors))
        for number, name, memory, multiprocessors in rows
        if isinstance(number, int) and number >= 0
    }
    return sorted(listed.values())


def copy_name(direction: int, source: int, destination: int) -> str:
    """Name a copy. The kinds of memory are numbered as Nsight numbers them."""
    places = " -> ".join(_MEMORIES.get(memory, "Unknown") for memory in (source, destination))
    return f"Memcpy {_DIRECTIONS.get(direction, 'Unknown')} ({places})"


def memset_name(memory: int) -> str:
    return f"Memset ({_MEMORIES.get(memory, 'Unknown')})"


def _work(recording: Recording, rows: Rows, kind: DeviceKind, name: Callable[..., str]) -> DeviceEvents:
    start, end, correlation = rows.numbers[:3]
    return DeviceEvents.of(
        start,
        end,
        code=rows.described(lambda _device, _stream, *rest: recording.names[name(*rest)]),
        kind=kind,
        device=rows.described(lambda device, *_: max(device, 0)),
        stream=rows.described(lambda _device, stream, *_: max(stream, -1), np.int64),
        correlation=correlation,
    )


def _sync_rows(rows: Rows, devices: Mapping[int, int]) -> Array:
    """Return rows of correlation, device, stream and event."""
    correlation, stream, event = rows.numbers
    device = rows.described(lambda context: index(devices.get(context, -1)))
    return np.stack([correlation, device, stream, event], axis=1)


def _demangled(symbol: str) -> str:
    """Turn a C++ symbol into a name if possible, with the C++ runtime that DuckDB and Arrow need anyway."""
    if not symbol.startswith(_MANGLED) or (demangle := _demangler()) is None:
        return symbol
    return demangle(symbol) or symbol


@cache
def _demangler() -> Callable[[str], str | None] | None:
    for name in _CXX_RUNTIMES:
        with contextlib.suppress(OSError, AttributeError):
            function, free = ctypes.CDLL(name)["__cxa_demangle"], ctypes.CDLL(None).free
            break
    else:
        return None
    function.argtypes = (ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    function.restype = ctypes.c_void_p
    free.argtypes, free.restype = (ctypes.c_void_p,), None

    def demangle(symbol: str) -> str | None:
        address = function(symbol.encode(), None, None, None)
        try:
            return ctypes.string_at(address).decode(errors="replace") if address else None
        finally:
            free(address)

    return demangle
