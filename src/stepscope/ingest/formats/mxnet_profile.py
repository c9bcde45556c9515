"""Reads the Chrome traces that MXNet's profiler wrote, in which a span is a begin event and an end event.

MXNet appends to its file, so the opening or the closing bracket can be missing, and events can follow the closing
one. Its events hold no lists, so each is simply an object that follows a comma or a bracket.
"""

import json
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Raw, Struct

from stepscope.contract import warnings
from stepscope.contract.errors import StepscopeError
from stepscope.contract.layout import AnnotationKind
from stepscope.ingest.files import Content, Progress, head_of
from stepscope.ingest.formats import chrome_trace
from stepscope.ingest.formats.chrome_trace import UNREADABLE, last_boundary, nanoseconds
from stepscope.ingest.recording import Annotations, Counters, EventKind, Events, Process, Recording
from stepscope.store.arrays import Array, Pool

MAX_EVENT_BYTES = 16 << 20

_BLOCK_BYTES = 256 << 10
_BEFORE_AN_EVENT = re.compile(rb'[,\[](?=\s*\{\s*"\w+"\s*:)')
_CLOSING = re.compile(r"[\s,]*\]")
# MXNet copies names into the file as they are. What follows each tells where it ends.
_BARE_TEXTS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r'^(\{\s*"name"\s*:\s*)"(.*?)"(?=\s*,\s*"cat"\s*:)',
        r'(,\s*"cat"\s*:\s*)"(.*?)"(?=\s*,\s*"ph"\s*:)',
        r'("args"\s*:\s*\{\s*)"(.*?)"(?=\s*:\s*\d+\s*\}\s*,\s*"pid")',
        r'("args"\s*:\s*\{\s*"name"\s*:\s*)"(.*?)"(?=\s*\}\s*,\s*"pid")',
    )
]
_scan = json.JSONDecoder(parse_int=str).raw_decode
_HEAD_BYTES = 16 << 10
# A process's first profile begins by naming the devices. Later ones go straight to events.
_SIGN = re.compile(
    rb'"args"\s*:\s*\{\s*"name"\s*:\s*"cpu\\?/0"'
    rb'|"cat"\s*:\s*"(?:operator|MXNET_C_API|Device Storage)"\s*,\s*"ph"\s*:\s*"[BbC]"'
)
_NEVER_WRITTEN = re.compile(rb'"ph"\s*:\s*"X"|"baseTimeNanoseconds"')

_BEGINS = {"E": "B", "e": "b", ")": "("}
_MARKS = ("n", "i", "I")
_USER_EVENT = "event"
# Each operator is written on its device, and once more as a task of one of these categories.
_REPEATED = ("operator", "Custom Operator")
_NO_DEVICE = "host"

_Id = int | float | str  # a tool that saves the file again may round the 64-bit hashes to doubles
_Track = tuple[str, str, str, _Id, _Id]  # what a begin shares with its end: phase, category, name, pid and tid


def is_mxnet_profile(path: Path) -> bool:
    head = head_of(path, _HEAD_BYTES)
    return bool(_SIGN.search(head)) and not _NEVER_WRITTEN.search(head)


def read_profile(path: Path, progress: Progress | None = None) -> Recording:
    columns = _ProfileColumns()
    with Content(path, progress) as content:
        stream = _ProfileStream(content)
        for block in stream:
            columns.add(block)
    recording = Recording(Process(path.name, tool="mxnet", device_name=", ".join(columns.devices()) or None))
    columns.fill(recording)
    if not (recording.events or recording.annotations or recording.counters):
        raise StepscopeError(f"{path}: the MXNet profile has no whole and readable operator, task or counter")
    recording.warn(
        warnings.MXNET_PROFILE,
        1,
        "An MXNet profile has no steps, phases, modules, lines, shapes or kernels. "
        "Operators on a GPU are timed from the host, and count as CPU time. Tasks, API calls and memory are in "
        "the tables `annotations` and `counters`.",
    )
    _report_file(recording, path.name, stream, content.damage)
    _report_events(recording, stream, columns)
    return recording


