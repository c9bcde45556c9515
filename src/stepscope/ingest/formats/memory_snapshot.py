"""Reads a snapshot of torch's GPU allocator: its segments at one moment, and the history that led there.

A snapshot is a pickle of plain data. One that names a class or a function is refused, so nothing in it can run.
"""

import contextlib
import gc
import io
import pickle
import re
from array import array
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from stepscope.contract.errors import StepscopeError
from stepscope.contract.layout import Category
from stepscope.contract.warnings import JOINED_FILES, NO_HISTORY, NO_TIMES
from stepscope.ingest.files import Content, MachineError, Progress, head_of
from stepscope.ingest.formats.kineto.python_names import installed_beside_torch, is_library
from stepscope.ingest.recording import (
    EventKind,
    Events,
    FailedAllocation,
    MemoryHistory,
    Process,
    Recording,
    Segment,
    Site,
    Storages,
    TracedAllocations,
    joined,
)
from stepscope.store.arrays import Array, Pool
from stepscope.store.schema import PHASES

SNAPSHOT_SUFFIXES = (".pickle", ".pkl")

_INPUT, _FORWARD, _BACKWARD, _OPTIMIZER, _OTHER = range(len(PHASES))
# Matched against `file:function`. The innermost frame that matches decides.
_SIGNS = (
    (re.compile(r"torch/nn/modules/\w+\.py:(?:_apply|convert|__init__)$"), _OTHER, Category.PARAMETERS),
    (re.compile(r"torch/nn/modules/module\.py:_call_impl$|torch/utils/checkpoint\.py:recompute_fn$"), _FORWARD, -1),
    (re.compile(r"torch/autograd/\w+\.py:(?:_engine_run_)?backward$|:torch::autograd::Engine::"), _BACKWARD, -1),
    (re.compile(r"torch/(?:optim/optimizer|nn/modules/module)\.py:zero_grad$"), _OPTIMIZER, Category.GRADIENTS),
    (re.compile(r"torch/optim/\w+\.py:"), _OPTIMIZER, -1),
    (re.compile(r"torch/utils/data/"), _INPUT, -1),
)
# The category of a block that has outlived the phase that made it.
_LASTING = {
    _INPUT: Category.INPUTS,
    _FORWARD: Category.ACTIVATIONS,
    _BACKWARD: Category.GRADIENTS,
    _OPTIMIZER: Category.OPTIMIZER,
}
_ALLOCATE, _FREE, _REQUEST_FREE, _RESERVE, _RELEASE, _FAIL, _OTHER_ACTION = range(7)
_ACTIONS = {
    "alloc": _ALLOCATE,
    **dict.fromkeys(("free_completed", "free"), _FREE),
    "free_requested": _REQUEST_FREE,
    **dict.fromkeys(("segment_alloc", "segment_map"), _RESERVE),
    **dict.fromkeys(("segment_free", "segment_unmap"), _RELEASE),
    "oom": _FAIL,
}
_NUMBERS = ("addr", "size", "time_us")
_LARGEST = 1 << 52  # of sizes, addresses and microseconds, whose sums and multiples must fit in 64 bits


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would walk a large pickle's millions of dicts again and again."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def is_pickle(path: Path) -> bool:
    head = head_of(path, 2)
    return head[:1] == pickle.PROTO and head[1:2] in (b"\2", b"\3", b"\4", b"\5", b"")


@_without_collection()
def read_snapshot(path: Path, progress: Progress | None) -> Recording:
    snapshot, unread = load_plain_data(path, progress)
    recording = Recording(Process(origin=path.name, tool="allocator"))
    message = f"Only the first pickle in {path.name} was read, and not the {unread:,} bytes after it."
    recording.warn(JOINED_FILES, bool(unread), message)
    with _as_snapshot(path):
        segments, traces = _parts(snapshot)
        history = MemoryHistory("snapshot", 0, 0, is_whole=True, segments=list(map(_summed, segments)))
        stacks = SnapshotStacks(recording)
        allocations = TracedAllocations()
        for device, entries in enumerate(traces):
            if entries:
                allocations = joined(allocations, _changes(recording, stacks, history, device, entries))
        if not (allocations or segments or recording.memory.failure):
            raise StepscopeError(f"{path}: the snapshot is empty; the allocator held nothing, and has no history")
        allocations.reorder(np.argsort(allocations.start, kind="stable"))
        if allocations:
            history.start_ns, history.end_ns = int(allocations.start[0]), int(allocations.start[-1])
        history.storages = _live_blocks(stacks, segments, history, allocations)
        recording.events = _annotations(recording, snapshot)
    recording.allocations, recording.memory.histories = allocations, [history]
    message = "The snapshot has no history, so the peak is what was alive when it was taken."
    recording.warn(NO_HISTORY, not allocations, message)
    return recording


