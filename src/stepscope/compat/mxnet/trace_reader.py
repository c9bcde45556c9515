"""Reads a window's trace into MXNet's terms: operators, API calls and memory."""

import csv
from collections.abc import Callable
from pathlib import Path

import numpy as np

from stepscope.compat.mxnet import scopes
from stepscope.compat.mxnet.aggregates import Aggregate, Aggregates
from stepscope.compat.mxnet.config import SavedWindow
from stepscope.compat.mxnet.records import HOST, RecordKind, Records, Series
from stepscope.ingest.derive.attribution.modules_and_lines import allocating_events
from stepscope.ingest.derive.device.launches import link_launches, move_calls_to_their_operators
from stepscope.ingest.derive.nesting import Tree, nest, repeats
from stepscope.ingest.formats.kineto.trace import add_trace
from stepscope.ingest.recording import Allocations, EventKind, Process, Recording
from stepscope.output.exports.results import csv_cell
from stepscope.store.arrays import Array, Pool, distinct_rows, pick, sum_by, where_value
from stepscope.store.intervals import Intervals

_HEADINGS = ("Attribute Name", "Requested Size", "Device", "Actual Size", "Reuse?")
_API_DOMAIN = "MXNET_C_API"


class LiveBlocks:
    """The blocks of tensor memory that are alive, followed from window to window."""

    def __init__(self) -> None:
        self.labels: Pool[str] = Pool()
        self.has_scopes = False
        self._has_gpu = False
        self._live = np.empty((4, 0), np.int64)  # The rows are the blocks' devices, addresses, bytes and labels.

    def in_use_after(self, allocations: Allocations, label: Array) -> Array:
        """Take in allocations in order of time, and return the bytes in use on its device after each.

        torch's own total for the host goes stale between windows, so there it is the sum of the blocks seen and not yet
        freed. A block that was freed unseen is dropped when its address is used again.
        """
        earlier = self._live.shape[1]
        held = np.stack([allocations.device, allocations.address, allocations.bytes.clip(min=0), label])
        blocks = np.concatenate([self._live, held], axis=1)
        device, address, size, _ = blocks
        order = np.lexsort([address, device])
        same_block = (np.diff(address[order]) == 0) & (np.diff(device[order]) == 0)
        change = size.copy()
        change[order[1:][same_block]] -= size[order[:-1][same_block]]
        latest = np.delete(order, np.flatnonzero(same_block))
        self._live = blocks[:, latest[size[latest] > 0]]
        self._has_gpu |= bool((allocations.device >= 0).any())
        on_host = np.cumsum(np.where(device < 0, change, 0))[earlier:]
        return np.where(allocations.device < 0, on_host, allocations.allocated)

    def write_csv(self, path: Path) -> None:
        """Write the GPUs' blocks as CSV. Without a GPU, write the host's if the program has used scopes."""
        if self._has_gpu or self.has_scopes:
            labels = list(self.labels)
            device, _, size, label = self._live[:, (self._live[0] >= 0) == self._has_gpu].tolist()
            rows = zip(map(labels.__getitem__, label), size, device, strict=True)
            with path.open("w", encoding="utf-8", newline="") as file:
                writer = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n")
                writer.writerow(_HEADINGS)
                writer.writerows(
                    (csv_cell(name), size, "cpu" if at < 0 else at, size, 0) for name, size, at in sorted(rows)
                )


def read_window(trace: Path, window: SavedWindow, live_blocks: LiveBlocks, aggregates: Aggregates) -> Records:
    """Add a window to `live_blocks` and `aggregates`, and return its records for the trace file."""
    recording = Recording(Process(trace.name))
    add_trace(recording, trace, None, window.shift_ns)
    move_calls_to_their_operators(events := recording.events)
    reader = _WindowReader(recording, nest(events, events.kind, events.external_id), window.switches, aggregates)
    if window.config.wants_operators:
        reader.add_operators()
    if window.config.wants_api:
        reader.add_api_calls()
    if window.config.wants_memory:
        reader.add_memory(live_blocks)
    return reader.records


class _WindowReader:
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

        def series_of(code: int, tid: int) -> Series:
            return Series(RecordKind.TASK, self._names[code], _API_DOMAIN, tid)

        self._add_spans(series_of, (calls.code, self._tids[calls.thread]), calls, calls.end - calls.start)

    def add_memory(self, live_blocks: LiveBlocks) -> None:
        allocations, label = self._recording.allocations, self._allocation_labels(live_blocks)
        order = np.argsort(allocations.start, kind="stable")
        allocations.reorder(order)
        in_use = live_blocks.in_use_after(allocations, label[order])

        def series_of(device: int) -> Series:
            return Series(RecordKind.MEMORY, f"Memory: {_device_name(device)}")

        self._add(series_of, (allocations.device,), allocations, in_use, in_use)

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

    def _operator(self, code: int, lane: int, device: int) -> Series:
        return Series(RecordKind.OPERATOR, self._names[code], thread=lane, device=_device_name(device))

    def _allocation_labels(self, live_blocks: LiveBlocks) -> Array:
        """Label each allocation with its innermost scope, followed by its outermost operator."""
        events, tree = self._recording.events, self._tree
        is_operator = events.kind == EventKind.OPERATOR
        is_scope = ~is_operator & where_value(self._names, events.code, scopes.labels.__contains__)
        is_outermost = is_operator & (pick(tree.nearest(is_operator), tree.parent) < 0)
        live_blocks.has_scopes |= bool(is_scope.any())
        event = allocating_events(self._recording, tree)
        keys = [pick(events.code, pick(tree.nearest(marked), event)) for marked in (is_scope, is_outermost)]
        pairs, position = distinct_rows(keys)
        texts = [
            (self._names[scope] if scope >= 0 else scopes.UNKNOWN) + (self._names[name] if name >= 0 else "unknown")
            for scope, name in pairs.tolist()
        ]
        labels: Array = np.array([live_blocks.labels[text] for text in texts], np.int64)[position]
        return labels

    def _add_spans(
        self, series_of: Callable[..., Series], keys: tuple[Array, ...], spans: Intervals, own: Array
    ) -> None:
        self._add(series_of, keys, spans, spans.end - spans.start, own)

    def _add(
        self, series_of: Callable[..., Series], keys: tuple[Array, ...], when: Intervals, written: Array, counted: Array
    ) -> None:
        """Add records and their statistics, leaving out those that ended in a pause.

        `series_of` is called once for each distinct row of `keys`. The amounts `written` go to the trace file, and
        those `counted` to the statistics.
        """
        kept = np.searchsorted(self._switches, when.end) % 2 == 0
        rows, position = distinct_rows([key[kept] for key in keys])
        series = [series_of(*row) for row in rows.tolist()]
        codes = np.array([self.records.code_of(each) for each in series], np.int64)
        self.records.codes.frombytes(codes[position].tobytes())
        self.records.starts.frombytes(when.start[kept].tobytes())
        self.records.amounts.frombytes(written[kept].astype(np.float64).tobytes())
        grouped = np.split(counted[kept][np.argsort(position, kind="stable")], np.cumsum(np.bincount(position)))
        for each, amounts in zip(series, grouped, strict=False):
            total, least, most, last = map(int, (amounts.sum(), amounts.min(), amounts.max(), amounts[-1]))
            self._aggregates.add(each, Aggregate(len(amounts), total, least, most, last))


def _device_name(device: int) -> str:
    return HOST if device < 0 else f"gpu/{device}"
