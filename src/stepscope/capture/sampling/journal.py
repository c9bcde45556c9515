"""Memory that a process shares with its launcher, which can still read it after an `exec` or a kill.

It holds the calls that are not in the log yet, how far the loop has come, and when each signal reached the program.
`layout` has its format.
"""

import ctypes
import mmap
import os
import time

from stepscope.contract import layout
from stepscope.contract.layout import JOURNAL_PATH_AT, JOURNAL_ROWS_AT

_MADV_REMOVE = 9
_PR_SET_PTRACER = 0x59616D61


def release(journal: memoryview) -> None:
    """Give a journal's memory back, since a job can start thousands of processes."""
    ctypes.PyDLL(None).madvise(journal.obj, ctypes.c_size_t(layout.JOURNAL_BYTES), _MADV_REMOVE)


class LauncherLink:
    """This process's way to the memory of the launcher that started the job, unless that is on another host."""

    def __init__(self) -> None:
        pid, _, rest = os.environ.get(layout.LAUNCHER_VARIABLE, "").partition(":")
        self.pid = int(pid) if pid.isdecimal() else None
        self._descriptor, _, self._name = rest.partition(":")
        self._path = f"/proc/{self.pid}/fd/{self._descriptor}"
        self._arrivals: ctypes.Array[ctypes.c_int64] | None = None

    def new_journal(self, log_path: str) -> memoryview | None:
        """Return a new journal as 64-bit words for a log to fill, or None if the launcher cannot be reached."""
        path = os.fsencode(log_path)
        if JOURNAL_PATH_AT + len(path) >= JOURNAL_ROWS_AT or (memory := self._map(is_new=True)) is None:
            return None
        journal = memoryview(memory).cast("B")
        journal[JOURNAL_PATH_AT : JOURNAL_PATH_AT + len(path)] = path
        return journal.cast("q")

    def allow_reading(self) -> None:
        """Let the launcher's sampler read this process. Under Yama only ancestors may, and the sampler is none."""
        if self._is_reachable():
            ctypes.PyDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(self.pid or 0), 0, 0, 0)

    def listens_for_signals(self) -> bool:
        """Start noting signals if this is the launcher's own child, to which it relays them. Say whether it is."""
        if self.pid == os.getppid() and (memory := self._map(is_new=False)) is not None:
            self._arrivals = (ctypes.c_int64 * (2 * layout.JOURNAL_SIGNALS)).from_buffer(memory)
        return self._arrivals is not None

    def note_signal(self, number: int) -> None:
        if self._arrivals is not None:
            self._arrivals[2 * number + 1] = time.monotonic_ns()
            self._arrivals[2 * number] += 1

    def _is_reachable(self) -> bool:
        """On another host or in a container, the launcher's id may be another process's."""
        try:
            return os.readlink(self._path) == f"/memfd:{self._name} (deleted)"
        except OSError:
            return False

    def _map(self, is_new: bool) -> ctypes.Array[ctypes.c_char] | None:
        """Map the launcher's memory. Python's `mmap` would keep a descriptor that the program could close and reuse."""
        size = layout.JOURNAL_BYTES
        if not self._is_reachable():
            return None
        try:
            with open(os.open(self._path, os.O_RDWR | os.O_APPEND), "ab", buffering=0) as file:
                # Appending is atomic, and takes the memory now, so that using it cannot fail later.
                if is_new and (file.write(bytes(size)) != size or file.tell() % size):
                    return None
                map_file = ctypes.PyDLL(None).mmap
                map_file.restype = ctypes.c_ssize_t
                access, offset = mmap.PROT_READ | mmap.PROT_WRITE, ctypes.c_int64(file.tell() - size if is_new else 0)
                address = map_file(None, ctypes.c_size_t(size), access, mmap.MAP_SHARED, file.fileno(), offset)
        except OSError:
            return None
        return None if address == -1 else (ctypes.c_char * size).from_address(address)
