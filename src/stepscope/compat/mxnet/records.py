"""A profile's records in MXNet's terms, and the Chrome trace in MXNet's layout that they are written to."""

import json
from array import array
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

HOST = "cpu/0"
_OPENING = '{\n    "traceEvents": ['
_CLOSING = '\n    ],\n    "displayTimeUnit": "ms"\n}\n'
_END_PHASES = "Ee)"


class RecordKind(Enum):
    OPERATOR = auto()
    TASK = auto()
    FRAME = auto()
    EVENT = auto()
    MARKER = auto()
    COUNTER = auto()
    MEMORY = auto()


_CATEGORIES = {
    RecordKind.OPERATOR: "operator",
    RecordKind.FRAME: "{},frame",
    RecordKind.EVENT: "event",
    RecordKind.MARKER: "{},instant_marker",
    RecordKind.MEMORY: "Device Storage",
}
_PHASES = {
    RecordKind.OPERATOR: "be",
    RecordKind.TASK: "be",
    RecordKind.FRAME: "()",
    RecordKind.EVENT: "BE",
    RecordKind.MARKER: "n",
}


class Series(NamedTuple):
    """The fields that repeated records share, such as all the calls of one operator on one thread."""

    kind: RecordKind
    name: str
    domain: str | None = None
    thread: int = 0
    device: str = HOST  # Only operators have another.
    scope: str = "p"  # Only markers use it.

    @property
    def category(self) -> str:
        return _CATEGORIES.get(self.kind, "{}").format(self.domain)


class Records:
    """Records in columns. Each has a series, a start and an amount: a span's nanoseconds or a counter's value."""

    def __init__(self) -> None:
        self.series: dict[Series, int] = {}
        self.codes = array("q")
        self.starts = array("q")
        self.amounts = array("d")

    def code_of(self, series: Series) -> int:
        return self.series.setdefault(series, len(self.series))

    def add(self, series: Series, start: int, amount: float) -> None:
        self.amounts.append(amount)
        self.starts.append(start)
        self.codes.append(self.code_of(series))

    def __iter__(self) -> Iterator[tuple[Series, int, float]]:
        return zip(map(list(self.series).__getitem__, self.codes), self.starts, self.amounts, strict=True)


class _Template(NamedTuple):
    """The JSON of one event of a series, cut where its time and a counter's value go."""

    before_time: str
    is_end: bool
    after_time: str
    after_value: str = ""  # Only a counter's event has a value.


class TraceFile:
    """The trace file, which is valid JSON after each addition."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._size = -1
        self._pids: dict[tuple[str, bool], int] = {}  # The key is a name, and whether it names a device.

    def append(self, records: Records) -> None:
        """Add to the file, or begin it again if it has been moved or an earlier write failed."""
        is_intact = self.path.is_file() and self.path.stat().st_size == self._size
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("r+" if is_intact else "w", encoding="ascii", newline="") as file:
            if is_intact:
                file.seek(self._size - len(_CLOSING))
            else:
                self._pids = {(HOST, True): 0}
                file.write(_OPENING + _process_name(HOST, 0))
            file.writelines(self._events(records))
            file.write(_CLOSING)
        self._size = self.path.stat().st_size

    def _events(self, records: Records) -> Iterator[str]:
        known = len(self._pids)
        templates = [self._templates(series) for series in records.series]
        yield from ("," + _process_name(name, pid) for (name, _), pid in self._pids.items() if pid >= known)
        for code, start, amount in zip(records.codes, records.starts, records.amounts, strict=True):
            for before_time, is_end, after_time, after_value in templates[code]:
                # Whole microseconds would make neighbouring operators seem to nest.
                time = str(start + int(amount) if is_end else start)
                value = int(amount) if after_value else ""
                yield f"{before_time}{time[:-3]}.{time[-3:]}{after_time}{value}{after_value}"

    def _templates(self, series: Series) -> list[_Template]:
        """MXNet writes each record under its category, and an operator also under its device."""
        name, category = json.dumps(series.name), json.dumps(series.category)
        identified = f', "id": {series.thread}'
        extras = {"b": identified, "e": identified, "n": f', "s": "{series.scope}"'}

        def template(phase: str, process: str, is_device: bool = False) -> _Template:
            pid = self._pids.setdefault((process, is_device), len(self._pids))
            before = f',\n        {{"name": {name}, "cat": {category}, "ph": "{phase}", "ts": '
            place = f', "pid": {pid}, "tid": {series.thread}}}'
            if phase == "C":
                return _Template(before, False, f', "args": {{{name}: ', "}" + place)
            return _Template(before, phase in _END_PHASES, extras.get(phase, "") + place)

        on_device = [template(phase, series.device, True) for phase in "BE" if series.kind is RecordKind.OPERATOR]
        return on_device + [template(phase, series.category) for phase in _PHASES.get(series.kind, "C")]


def _process_name(name: str, pid: int) -> str:
    return "\n        " + json.dumps({"ph": "M", "args": {"name": name}, "pid": pid, "name": "process_name"})
