"""Decodes a profile's events a block at a time, whatever state the JSON around them is in.

MXNet appends to its file, so the opening or the closing bracket can be missing, and events can follow the closing
one. Its events hold no lists, so each is simply an object that follows a comma or a bracket.
"""

import json
import re
from collections.abc import Iterator
from itertools import pairwise

import msgspec
from msgspec import Raw, Struct

from stepscope.contract.errors import StepscopeError
from stepscope.ingest.files import Content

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

Id = int | float | str  # a tool that saves the file again may round the 64-bit hashes to doubles


class Event(Struct, gc=False):
    ph: str
    name: str = ""
    cat: str = ""
    pid: Id = ""
    tid: Id = ""
    ts: Raw = Raw(b"null")
    args: dict[str, int | float | str | None] | None = None


_decode_event = msgspec.json.Decoder(Event).decode
_decode_events = msgspec.json.Decoder(list[Event]).decode


class EventStream:
    def __init__(self, content: Content) -> None:
        self.read = 0
        self.repaired = 0
        self.unreadable = 0
        self.is_closed = False
        self.bytes_after_last_event = 0
        self._content = content

    def __iter__(self) -> Iterator[list[Event]]:
        text = b""
        while more := self._content.read(max(_BLOCK_BYTES, len(text))):
            text += more
            if first := _BEFORE_AN_EVENT.search(text):
                near_end = list(_BEFORE_AN_EVENT.finditer(text, max(first.start(), len(text) - 4096)))
                last = (near_end or list(_BEFORE_AN_EVENT.finditer(text)))[-1]
                yield self._counted(self._decode_block(text[first.start() : last.start()]))
                text = text[last.start() :]
            if len(text) > MAX_EVENT_BYTES:
                cause = f"over {MAX_EVENT_BYTES >> 20} MiB pass without an event ending, which is the limit"
                raise StepscopeError(f"{self._content.path}: {cause}")
        if event := self._decode(text[1:]):
            yield self._counted([event])
        else:
            self.bytes_after_last_event = len(text[1:].strip())

    def _counted(self, events: list[Event]) -> list[Event]:
        self.read += len(events)
        return events

    def _decode_block(self, block: bytes) -> list[Event]:
        try:
            return _decode_events(b"[" + block[1:] + b"]")
        except (ValueError, RecursionError):
            cuts = [*(before.start() for before in _BEFORE_AN_EVENT.finditer(block)), len(block)]
        events = [self._decode(block[start + 1 : end]) for start, end in pairwise(cuts)]
        self.unreadable += sum(event is None for event in events)
        return [event for event in events if event]

    def _decode(self, piece: bytes) -> Event | None:
        """`piece` begins with one event, and may go on to close the file."""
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
