"""Copies a folder that is still being written, as a series of small changes."""

import contextlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PIECE_BYTES = 4 << 20
_LOG_SUFFIX = ".jsonl"


class FileChange(NamedTuple):
    """Says that a file now ends with `compressed`, from `offset` on, or that it is gone if there is no content."""

    name: str
    offset: int
    compressed: bytes | None

    def apply(self, folder: Path) -> None:
        file = folder / self.name
        if self.compressed is None:
            file.unlink(missing_ok=True)
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("r+b" if self.offset else "wb") as output:
            output.seek(self.offset)
            output.write(zlib.decompress(self.compressed))


class Mirror:
    """Remembers how much of a folder has been sent."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._copied: dict[str, tuple[int, int]] = {}  # size and time of the last change

    def changes(self) -> Iterator[FileChange]:
        """Yield what is new. Logs come after the files that they name, so that the copy can stop anywhere."""
        logs = self._scan(f"*{_LOG_SUFFIX}")  # first, as a window's files are complete before the log says so
        others = {name: state for name, state in self._scan("*").items() if not name.endswith(_LOG_SUFFIX)}
        for name, state in (others | logs).items():
            copied = self._copied.get(name, (0, 0))
            if state != copied:
                self._copied[name] = state
                yield from self._pieces(name, copied[0] if name in logs else 0, state[0])
        for name in self._copied.keys() - others.keys() - logs.keys():
            del self._copied[name]
            yield FileChange(name, 0, None)

    def _scan(self, pattern: str) -> dict[str, tuple[int, int]]:
        found = {}
        for file in self._folder.rglob(pattern):
            with contextlib.suppress(FileNotFoundError):
                if file.is_file() and file.suffix != ".tmp":  # Kineto's draft
                    state = file.stat()
                    found[str(file.relative_to(self._folder))] = state.st_size, state.st_mtime_ns
        return found

    def _pieces(self, name: str, start: int, end: int) -> Iterator[FileChange]:
        with contextlib.suppress(FileNotFoundError), (self._folder / name).open("rb") as file:
            file.seek(start)
            for offset in range(start, end, _PIECE_BYTES):
                yield FileChange(name, offset, zlib.compress(file.read(min(_PIECE_BYTES, end - offset)), 1))


class Sender(NamedTuple):
    """The worker that a change is from. Containers can share a host name and a process id."""

    identity: str
    process: str
    rank: int
    world_size: int
