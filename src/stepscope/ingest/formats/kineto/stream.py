"""Decodes a trace's event array a block at a time, so that memory does not follow the file's size.

The scanner takes events for as long as they are whole and usual. Where it stops, one event is rewritten or repaired in
Python, and it goes on. A file can hold several traces, as after `cat`, and each takes up where the last ended.
"""

import codecs
import json
import re
from collections.abc import Generator, Iterator
from functools import cache
from typing import Any, NoReturn

import msgspec

from stepscope.contract.errors import StepscopeError
from stepscope.ingest.files import Content, described
from stepscope.ingest.formats.chrome_trace import USUAL_EVENT_BYTES
from stepscope.ingest.formats.kineto.events import ARGUMENT_FIELDS, EVENT_FIELDS
from stepscope.ingest.formats.kineto.repair import end_of_broken_event, repair, usual_form
from stepscope.ingest.formats.kineto.scanner import Batch, Layout

MAX_VALUE_BYTES = 64 << 20
MAX_UNREADABLE = 100_000

_BLOCK_BYTES = 1 << 20
_EVENTS_IN_A_BATCH = 1 << 16
_OVERLAP = 4096  # bytes that are searched again, for a match that lies across two blocks
_ARRAY_START = re.compile(rb'"traceEvents"\s*:\s*\[')
_OBJECT_START = re.compile(rb'\{\s*"(?:schemaVersion|traceEvents)"\s*:')
# In one JSON value, no bracket opens straight after another has closed.
_NEXT_TRACE = re.compile(_OBJECT_START.pattern + rb'|(?<=[\]}])\s*(?:\xef\xbb\xbf)?(?:\{\s*"\w+"\s*:|\[\s*\{\s*")')
_AN_EVENT = re.compile(rb'"ph"\s*:\s*"X"')
_SEPARATORS = re.compile(rb"[\s,]*")
_decode_any = json.JSONDecoder(strict=False, parse_int=str).raw_decode


