"""Decodes a trace's event array a block at a time, so that memory does not follow the file's size.

A block is cut where one event seems to end and the next to begin, and decoded without regard to those before it.
If that fails (a false boundary, a broken event, the end of the array), the block is walked event by event instead.
A file can hold several traces, as after `cat`. They share one run of blocks, and each takes up where the last ended.
"""

import codecs
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import Any, NoReturn

import msgspec

from stepscope.contract.errors import StepscopeError
from stepscope.ingest.files import Content, described
from stepscope.ingest.formats.chrome_trace import USUAL_EVENT_BYTES, last_boundary
from stepscope.ingest.formats.kineto.batch import EventBatch, batch_of, decode_blocks
from stepscope.ingest.formats.kineto.events import TraceEvent, decode_event
from stepscope.ingest.formats.kineto.repair import end_of_broken_event, repair
from stepscope.ingest.workers import WorkerPool

MAX_VALUE_BYTES = 64 << 20
MAX_UNREADABLE = 100_000

_BLOCK_BYTES = 256 << 10  # small enough for a block's objects to stay in the processor's cache
_GROUPS_ON_DISK_AHEAD = 4
_OVERLAP = 4096  # bytes that are searched again, for a match that lies across two blocks
_ARRAY_START = re.compile(rb'"traceEvents"\s*:\s*\[')
_OBJECT_START = re.compile(rb'\{\s*"(?:schemaVersion|traceEvents)"\s*:')
# In one JSON value, no bracket opens straight after another has closed.
_NEXT_TRACE = re.compile(_OBJECT_START.pattern + rb'|(?<=[\]}])\s*(?:\xef\xbb\xbf)?(?:\{\s*"\w+"\s*:|\[\s*\{\s*")')
_AN_EVENT = re.compile(rb'"ph"\s*:\s*"X"')
_SEPARATORS = re.compile(rb"[\s,]*")
_BLOCKS_IN_A_GROUP = 8
_BOUNDARY = re.compile(rb'\}\s*,(?=\s*\{\s*")')
_scan = json.JSONDecoder(strict=False, parse_int=str).raw_decode


class TraceStream:
    """Iterating gives one trace's events. While `is_followed`, iterating again gives those of the next."""

    def __init__(self, content: Content, workers: WorkerPool) -> None:
        self.number = 0  # of the trace in its file, from 1
        self._content = content
        self._workers = workers
        self._buffer = bytearray()  # what has been read, and is not yet events
        self._pieces: Iterator[EventBatch | bytes] = iter(partial(content.read, _BLOCK_BYTES), b"")

    def __iter__(self) -> Iterator[EventBatch]:
        self.number += 1
        self.is_followed = False  # by another trace in the same file
        self.read = 0
        self.repaired = 0
        self.unreadable = 0
        self.complete = False
        self.bytes_after_last_event = 0
        self._retry_at = 0
        self._around_events = b""
        try:
            for batch in self._batches():
                self.read += batch.read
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

    def _batches(self) -> Iterator[EventBatch]:
        self._find_array()
        if self.number == 1:
            self._pieces, self._buffer = self._decoded(bytes(self._buffer)), bytearray()
        elif batch := self._continue_with(b""):
            yield batch
        while not self.is_followed and (piece := next(self._pieces, None)) is not None:
            if batch := self._continue_with(piece) if isinstance(piece, bytes) else piece:
                yield batch
        if not self.complete:
            yield batch_of([self._one_by_one()])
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

    def _decoded(self, already_read: bytes) -> Iterator[EventBatch | bytes]:
        """Yield a batch for each group of blocks that decodes whole, and the blocks themselves of any other."""
        groups = _groups_of_blocks(already_read, self._content)
        ahead = 1 if self._content.descriptor is None else _GROUPS_ON_DISK_AHEAD
        for group, batch in self._workers.map(decode_blocks, groups, ahead):
            # The blocks were decoded on the guess that an event starts where they do.
            yield from [batch] if batch and not self._buffer else group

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
            self._refuse(f"not a torch.profiler trace or another capture: it is {described(bytes(self._buffer))}")
        searched = 0
        while not (start := _ARRAY_START.search(self._buffer, max(0, searched - _OVERLAP))):
            self._check_size(self._buffer)
            searched = len(self._buffer)
            if not self._read_more():
                self._refuse(self._content.damage or "not a torch.profiler trace: it has no traceEvents array")
        self._around_events, self._buffer = bytes(self._buffer[: start.start()]), self._buffer[start.end() :]

    def _read_more(self) -> bool:
        piece = next(self._pieces, None)
        if isinstance(piece, bytes):  # nothing is decoded ahead while the buffer holds something
            self._buffer += piece
        return piece is not None

    def _continue_with(self, block: bytes) -> EventBatch | None:
        searched, batch = len(self._buffer) if self.complete else 0, None
        self._buffer += block
        if not self.complete and len(self._buffer) >= self._retry_at:
            if batch := decode_blocks([bytes(self._buffer)]):
                self._buffer.clear()
            else:
                batch = batch_of([self._one_by_one()])
            # Doubling keeps the time linear when one event is larger than a block.
            self._retry_at = min(2 * len(self._buffer), MAX_VALUE_BYTES)
        self.is_followed |= self.complete and bool(_NEXT_TRACE.search(self._buffer, max(0, searched - _OVERLAP)))
        self._check_size(self._buffer)
        return batch

    def _check_size(self, undecoded: bytes | bytearray) -> None:
        if len(undecoded) > MAX_VALUE_BYTES:
            self._refuse(f"over {MAX_VALUE_BYTES >> 20} MiB pass without a trace event ending, which is the limit")

    def _one_by_one(self) -> list[TraceEvent]:
        buffer, events, done = self._buffer, [], 0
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
            if event := self._decode(bytes(buffer[start:end])):
                events.append(event)
            done = end
        if done:  # separators with no event among them stay, and count towards the size limit
            del buffer[:start]
        return events

    def _end_of_event(self, text: str, start: int) -> int | None:
        """Return where the event at `start` ends, or None if the buffer ends first."""
        try:
            return _scan(text, start)[1]
        except json.JSONDecodeError as error:
            ran_out = error.pos > len(text) - 8 or error.msg.startswith("Unterminated")
            return None if ran_out else end_of_broken_event(text, start, error.pos)

    def _decode(self, data: bytes) -> TraceEvent | None:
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
        raise self.error(cause) from None

    def error(self, cause: str) -> StepscopeError:
        which = f"trace {self.number} of the file: " if self.number > 1 or self.is_followed else ""
        return StepscopeError(f"{self._content.path}: {which}{cause}")