def read_segments(path: Path) -> list[Segment]:
    snapshot, _ = load_plain_data(path, None)
    with _as_snapshot(path):
        return list(map(_summed, _parts(snapshot)[0]))


def load_plain_data(path: Path, progress: Progress | None) -> tuple[Any, int]:
    """Return the first pickle in a file, and how many bytes follow it."""
    try:
        with Content(path, progress) as content:
            data = io.BytesIO(content.read_all())
        return _PlainData(data).load(), len(data.read().strip(b"\0\r\n"))
    except MemoryError:
        raise MachineError(f"{path}: the pickle asks for more memory than this machine has free") from None
    except (StepscopeError, OSError):
        raise
    except _NamesCode as code:
        raise StepscopeError(f"{path}: the pickle names code ({code}), which a memory snapshot never does") from None
    except Exception as error:  # damage shows as nearly any of them
        cause = "cut short" if isinstance(error, EOFError) or "truncated" in str(error) else "damaged"
        raise StepscopeError(f"{path}: the pickle is {cause}, and none of it can be read") from None


class _NamesCode(Exception):
    pass


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise _NamesCode(f"{module}.{name}"[:100])


class _Origin(NamedTuple):
    """What a stack tells of an allocation: the user's line, the phase, and sometimes the category."""

    site: int = -1
    phase: int = -1  # unknown, where there is no stack
    category: int = -1


class SnapshotStacks:
    """Finds the origins of stacks. A snapshot has one dict for each distinct frame, so frames are compared by id."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._of_frame: dict[tuple[str, int, str], _Origin] = {}
        self._installed: tuple[str, ...] = ()

    def origins(self, stacks: list[Any]) -> Array:
        """Return an array with a row each for site, phase and category, and a column for each stack."""
        distinct: Pool[tuple[int, ...]] = Pool()
        codes = np.fromiter(map(distinct.__getitem__, map(tuple, map(partial(map, id), stacks))), np.intp)
        example = np.empty(len(distinct), np.intp)
        example[codes] = np.arange(len(codes))
        found: Array = np.array([self.origin(stacks[at]) for at in example.tolist()], np.int32)[codes].T
        return found

    def origin(self, frames: list[dict[str, Any]]) -> _Origin:
        """Find the origin of one stack, whose frames are innermost first."""
        if not self._installed:
            self._installed = installed_beside_torch({(frame["filename"], frame["name"]) for frame in frames})
            if self._installed:
                self._of_frame.clear()
        origins = [self._frame(frame["filename"], frame["line"], frame["name"]) for frame in frames]
        site = next((each.site for each in origins if each.site >= 0), -1)
        deciding = next((each for each in origins if each.phase >= 0), _Origin(phase=_OTHER if origins else -1))
        return deciding._replace(site=site)

    def _frame(self, file: str, line: int, function: str) -> _Origin:
        if (found := self._of_frame.get((file, line, function))) is None:
            is_users = (file.endswith(".py") or file.startswith("<ipython")) and not is_library(file, self._installed)
            site = -1
            if is_users and 0 <= line < 1 << 31:
                site = self._recording.sites[Site(file, line, str(function), user=True)]
            place = f"{file}:{function}".replace("\\", "/")
            signs = (_Origin(site, phase, category) for sign, phase, category in _SIGNS if sign.search(place))
            found = self._of_frame[file, line, function] = next(signs, _Origin(site))
        return found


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
    """Yield each block's address, size, requested size (None if free) and frames. Early versions nest the last two."""
    address = _size(segment["address"])
    for block in segment["blocks"]:
        latest, size = (block.get("history") or [block])[0], _size(block["size"])
        requested = _size(latest.get("real_size", block.get("requested_size", size)))
        yield address, size, None if block["state"] == "inactive" else requested, latest.get("frames") or []
        address += size


