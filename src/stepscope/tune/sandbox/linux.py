"""What both backends need from the system: calls that Python lacks, a process's descendants, and copies of files."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import stat

_LIBC = ctypes.CDLL(None, use_errno=True)
_NO_NEW_PRIVILEGES = 38


def call(name: str, *arguments: object) -> int:
    """Call a function of the C library, and raise if it fails."""
    words = [os.fsencode(word) if isinstance(word, str) else word for word in arguments]
    result: int = getattr(_LIBC, name)(*(ctypes.c_long(word) if isinstance(word, int) else word for word in words))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def forbid_privileges() -> None:
    """Give up gaining rights by setuid programs, as Landlock and seccomp demand."""
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)


def is_within(path: str, *folders: str) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def remove_tree(folder: str) -> None:
    """Delete a folder with what is in it, whatever the modes. Links are never followed."""
    if os.path.islink(folder):
        return
    with contextlib.suppress(OSError):
        os.chmod(folder, 0o700)
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def draft_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".stepscope-{os.urandom(4).hex()}")


def copy_file(source: str, target: str, *, is_emptied: bool = False) -> None:
    """Put a copy in the target's place in one step, since other processes may be reading it."""
    draft = draft_beside(target)
    shutil.copyfile(os.devnull if is_emptied else source, draft)
    status = os.stat(source)
    os.chmod(draft, stat.S_IMODE(status.st_mode))
    os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.replace(draft, target)


def process_status(pid: int | str) -> list[bytes]:
    """Return the fields of /proc/PID/stat from the state on, or none if the process is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read(1024).rpartition(b")")[2].split()
    except OSError:
        return []


class Descendants:
    """Lists the processes below a subreaper. None can enter or leave that family, so each is looked at only once."""

    def __init__(self, ancestor: int) -> None:
        self._ancestor = ancestor
        self._is_ours: dict[tuple[int, int], bool] = {}  # by pid and inode, which tells a reused pid apart

    def pids(self) -> list[int]:
        with os.scandir("/proc") as entries:
            inodes = {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}
        known = {pid: self._is_ours[pid, inode] for pid, inode in inodes.items() if (pid, inode) in self._is_ours}
        known |= {0: False, self._ancestor: True}

        def is_ours(pid: int) -> bool | None:
            # A process whose parent has just ended has a new one by the next reading.
            for _ in range(3):
                if pid in known or not (status := process_status(pid)):
                    break
                if (answer := is_ours(int(status[1]))) is not None:
                    known[pid] = answer
            return known.get(pid)

        self._is_ours = {(pid, inode): ours for pid, inode in inodes.items() if (ours := is_ours(pid)) is not None}
        return [pid for (pid, _), ours in self._is_ours.items() if ours and pid != self._ancestor]
