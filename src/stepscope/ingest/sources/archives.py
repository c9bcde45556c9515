"""Unpacks a zip or tar archive into a folder of our own.

Only folders and plain files are ever made there, so no member can lead out of it.
"""

import errno
import shutil
import stat
import sys
import tarfile
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple, cast

from stepscope.contract.errors import StepscopeError
from stepscope.ingest import files
from stepscope.ingest.files import CORRUPTION, Content, check_size, head_of, kind_of

if sys.version_info >= (3, 14):
    import zipfile
else:
    from backports.zstd import zipfile

MAX_MEMBERS = 100_000
# The last two are not read. They are listed so that they are refused by name.
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tzst", ".tbz2", ".txz", ".7z", ".rar")

_BLOCK_BYTES = 1 << 20
_MAX_DEPTH = 100  # levels of folders
# zipfile raises RuntimeError for a password or a method that it lacks, and ValueError for bad names and offsets.
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, RuntimeError, ValueError, *CORRUPTION)
_MACHINE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EMFILE, errno.EFBIG)


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes]] | None  # None for a link or a device


def is_archive(path: Path) -> bool:
    return kind_of(head_of(path)) in ("zip", "tar")


def unpack(archive: Path, folder: Path) -> list[StepscopeError]:
    """Unpack an archive, and return an error for each thing that had to be left out."""
    losses, total, packed = [], 0, archive.stat().st_size
    kind = kind_of(head_of(archive))
    try:
        with closing(_zip_members(archive) if kind == "zip" else _tar_members(archive)) as members:
            for count, member in enumerate(members, 1):
                check_size(archive, packed, total := total + member.size, files.MAX_BYTES)
                if count > MAX_MEMBERS:
                    raise StepscopeError(f"{archive}: holds over {MAX_MEMBERS:,} files, which is the limit")
                if cause := _write(member, folder):
                    losses.append(StepscopeError(f"{archive}/{member.name[:200]}: {cause}"))
    except _DAMAGE as error:
        _raise_if_machines_fault(error)
        cause = f"the {kind} archive is cut short or damaged ({error}), so files may be missing or wrong"
        losses.insert(0, StepscopeError(f"{archive}: {cause}"))
    return losses


def _write(member: _Member, folder: Path) -> str | None:
    """Write one member into the folder. If something is lost, return the cause."""
    parts = PurePosixPath(member.name.replace("\\", "/").lstrip("/")).parts  # some Windows tools write backslashes
    if ".." in parts or not 0 < len(parts) < _MAX_DEPTH:
        return "its path is no place inside the archive"
    if member.open is None:
        return "it is a link or a device, and those are not followed"
    file, draft = folder.joinpath(*parts), folder / ".unpacking"
    try:
        with member.open() as content, draft.open("wb") as written:
            shutil.copyfileobj(content, written, _BLOCK_BYTES)
        file.parent.mkdir(parents=True, exist_ok=True)
        is_repeated = file.exists()
        draft.replace(file)
    except _DAMAGE as error:
        _raise_if_machines_fault(error)
        cause = "it needs a password" if "password" in str(error) else getattr(error, "strerror", None) or error
        return f"it could not be unpacked ({cause})"
    return "it is in the archive twice, and only the later one is read" if is_repeated else None


def _raise_if_machines_fault(error: Exception) -> None:
    if getattr(error, "errno", None) in _MACHINE_ERRNOS:
        raise error


def _zip_members(archive: Path) -> Generator[_Member, None, None]:
    with zipfile.ZipFile(archive) as zipped:
        listed = [each for each in zipped.infolist() if not each.filename.endswith(("/", "\\"))]
        check_size(archive, archive.stat().st_size, sum(each.file_size for each in listed), files.MAX_BYTES)
        for each in listed:
            is_link = stat.S_ISLNK(each.external_attr >> 16)
            yield _Member(each.filename, each.file_size, None if is_link else partial(zipped.open, each))


def _tar_members(archive: Path) -> Generator[_Member, None, None]:
    with Content(archive) as content, tarfile.open(fileobj=cast(IO[bytes], content), mode="r|") as tar:
        for each in tar:
            if not each.isdir():
                opener = cast(Callable[[], IO[bytes]], partial(tar.extractfile, each))
                yield _Member(each.name, each.size, opener if each.isreg() else None)
        # tarfile stops without a word at a bad header. Only zeros follow a real end, and then the stream's checksum.
        zeros, rest = 0, cast(IO[bytes], tar.fileobj)
        while block := rest.read(_BLOCK_BYTES):
            if block.strip(b"\0"):
                raise tarfile.ReadError("more data follows its last readable file")
            zeros += len(block)
        if content.damage or not zeros:
            raise tarfile.ReadError(content.damage or "its end is missing")
