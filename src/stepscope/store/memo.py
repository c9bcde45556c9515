"""Keeps small results from one command to the next, for as long as nothing that they were made from has changed.

Whatever reads a file or lists a folder on the way to a result says so first, with `depends_on`. What depends on
anything else, such as the clock or the machine, calls `may_change`. This module imports little, since a command whose
answer is kept needs nothing more.
"""

import contextlib
import hashlib
import json
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import TypeVar

from stepscope.contract import __version__
from stepscope.store.cache import cache_folder

Result = TypeVar("Result")
PathLike = str | os.PathLike[str]

_LARGEST_BYTES = 8 << 20
_MOST_BYTES = 128 << 20
_MOST_ENTRIES = 2000
# A file system can give one time to all changes within such a span, so a file that is newer may yet change unseen.
_FINE_CLOCK_NS, _COARSE_CLOCK_NS = 20 * 10**6, 2 * 10**9

is_on = False  # A command turns it on. In a user's program, code and formulas can change with no file changing.


class _Inputs:
    def __init__(self) -> None:
        self.states: dict[str, list[int] | None] = {}  # by path; None for one that does not exist
        self.may_change = False


_under_way: list[_Inputs] = []  # one for each result that is being made, the outermost first


def remembered(question: object, work: Callable[[], Result], holds: Callable[[Result], bool] = bool) -> Result:
    """Return the kept result if it still `holds`, or else do the work. Results are kept as JSON, without tuples."""
    if not is_on:
        return work()
    try:  # Paths are taken, and shown, relative to the working folder.
        key = ascii([release(), os.getcwd(), os.path.expanduser("~"), question])
    except OSError:
        return work()
    entry = cache_folder().with_name("answers") / _checksum(key.encode()).decode()
    with contextlib.suppress(OSError, ValueError, RecursionError):
        checksum, _, text = entry.read_bytes().partition(b"\n")
        states, kept = json.loads(text if checksum == _checksum(text) else b"")
        if all(_state(path) == state for path, state in states.items()) and holds(kept):
            for outer in _under_way:
                outer.states = states | outer.states
            with contextlib.suppress(OSError):
                os.utime(entry)
            return kept  # type: ignore[no-any-return]
    _under_way.append(inputs := _Inputs())
    try:
        result = work()
    finally:
        _under_way.pop()
    if not inputs.may_change:
        with contextlib.suppress(OSError):  # a read-only or full home folder should cost only the keeping
            _keep(entry, json.dumps([inputs.states, result]).encode())
    return result


def depends_on(*paths: PathLike) -> None:
    """Call this before a file is read or looked for, or a folder is listed."""
    for path in [os.fspath(each) for each in paths if _under_way]:
        state = _state(path)
        if state and _is_too_new(changed_ns=state[-1]):
            may_change()
        for inputs in _under_way:
            inputs.states.setdefault(path, state)


def depends_on_all_in(*folders: PathLike) -> None:
    for folder in folders if _under_way else ():
        depends_on(folder)
        for path in _below(folder):
            depends_on(path)


def may_change() -> None:
    """Say that the results now being made cannot be kept."""
    for inputs in _under_way:
        inputs.may_change = True


def _state(path: str) -> list[int] | None:
    """No program can set the time of the last change back, as `cp -p` does with that of the content."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    size = 0 if stat.S_ISDIR(status.st_mode) else status.st_size
    return [status.st_ino, size, status.st_mtime_ns, status.st_ctime_ns]


def _is_too_new(changed_ns: int) -> bool:
    return abs(time.time_ns() - changed_ns) < (_FINE_CLOCK_NS if changed_ns % 10**9 else _COARSE_CLOCK_NS)


def _below(folder: PathLike, seen: tuple[int, ...] = ()) -> Iterator[str]:
    """Follow links, since readers do, but not in circles. Each folder is yielded before it is listed."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name != "__pycache__":
                yield entry.path
                if entry.is_dir() and (inode := entry.stat().st_ino) not in seen:
                    yield from _below(entry.path, (*seen, inode))


@cache
def release() -> str:
    """Tell this installation from any other. Two from git can have one version, so the package's files count too."""
    files = sorted(path for path in _below(Path(__file__).parents[1]) if "." in os.path.basename(path))
    return _checksum(ascii([__version__, sys.version, [(path, _state(path)) for path in files]]).encode()).decode()


def _checksum(text: bytes) -> bytes:
    return hashlib.sha256(text).hexdigest().encode()


def _keep(entry: Path, text: bytes) -> None:
    """Two commands may write one entry at once. The checksum turns what they leave into a miss."""
    if len(text) > _LARGEST_BYTES:
        return
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    entry.write_bytes(_checksum(text) + b"\n" + text)
    ours = entry.parent.glob("[0-9a-f]" * len(entry.name))  # The folder may be one that the user has other files in.
    newest_first = sorted(((each.stat(), each) for each in ours), key=lambda it: -it[0].st_mtime)
    size = 0
    for count, (status, each) in enumerate(newest_first, 1):
        size += status.st_size
        if size > _MOST_BYTES or count > _MOST_ENTRIES:
            each.unlink()
