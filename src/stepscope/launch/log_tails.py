"""Reads the end of a log that is being written, at a cost that does not grow with the log."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from stepscope.contract import layout

Line = TypeVar("Line")
Whole = Annotated[int, msgspec.Meta(gt=-1 << 62, lt=1 << 62)]

_LONGEST_LINE = 16 << 20
_ENOUGH_FOR_A_BEAT = 1 << 12


class Frame(NamedTuple):
    """One frame of a stack. Stacks begin with their outermost frame."""

    file: Annotated[str, "The source file"]
    line: Annotated[int, "The line in it"]
    function: Annotated[str, "The function"]
    is_users: Annotated[bool, "Whether that is the user's own code"]


class Beat(NamedTuple):
    """A row of the log's list `progress`."""

    time_ns: Annotated[Whole, "When it was written"]
    steps: Annotated[Whole, "The steps so far, by the job's own guess"]
    last_step_ns: Annotated[Whole, "When the last of them ended"]
    rank: Annotated[Whole, "The process's rank, or -1"]
    world_size: Annotated[Whole, "The number of ranks"]


class _Facts(msgspec.Struct):
    crash: tuple[str, str | None, int | None, str | None] | None = None


class TailLine(msgspec.Struct):
    """The lists of a log's line that are read while the job runs."""

    progress: Annotated[list[Beat], "How far the job has come, for commands that follow it as it runs"] = []
    facts: list[_Facts] = []
    sites: list[Frame] = []
    stacks: list[tuple[int, int]] = []
    samples: list[tuple[int, int, int]] = []


class LogTail:
    """Follows a log from file to file. Each read gives the whole lines that are new, or the last `most_bytes`."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self.folder, self._most_bytes = folder, most_bytes
        self.written = 0.0  # by the file server's clock
        self.has_skipped = False  # whether the last read left lines out
        self._segment = self._offset = 0

    def read(self) -> list[bytes]:
        lines: list[bytes] = []
        self.has_skipped = False
        with contextlib.suppress(OSError):
            segments = [each for each in layout.segments_in(self.folder) if each >= self._segment]
            room, position = self._most_bytes, None
            for segment in reversed(segments):
                known = self._offset if segment == self._segment else 0
                with (self.folder / layout.log_file(segment)).open("rb") as file:
                    status = os.fstat(file.fileno())
                    start, text = whole_lines(file.fileno(), known, status.st_size, room)
                lines[:0], room = text.splitlines(), room - len(text)
                if position is None:
                    position, self.written = (segment, start + len(text)), status.st_mtime
                is_last = room <= 0 or segment - 1 not in segments
                if start > known or (is_last and segment > self._segment):
                    self.has_skipped = True
                    break
            self._segment, self._offset = position or (self._segment, self._offset)
        return lines


def decoded(lines: Iterable[bytes], kind: type[Line]) -> Iterator[Line]:
    """Decode the lines that are sound."""
    decode = msgspec.json.Decoder(kind).decode
    for line in lines:
        with contextlib.suppress(ValueError, RecursionError):
            yield decode(line)


def last_beat(folder: Path) -> tuple[Beat, float] | None:
    """Return how far a process has come, and when its log was last written."""
    tail = LogTail(folder, _ENOUGH_FOR_A_BEAT)
    beats = [beat for line in decoded(tail.read(), TailLine) for beat in line.progress]
    return (beats[-1], tail.written) if beats else None


class LoggedStacks:
    """What a process's own sampler has seen. It knows the user's files, and outlasts the process."""

    def __init__(self, folder: Path) -> None:
        self.sites: list[Frame] = []
        self.last: list[Frame] = []  # outermost first
        self.error: str | None = None  # the class of the exception that ended the process
        stacks: list[tuple[int, int]] = []
        samples = [each for line in decoded(LogTail(folder, 1 << 16).read(), TailLine) for each in line.samples]
        with contextlib.suppress(OSError), (folder / layout.LOG).open("rb") as lines:
            for line in decoded((each for each in lines if b'"stacks"' in each or b'"crash"' in each), TailLine):
                self.sites += line.sites
                stacks += line.stacks
                for self.error, file, number, function in (each.crash for each in line.facts if each.crash):
                    self.last = [Frame(file, number or 0, function or "", True)] if file else []
        with contextlib.suppress(IndexError):
            while samples and not self.last:
                frames = self._frames(stacks, samples.pop()[-1])
                self.last = frames if any(frame.is_users for frame in frames) else []

    def _frames(self, stacks: list[tuple[int, int]], stack: int) -> list[Frame]:
        frames = []
        while stack >= 0:
            caller, site = stacks[stack]
            frames.append(self.sites[site])
            stack = caller if caller < stack else -1
        return frames[::-1]


def whole_lines(file: int, known: int, size: int, room: int) -> tuple[int, bytes]:
    """Read the whole lines after `known`, within about `room` bytes but at least one, and say where they start."""
    while True:
        start = max(known, size - room)
        text = os.pread(file, max(size - start, 0), start)
        skipped = text.find(b"\n") + 1 if start > known else 0
        text = text[skipped : text.rfind(b"\n") + 1]
        if text or start == known or room > _LONGEST_LINE:
            return start + skipped, text
        room *= 4
