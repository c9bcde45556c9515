"""Writes rings to the run folder, on threads of their own, and keeps only so many."""

import contextlib
import json
import os
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import count

from stepscope.capture.flight.native import NativeCallback
from stepscope.capture.process.footprint import ring_memory
from stepscope.capture.process.log import Log
from stepscope.capture.process.signals import allocate_lock, start_thread
from stepscope.contract import layout
from stepscope.contract.redaction import redact_text
from stepscope.contract.warnings import RING_NOT_SAVED

_BEFORE_NS = 2_000_000_000
_STEPS_BEFORE = 4
_MUCH_LONGER = 1.5


@dataclass(eq=False)
class ObservedStall:
    """A step that the job has found to be far slower than those before it."""

    start_ns: int
    end_ns: int
    usual_ns: int
    begun: int  # operators in it
    thread: int
    undisturbed_since: int  # before it, a window or a pause of ours would pass for a stall
    place: Hashable = None  # the same for stalls that were seen at the same stack
    is_ongoing: bool = False
    in_a_row: int = 1
    ring: int = -1

    @property
    def length(self) -> int:
        return self.end_ns - self.start_ns

    def is_much_longer_than(self, other: "ObservedStall") -> bool:
        return self.length > _MUCH_LONGER * other.length


class RingWriter:
    def __init__(self, log: Log, native: NativeCallback, most: int) -> None:
        self._log, self._native, self._most = log, native, most
        self._kept: list[ObservedStall] = []
        self._ongoing: ObservedStall | None = None
        self._numbers = count()
        self._unwritten: set[ObservedStall] = set()
        self._unwanted: set[int] = set()
        self._writing = allocate_lock()

    def offer(self, stall: ObservedStall) -> None:
        """Save a stall, unless the limit is reached and every kept one tells more."""
        if len(self._kept) >= self._most:
            if not (least_telling := self._less_telling_than(stall)):
                return
            self._kept.remove(least_telling)
            self._unwanted.add(least_telling.ring)
        self._kept.append(stall)
        self._save(stall)

    def keep_until_it_ends(self, stall: ObservedStall) -> None:
        """Save a step that may never end. It does not count against the limit, since it may be the one that matters."""
        self._ongoing = stall
        self._save(stall)

    def has_ended(self) -> None:
        ongoing, self._ongoing = self._ongoing, None
        if ongoing:
            self._unwanted.add(ongoing.ring)
            start_thread(self._write_and_tidy, None)

    def finish(self, seconds: float, is_mid_step: bool) -> None:
        """Wait for the writes and tidy up, without starting a thread, which an exiting interpreter may refuse."""
        deadline = time.monotonic() + seconds
        while self._unwritten and time.monotonic() < deadline:
            time.sleep(0.005)
        if self._ongoing and not is_mid_step:
            self._unwanted.add(self._ongoing.ring)
        if self._writing.acquire(timeout=max(deadline - time.monotonic(), 0)):
            self._tidy()
            self._writing.release()

    def _less_telling_than(self, stall: ObservedStall) -> ObservedStall | None:
        """Pick a kept stall to drop, so that a regular checkpoint cannot crowd out the stall that comes once."""
        seen = Counter(each.place for each in self._kept)
        repeated = [each for each in self._kept if seen[each.place] > 1 and stall.place not in seen]
        shorter = [each for each in self._kept if stall.is_much_longer_than(each)]
        alike = [each for each in shorter if each.place == stall.place or seen[each.place] > 1]
        return min(repeated or alike or shorter, key=lambda each: each.length, default=None)

    def _save(self, stall: ObservedStall) -> None:
        stall.ring = next(self._numbers)
        self._unwritten.add(stall)
        try:
            start_thread(self._write_and_tidy, stall)
        except RuntimeError:
            self._unwritten.discard(stall)
            raise

    def _write_and_tidy(self, stall: ObservedStall | None) -> None:
        with self._writing:
            if stall:
                try:
                    with ring_memory.copying():
                        self._write(stall)
                except (OSError, MemoryError) as error:
                    self._unwanted.add(stall.ring)
                    self._log.warn(RING_NOT_SAVED, f"The flight recorder could not save a stall ({error}).")
                finally:
                    self._unwritten.discard(stall)
            self._tidy()

    def _tidy(self) -> None:
        for ring in self._unwanted - {each.ring for each in self._unwritten.copy()}:
            self._log.add(("rings", {"ring": ring, "removed": True}))
            for path in (self._path(ring), self._draft(ring)):
                with contextlib.suppress(OSError):
                    os.remove(path)
            self._unwanted.discard(ring)
        self._log.flush()

    def _write(self, stall: ObservedStall) -> None:
        since = stall.start_ns - max(_BEFORE_NS, _STEPS_BEFORE * stall.usual_ns)
        header, entries = self._native.copy(max(since, stall.undisturbed_since))
        header = {"format": layout.RING_FORMAT, "pid": os.getpid(), "thread": stall.thread, **header}
        header["names"] = list(map(redact_text, header["names"]))
        if len(entries) > self._log.room():
            raise OSError("the disk is nearly full")
        with open(self._draft(stall.ring), "wb") as file:
            line = json.dumps(header).encode()
            file.write(line + b" " * (-(len(line) + 1) % 8) + b"\n")  # entries are aligned
            file.write(entries)
        os.replace(self._draft(stall.ring), self._path(stall.ring))
        logged = ("ring", "start_ns", "end_ns", "usual_ns", "begun", "is_ongoing")
        self._log.add(("rings", {name: getattr(stall, name) for name in logged}))

    def _path(self, ring: int) -> str:
        return os.path.join(self._log.folder, layout.ring_file(ring))

    def _draft(self, ring: int) -> str:
        return os.path.join(self._log.folder, f".{layout.ring_file(ring)}")
