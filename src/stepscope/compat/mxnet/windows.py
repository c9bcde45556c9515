"""Reads a window's trace into MXNet's terms: operators, API calls and memory."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from stepscope.compat.mxnet import scopes
from stepscope.compat.mxnet.aggregates import Aggregates, Figures
from stepscope.compat.mxnet.records import HOST, Kind, Records, Source
from stepscope.compat.mxnet.session import Stretch
from stepscope.compat.mxnet.storage import Storage
from stepscope.ingest.derive.attribution import allocating_events
from stepscope.ingest.derive.launches import link_launches, move_calls_to_their_operators
from stepscope.ingest.derive.nesting import Tree, nest, repeats
from stepscope.ingest.formats.kineto.trace import add_trace
from stepscope.ingest.recording import EventKind, Process, Recording
from stepscope.store.arrays import Array, pick, sum_by, where_value
from stepscope.store.intervals import Intervals

_API_DOMAIN = "MXNET_C_API"


def read_window(trace: Path, stretch: Stretch, storage: Storage, aggregates: Aggregates) -> Records:
    """Adds to `storage` and `aggregates`, and returns what belongs in the file."""
    recording = Recording(Process(trace.name))
    add_trace(recording, trace, None, stretch.shift_ns)
    move_calls_to_their_operators(events := recording.events)
    reader = _Reader(recording, nest(events, events.kind, events.external_id), stretch.switches, aggregates)
    if stretch.config.wants_operators:
        reader.add_operators()
    if stretch.config.wants_api:
        reader.add_api_calls()
    if stretch.config.wants_memory:
        reader.add_memory(storage)
    return reader.records


class _Reader:
    def __init__(self, recording: Recording, tree: Tree, switches: list[int], aggregates: Aggregates) -> None:
        self.records = Records()
        self._recording, self._tree = recording, tree
        self._switches = np.array(switches, np.int64)
        self._aggregates = aggregates
        self._names = list(recording.names)
        self._tids = np.array([int(tid) if tid.isdecimal() else 0 for _, tid in recording.threads], np.int64)

    def add_operators(self) -> None:
        """Operators nest, so each is charged only its own time: that of its kernels, if it launched any."""
        events, work = self._recording.events, self._recording.device_events
        outer = repeats(self._tree)
        call = np.where(outer >= 0, outer, np.arange(len(events)))
        is_operator = events.kind == EventKind.OPERATOR
        launcher = link_launches(self._recording, self._tree).operator
        launcher = pick(np.where(is_operator, call, -1), launcher)
        is_on_host = is_operator & (outer < 0)
        is_on_host[launcher[launcher >= 0]] = False
        own_time = sum_by(call, self._tree.self_time(), len(events))[is_on_host]
        keys = events.code[is_on_host], self._tids[events.thread[is_on_host]], np.full(len(own_time), -1)
        self._add_spans(self._operator, keys, Intervals(events.start, events.end).take(is_on_host), own_time)
        if work:
            self._add_device_work(launcher)

    def add_api_calls(self) -> None:
        events = self._recording.events
        calls = events.take(events.kind == EventKind.RUNTIME)

        def source(code: int, tid: int) -> Source:
            return Source(Kind.TASK, self._names[code], _API_DOMAIN, tid)

        self._add_spans(source, (calls.code, self._tids[calls.thread]), calls, calls.end - calls.start)

    def add_memory(self, storage: Storage) -> None:
        allocations, label = self._recording.allocations, self._allocation_labels(storage)
        order = np.argsort(allocations.start, kind="stable")
        allocations.reorder(order)
        in_use = storage.in_use_after(allocations, label[order])

        def source(device: int) -> Source:
            return Source(Kind.MEMORY, f"Memory: {_device_name(device)}")

        self._add(source, (allocations.device,), allocations, in_use, in_use)

    def _add_device_work(self, launcher: Array) -> None:
        """Work that no operator launched, such as a CUDA graph's, goes by its own name."""
        events, work = self._recording.events, self._recording.device_events
        owner = np.where(launcher >= 0, launcher, len(events) + np.arange(len(work)))
        order = np.lexsort([work.start, owner])
        starts = np.flatnonzero(np.diff(owner[order], prepend=-1))
        first = order[starts]
        code = np.where(launcher[first] >= 0, pick(events.code, launcher[first]), work.code[first])
        spans = Intervals(work.start[first], np.maximum.reduceat(work.end[order], starts))
        busy = np.add.reduceat((work.end - work.start)[order], starts)
        self._add_spans(self._operator, (code, work.stream[first].clip(min=0), work.device[first]), spans, busy)

    def _operator(self, code: int, lane: int, device: int) -> Source:
        return Source(Kind.OPERATOR, self._names[code], thread=lane, device=_device_name(device))

    def _allocation_labels(self, storage: Storage) -> Array:
        """The innermost scope, then the outermost operator."""
        events, tree = self._recording.events, self._tree
        is_operator = events.kind == EventKind.OPERATOR
        is_scope = ~is_operator & where_value(self._names, events.code, scopes.labels.__contains__)
        is_outermost = is_operator & (pick(tree.nearest(is_operator), tree.parent) < 0)
        storage.has_scopes |= bool(is_scope.any())
        event = allocating_events(self._recording, tree)
        keys = [pick(events.code, pick(tree.nearest(marked), event)) for marked in (is_scope, is_outermost)]
        pairs, position = _distinct_rows(keys)
        texts = [
            (self._names[scope] if scope >= 0 else scopes.UNKNOWN) + (self._names[name] if name >= 0 else "unknown")
            for scope, name in pairs
        ]
        labels: Array = np.array([storage.labels[text] for text in texts], np.int64)[position]
        return labels

    def _add_spans(self, source: Callable[..., Source], keys: tuple[Array, ...], spans: Intervals, own: Array) -> None:
        self._add(source, keys, spans, spans.end - spans.start, own)

    def _add(
        self, source: Callable[..., Source], keys: tuple[Array, ...], when: Intervals, written: Array, counted: Array
    ) -> None:
        """`source` is called once for each distinct row of `keys`. What ended in a pause is left out."""
        kept = np.searchsorted(self._switches, when.end) % 2 == 0
        rows, position = _distinct_rows([key[kept] for key in keys])
        sources = [source(*row) for row in rows]
        codes = np.array([self.records.code_of(each) for each in sources], np.int64)
        self.records.codes.frombytes(codes[position].tobytes())
        self.records.starts.frombytes(when.start[kept].tobytes())
        self.records.amounts.frombytes(written[kept].astype(np.float64).tobytes())
        grouped = np.split(counted[kept][np.argsort(position, kind="stable")], np.cumsum(np.bincount(position)))
        for each, amounts in zip(sources, grouped, strict=False):
            total, least, most, last = map(int, (amounts.sum(), amounts.min(), amounts.max(), amounts[-1]))
            self._aggregates.add(each, Figures(len(amounts), total, least, most, last))


def _distinct_rows(columns: list[Array]) -> tuple[list[list[int]], Array]:
    """The distinct rows, and each row's position among them. `np.unique` along an axis is many times slower."""
    order = np.lexsort(columns)
    ordered = np.stack(columns)[:, order]
    is_first = np.diff(ordered, prepend=ordered[:, :1] - 1).any(axis=0)
    position = np.empty(len(order), np.int64)
    position[order] = np.cumsum(is_first) - 1
    return ordered[:, is_first].T.tolist(), position


def _device_name(device: int) -> str:
    return HOST if device < 0 else f"gpu/{device}"