class TraceStream:
    """Iterating gives one trace's events, in a batch that is filled again and again.

    While `is_followed`, iterating again gives those of the next trace.
    """

    def __init__(self, content: Content) -> None:
        self.number = 0  # of the trace in its file, from 1
        self._content = content
        self._buffer = b""  # what has been read, and is not yet events

    def __iter__(self) -> Iterator[Batch]:
        self.number += 1
        self.is_followed = False  # by another trace in the same file
        self.read = 0
        self.repaired = 0
        self.unreadable = 0
        self.complete = False
        self.bytes_after_last_event = 0
        self._around_events = b""
        try:
            for batch in self._batches():
                self.read += len(batch)
                yield batch
        except RecursionError:
            self._refuse("its JSON is nested too deeply; the limit is about 1,000 levels")

    def metadata(self, key: str) -> Any:
        """Parse one value from before or after the events. The rest may hold secrets, and is never parsed."""
        found = re.search(rb'"%s"\s*:\s*' % key.encode(), self._around_events)
        if not found:
            return None
        try:
            return json.JSONDecoder().raw_decode(self._around_events[found.end() :].decode(errors="replace"))[0]
        except (ValueError, RecursionError):
            return None

    def _batches(self) -> Iterator[Batch]:
        self._find_array()
        self._batch = Batch(_layout(), _EVENTS_IN_A_BATCH)
        yield from self._take_events()
        while not (self.complete or self.is_followed) and self._read_more():
            yield from self._take_events()
        if self._batch:
            yield self._batch
        del self._batch
        searched = 0
        while self.complete and not _NEXT_TRACE.search(self._buffer, max(0, searched - _OVERLAP)):
            searched = len(self._buffer)
            if not self._read_more():
                break
        following = (_NEXT_TRACE if self.complete else _OBJECT_START).search(self._buffer)
        end = following.start() if following else len(self._buffer)
        rest, self._buffer, self.is_followed = self._buffer[:end], self._buffer[end:], bool(following)
        # If damage made the array seem to end early, the events after it are lost and must be counted.
        if _AN_EVENT.search(rest) and not _is_valid_ending(rest):
            self.complete = False
        if self.complete:
            self._around_events += rest
        else:
            self.bytes_after_last_event = len(rest.lstrip())

    def _find_array(self) -> None:
        """Read up to the events, and leave in the buffer as much of them as came along."""
        if not (self._buffer or self._read_more()):
            self._refuse(self._content.damage or "the file is empty")
        head = self._buffer.lstrip().removeprefix(codecs.BOM_UTF8).lstrip()
        if head.startswith(b"[") and b"\0" not in head[:4]:
            if not head[1:].lstrip().startswith((b"{", b"]")):
                self._refuse("not a torch.profiler trace: its JSON array does not hold events")
            self._buffer = head[1:]
            return
        if not head.startswith(b"{") or b"\0" in head[:4]:
            self._refuse(f"not a torch.profiler trace or another capture: it is {described(self._buffer)}")
        searched = 0
        while not (start := _ARRAY_START.search(self._buffer, max(0, searched - _OVERLAP))):
            searched = len(self._buffer)
            if not self._read_more():
                self._refuse(self._content.damage or "not a torch.profiler trace: it has no traceEvents array")
        self._around_events, self._buffer = self._buffer[: start.start()], self._buffer[start.end() :]

    def _read_more(self) -> bool:
        if len(self._buffer) > MAX_VALUE_BYTES:
            self._refuse(f"over {MAX_VALUE_BYTES >> 20} MiB pass without a trace event ending, which is the limit")
        # Doubling keeps the time linear when one event is larger than a block.
        block = self._content.read(max(_BLOCK_BYTES, min(len(self._buffer), MAX_VALUE_BYTES - len(self._buffer))))
        self._buffer += block
        return bool(block)

    def _take_events(self) -> Iterator[Batch]:
        """Move the buffer's whole events into batches, and yield those that are full."""
        done = yield from self._scan(self._buffer, 0)
        buffer, done = self._buffer[done:], 0
        text = buffer.decode("latin-1")  # one character per byte, so positions carry over
        inner = _OBJECT_START.search(buffer)
        while True:
            start = _SEPARATORS.match(buffer, done).end()  # type: ignore[union-attr]
            self.complete = buffer[start : start + 1] == b"]"
            end = None if self.complete else self._end_of_event(text, start)
            # A trace that was cut short runs into the one that was put after it.
            self.is_followed = bool(inner and not self.complete and (end is None or end > inner.start()))
            if end is None or self.is_followed:
                break
            yield from self._take_unusual(buffer[start:end])
            done = yield from self._scan(buffer, end)
        # Separators with no event among them stay, and count towards the size limit.
        self._buffer = buffer[start:] if len(buffer) - done < len(self._buffer) else buffer

    def _scan(self, text: bytes, start: int) -> Generator[Batch, None, int]:
        """Take the usual events from `start` on, and return where they end."""
        while (start := self._batch.scan(text, start)) < len(text) and self._batch.is_full:
            yield self._batch
            self._batch.clear()
        return start

    def _end_of_event(self, text: str, start: int) -> int | None:
        """Return where the event at `start` ends, or None if the buffer ends first."""
        # An error counts the lines before it, so the decoder is given only about as much as one event needs.
        for length in (USUAL_EVENT_BYTES, len(text)):
            part = text[start : start + length]
            try:
                return start + _decode_any(part)[1]
            except json.JSONDecodeError as error:
                if error.pos <= len(part) - 8 and not error.msg.startswith("Unterminated"):
                    return end_of_broken_event(text, start, start + error.pos)
        return None

    def _take_unusual(self, data: bytes) -> Iterator[Batch]:
        try:
            event, is_repaired = usual_form(data), False
        except ValueError:
            event, is_repaired = repair(data) or b"", True
        is_taken = (yield from self._scan(event, 0)) > 0
        self.repaired += is_taken and is_repaired
        self.unreadable += not is_taken
        if self.unreadable > MAX_UNREADABLE:
            self._refuse(f"over {MAX_UNREADABLE:,} of its events are unreadable, which is the limit")

    def _refuse(self, cause: str) -> NoReturn:
        raise self.error(cause) from None

    def error(self, cause: str) -> StepscopeError:
        which = f"trace {self.number} of the file: " if self.number > 1 or self.is_followed else ""
        return StepscopeError(f"{self._content.path}: {which}{cause}")


@cache
def _layout() -> Layout:
    return Layout(EVENT_FIELDS, ARGUMENT_FIELDS)


def _is_valid_ending(rest: bytes) -> bool:
    """Whether the text from the array's closing bracket on is valid JSON. None of its values is kept."""
    try:
        msgspec.json.decode(b'{"traceEvents": [' + rest, type=msgspec.Raw)
    except ValueError:
        return False
    return True
