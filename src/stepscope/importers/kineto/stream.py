"""Decodes a trace's event array a block at a time, so that memory does not follow the file's size.

A block is cut where one event seems to end and the next to begin, and decoded without regard to those before it.
If that fails (a false boundary, a broken event, the end of the array), the block is walked event by event instead.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from stepscope.errors import StepscopeError
from stepscope.importers.files import Content
from stepscope.importers.kineto.batch import Batch, batch_of, decode_blocks
from stepscope.importers.kineto.blocks import groups_of_blocks
from stepscope.importers.kineto.events import Event, decode_event
from stepscope.importers.kineto.repair import end_of_broken_event, repair
from stepscope.importers.workers import Workers

MAX_VALUE_BYTES = 64 << 20
MAX_UNREADABLE = 100_000

_BLOCK_BYTES = 256 << 10  # small enough for a block's objects to stay in the processor's cache
_PLACES_AHEAD = 4
_ARRAY_START = re.compile(rb'"traceEvents"\s*:\s*\[')
_AN_EVENT = re.compile(rb'"ph"\s*:\s*"X"')
_SEPARATORS = re.compile(rb"[\s,]*")
_scan = json.JSONDecoder(strict=False, parse_int=str).raw_decode


class EventStream:
    def __init__(self, content: Content, workers: Workers) -> None:
        self.read = 0
        self.repaired = 0
        self.unreadable = 0
        self.complete = False
        self.bytes_after_last_event = 0
        self._content = content
        self._workers = workers
        self._buffer = bytearray()  # what has been read, and is not yet events
        self._retry_at = 0
        self._around_events = b""

    def __iter__(self) -> Iterator[Batch]:
        try:
            for batch in self._batches():
                self.read += batch.read
                yield batch
        except RecursionError:
            self._refuse("its JSON is nested too deeply; the limit is about 1,000 levels")

    def metadata(self, key: str) -> Any:
        """One value from before or after the events. The rest may hold secrets and is never parsed."""
        found = re.search(rb'"%s"\s*:\s*' % key.encode(), self._around_events)
        if not found:
            return None
        try:
            return json.JSONDecoder().raw_decode(self._around_events[found.end() :].decode(errors="replace"))[0]
        except (ValueError, RecursionError):
            return None

    def _batches(self) -> Iterator[Batch]:
        groups = groups_of_blocks(self._find_array(), self._content, _BLOCK_BYTES)
        ahead = 1 if self._content.descriptor is None else _PLACES_AHEAD
        for group, batch in self._workers.map(decode_blocks, groups, ahead):
            # The blocks were decoded on the guess that an event starts where they do.
            if batch and not self._buffer:
                yield batch
            else:
                yield from filter(None, map(self._continue_with, group))
        if not self.complete:
            yield batch_of([self._one_by_one()])
        # If damage made the array seem to end early, the events after it are lost and must be counted.
        if (self.repaired or self.unreadable) and _AN_EVENT.search(self._buffer):
            self.complete = False
        if self.complete:
            self._around_events += self._buffer
        else:
            self.bytes_after_last_event = len(self._buffer.lstrip())

    def _find_array(self) -> bytes:
        """Read up to the events, and return as much of them as came along."""
        head = self._content.read(_BLOCK_BYTES)
        if not head:
            self._refuse(self._content.damage or "the file is empty")
        head = head.removeprefix(codecs.BOM_UTF8).lstrip()
        if head.startswith(b"["):
            if head[1:].lstrip()[:1] not in (b"{", b"]"):
                self._refuse("not a torch.profiler trace: its JSON array does not hold events")
            return head[1:]
        if not head.startswith(b"{"):
            self._refuse(f"not a torch.profiler trace (UTF-8 JSON, plain or gzip): it begins {head[:16]!r}")
        while not (start := _ARRAY_START.search(head)):
            self._check_size(head)
            if not (more := self._content.read(max(_BLOCK_BYTES, len(head)))):
                self._refuse(self._content.damage or "not a torch.profiler trace: it has no traceEvents array")
            head += more
        self._around_events = head[: start.start()]
        return head[start.end() :]

    def _continue_with(self, block: bytes) -> Batch | None:
        self._buffer += block
        batch = None
        if not self.complete and len(self._buffer) >= self._retry_at:
            if batch := decode_blocks([bytes(self._buffer)]):
                self._buffer.clear()
            else:
                batch = batch_of([self._one_by_one()])
            # Doubling keeps the time linear when one event is larger than a block.
            self._retry_at = min(2 * len(self._buffer), MAX_VALUE_BYTES)
        self._check_size(self._buffer)
        return batch

    def _check_size(self, undecoded: bytes | bytearray) -> None:
        if len(undecoded) > MAX_VALUE_BYTES:
            self._refuse(f"over {MAX_VALUE_BYTES >> 20} MiB pass without a trace event ending, which is the limit")

    def _one_by_one(self) -> list[Event]:
        buffer, events, done = self._buffer, [], 0
        text = buffer.decode("latin-1")  # one character per byte, so positions carry over
        while True:
            start = _SEPARATORS.match(buffer, done).end()  # type: ignore[union-attr]
            self.complete = buffer[start : start + 1] == b"]"
            end = None if self.complete else self._end_of_event(text, start)
            if end is None:
                break
            if event := self._decode(bytes(buffer[start:end])):
                events.append(event)
            done = end
        if done:  # separators with no event among them stay, and count towards the size limit
            del buffer[:start]
        return events

    def _end_of_event(self, text: str, start: int) -> int | None:
        """Where the event at `start` ends, or None if the buffer ends first."""
        try:
            return _scan(text, start)[1]
        except json.JSONDecodeError as error:
            ran_out = error.pos > len(text) - 8 or error.msg.startswith("Unterminated")
            return None if ran_out else end_of_broken_event(text, start, error.pos)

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
