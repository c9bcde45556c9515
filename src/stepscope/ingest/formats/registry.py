"""The list of file formats. To add one, write a module with the two functions of a `Format`, and list it here."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from stepscope.contract.errors import StepscopeError
from stepscope.ingest.files import COMPRESSED_SUFFIXES, Progress
from stepscope.ingest.formats.collective_dump import is_collective_dump, read_collective_dump
from stepscope.ingest.formats.kineto.trace import is_our_export, is_trace, read_traces
from stepscope.ingest.formats.memory_snapshot import is_pickle, read_snapshot
from stepscope.ingest.formats.memory_timeline import is_memory_timeline, read_memory_timeline
from stepscope.ingest.formats.mxnet_profile import is_mxnet_profile, read_profile
from stepscope.ingest.formats.nvidia import captures as nvidia
from stepscope.ingest.recording import Recording, Recordings


class Format(NamedTuple):
    """An importer. Its functions should open the file with `files.Content`, which handles compression and limits."""

    recognises: Callable[[Path], bool]  # by the file's first bytes
    # It returns the file's process, or yields each of several. For bad input it raises StepscopeError.
    read: Callable[[Path, Progress | None], Recording | Recordings]
    suffixes: tuple[str, ...] = ()  # by which its files are picked from a folder
    has_any_name: bool = False  # whether `recognises` is sure enough to pick a folder's file whatever its suffix


# The first format that recognises a file reads it. The last also gets every unknown file, and says what that is.
FORMATS = [
    Format(nvidia.is_database, nvidia.read_capture, nvidia.DATABASE_SUFFIXES, has_any_name=True),
    Format(nvidia.is_report, nvidia.read_capture, nvidia.REPORT_SUFFIXES, has_any_name=True),
    Format(is_collective_dump, read_collective_dump, has_any_name=True),
    Format(is_pickle, read_snapshot),
    Format(is_memory_timeline, read_memory_timeline),
    Format(is_mxnet_profile, read_profile),
    Format(is_trace, read_traces, (".json",), has_any_name=True),
]


def read_file(path: Path, progress: Progress | None) -> Recordings:
    read = next((each for each in FORMATS if each.recognises(path)), FORMATS[-1]).read(path, progress)
    yield from [read] if isinstance(read, Recording) else read


def is_capture(entry: Path) -> bool:
    """Whether to read a folder's entry. One that is named like a capture counts if damaged, so its loss is reported."""
    try:
        return (
            has_capture_suffix(entry.name)
            or entry.suffix.lower() in COMPRESSED_SUFFIXES
            or any(each.has_any_name and each.recognises(entry) for each in FORMATS)
        )
    except (OSError, StepscopeError):
        return False


def has_capture_suffix(name: str) -> bool:
    """Whether a name has a format's suffix. One more suffix may follow that, as in `t.json.zst` or `t.json.1`."""
    return any(suffix in each.suffixes for suffix in Path(name.lower()).suffixes[-2:] for each in FORMATS)


def is_companion(entry: Path) -> bool:
    """Whether a file is of a kind that is saved beside a process's trace, and so is no process of its own."""
    try:
        return is_pickle(entry) or is_collective_dump(entry) or is_memory_timeline(entry) or is_our_export(entry)
    except (OSError, StepscopeError):  # reading it will report that
        return False
