"""Reads the log that a recorded process appends to as it goes: one JSON object of lists per line."""

from array import array
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stepscope.store.recording import Annotations, Array, Counters, Inputs, Intervals, Recording, Samples, Site

_Pair = tuple[int, int]
_Triple = tuple[int, int, int]
_WIDTHS = {
    "calls": 6,
    "samples": 3,
    "collections": 3,
    "pauses": 1,
    "resident": 2,
    "device_memory": 3,
    "step_memory": 5,
    "device_clock": 2,
    "graphs": 2,
    "tokens": 4,
    "input_lengths": 2,
    "cpu_time": 2,
    "late_samples": 2,
}
_Values = tuple[list[Any], list[str], list[Any]]  # shapes, types, and scalars or strings
_Annotation = tuple[int, str, str | None, int, int, int, _Values | None]  # kind, name, domain, tid, start, end
_Reading = tuple[int, str, str | None, float | None]


class _Batch(msgspec.Struct):
    facts: list[dict[str, Any]] = []
    windows: list[dict[str, Any]] = []
    rings: list[dict[str, Any]] = []
    late_samples: list[_Pair] = []
    notices: list[tuple[str, str]] = []
    sites: list[tuple[str, int, str, bool]] = []
    stacks: list[_Pair] = []
    calls: list[tuple[int, int, int, int, int, int]] = []
    samples: list[_Triple] = []
    collections: list[_Triple] = []
    resident: list[_Pair] = []
    device_memory: list[_Triple] = []
    step_memory: list[tuple[int, int, int, int, int]] = []
    out_of_memory: list[dict[str, Any]] = []
    device_clock: list[_Pair] = []
    pauses: list[tuple[int]] = []
    annotations: list[_Annotation] = []
    counters: list[_Reading] = []
    callees: list[tuple[int, str | None]] = []
    graphs: list[_Pair] = []
    tokens: list[tuple[int, int, int, int]] = []
    input_lengths: list[_Pair] = []
    cpu_time: list[_Pair] = []
    settings: list[tuple[str, str | None, int | None, str | None]] = []
    compilations: list[tuple[int, int, int, str, int | None, str | None, str | None]] = []
    graph_breaks: list[tuple[str, int | None, str | None, str | None]] = []


class WatchLog:
    def __init__(self, path: Path) -> None:
        self.facts: dict[str, Any] = {}
        self.out_of_memory: dict[str, Any] = {}
        self.windows: dict[int, dict[str, Any]] = {}
        self.rings: dict[int, dict[str, Any]] = {}
        self.is_mid_line = False  # as a log is while it is being written
        self.notices: list[tuple[str, str]] = []
        self.unreadable_bytes = 0
        self.described: dict[str, list[tuple[Any, ...]]] = {"settings": [], "compilations": [], "graph_breaks": []}
        self._callees: dict[int, str | None] = {}
        self._sites: list[Site] = []
        self._stacks: list[_Pair] = []
        self._annotations: list[_Annotation] = []
        self._readings: list[_Reading] = []
        self._numbers = {name: array("q") for name in _WIDTHS}
        decode = msgspec.json.Decoder(_Batch).decode
        with path.open("rb") as lines:
            for line in lines:
                try:
                    self._add(decode(line))
                except ValueError:
                    # Later lines count on the sites and stacks of this one, so they are lost with it.
                    self.unreadable_bytes = len(line) + sum(map(len, lines))
                    self.is_mid_line = not line.endswith(b"\n")

    def _add(self, batch: _Batch) -> None:
        for facts in batch.facts:
            self.facts |= facts
        for facts in batch.out_of_memory:
            self.out_of_memory |= facts
        for news in batch.windows:
            self.windows.setdefault(news["window"], {}).update(news)
        for news in batch.rings:
            self.rings.setdefault(news["ring"], {}).update(news)
        self.notices += batch.notices
        self._sites += (Site(*site) for site in batch.sites)
        self._stacks += batch.stacks
        self._annotations += batch.annotations
        self._readings += batch.counters
        self._callees.update(batch.callees)
        for name, rows in self.described.items():
            rows += getattr(batch, name)
        for name, numbers in self._numbers.items():
            numbers.extend(chain.from_iterable(getattr(batch, name)))

    def rows(self, name: str) -> Array:
        return np.array(self._numbers[name], np.int64).reshape(-1, _WIDTHS[name])

    def samples(self, recording: Recording, worker: int = -1) -> Samples:
        """The samples, with this log's stacks added to the recording's."""
        start, end, stack = self.rows("samples").T
        return self._samples(recording, start, end, stack, worker)

    def late_samples(self, recording: Recording) -> Samples:
        time, stack = self.rows("late_samples").T
        return self._samples(recording, time, time, stack, -1) if len(time) else Samples()

    def _samples(self, recording: Recording, start: Array, end: Array, stack: Array, worker: int) -> Samples:
        stacks: list[int] = []
        for caller, site in self._stacks:
            stacks.append(recording.stacks[stacks[caller] if caller >= 0 else -1, recording.sites[self._sites[site]]])
        callees = np.array([_code(recording, self._callees.get(each)) for each in range(len(stacks))], np.int32)
        return Samples(start, end, np.array(stacks, np.int64)[stack], np.full(len(stack), worker), callees[stack])

    def pauses(self, end_ns: int) -> Intervals:
        """Pauses and resumptions alternate, and the last pause may run to the end."""
        times = np.append(self.rows("pauses")[:, 0], end_ns)
        return Intervals(times[:-1:2], times[1::2])

    def annotations(self, recording: Recording) -> Annotations:
        pid = str(self.facts.get("pid"))
        rows = [
            (
                *(start, end, recording.threads[pid, str(tid)], recording.names[name], kind),
                _code(recording, domain),
                recording.inputs[_inputs(values)] if values else -1,
            )
            for kind, name, domain, tid, start, end, values in self._annotations
        ]
        return Annotations(*np.array(rows, np.int64).reshape(-1, 7).T)

    def counters(self, recording: Recording) -> Counters:
        rows = [
            (time, time, recording.names[name], _code(recording, domain)) for time, name, domain, _ in self._readings
        ]
        start, end, code, domain = np.array(rows, np.int64).reshape(-1, 4).T
        return Counters(start, end, code, domain, np.array([reading[3] for reading in self._readings], np.float64))


def _code(recording: Recording, name: str | None) -> int:
    return -1 if name is None else recording.names[name]


def _inputs(values: _Values) -> Inputs:
    shapes, types, scalars = (msgspec.json.format(msgspec.json.encode(each), indent=0).decode() for each in values)
    return Inputs(shapes, types, None, scalars)
