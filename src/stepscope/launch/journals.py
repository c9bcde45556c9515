"""The launcher's side of the memory that it shares with the job. `layout` has its format."""

import contextlib
import ctypes
import json
import os
import secrets
import struct

from stepscope.contract import layout
from stepscope.contract.layout import JOURNAL_BYTES, JOURNAL_CALL, JOURNAL_CALLS, JOURNAL_HEADER, JOURNAL_ROWS_AT
from stepscope.launch.liveness import is_alive

_ARRIVALS = struct.Struct("2q")
_CLOSE_ON_EXEC = 1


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

    def recover(self) -> None:
        """Complete the logs of processes that ended without writing their last calls."""
        with contextlib.suppress(OSError):
            for start in range(JOURNAL_BYTES, os.fstat(self._file).st_size, JOURNAL_BYTES):
                with contextlib.suppress(OSError, struct.error):
                    self._recover(start)
            os.close(self._file)

    def _recover(self, start: int) -> None:
        head = os.pread(self._file, JOURNAL_ROWS_AT, start)
        added, written, log_bytes, pid = JOURNAL_HEADER.unpack_from(head)
        log = head[layout.JOURNAL_PATH_AT :].rstrip(b"\0")
        # After a gap a step would look endless, and after a write that was not noted some would count twice.
        if not 0 < added - written < JOURNAL_CALLS or is_alive(pid) or os.path.getsize(log) != log_bytes:
            return
        rows = os.pread(self._file, JOURNAL_CALLS * JOURNAL_CALL.size, start + JOURNAL_ROWS_AT)
        ring = list(JOURNAL_CALL.iter_unpack(rows))
        with open(log, "a") as file:
            print(json.dumps({"calls": [ring[at % JOURNAL_CALLS] for at in range(written, added)]}), file=file)