class _Event(Struct, gc=False):
    ph: str
    name: str = ""
    cat: str = ""
    pid: _Id = ""
    tid: _Id = ""
    ts: Raw = Raw(b"null")
    args: dict[str, int | float | str | None] | None = None


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_events = msgspec.json.Decoder(list[_Event]).decode


class _ProfileStream:
    """Decodes the events a block at a time, whatever state the JSON around them is in."""

    def __init__(self, content: Content) -> None:
        self.read = 0
        self.repaired = 0
        self.unreadable = 0
        self.is_closed = False
        self.bytes_after_last_event = 0
        self._content = content

    def __iter__(self) -> Iterator[list[_Event]]:
        text = b""
        while more := self._content.read(max(_BLOCK_BYTES, len(text))):
            text += more
            if (first := _BEFORE_AN_EVENT.search(text)) and (last := last_boundary(_BEFORE_AN_EVENT, text)):
                yield self._counted(self._decode_block(text[first.start() : last.start()]))
                text = text[last.start() :]
            if len(text) > MAX_EVENT_BYTES:
                cause = f"over {MAX_EVENT_BYTES >> 20} MiB pass without an event ending, which is the limit"
                raise StepscopeError(f"{self._content.path}: {cause}")
        if event := self._decode(text[1:]):
            yield self._counted([event])
        else:
            self.bytes_after_last_event = len(text[1:].strip())

    def _counted(self, events: list[_Event]) -> list[_Event]:
        self.read += len(events)
        return events

    def _decode_block(self, block: bytes) -> list[_Event]:
        try:
            return _decode_events(b"[" + block[1:] + b"]")
        except (ValueError, RecursionError):
            cuts = [*(before.start() for before in _BEFORE_AN_EVENT.finditer(block)), len(block)]
        events = [self._decode(block[start + 1 : end]) for start, end in pairwise(cuts)]
        self.unreadable += sum(event is None for event in events)
        return [event for event in events if event]

    def _decode(self, piece: bytes) -> _Event | None:
        """Decode the event with which `piece` begins, and note whether the file's closing bracket follows it."""
        text = piece.decode(errors="replace").lstrip()  # a name cut to 127 bytes can end inside a character
        self.is_closed = False
        for attempt in (str, _with_names_escaped):
            try:
                mended = attempt(text)
                end = _scan(mended)[1]
                event = _decode_event(whole := mended[:end].encode())
            except (ValueError, RecursionError):
                continue
            self.repaired += whole not in piece
            self.is_closed = bool(_CLOSING.match(mended, end))
            return event
        return None


def _with_names_escaped(text: str) -> str:
    for pattern in _BARE_TEXTS:
        text = pattern.sub(lambda found: found[1] + json.dumps(found[2]), text, count=1)
    return text


