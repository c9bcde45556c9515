"""Pairs each begin with its end, and sorts the results into operators, annotations and counters."""

from array import array
from collections import Counter

import numpy as np

from stepscope.contract.layout import AnnotationKind
from stepscope.ingest.formats.kineto.events import UNREADABLE, nanoseconds
from stepscope.ingest.formats.mxnet.stream import Event, Id
from stepscope.ingest.recording import Annotations, Counters, EventKind, Events, Recording
from stepscope.store.arrays import Array, Pool

_BEGINS = {"E": "B", "e": "b", ")": "("}
_MARKS = ("n", "i", "I")
_USER_EVENT = "event"
# Each operator is written on its device, and once more as a task of one of these.
_REPEATED = ("operator", "Custom Operator")
_NO_DEVICE = "host"

Source = tuple[str, str, str, Id, Id]  # the phase that begins it, category, name, pid and tid


class Columns:
    def __init__(self) -> None:
        self.unmatched_ends = 0
        self.unusable = 0
        self.backwards = 0
        self.unknown: Counter[str] = Counter()
        self._process_names: dict[Id, str] = {}
        self._sources: Pool[Source] = Pool()
        self._begun: dict[Source, list[int]] = {}
        self._operators = array("q")  # these three hold a source, a start and an end per row
        self._annotations = array("q")
        self._readings = array("q")
        self._values = array("d")

    @property
    def unmatched_begins(self) -> int:
        return sum(map(len, self._begun.values()))

    def add(self, block: list[Event]) -> None:
        timed = []
        for event in block:
            if event.ph == "M":
                if event.name == "process_name" and event.args:
                    self._process_names[event.pid] = str(event.args.get("name"))
            elif not (event.ph in ("b", "e") and event.cat in _REPEATED):
                timed.append(event)
        for event, time in zip(timed, nanoseconds([event.ts for event in timed]).tolist(), strict=True):
            phase = event.ph
            source = _BEGINS.get(phase, phase), event.cat, event.name, event.pid, event.tid
            if time == UNREADABLE:
                self.unusable += 1
            elif phase in _BEGINS:
                self._end(source, time)
            elif phase in _BEGINS.values():
                self._begun.setdefault(source, []).append(time)
            elif phase == "C":
                self._count(source, time, next(iter((event.args or {}).values()), None))
            elif phase in _MARKS:
                self._annotations.extend((self._sources[source], time, time))
            else:
                self.unknown[phase] += 1

    def fill(self, recording: Recording) -> None:
        described = [self._describe(recording, source) for source in self._sources]
        code, domain, thread, kind = np.array(described, np.int32).reshape(-1, 4).T

        source, start, end = _columns_of(self._operators)
        recording.events = Events.of(start, end, thread=thread[source], code=code[source], kind=EventKind.OPERATOR)

        source, start, end = _columns_of(self._annotations)
        kinds, no_inputs = kind[source].astype(np.int8), np.full(len(source), -1, np.int32)
        recording.annotations = Annotations(start, end, thread[source], code[source], kinds, domain[source], no_inputs)

        source, start, end = _columns_of(self._readings)
        recording.counters = Counters(start, end, code[source], domain[source], np.frombuffer(self._values))

    def devices(self) -> list[str]:
        """Those that ran an operator."""
        return sorted({self._device(source[3]) for source in self._sources if _is_operator(source)})

    def _end(self, source: Source, end: int) -> None:
        if not (starts := self._begun.get(source)):
            self.unmatched_ends += 1
        elif (start := starts.pop()) > end:
            self.backwards += 1
        else:
            rows = self._operators if _is_operator(source) else self._annotations
            rows.extend((self._sources[source], start, end))

    def _count(self, source: Source, time: int, value: object) -> None:
        if isinstance(value, str) and value.isdecimal() and len(value) <= 20:
            value = int(value)
        if isinstance(value, int | float) and abs(value) < 1 << 64:
            self._readings.extend((self._sources[source], time, time))
            # Counters are unsigned, and wrap around below zero.
            self._values.append(value - (1 << 64) if value >= 1 << 63 else value)
        else:
            self.unusable += 1

    def _device(self, pid: Id) -> str:
        return self._process_names.get(pid, f"device {pid}")

    def _describe(self, recording: Recording, source: Source) -> tuple[int, int, int, int]:
        """Its name, domain, thread and kind of annotation."""
        phase, category, name, pid, tid = source
        place = self._device(pid) if _is_operator(source) else _NO_DEVICE
        thread = -1 if phase == "C" else recording.threads[place, str(tid)]
        suffix = ",instant_marker" if phase in _MARKS else ",frame" if phase == "(" else ""
        domain = -1 if phase == "B" else recording.names[category.removesuffix(suffix)]
        return recording.names[name], domain, thread, AnnotationKind.MARK if phase in _MARKS else AnnotationKind.TASK


def _is_operator(source: Source) -> bool:
    return source[0] == "B" and source[1] != _USER_EVENT


def _columns_of(rows: "array[int]") -> Array:
    return np.frombuffer(rows, np.int64).reshape(-1, 3).T
