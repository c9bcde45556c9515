"""The process's append-only log, and the clock that everything in it is timed by."""

import _thread
import contextlib
import json
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from stepscope.contract.layout import JOURNAL_CALLS, JOURNAL_ROWS_AT, JOURNAL_WORD, LASTING_LISTS, PROCESSES, log_file
from stepscope.contract.warnings import DISK_NEARLY_FULL, PART_FAILED, Code, code_for

# The wall clock can jump, so it is read once and the monotonic clock does the rest.
EPOCH_NS = time.time_ns() - time.perf_counter_ns()

# A profile inside `stepscope run` has no watch of its own, so its log gets a copy of these records from the run's.
_FOLLOWED = (
    "calls", "device_clock", "device_memory", "annotations", "counters", "graphs", "compilations", "graph_breaks",
    "tokens", "input_lengths", "cupti_releases", "page_faults", "concurrent_calls", "cuda_graph_notes",
)  # fmt: skip

_BYTES_BETWEEN_DISK_CHECKS = 1 << 17
_FIRST_ROW = JOURNAL_ROWS_AT // 8

_encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False).encode


def now() -> int:
    return time.perf_counter_ns() + EPOCH_NS


def tell_user(message: str) -> None:
    # Not sys.stderr, which the program may have redirected into its own results.
    with contextlib.suppress(OSError):
        os.write(2, f"stepscope: {message}\n".encode(errors="replace"))


def _bytes_in(folder: str | os.PathLike[str]) -> int:
    with contextlib.suppress(OSError), os.scandir(folder) as files:
        return sum(file.stat().st_size for file in files)
    return 0


class Log:
    """Any thread adds records; `flush` writes all that are waiting as one line."""

    def __init__(self, path: str, tell: Callable[[str], None] = tell_user) -> None:
        self.path = path
        self.folder = os.path.dirname(path)
        self.broken = False
        self.follower: Log | None = None
        self.journal: memoryview | None = None  # in 64-bit words
        self.ending: str | None = None  # a file whose existence means that the run is over
        self.share = 0.1  # the part of free disk and memory that a recording may take
        self.sharers = 1  # ranks, which split that share
        self.segment_bytes = math.inf  # A file of this size is full, and the log goes on in the next.
        self.most_bytes = math.inf  # At this size the log ends.
        self.window_numbers = count()
        self.redactors: dict[str, Callable[[list[Any]], list[Any]]] = {}  # for the lists that hold free text
        self._tell = tell
        self._bytes = self._segment = self._bytes_in_segment = 0
        self._next_disk_check = _BYTES_BETWEEN_DISK_CHECKS
        self._waiting: deque[tuple[str, Any]] = deque()
        self.add = self._waiting.append
        self._writing = _thread.RLock()
        self._noticed: set[str] = set()

    def add_call(self, call: tuple[int, ...]) -> None:
        """Log a call, and copy it to the journal. Calls make the steps, so they must outlast a kill before a flush."""
        self.add(("calls", call))
        if (words := self.journal) is not None:
            at = _FIRST_ROW + words[0] % JOURNAL_CALLS * 6
            words[at], words[at + 1], words[at + 2], words[at + 3], words[at + 4], words[at + 5] = call
            words[0] += 1

    def room(self) -> float:
        """Return how many more bytes this process may write, as a share of the space that would be free without it."""
        try:
            disk = os.statvfs(self.folder)
            # Processes that are no ranks, such as trials, cannot be counted ahead, and have one share among them.
            parent = os.path.dirname(self.folder)
            is_pooled = self.sharers == 1 and os.path.basename(parent) == PROCESSES
            used = sum(map(_bytes_in, list(os.scandir(parent)) if is_pooled else [self.folder]))
        except OSError:  # writing will fail too, and say why
            return math.inf
        share = (disk.f_bavail * disk.f_frsize + used) * self.share / self.sharers
        return share - used if disk.f_blocks else math.inf

    def has_room_for(self, size: float, what: str) -> bool:
        if size <= self.room():
            return True
        self.notice(DISK_NEARLY_FULL, f"{what} was left out, since the job may need the disk's little free space.")
        return False

    def notice(self, code: Code, message: str) -> None:
        """Keep a warning for the summary, once."""
        if code not in self._noticed:
            self._noticed.add(code)
            self.add(("notices", (code, message)))

    def warn(self, code: Code, message: str) -> None:
        """Keep a warning for the summary, and also tell the user now."""
        if code not in self._noticed:
            self._tell(message)
        self.notice(code, message)

    def failure(self, part: str, error: BaseException) -> None:
        """Warn that a part of the recording has failed and is switched off."""
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        message = f"The {part} failed and was switched off ({cause}). The program goes on."
        self.warn(code_for(PART_FAILED, part), message)

    @contextlib.contextmanager
    def guarding(self, part: str) -> Iterator[None]:
        """Turn an exception in the block into a warning about `part`."""
        try:
            yield
        except Exception as error:
            self.failure(part, error)

    def flush(self) -> None:
        with self._writing:
            batch: dict[str, list[Any]] = {}
            for _ in range(len(self._waiting)):
                if not self._waiting:  # a signal's handler has flushed meanwhile
                    break
                kind, record = self._waiting.popleft()
                batch.setdefault(kind, []).append(record)
            for kind in batch.keys() & self.redactors.keys():
                batch[kind] = self.redactors[kind](batch[kind])
            self._write(batch)
            if (words := self.journal) and not self.broken:
                at = JOURNAL_WORD
                words[at.written] += len(batch.get("calls", ()))
                words[at.log_bytes], words[at.segment], words[at.pid] = (
                    self._bytes_in_segment,
                    self._segment,
                    os.getpid(),
                )
            if self.follower:
                self.follower._write({kind: batch[kind] for kind in _FOLLOWED if kind in batch})

    def close(self) -> None:
        with self._writing:
            self.flush()
            self.broken = True

    def _write(self, batch: dict[str, list[Any]]) -> None:
        with self._writing:
            if batch and self.ending and os.path.exists(self.ending):  # this process has outlived its job
                self.broken = True
            if self._bytes_in_segment >= self.segment_bytes and not batch.keys() <= LASTING_LISTS:
                self._segment, self._bytes_in_segment = self._segment + 1, 0
            if self._segment:
                self._append(0, {kind: rows for kind, rows in batch.items() if kind in LASTING_LISTS})
                batch = {kind: rows for kind, rows in batch.items() if kind not in LASTING_LISTS}
            self._append(self._segment, batch)
            self.broken |= self._bytes >= self.most_bytes

    def _append(self, segment: int, batch: dict[str, list[Any]]) -> None:
        if not batch or self.broken:
            return
        line = _encode(batch).encode(errors="replace") + b"\n"
        path = os.path.join(self.folder, log_file(segment)) if segment else self.path
        try:
            if not self._bytes:
                os.makedirs(self.folder, exist_ok=True)
            self._bytes += len(line)
            self._bytes_in_segment += len(line) * (segment == self._segment)
            if self._bytes > self._next_disk_check:
                self._next_disk_check = self._bytes + _BYTES_BETWEEN_DISK_CHECKS
                if len(line) > self.room():
                    raise OSError(None, "the disk is nearly full")
            # Opened anew each time: a program that closes every descriptor could reuse ours for its own file.
            # Not `open`, each of whose extra system calls takes the GIL from the job once more.
            file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            try:
                while line:
                    line = line[os.write(file, line) :]
            finally:
                os.close(file)
        except OSError as error:
            self.broken = True
            self._tell(f"cannot write {path} ({error.strerror}); recording stops and the program goes on")
