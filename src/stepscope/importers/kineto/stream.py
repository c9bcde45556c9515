"""Decodes a trace's event array a block at a time, so that memory does not follow the file's size.

A block is cut where one event seems to end and the next to begin, and decoded in one call. If that fails (a
false boundary, a broken event, the end of the array), the block is walked event by event instead.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from stepscope.errors import StepscopeError
from stepscope.importers.files import Content
from stepscope.importers.kineto.events import Event, decode_event, decode_events
from stepscope.importers.kineto.repair import repair

MAX_VALUE_BYTES = 64 << 20
MAX_UNREADABLE = 100_000

_BLOCK_BYTES = 256 << 10  # small enough for a block's objects to stay in the processor's cache
_ARRAY_START = re.compile(rb'"traceEvents"\s*:\s*\[')
_BOUNDARY = re.compile(rb'\}\s*,\s*(?=\{\s*")')
_AFTER_BROKEN_EVENT = re.compile(rb'\}(?=\s*(?:,\s*\{\s*"|\]\s*(?:,\s*"|\}|\Z)))')
_SEPARATORS = re.compile(rb"[\s,]*")
_scan = json.JSONDecoder(strict=False, parse_int=str).raw_decode


class EventStream:
    def __init__(self, content: Content) -> None:
        self.read = 0
        self.repaired = 0
        self.unreadable = 0
        self.complete = False
        self.bytes_after_last_event = 0
        self._content = content
        self._buffer = b""
        self._exhausted = False
        self._around_events = b""

    def __iter__(self) -> Iterator[list[Event]]:
        self._find_array()
        while not self.complete:
            self._fill()
            try:
                events = self._whole_block() or self._one_by_one()
            except RecursionError:
                self._refuse("its JSON is nested too deeply; the limit is about 1,000 levels")
            self.read += len(events)
            yield events
            if self._exhausted and not events:
                self.bytes_after_last_event = len(self._buffer)
                return
        while not self._exhausted:
            self._fill()
        self._around_events += self._buffer

    def metadata(self, key: str) -> Any:
        """One value from before or after the events. The rest may hold secrets and is never parsed."""
        found = re.search(rb'"%s"\s*:\s*' % key.encode(), self._around_events)
        if not found:
            return None
        try:
            return json.JSONDecoder().raw_decode(self._around_events[found.end() :].decode(errors="replace"))[0]
        except (ValueError, RecursionError):
            return None

    def _find_array(self) -> None:
        self._fill()
        if not self._buffer:
            self._refuse(self._content.damage or "the file is empty")
        self._buffer = self._buffer.removeprefix(codecs.BOM_UTF8).lstrip()
        if self._buffer.startswith(b"["):
            self._buffer = self._buffer[1:]
            if self._buffer.lstrip()[:1] not in (b"{", b"]"):
                self._refuse("not a torch.profiler trace: its JSON array does not hold events")
            return
        if not self._buffer.startswith(b"{"):
            self._refuse(f"not a torch.profiler trace (UTF-8 JSON, plain or gzip): it begins {self._buffer[:16]!r}")
        while not (start := _ARRAY_START.search(self._buffer)):
            if self._exhausted:
                self._refuse(self._content.damage or "not a torch.profiler trace: it has no traceEvents array")
            self._fill()
        self._around_events, self._buffer = self._buffer[: start.start()], self._buffer[start.end() :]

    def _fill(self) -> None:
        if len(self._buffer) > MAX_VALUE_BYTES:
            self._refuse(f"over {MAX_VALUE_BYTES >> 20} MiB pass without a trace event ending, which is the limit")
        # Doubling keeps the time linear when one event is larger than a block.
        more = self._content.read(max(_BLOCK_BYTES, len(self._buffer)))
        self._exhausted = not more
        self._buffer += more

    def _whole_block(self) -> list[Event]:
        boundaries = list(_BOUNDARY.finditer(self._buffer, max(0, len(self._buffer) - 4096))) or list(
            _BOUNDARY.finditer(self._buffer)
        )
        if not boundaries:
            return []
        cut = boundaries[-1]
        try:
            events = decode_events(b"".join((b"[", memoryview(self._buffer)[: cut.start() + 1], b"]")))
        except ValueError:
            return []
        self._buffer = self._buffer[cut.end() :]
        return events

    def _one_by_one(self) -> list[Event]:
        buffer, events, done = self._buffer, [], 0
        text = buffer.decode("latin-1")  # one character per byte, so positions carry over
        while True:
            start = _SEPARATORS.match(buffer, done).end()  # type: ignore[union-attr]
            self.complete = buffer[start : start + 1] == b"]"
            end = None if self.complete else self._end_of_event(text, start)
            if end is None:
                break
            if event := self._decode(buffer[start:end]):
                events.append(event)
            done = end
        # Whatever separators remain count towards the size limit, but may not lead the next block.
        self._buffer = buffer[start:] if done else buffer.lstrip(b",")
        return events

    def _end_of_event(self, text: str, start: int) -> int | None:
        """Where the event at `start` ends, or None if the buffer ends first."""
        try:
            return _scan(text, start)[1]
        except json.JSONDecodeError as error:
            ran_out = error.pos > len(text) - 8 or error.msg.startswith("Unterminated")
            following = None if ran_out and not self._exhausted else _AFTER_BROKEN_EVENT.search(self._buffer, start)
            return following.end() if following else None

    def _decode(self, data: bytes) -> Event | None:
        try:
            return decode_event(data)
        except ValueError:
            event = repair(data)
        self.repaired += event is not None
        self.unreadable += event is None
        if self.unreadable > MAX_UNREADABLE:
            self._refuse(f"over {MAX_UNREADABLE:,} of its events are unreadable, which is the limit")
        return event

    def _refuse(self, cause: str) -> NoReturn:
        raise StepscopeError(f"{self._content.path}: {cause}") from None