def _summed(segment: dict[str, Any]) -> Segment:
    blocks = list(_blocks(segment))
    return Segment(
        device=_size(segment.get("device", 0)),
        address=segment["address"],
        bytes=_size(segment["total_size"]),
        used_bytes=sum(size for _, size, requested, _ in blocks if requested is not None),
        requested_bytes=sum(requested or 0 for _, _, requested, _ in blocks),
        largest_free_bytes=max((size for _, size, requested, _ in blocks if requested is None), default=0),
    )


def _changes(
    recording: Recording, stacks: SnapshotStacks, history: MemoryHistory, device: int, entries: list[dict[str, Any]]
) -> TracedAllocations:
    """Read one device's history: its allocations and frees, and its last failed allocation."""

    def column(values: Iterator[Any]) -> Array:
        return np.frombuffer(array("q", values), np.int64)

    action = column(map(_ACTIONS.get, map(itemgetter("action"), entries), repeat(_OTHER_ACTION)))
    address, size, microseconds = (column(map(dict.get, entries, repeat(key), repeat(0))) for key in _NUMBERS)
    site, phase, category = stacks.origins(list(map(dict.get, entries, repeat("frames"), repeat(()))))
    for extreme in (size.min(), size.max(), address.min(), microseconds.min(), microseconds.max()):
        _size(int(extreme))
    time = np.maximum.accumulate(microseconds * 1000) if microseconds.any() else np.arange(len(entries))
    message = "The snapshot's history has no times, so each entry counts as a nanosecond."
    recording.warn(NO_TIMES, not microseconds.any(), message)
    if len(failed := np.flatnonzero(action == _FAIL)):
        last = failed[-1]
        failure = FailedAllocation(int(time[last]), len(failed), None, device, int(size[last]), site=int(site[last]))
        recording.memory.failure = failure

    reserved = np.cumsum(np.select([action == _RESERVE, action == _RELEASE], [size, -size]))
    held = sum(segment.bytes for segment in history.segments if segment.device == device)
    reserved = reserved + held - reserved[-1] if held or reserved.any() else np.full(len(entries), -1)
    # Until a free has completed, another stream is using the block.
    frees = action == (_FREE if (action == _FREE).any() else _REQUEST_FREE)
    rows = np.flatnonzero(frees | np.isin(action, (_ALLOCATE, _RESERVE, _RELEASE)))
    return TracedAllocations.of(
        start=time[rows],
        end=time[rows],
        thread=recording.threads["", ""],
        device=device,
        bytes=np.select([action == _ALLOCATE, frees], [size, -size])[rows],
        address=address[rows],
        reserved=reserved[rows],
        site=site[rows],
        phase=_phases(phase, action == _ALLOCATE)[rows],
        category=category[rows],
    )


def _phases(by_stack: Array, allocates: Array) -> Array:
    """Fill in phases. Autograd's thread has no Python frames, and a loss outside any module is still forward."""
    phase = np.where(by_stack >= 0, by_stack, _BACKWARD if (by_stack[allocates] >= 0).any() else _OTHER)
    marks = np.flatnonzero(allocates & (phase != _OTHER))
    around = np.concatenate([[_OTHER], phase[marks], [_OTHER]])
    following = np.searchsorted(marks, np.arange(len(phase))) + 1
    is_loss = (phase == _OTHER) & (around[following - 1] == _FORWARD) & (around[following] == _BACKWARD)
    return np.where(is_loss, _FORWARD, phase)


def _live_blocks(
    stacks: SnapshotStacks, segments: list[Any], history: MemoryHistory, changes: TracedAllocations
) -> Storages:
    """List the blocks that were alive at the end. Those that the history never mentions were there before it."""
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
    """Read the `record_function` ranges that torch notes in a snapshot, which include the optimizer's."""
    opened: dict[str, list[int]] = {}
    rows = []
    marks = snapshot.get("external_annotations") if isinstance(snapshot, dict) else None
    for mark in marks or []:
        name, moment = str(mark["name"]), _size(mark["time_us"]) * 1000
        if mark["stage"] == "START":
            opened.setdefault(name, []).append(moment)
        elif opened.get(name) and (began := opened[name].pop()) <= moment:
            rows.append((began, moment, recording.threads["", ""], recording.names[name]))
    start, end, thread, code = np.array(rows, np.int64).reshape(-1, 4).T
    return Events.of(start, end, thread=thread, code=code, kind=EventKind.ANNOTATION)
