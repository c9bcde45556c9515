"""Every format of a single file. An importer is a module that has these two functions, and a line in `FORMATS`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from stepscope.errors import StepscopeError
from stepscope.importers.files import Progress
from stepscope.importers.kineto.trace import read_trace
from stepscope.importers.memory.plain_pickle import is_pickle
from stepscope.importers.memory.snapshot import read_snapshot
from stepscope.importers.memory.timeline import is_memory_timeline, read_memory_timeline
from stepscope.importers.mxnet.profile import read_profile
from stepscope.importers.mxnet.recognition import is_mxnet_profile
from stepscope.importers.nvidia.captures import read_capture
from stepscope.importers.nvidia.recognition import DATABASE_SUFFIXES, REPORT_SUFFIXES, is_database, is_report
from stepscope.store.recording import Recording


class Format(NamedTuple):
    recognises: Callable[[Path], bool]  # by the file's first bytes
    read: Callable[[Path, Progress | None], Recording | Iterator[Recording]]  # its process, or each in turn
    suffixes: tuple[str, ...] = ()  # by which its files are picked from a folder
    has_any_name: bool = False  # its first bytes are sure enough to pick it whatever its suffix


# The first that recognises a file reads it. The last takes all that are left, and says what they lack.
FORMATS = [
    Format(is_database, read_capture, DATABASE_SUFFIXES, has_any_name=True),
    Format(is_report, read_capture, REPORT_SUFFIXES, has_any_name=True),
    Format(is_pickle, read_snapshot),
    Format(is_memory_timeline, read_memory_timeline),
    Format(is_mxnet_profile, read_profile),
    Format(lambda path: True, read_trace, (".json", ".gz")),
]


def read_file(path: Path, progress: Progress | None) -> Iterator[Recording]:
    read = next(each for each in FORMATS if each.recognises(path)).read(path, progress)
    yield from [read] if isinstance(read, Recording) else read


def is_capture(entry: Path) -> bool:
    """Of a folder's entry. One that is named like a capture counts even if it is damaged, so its loss is reported."""
    try:
        return entry.is_file() and (
            any(entry.suffix.lower() in each.suffixes for each in FORMATS)
            or any(each.has_any_name and each.recognises(entry) for each in FORMATS)
        )
    except (OSError, StepscopeError):
        return False
