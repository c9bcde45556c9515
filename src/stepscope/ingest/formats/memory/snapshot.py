"""Reads a snapshot of torch's GPU allocator: its segments at one moment, and the history that led there."""

import contextlib
from array import array
from collections.abc import Iterator
from itertools import repeat
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from stepscope.contract.errors import StepscopeError
from stepscope.contract.layout import Category
from stepscope.contract.warnings import JOINED_FILES, NO_HISTORY, NO_TIMES
from stepscope.ingest.files import Progress
from stepscope.ingest.formats.memory.plain_pickle import load_plain_data, without_collection
from stepscope.ingest.formats.memory.stacks import BACKWARD, FORWARD, INPUT, OPTIMIZER, OTHER, Stacks
from stepscope.ingest.memory_recording import Failure, History, Segment, Storages, TracedAllocations, memory_of
from stepscope.ingest.recording import EventKind, Events, Process, Recording, joined
from stepscope.store.arrays import Array

SNAPSHOT_SUFFIXES = (".pickle", ".pkl")

_ALLOCATE, _FREE, _REQUEST_FREE, _RESERVE, _RELEASE, _FAIL, _OTHER = range(7)
_ACTIONS = {
    "alloc": _ALLOCATE,
    **dict.fromkeys(("free_completed", "free"), _FREE),
    "free_requested": _REQUEST_FREE,
    **dict.fromkeys(("segment_alloc", "segment_map"), _RESERVE),
    **dict.fromkeys(("segment_free", "segment_unmap"), _RELEASE),
    "oom": _FAIL,
}
# What a block is for that has outlived the phase that made it.
_LASTING = {
    INPUT: Category.INPUTS,
    FORWARD: Category.ACTIVATIONS,
    BACKWARD: Category.GRADIENTS,
    OPTIMIZER: Category.OPTIMIZER,
}
_NUMBERS = ("addr", "size", "time_us")
_LARGEST = 1 << 52  # of sizes, addresses and microseconds, whose sums and multiples must fit in 64 bits


@without_collection()
def read_snapshot(path: Path, progress: Progress | None) -> Recording:
    snapshot, unread = load_plain_data(path, progress)
    recording = Recording(Process(origin=path.name, tool="allocator"))
    message = f"Only the first pickle in {path.name} was read, and not the {unread:,} bytes after it."
    recording.warn(JOINED_FILES, bool(unread), message)
    with _as_snapshot(path):
        segments, traces = _parts(snapshot)
        history, stacks = History("snapshot", 0, 0, is_whole=True, segments=_segments(segments)), Stacks(recording)
        allocations = TracedAllocations()
        for device, entries in enumerate(traces):
            if entries:
                allocations = joined(allocations, _changes(recording, stacks, history, device, entries))
        if not (allocations or segments or recording.memory):
            raise StepscopeError(f"{path}: the snapshot is empty; the allocator held nothing, and has no history")
        allocations.reorder(np.argsort(allocations.start, kind="stable"))
        if allocations:
            history.start_ns, history.end_ns = int(allocations.start[0]), int(allocations.start[-1])
        history.storages = _live_blocks(stacks, segments, history, allocations)
        recording.events = _annotations(recording, snapshot)
    recording.allocations, memory_of(recording).histories = allocations, [history]
    message = "The snapshot has no history, so the peak is what was alive when it was taken."
    recording.warn(NO_HISTORY, not allocations, message)
    return recording


def read_segments(path: Path) -> list[Segment]:
    snapshot, _ = load_plain_data(path, None)
    with _as_snapshot(path):
        return _segments(_parts(snapshot)[0])


