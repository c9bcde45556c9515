"""Keeps the tables of captures already read, away from the user's files."""

import contextlib
import hashlib
import os
import shutil
import time
import zlib
from pathlib import Path

import platformdirs

from stepscope.store.schema import TABLES_VERSION

FOLDER_VARIABLE = "STEPSCOPE_CACHE"
STAMP = "fingerprint"

_MAX_BYTES = 2 << 30
_IN_USE_SECONDS = 24 * 3600
_CHECKED_BYTES = 1 << 20  # of each table's end: all of a small one, and the footer of any


def cache_folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_path("stepscope")) / "tables"


def peaks_folder() -> Path:
    return cache_folder().with_name("peaks")


def fingerprint(root: Path, files: list[Path], *, portable: bool = False) -> str:
    """Return a key that changes when the files do. A portable one survives copying, and suits files that only grow."""
    facts: list[object] = [TABLES_VERSION, None if portable else root.resolve()]
    for file in files:
        try:
            status = file.stat()
        except FileNotFoundError:  # a running job replaces some of its files
            continue
        facts += [Path(os.path.relpath(file, root)), status.st_size]
        facts += [] if portable else [status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def checksum_of(files: list[Path]) -> str:
    """Tell contents apart where a portable fingerprint cannot, as after an edit that keeps a file's size."""
    checksum = 0
    for file in files:
        with contextlib.suppress(FileNotFoundError), file.open("rb") as content:
            while block := content.read(_CHECKED_BYTES):
                checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def holds(tables: Path, expected: str) -> bool:
    """Whether these tables carry the expected fingerprint, and are still as they were written."""
    try:
        return (tables / STAMP).read_text() == _stamp(tables, expected)
    except (OSError, ValueError):
        return False


def stamp(tables: Path, source: str) -> None:
    """Mark finished tables with the fingerprint of their source, for `holds` to check."""
    (tables / STAMP).write_text(_stamp(tables, source))


def source_of(tables: Path) -> str:
    """Return the fingerprint that `stamp` gave them, or an empty text."""
    try:
        return (tables / STAMP).read_text().partition(" ")[0]
    except (OSError, ValueError):
        return ""


def note_use(tables: Path) -> None:
    """Keep tables from being trimmed soon. Those in a run's own folder are left alone."""
    with contextlib.suppress(OSError):
        if tables.parent.samefile(cache_folder()):
            os.utime(tables)


def trim(cache: Path) -> None:
    """Remove the least recently used entries beyond the size limit, sparing any that may still be open."""
    with contextlib.suppress(OSError):  # another process may be trimming too
        kept = 0
        for entry in sorted(cache.iterdir(), key=os.path.getmtime, reverse=True):
            kept += _size(entry)
            is_ours = entry.name.startswith(".building-") or (entry / STAMP).exists()
            if is_ours and kept > _MAX_BYTES and time.time() - entry.stat().st_mtime > _IN_USE_SECONDS:
                shutil.rmtree(entry)


def _stamp(tables: Path, source: str) -> str:
    files = sorted(tables.glob("*/*.parquet"))
    names, size = fingerprint(tables, files, portable=True), sum(file.stat().st_size for file in files)
    return f"{source} {names} {_checksum(files):08x} {size}"


def _checksum(files: list[Path]) -> int:
    checksum = 0
    for file in files:
        with file.open("rb") as content:
            content.seek(max(file.stat().st_size - _CHECKED_BYTES, 0))
            checksum = zlib.crc32(content.read(), checksum)
    return checksum


def _size(tables: Path) -> int:
    """Read an entry's size from its stamp, because measuring every entry would slow each import as the cache fills."""
    try:
        return int((tables / STAMP).read_text().rpartition(" ")[2])
    except (OSError, ValueError):
        return 0