class _ProfileColumns:
    """Pairs each begin with its end, and sorts the results into operators, annotations and counters."""

    def __init__(self) -> None:
        self.unmatched_ends = 0
        self.unusable = 0
        self.backwards = 0
        self.unknown: Counter[str] = Counter()
        self._process_names: dict[_Id, str] = {}
        self._tracks: Pool[_Track] = Pool()
        self._begun: dict[_Track, list[int]] = {}
        self._operators = array("q")  # these three hold a track, a start and an end per row
        self._annotations = array("q")
        self._readings = array("q")
        self._values = array("d")

    @property
    def unmatched_begins(self) -> int:
        return sum(map(len, self._begun.values()))

    def add(self, block: list[_Event]) -> None:
        timed = []
        for event in block:
            if event.ph == "M":
                if event.name == "process_name" and event.args:
                    self._process_names[event.pid] = str(event.args.get("name"))
            elif not (event.ph in ("b", "e") and event.cat in _REPEATED):
                timed.append(event)
        for event, time in zip(timed, nanoseconds([event.ts for event in timed]).tolist(), strict=True):
            phase = event.ph
            track = _BEGINS.get(phase, phase), event.cat, event.name, event.pid, event.tid
            if time == UNREADABLE:
                self.unusable += 1
            elif phase in _BEGINS:
                self._end(track, time)
            elif phase in _BEGINS.values():
                self._begun.setdefault(track, []).append(time)
            elif phase == "C":
                self._count(track, time, next(iter((event.args or {}).values()), None))
            elif phase in _MARKS:
                self._annotations.extend((self._tracks[track], time, time))
            else:
                self.unknown[phase] += 1

    def fill(self, recording: Recording) -> None:
        described = [self._describe(recording, track) for track in self._tracks]
        code, domain, thread, kind = np.array(described, np.int32).reshape(-1, 4).T

        track, start, end = _columns_of(self._operators)
        recording.events = Events.of(start, end, thread=thread[track], code=code[track], kind=EventKind.OPERATOR)

        track, start, end = _columns_of(self._annotations)
        recording.annotations = Annotations.of(
            start, end, thread=thread[track], code=code[track], kind=kind[track], domain=domain[track]
        )

        track, start, end = _columns_of(self._readings)
        recording.counters = Counters(start, end, code[track], domain[track], np.frombuffer(self._values))

    def devices(self) -> list[str]:
        """Name the devices that ran an operator."""
        return sorted({self._device(track[3]) for track in self._tracks if _is_operator(track)})

    def _end(self, track: _Track, end: int) -> None:
        if not (starts := self._begun.get(track)):
            self.unmatched_ends += 1
        elif (start := starts.pop()) > end:
            self.backwards += 1
        else:
            rows = self._operators if _is_operator(track) else self._annotations
            rows.extend((self._tracks[track], start, end))

    def _count(self, track: _Track, time: int, value: object) -> None:
        if isinstance(value, str) and value.isdecimal() and len(value) <= 20:
            value = int(value)
        if isinstance(value, int | float) and abs(value) < 1 << 64:
            self._readings.extend((self._tracks[track], time, time))
            # Counters are unsigned, and wrap around below zero.
            self._values.append(value - (1 << 64) if value >= 1 << 63 else value)
        else:
            self.unusable += 1

    def _device(self, pid: _Id) -> str:
        return self._process_names.get(pid, f"device {pid}")

    def _describe(self, recording: Recording, track: _Track) -> tuple[int, int, int, int]:
        """Return a track's codes for its name, domain and thread, and its kind of annotation."""
        phase, category, name, pid, tid = track
        place = self._device(pid) if _is_operator(track) else _NO_DEVICE
        thread = -1 if phase == "C" else recording.threads[place, str(tid)]
        suffix = ",instant_marker" if phase in _MARKS else ",frame" if phase == "(" else ""
        domain = -1 if phase == "B" else recording.names[category.removesuffix(suffix)]
        return recording.names[name], domain, thread, AnnotationKind.MARK if phase in _MARKS else AnnotationKind.TASK


def _is_operator(track: _Track) -> bool:
    return track[0] == "B" and track[1] != _USER_EVENT


def _columns_of(rows: "array[int]") -> Array:
    return np.frombuffer(rows, np.int64).reshape(-1, 3).T


def _report_file(recording: Recording, name: str, stream: _ProfileStream, damage: str | None) -> None:
    if stream.is_closed:
        chrome_trace.report_damage_after_events(recording, name, damage)
    elif damage or stream.bytes_after_last_event:
        cause = damage or "it ends inside an event"
        chrome_trace.report_cut_short(recording, name, cause, stream.read, stream.bytes_after_last_event)
    else:
        recording.warn(
            warnings.TRUNCATED,
            1,
            f"{name} has no closing bracket, as when continuous mode ends without a final dump(). Its "
            f"{stream.read:,} events were read; the last moments may be missing.",
        )


def _report_events(recording: Recording, stream: _ProfileStream, columns: _ProfileColumns) -> None:
    recording.warn(
        warnings.REPAIRED_EVENTS,
        stream.repaired,
        "Events whose names were not valid JSON (a bare quote, a backslash, a cut character) were repaired and kept.",
    )
    recording.warn(
        warnings.UNREADABLE_EVENTS,
        stream.unreadable + columns.unusable,
        "Events that were beyond repair, or had no usable time or value, were left out.",
    )
    recording.warn(warnings.UNMATCHED_BEGINS, columns.unmatched_begins, "Spans that begin and never end were left out.")
    recording.warn(warnings.UNMATCHED_ENDS, columns.unmatched_ends, "Spans that end and never began were left out.")
    chrome_trace.report_skipped_events(recording, columns.backwards, columns.unknown.total(), columns.unknown)
