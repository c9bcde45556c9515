"""The launcher's side of the memory that it shares with the job. `layout` has its format."""

import contextlib
import ctypes
import json
import os
import secrets
import struct
from pathlib import Path
from typing import NamedTuple

from stepscope.contract import layout
from stepscope.contract.layout import (
    JOURNAL_BYTES,
    JOURNAL_CALL,
    JOURNAL_CALLS,
    JOURNAL_HEADER,
    JOURNAL_ROWS_AT,
    JOURNAL_WORD,
    JournalHeader,
)
from stepscope.launch.liveness import is_alive

_CLOSE_ON_EXEC = 1
_ARRIVALS = struct.Struct("2q")
_WORD = struct.Struct("q")


class Journal(NamedTuple):
    """One process's journal, as it was when it was read."""

    start: int  # its place in the shared memory
    header: JournalHeader
    folder: Path


class Journals:
    def __init__(self) -> None:
        self._name = f"stepscope-{secrets.token_hex(8)}"
        # conda's Pythons lack `os.memfd_create`.
        self._file: int = ctypes.CDLL(None).memfd_create(self._name.encode(), _CLOSE_ON_EXEC)
        with contextlib.suppress(OSError):  # the job then does without
            os.write(self._file, bytes(JOURNAL_BYTES))

    @property
    def address(self) -> str:
        return f"{os.getpid()}:{self._file}:{self._name}"

    def arrivals(self, signal: int) -> tuple[int, int]:
        """Return how often the signal has reached a handler of the launcher's child, and when it last did."""
        with contextlib.suppress(OSError, struct.error):
            count, moment = _ARRIVALS.unpack(os.pread(self._file, _ARRIVALS.size, signal * _ARRIVALS.size))
            return count, moment
        return 0, 0

    def unfinished(self) -> list[Journal]:
        """Read the journals of the processes that are recording, or that died while they were."""
        with contextlib.suppress(OSError):
            return list(filter(None, map(self.read, range(JOURNAL_BYTES, os.fstat(self._file).st_size, JOURNAL_BYTES))))
        return []

    def read(self, start: int) -> Journal | None:
        with contextlib.suppress(OSError, struct.error):
            head = os.pread(self._file, JOURNAL_ROWS_AT, start)
            if (header := JournalHeader(*JOURNAL_HEADER.unpack_from(head))).pid:
                return Journal(start, header, Path(os.fsdecode(head[layout.JOURNAL_PATH_AT :].rstrip(b"\0"))).parent)
        return None

    def latest_calls(self, journal: Journal, count: int) -> list[tuple[int, ...]]:
        rows = os.pread(self._file, JOURNAL_CALLS * JOURNAL_CALL.size, journal.start + JOURNAL_ROWS_AT)
        ring, added = list(JOURNAL_CALL.iter_unpack(rows)), journal.header.added
        return [ring[at % JOURNAL_CALLS] for at in range(max(added - count, 0), added)]

    def ask(self, journal: Journal) -> None:
        """Ask a process for what only it knows of a hang."""
        at = journal.start + JOURNAL_WORD.asked * _WORD.size
        os.pwrite(self._file, _WORD.pack(journal.header.answered + 1), at)

    def recover(self) -> None:
        """Complete the logs of processes that ended without writing their last calls, and let go of the memory."""
        for journal in self.unfinished():
            with contextlib.suppress(OSError, struct.error):
                self._recover(journal)
        file, self._file = self._file, -1
        with contextlib.suppress(OSError):
            os.close(file)

    def _recover(self, journal: Journal) -> None:
        header = journal.header
        log, unwritten = journal.folder / layout.log_file(header.segment), header.added - header.written
        # After a gap a step would look endless, and after a write that was not noted some would count twice.
        is_noted = log.stat().st_size == header.log_bytes and layout.segments_in(journal.folder)[-1] == header.segment
        if 0 < unwritten < JOURNAL_CALLS and is_noted and not is_alive(header.pid):
            with log.open("a") as file:
                print(json.dumps({"calls": self.latest_calls(journal, unwritten)}), file=file)
