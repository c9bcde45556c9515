"""Reads a file that may be gzip, and may stop short."""

import gzip
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Self

from stepscope.errors import StepscopeError

MAX_BYTES = 64 << 30

_USUAL_GZIP_RATIO = 12

# Called with the number of bytes newly read from disk.
Progress = Callable[[int], None]


class Content:
    """A file's bytes, inflated if its first bytes say so. After damage it ends early and sets `damage`."""

    def __init__(self, path: Path, progress: Progress | None = None) -> None:
        self.path = path
        self.damage: str | None = None
        self._progress = progress
        self._file = path.open("rb")
        self._stream = gzip.GzipFile(fileobj=self._file) if self._file.peek(2)[:2] == b"\x1f\x8b" else self._file
        self._delivered = 0
        self._reported = 0
        # For workers to inherit and read at any place. Their own pipes take the three standard descriptors.
        can_share = self._stream is self._file and hasattr(os, "pread") and self._file.fileno() > 2
        self.descriptor = self._file.fileno() if can_share else None

    @property
    def position(self) -> int:
        """In the file itself."""
        return self._file.tell()

    @property
    def likely_bytes(self) -> int:
        """How much there is to read. gzip's own record of that wraps around at 4 GiB, and is lost in a cut file."""
        return os.fstat(self._file.fileno()).st_size * (1 if self._stream is self._file else _USUAL_GZIP_RATIO)

    def read(self, size: int) -> bytes:
        """Return about `size` bytes, or none at the end."""
        if max(self._delivered, os.fstat(self._file.fileno()).st_size) > MAX_BYTES:
            raise StepscopeError(f"{self.path}: holds more than {MAX_BYTES >> 30} GiB, the limit for one trace")
        parts = []
        try:
            # read1, because read would discard what it had inflated before meeting the damage.
            while size > 0 and not self.damage and (part := self._stream.read1(size)):
                parts.append(part)
                size -= len(part)
        except EOFError:
            self.damage = "the gzip stream is cut short"
        except (zlib.error, gzip.BadGzipFile) as error:
            self.damage = f"the gzip stream is corrupt ({error})"
        data = b"".join(parts)
        self._delivered += len(data)
        self._report_progress()
        return data

    def skip_to(self, position: int) -> None:
        """Counts what lies before it as read, through `descriptor`."""
        self._file.seek(max(position, self.position))
        self._report_progress()

    def _report_progress(self) -> None:
        if self._progress:
            self._progress(self.position - self._reported)
            self._reported = self.position

    def read_all(self) -> bytes:
        """For a format of which no part is of use without the rest."""
        data = b"".join(iter(lambda: self.read(64 << 20), b""))
        if self.damage:
            raise StepscopeError(f"{self.path}: {self.damage}")
        return data

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._file.close()