def _is_valid_ending(rest: bytearray) -> bool:
    """Whether the text from the array's closing bracket on is valid JSON. None of its values is kept."""
    try:
        msgspec.json.decode(b'{"traceEvents": [' + rest, type=msgspec.Raw)
    except ValueError:
        return False
    return True


@dataclass
class _BlocksOnDisk:
    """Blocks that the decoding process reads from the file itself, which costs far less than sending them."""

    descriptor: int
    cuts: list[int]

    def __iter__(self) -> Iterator[bytes]:
        return (os.pread(self.descriptor, stop - start, start) for start, stop in pairwise(self.cuts))


def _groups_of_blocks(already_read: bytes, content: Content) -> Iterator[Iterable[bytes]]:
    """Cut the event array into blocks, each up to a comma that seems to lie between two events."""
    if content.descriptor is not None:
        return _groups_on_disk(content.descriptor, content.position - len(already_read), content)
    blocks = _blocks_in_memory(already_read, content)
    return iter(lambda: list(islice(blocks, _BLOCKS_IN_A_GROUP)), [])


def _blocks_in_memory(text: bytes, content: Content) -> Iterator[bytes]:
    while text := text + content.read(_BLOCK_BYTES):
        boundary = last_boundary(_BOUNDARY, text)
        cut = boundary.end() if boundary else len(text)
        yield text[:cut]
        text = text[cut:]


def _groups_on_disk(descriptor: int, start: int, content: Content) -> Iterator[_BlocksOnDisk]:
    size, cuts = content.likely_bytes, [start]
    while (cut := _cut_after(descriptor, cuts[-1] + _BLOCK_BYTES)) < size:
        if len(cuts) > _BLOCKS_IN_A_GROUP:
            content.skip_to(cuts[-1])
            yield _BlocksOnDisk(descriptor, cuts)
            cuts = cuts[-1:]
        cuts.append(cut)
    content.skip_to(size)
    if len(cuts) > 1:
        yield _BlocksOnDisk(descriptor, cuts)
    # The last block holds the array's end, so no group that has it can be decoded whole.
    yield _BlocksOnDisk(descriptor, [cuts[-1], max(size, cuts[-1])])


def _cut_after(descriptor: int, offset: int) -> int:
    for length in (USUAL_EVENT_BYTES, _BLOCK_BYTES):
        if boundary := _BOUNDARY.search(os.pread(descriptor, length, offset)):
            return offset + boundary.end()
    return offset
