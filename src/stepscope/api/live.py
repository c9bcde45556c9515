"""The work behind `stepscope top` that takes longer than a refresh: a summary of the run so far, and a window."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from stepscope.analyses.live.frame import LiveFinding, LiveRun, SummarySoFar, TopResult
from stepscope.analyses.live.recent import LiveStall
from stepscope.contract.errors import StepscopeError
from stepscope.contract.results import select_keys
from stepscope.launch.companions import end_process, start_process
from stepscope.launch.triggering import trigger

_LEAST_SECONDS_BETWEEN_SUMMARIES = 20
_IDLE_FACTOR = 10  # Summaries take at most a tenth of the time, since this may be the job's own host.
_SECONDS_FOR_ONE_FRAME = 10
_MOST_RANKS_FOR_ONE_FRAME = 16
_TRIGGERED_STEPS, _SECONDS_FOR_A_WINDOW = 3, 600


class LiveView:
    def __init__(self, run: Path) -> None:
        self.message = ""  # about the last window that was asked for
        self._live = LiveRun(run)
        self._so_far: SummarySoFar | None = None
        self._summary: threading.Thread | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._scratch = tempfile.TemporaryDirectory(prefix="stepscope-", ignore_cleanup_errors=True)
        self._next_summary = 0.0
        self._trigger: threading.Thread | None = None

    @property
    def ranks(self) -> list[int]:
        return self._live.ranks

    def frame(self, rank: int | None = None) -> TopResult:
        """Return a frame at once, and start the next summary if it is due."""
        frame = self._live.frame(rank, self._so_far)
        if frame["recent"] and time.monotonic() >= self._next_summary:
            self._start_summary(is_last=frame["state"] == "ended")
        return frame

    def only_frame(self, rank: int | None = None) -> TopResult:
        """Wait a little for the findings, unless the job is so large that they would take minutes."""
        frame = self._live.frame(rank)
        if frame["recent"] and len(frame["rows"]) <= _MOST_RANKS_FOR_ONE_FRAME:
            self._start_summary(is_last=True).join(_SECONDS_FOR_ONE_FRAME)
            return self._live.frame(rank, self._so_far)
        return frame

    def ask_for_window(self) -> None:
        def ask() -> None:
            try:
                result = trigger(self._live.run, _TRIGGERED_STEPS, _SECONDS_FOR_A_WINDOW)
                self.message = f"Window saved: {result['command']}" if result["saved"] else "The job has not answered."
                self._next_summary = 0
            except (StepscopeError, OSError) as error:
                self.message = f"No window: {str(error).removeprefix(f'{self._live.run}: ')}"

        if not (self._trigger and self._trigger.is_alive()):
            self.message = f"Recording a window of {_TRIGGERED_STEPS} steps"
            self._trigger = threading.Thread(target=ask, daemon=True)
            self._trigger.start()

    def close(self) -> None:
        if self._process:
            self._process.kill()
        self._scratch.cleanup()

    def _start_summary(self, is_last: bool) -> threading.Thread:
        def wait_for(process: subprocess.Popen[bytes]) -> None:
            assert process.stdout
            began, printed = time.monotonic(), process.stdout.read()
            end_process(process)
            with contextlib.suppress(ValueError):
                self._so_far = SummarySoFar(*json.loads(printed))
            rest = max(_LEAST_SECONDS_BETWEEN_SUMMARIES, _IDLE_FACTOR * (time.monotonic() - began))
            self._next_summary = float("inf") if is_last else time.monotonic() + rest

        if not (self._summary and self._summary.is_alive()):
            self._process = start_process(__name__, self._live.run, self._scratch.name, output=subprocess.PIPE)
            self._summary = threading.Thread(target=wait_for, args=[self._process], daemon=True)
            self._summary.start()
        return self._summary


def main(run: str, scratch: str) -> None:
    """Print a `SummarySoFar`. This is a process of its own, which gives its memory back and can be ended at once."""
    from stepscope.api.reading import load

    def end_with_parent() -> None:
        os.read(0, 1)
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    os.nice(10)
    tempfile.tempdir = scratch
    summary = load(run).summary()
    findings = [select_keys(LiveFinding, each) for each in summary["findings"]]
    stalls = [select_keys(LiveStall, {**each, "start_ns": None}) for each in summary["stalls"] if each["has_ended"]]
    json.dump(SummarySoFar(findings, stalls, max(each["end_ns"] for each in summary["processes"])), sys.stdout)
