"""What a profile holds, in MXNet's terms, until it is written."""

import json
from array import array
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

HOST = "cpu/0"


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


class Series(NamedTuple):
    """All that repeated records have in common."""

    kind: RecordKind
    name: str
    domain: str | None = None
    thread: int = 0
    device: str = HOST  # of an operator
    scope: str = "p"  # of a marker

    @property
    def category(self) -> str:
        return _CATEGORIES.get(self.kind, "{}").format(self.domain)


class Records:
    """Each has a source, a start, and an amount: a span's nanoseconds or a counter's value."""

    def __init__(self) -> None:
        self.sources: dict[Series, int] = {}
        self.codes = array("q")
        self.starts = array("q")
        self.amounts = array("d")

    def code_of(self, source: Series) -> int:
        return self.sources.setdefault(source, len(self.sources))

    def add(self, source: Series, start: int, amount: float) -> None:
        self.amounts.append(amount)
        self.starts.append(start)
        self.codes.append(self.code_of(source))

    def __iter__(self) -> Iterator[tuple[Series, int, float]]:
        return zip(map(list(self.sources).__getitem__, self.codes), self.starts, self.amounts, strict=True)


# MERGED The Chrome trace in MXNet's layout. Each addition leaves it valid JSON.


_OPENING = '{\n    "traceEvents": ['
_CLOSING = '\n    ],\n    "displayTimeUnit": "ms"\n}\n'
_PHASES = {
    RecordKind.OPERATOR: "be",
    RecordKind.TASK: "be",
    RecordKind.FRAME: "()",
    RecordKind.EVENT: "BE",
    RecordKind.MARKER: "n",
}
_ENDS = "Ee)"

Template = tuple[str, bool, str, str]  # the text before the time, whether that is the end, the text after, the rest


class TraceFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._size = -1
        self._pids: dict[tuple[str, bool], int] = {}

    def append(self, records: Records) -> None:
        """A file that is not as it was left, because it was moved or a write failed, is begun again."""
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
        templates = [self._templates(source) for source in records.sources]
        yield from ("," + _process_name(name, pid) for (name, _), pid in self._pids.items() if pid >= known)
        for code, start, amount in zip(records.codes, records.starts, records.amounts, strict=True):
            for before, is_end, after, after_value in templates[code]:
                # Whole microseconds would make neighbouring operators seem to nest.
                time = str(start + int(amount) if is_end else start)
                yield f"{before}{time[:-3]}.{time[-3:]}{after}{int(amount) if after_value else ''}{after_value}"

    def _templates(self, source: Series) -> list[Template]:
        name, category = json.dumps(source.name), json.dumps(source.category)

        def template(phase: str, process: str, is_device: bool = False) -> Template:
            pid = self._pids.setdefault((process, is_device), len(self._pids))
            before = f',\n        {{"name": {name}, "cat": {category}, "ph": "{phase}", "ts": '
            place = f', "pid": {pid}, "tid": {source.thread}}}'
            if phase == "C":
                return before, False, f', "args": {{{name}: ', "}" + place
            extra = f', "id": {source.thread}' if phase in "be" else f', "s": "{source.scope}"' if phase == "n" else ""
            return before, phase in _ENDS, extra + place, ""

        on_device = [template(phase, source.device, True) for phase in "BE" if source.kind is RecordKind.OPERATOR]
        return on_device + [template(phase, source.category) for phase in _PHASES.get(source.kind, "C")]


def _process_name(name: str, pid: int) -> str:
    return "\n        " + json.dumps({"ph": "M", "args": {"name": name}, "pid": pid, "name": "process_name"})