@contextlib.contextmanager
def _as_snapshot(path: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise StepscopeError(f"{path}: the pickle is not a memory snapshot of torch's ({cause})") from None


def _parts(snapshot: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(snapshot, list):  # as from torch.cuda.memory_snapshot()
        return snapshot, []
    return snapshot["segments"], snapshot.get("device_traces") or []


def _size(value: Any) -> int:
    if not (isinstance(value, int) and 0 <= value < _LARGEST):
        raise ValueError(f"{str(value)[:40]!r} is no size, address or time")
    return value


def _blocks(segment: dict[str, Any]) -> Iterator[tuple[int, int, int | None, list[Any]]]:
    """Address, size, the size requested unless it is free, and frames. Early versions kept those in `history`."""
    address = _size(segment["address"])
    for block in segment["blocks"]:
        latest, size = (block.get("history") or [block])[0], _size(block["size"])
        requested = _size(latest.get("real_size", block.get("requested_size", size)))
        yield address, size, None if block["state"] == "inactive" else requested, latest.get("frames") or []
        address += size


def _segments(segments: list[Any]) -> list[Segment]:
    def summed(segment: dict[str, Any]) -> Segment:
        blocks = list(_blocks(segment))
        return Segment(
            device=_size(segment.get("device", 0)),
            address=segment["address"],
            bytes=_size(segment["total_size"]),
            used_bytes=sum(size for _, size, requested, _ in blocks if requested is not None),
            requested_bytes=sum(requested or 0 for _, _, requested, _ in blocks),
            largest_free_bytes=max((size for _, size, requested, _ in blocks if requested is None), default=0),
        )

    return list(map(summed, segments))


def _changes(
    recording: Recording, stacks: Stacks, history: History, device: int, entries: list[dict[str, Any]]
) -> TracedAllocations:
    def column(values: Iterator[Any]) -> Array:
        return np.frombuffer(array("q", values), np.int64)

    action = column(map(_ACTIONS.get, map(itemgetter("action"), entries), repeat(_OTHER)))
    address, size, microseconds = (column(map(dict.get, entries, repeat(key), repeat(0))) for key in _NUMBERS)
    site, phase, category = stacks.origins(list(map(dict.get, entries, repeat("frames"), repeat(()))))
    for extreme in (size.min(), size.max(), address.min(), microseconds.min(), microseconds.max()):
        _size(int(extreme))
    time = np.maximum.accumulate(microseconds * 1000) if microseconds.any() else np.arange(len(entries))
    message = "The snapshot's history has no times, so each entry counts as a nanosecond."
    recording.warn(NO_TIMES, not microseconds.any(), message)
    if len(failed := np.flatnonzero(action == _FAIL)):
        last = failed[-1]
        failure = Failure(int(time[last]), len(failed), None, device, int(size[last]), site=int(site[last]))
        memory_of(recording).failure = failure

    reserved = np.cumsum(size * (action == _RESERVE) - size * (action == _RELEASE))
    held = sum(segment.bytes for segment in history.segments if segment.device == device)
    reserved = reserved + held - reserved[-1] if held or reserved.any() else np.full(len(entries), -1)
    # Until a free has completed, another stream is using the block.
    frees = action == (_FREE if (action == _FREE).any() else _REQUEST_FREE)
    rows = np.flatnonzero(frees | np.isin(action, (_ALLOCATE, _RESERVE, _RELEASE)))
    signed = size * (action == _ALLOCATE) - size * frees
    return TracedAllocations(
        start=time[rows],
        end=time[rows],
        thread=np.full(len(rows), recording.threads["", ""], np.int32),
        device=np.full(len(rows), device, np.int32),
        bytes=signed[rows],
        address=address[rows],
        allocated=np.full(len(rows), -1),
        reserved=reserved[rows],
        site=site[rows].astype(np.int32),
        phase=_phases(phase, action == _ALLOCATE)[rows].astype(np.int8),
        category=category[rows].astype(np.int8),
    )


def _phases(told: Array, allocates: Array) -> Array:
    """Autograd's thread has no Python frames, and a loss that is computed outside any module is still forward."""
    phase = np.where(told >= 0, told, BACKWARD if (told[allocates] >= 0).any() else OTHER)
    marks = np.flatnonzero(allocates & (phase != OTHER))
    around = np.concatenate([[OTHER], phase[marks], [OTHER]])
    following = np.searchsorted(marks, np.arange(len(phase))) + 1
    is_loss = (phase == OTHER) & (around[following - 1] == FORWARD) & (around[following] == BACKWARD)
    return np.where(is_loss, FORWARD, phase)


def _live_blocks(stacks: Stacks, segments: list[Any], history: History, changes: TracedAllocations) -> Storages:
    """Those that the history never mentions were there before it."""
    rows = []
    for segment in segments:
        for address, _, requested, frames in _blocks(segment):
            if requested is not None:
                site, phase, category = stacks.origin(frames)
                category = category if category >= 0 else _LASTING.get(phase, Category.UNKNOWN)
                rows.append((0, -1, segment.get("device", 0), address, requested, category, -1, site, -1))
    live = Storages(*np.array(rows, np.int64).reshape(-1, 9).T)
    is_mentioned = np.isin(live.address, changes.address[changes.bytes != 0])
    live.start[:] = np.where(is_mentioned, history.end_ns, history.start_ns - 1)
    live.category[is_mentioned] = Category.UNKNOWN  # the history says more
    return live


def _annotations(recording: Recording, snapshot: Any) -> Events:
    """torch notes each `record_function` range, which include the optimizer's."""
    opened: dict[str, list[int]] = {}
    rows = []
    for mark in snapshot.get("external_annotations") or [] if isinstance(snapshot, dict) else []:
        name, moment = str(mark["name"]), _size(mark["time_us"]) * 1000
        if mark["stage"] == "START":
            opened.setdefault(name, []).append(moment)
        elif opened.get(name) and (began := opened[name].pop()) <= moment:
            rows.append((began, moment, recording.threads["", ""], recording.names[name]))
    start, end, thread, code = np.array(rows, np.int64).reshape(-1, 4).T
    return Events.of(start, end, thread=thread, code=code, kind=EventKind.ANNOTATION)
