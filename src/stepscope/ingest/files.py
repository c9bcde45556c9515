"""Reads a file that may be compressed, and may stop short, within the limits on its size."""

import bz2
import gzip
import lzma
import os
import sys
import zlib
from collections.abc import Callable
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Self

import filetype

from stepscope.contract.errors import StepscopeError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BYTES = 64 << 30
MAX_BYTES_IN_MEMORY = 4 << 30
MAX_RATIO = 250  # real traces stay under 100
COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
USUAL_RATIO = 12  # of a compressed trace

_ENOUGH_TO_JUDGE = 64 << 20  # unpacked bytes, after which the size of the whole is estimated from them
_BLOCK_BYTES = 8 << 20
_HEAD_BYTES = 8192
_COMPRESSIONS: dict[str | None, tuple[str, Callable[[IO[bytes]], BufferedIOBase]]] = {
    "gz": ("gzip", gzip.open),
    "zst": ("zstd", zstd.ZstdFile),
    "bz2": ("bzip2", bz2.BZ2File),
    "xz": ("xz", lzma.LZMAFile),
}
# What a decompressor raises for bad data. gzip and bzip2 raise an OSError that has no number.
CORRUPTION = (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)

# Called with the number of bytes newly read from disk.
Progress = Callable[[int], None]


class MachineError(StepscopeError):
    """A failure that may be this machine's and not the file's. It stops the import, so that no gap is cached."""


class Content:
    """A file's bytes, unpacked if its first bytes say so. After damage it ends early and sets `damage`."""

    def __init__(self, path: Path, progress: Progress | None = None) -> None:
        self.path = path
        self.damage: str | None = None
        self._progress = progress
        self._limit = MAX_BYTES
        self._file = path.open("rb")
        self._size = os.fstat(self._file.fileno()).st_size
        known = _COMPRESSIONS.get(kind_of(self._file.peek(_HEAD_BYTES)))
        self.compression = known[0] if known else None
        self._stream = known[1](self._file) if known else self._file
        self._delivered = 0
        self._reported = 0

    @property
    def position(self) -> int:
        """How many bytes of the file on disk have been read."""
        return self._file.tell()

    def read(self, size: int) -> bytes:
        """Return `size` bytes, or fewer at the end."""
        ratio = self._delivered / max(self.position, 1) if self._delivered > _ENOUGH_TO_JUDGE else 1
        check_size(self.path, self._size, max(self._delivered, int(self._size * ratio)), self._limit)
        parts = []
        try:
            # read1, because read would discard what it had unpacked before meeting the damage.
            while size > 0 and not self.damage and (part := self._stream.read1(size)):
                parts.append(part)
                size -= len(part)
        except EOFError:
            self.damage = f"the {self.compression} stream is cut short"
        except CORRUPTION as error:
            if getattr(error, "errno", None):
                raise
            self.damage = f"the {self.compression} stream is corrupt ({error})"
        data = b"".join(parts)
        self._delivered += len(data)
        self._report_progress()
        return data

    def _report_progress(self) -> None:
        if self._progress:
            self._progress(self.position - self._reported)
            self._reported = self.position

    def read_rest(self) -> bytearray:
        """Read up to the end or the damage. What is held in memory whole has a lower limit on its size."""
        self._limit, data = min(self._limit, MAX_BYTES_IN_MEMORY), bytearray()
        while block := self.read(_BLOCK_BYTES):
            data += block
        return data

    def read_all(self) -> bytearray:
        """Read to the end, and refuse a damaged file. This suits a format of which no part is of use alone."""
        data = self.read_rest()
        if self.damage:
            raise StepscopeError(f"{self.path}: {self.damage}")
        return data

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


def head_of(path: Path, size: int = _HEAD_BYTES) -> bytes:
    """Return a file's first bytes, unpacked, by which its format is recognised."""
    with Content(path) as content:
        return content.read(size)


def check_size(path: Path, packed: int, unpacked: int, limit: int) -> None:
    """Refuse a file that unpacks to more than `limit` bytes, or that may be a decompression bomb."""
    if unpacked > limit:
        size = f"about {unpacked / (1 << 30):,.1f} GiB"
        raise StepscopeError(f"{path}: holds {size}, over {limit >> 30} GiB, the limit for one such file")
    if unpacked > max(_ENOUGH_TO_JUDGE, MAX_RATIO * packed):
        raise StepscopeError(
            f"{path}: unpacks to over {MAX_RATIO:,} times its size, which is the limit; "
            "if it is a capture, unpack it yourself"
        )


def kind_of(head: bytes) -> str | None:
    """Return the usual suffix, without its dot, of the well-known format that begins with these bytes."""
    # A tar begins with the name of a file, which can look like the sign of any other format.
    kind = filetype.archive_match(head) or filetype.guess(head)
    return str(kind.extension) if kind else None


def described(head: bytes) -> str:
    """Say what a file is that begins with these bytes, for the message that refuses it."""
    if kind := kind_of(head):
        return f"a .{kind} file"
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or head[:4].replace(b"\0", b"") in (b'{"', b"[{", b"{\n", b"{\r"):
        return "UTF-16 or UTF-32 text; save it as UTF-8"
    if head.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; fetch the file with `git lfs pull`"
    if head.lstrip().startswith(b"<"):
        return "an HTML or XML page"
    is_text = b"".join(head[:256].split()).decode(errors="ignore").isprintable()
    return "text that is not JSON" if is_text else "binary data of an unknown format"


def unpacked_name(name: str) -> str:
    """Return a file's name without the suffix of its compression: `t.json` for `t.json.gz` or `t.json.zip`."""
    suffix = Path(name).suffix
    return name.removesuffix(suffix) if suffix.lower() in (*COMPRESSED_SUFFIXES, ".zip") else name
