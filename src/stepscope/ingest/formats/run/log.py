"""Reads the log that a recorded process appends to as it goes: one JSON object of lists per line."""

import io
from array import array
from collections.abc import Iterable
from functools import cached_property
from itertools import chain, filterfalse
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stepscope.contract.layout import LASTING_LISTS
from stepscope.ingest.formats.run import records
from stepscope.ingest.recording import Annotations, Counters, Inputs, Recording, Samples, Site
from stepscope.store.arrays import Array
from stepscope.store.intervals import Intervals
from stepscope.store.schema import DESCRIBED_TABLES

# The lists of the log that hold only integers, each with the length of its rows.
_WIDTHS = {
    "calls": 6, "concurrent_calls": 4, "samples": 3, "late_samples": 2, "collections": 3, "pauses": 1,
    "cupti_releases": 1, "resident": 2, "resident_peak": 2, "device_memory": 3, "step_memory": 5, "device_clock": 2,
    "graphs": 2, "tokens": 4, "input_lengths": 2, "cpu_time": 2, "page_faults": 2,
}  # fmt: skip
# The column that holds the start, in the lists whose rows are intervals. The end is in the next column.
_STARTS_AT = {"calls": 2, "concurrent_calls": 0, "samples": 0, "collections": 0, "graphs": 0, "tokens": 0}


class LogFile:
    """The lines of one file of a log, up to the first that is damaged."""

    def __init__(self, path: Path | None = None, lines: Iterable[records.LogLine] = ()) -> None:
        self.lines = list(lines)
        self.unreadable_bytes = 0
        self.is_mid_line = False  # as a log is while it is being written
        decode = msgspec.json.Decoder(records.LogLine).decode
        with path.open("rb") if path else io.BytesIO() as file:
            for line in filterfalse(bytes.isspace, file):
                try:
                    self.lines.append(decode(line))
                except (ValueError, RecursionError):
                    # Later lines count on the sites and stacks of this one, so they are lost with it.
                    self.unreadable_bytes = len(line) + sum(map(len, file))
                    self.is_mid_line = not line.endswith(b"\n")

    @cached_property
    def span(self) -> tuple[int, int]:
        """The first and the last moment at which a call ended, or without calls at which memory was read."""
        times = [row[3] for line in self.lines for row in line.calls[:1] + line.calls[-1:]]
        times = times or [row[0] for line in self.lines for row in line.resident] or [0]
        return min(times), max(times)

    def lasting(self) -> "LogFile":
        """Return only the lists that all later segments count on."""
        kept = ({name: rows for name in LASTING_LISTS if (rows := getattr(line, name))} for line in self.lines)
        return LogFile(lines=(records.LogLine(**lists) for lists in kept if lists))


class WatchLog:
    """The files of a log joined, without impossible entries."""

    def __init__(self, files: Iterable[LogFile]) -> None:
        self.facts: records.ProcessFacts = {}
        self.out_of_memory: records.OutOfMemoryEntry = {}
        self.windows: dict[int, records.WindowEntry] = {}
        self.rings: dict[int, records.RingEntry] = {}
        self.is_mid_line = False
        self.notices: list[tuple[str, str]] = []
        self.unreadable_bytes = 0
        self.impossible = 0  # entries that end before they start, or name a stack that is not there
        self.described: dict[str, list[tuple[Any, ...]]] = {name: [] for name in DESCRIBED_TABLES}
        self._callees: dict[int, str | None] = {}
        self._sites: list[Site] = []
        self._stacks: list[tuple[int, int]] = []
        self._annotations: list[records.Annotation] = []
        self._readings: list[records.CounterReading] = []
        self._numbers = {name: array("q") for name in _WIDTHS}
        for file in files:
            self.unreadable_bytes += file.unreadable_bytes
            self.is_mid_line |= file.is_mid_line
            for line in file.lines:
                self._add(line)
        self._rows = {name: self._possible_rows(name) for name in _WIDTHS}
        self.impossible += sum(end < start for *_, start, end, _ in self._annotations)

    def _add(self, batch: records.LogLine) -> None:
        for facts in batch.facts:
            self.facts |= facts
        for failure in batch.out_of_memory:
            self.out_of_memory |= failure
        for window in batch.windows:
            self.windows.setdefault(window["window"], window).update(window)
        for ring in batch.rings:
            self.rings.setdefault(ring["ring"], ring).update(ring)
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

    def _possible_rows(self, name: str) -> Array:
        rows = np.frombuffer(self._numbers[name], np.int64).reshape(-1, _WIDTHS[name])
        is_possible = np.ones(len(rows), bool)
        if (start := _STARTS_AT.get(name)) is not None:
            is_possible &= rows[:, start] <= rows[:, start + 1]
        if name in ("samples", "late_samples"):
            is_possible &= np.isin(rows[:, -1], list(self._valid_stacks))
        self.impossible += int(np.count_nonzero(~is_possible))
        return rows if is_possible.all() else rows[is_possible]

    @cached_property
    def _valid_stacks(self) -> dict[int, tuple[int, Site]]:
        """Map the number of each stack to its caller and its site, if the log has both."""
        valid: dict[int, tuple[int, Site]] = {}
        for number, (caller, site) in enumerate(self._stacks):
            if (caller < 0 or caller in valid) and 0 <= site < len(self._sites):
                valid[number] = caller, self._sites[site]
        return valid

    def rows(self, name: str) -> Array:
        return self._rows[name]

    def samples(self, recording: Recording, worker: int = -1) -> Samples:
        """Return the samples, and add this log's stacks to the recording's."""
        start, end, stack = self.rows("samples").T
        return self._samples(recording, start, end, stack, worker)

    def late_samples(self, recording: Recording) -> Samples:
        time, stack = self.rows("late_samples").T
        return self._samples(recording, time, time, stack, -1) if len(time) else Samples()

    def _samples(self, recording: Recording, start: Array, end: Array, stack: Array, worker: int) -> Samples:
        stacks = [-1] * len(self._stacks)
        for number, (caller, site) in self._valid_stacks.items():
            stacks[number] = recording.stacks[stacks[caller] if caller >= 0 else -1, recording.sites[site]]
        callees = np.array([_code(recording, self._callees.get(each)) for each in range(len(stacks))], np.int32)
        return Samples.of(start, end, stack=np.array(stacks, np.int64)[stack], worker=worker, callee=callees[stack])

    def pauses(self, end_ns: int) -> Intervals:
        """Pair each pause with the resumption after it. The last may run to `end_ns`."""
        times = np.maximum.accumulate(np.append(self.rows("pauses")[:, 0], end_ns))
        return Intervals(times[:-1:2], times[1::2])

    def annotations(self, recording: Recording) -> Annotations:
        pid = str(self.facts.get("pid"))
        rows = [
            (
                start,
                end,
                recording.threads[pid, str(tid)],
                recording.names[name],
                kind,
                _code(recording, domain),
                recording.inputs[Inputs.encode(*values)] if values else -1,
            )
            for kind, name, domain, tid, start, end, values in self._annotations
            if start <= end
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
