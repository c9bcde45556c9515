"""All that the launcher does while the job runs: it watches for hangs, reads the machine, and has long logs folded."""

import contextlib
import os
import subprocess
import threading
import time
from pathlib import Path

from stepscope.contract import layout
from stepscope.contract.units import printable
from stepscope.launch.companions import end_process, start_process, start_thread
from stepscope.launch.journals import Journal, Journals

_LONGEST_TICK, _TICKS_IN_A_SILENCE = 1, 8
_SEGMENTS_AT_ONCE = 2
_SECONDS_TO_STOP = 3


class Monitor:
    """Works on a thread of its own. A failure there switches it off, and never reaches the job."""

    def __init__(self, run: Path, hang_seconds: float, is_shared: bool, folding_module: str) -> None:
        """A `hang_seconds` of 0 turns that watch off. The `main` of `folding_module` takes processes' folders."""
        self._run, self._hang_seconds, self._is_shared = run, hang_seconds, is_shared
        self._folding_module = folding_module
        self._tick = min(_LONGEST_TICK, hang_seconds / _TICKS_IN_A_SILENCE or _LONGEST_TICK)
        self._stopping, self._has_ended_well = threading.Event(), False
        self._thread: threading.Thread | None = None
        self._machine: subprocess.Popen[bytes] | None = None
        self._folding: subprocess.Popen[bytes] | None = None
        self._has_told_of_folding = False
        self._folded: dict[Path, int] = {}  # the segment that each process was at then

    def start(self, journals: Journals) -> None:
        with contextlib.suppress(RuntimeError):  # there are no threads to be had
            self._thread = start_thread(lambda: self._guarded(journals))

    def stop(self, has_ended_well: bool) -> None:
        self._has_ended_well = has_ended_well
        self._stopping.set()
        if self._thread:
            self._thread.join(_SECONDS_TO_STOP)
        for process in (self._machine, self._folding):
            end_process(process)

    def _guarded(self, journals: Journals) -> None:
        try:
            self._watch(journals)
        except Exception as error:
            self._tell_of_failure("watch for hangs and long logs", error)

    def _tell_of_failure(self, what: str, error: Exception) -> None:
        if not self._stopping.is_set():
            _tell(f"The {what} failed and was switched off ({error!r}). The program goes on.")

    def _watch(self, journals: Journals) -> None:
        # A job that is over in a moment pays for none of this.
        if self._stopping.wait(self._tick):
            return
        from stepscope.launch.hangs.watchdog import Watchdog
        from stepscope.launch.machine.readings import readings_file

        with contextlib.suppress(OSError):
            file = readings_file(self._run, layout.process_name(os.getpid()))
            self._machine = start_process("stepscope.launch.machine.sampling", file.absolute(), str(os.getpid()))
        watchdog = Watchdog(self._run, journals, self._hang_seconds, self._is_shared, _tell)
        while not self._stopping.is_set():
            began = time.monotonic()
            if self._stopping.wait(self._tick):
                break
            unfinished = journals.unfinished()
            self._fold(unfinished)
            try:
                if self._hang_seconds:
                    watchdog.tick(min(time.monotonic() - began, 2 * self._tick), unfinished)
            except Exception as error:
                self._hang_seconds = 0
                self._tell_of_failure("watch for hangs", error)
        (watchdog.job_went_on if self._has_ended_well else watchdog.job_failed)()

    def _fold(self, journals: list[Journal]) -> None:
        if self._folding and self._folding.poll() is None:
            return
        if self._folding and self._folding.returncode > 0 and not self._has_told_of_folding:
            self._has_told_of_folding = True
            _tell(
                "A long log was not reduced to totals, since it is damaged or memory or disk is short. It grows "
                "until it can be."
            )
        end_process(self._folding)
        self._folding = None
        first_due = layout.KEPT_SEGMENTS - _SEGMENTS_AT_ONCE
        due = {
            each.folder: each.header.segment
            for each in journals
            if each.header.segment >= self._folded.get(each.folder, first_due) + _SEGMENTS_AT_ONCE
        }
        self._folded |= due
        with contextlib.suppress(OSError):
            self._folding = start_process(self._folding_module, *due) if due else None


def _tell(message: str) -> None:
    # `print` would hold the stream's lock while a full pipe blocks it.
    with contextlib.suppress(OSError):
        os.write(2, f"stepscope: {printable(message)}\n".encode(errors="replace"))
