"""Decides when windows open and close."""

import _thread
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from stepscope.capture import torch_internals
from stepscope.capture.log import Log, now
from stepscope.capture.pacer import Pace, Signal
from stepscope.capture.window import Window, supersede

# The opening window distorts start-up and is usually thrown away, so it is kept small.
_OPENING_EVENTS = 50_000
_OPENING_CALLBACKS = 300_000
_WAIT_FOR_DEVICE_SECONDS = 10
_WAIT_FOR_STEPPING_THREAD_SECONDS = 60


class Limits(NamedTuple):
    start: int
    steps: int
    events: int
    seconds: float


class _AtThreadExit:
    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self._action()


class Schedule:
    """One window after `limits.start` steps. Until a loop shows itself, an opening window stands in for it.

    A more trusted pace starts the count again, and its window replaces the earlier one.
    """

    def __init__(self, log: Log, limits: Limits, on_pause: Callable[[int], int]) -> None:
        """`on_pause(start)` is told of each pause of the job as it ends, and returns the time."""
        self.window: Window | None = None
        self.device: int | None = None
        self.enabled = limits.steps > 0
        self.is_done = not self.enabled
        self._log = log
        self._limits = limits
        self._on_pause = on_pause
        self._pace: Pace = (Signal.NONE, 0)
        self._steps = 0
        self._due = True
        self._opened = 0
        self._kept: int | None = None
        self._switching = False
        self._in_opening = False
        self._yielding = False
        self._per_thread: Any = threading.local()

    def open_at_start(self) -> None:
        """Called when torch has been imported, and again at the first forward in case that window is over."""
        if self.window or self._pace[0] != Signal.NONE:
            return
        if self._limits.start == 0:
            self._open(now())
        # A GPU job is spared a second round of CUPTI. Without the tracer, a second window would not be safe.
        elif not (torch_internals.cuda_is_in_use() or torch_internals.profiler_would_wake_a_device() or sys.gettrace()):
            self._open(now())
            self._in_opening, self._due = self.window is not None, True

    def end_opening(self) -> None:
        if self._in_opening:
            self.close(now(), "loop")

    def step_ended(self, pace: Pace, moment: int) -> int:
        """Returns the time, which is later than `moment` if the job was paused."""
        if pace < self._pace:
            return moment
        if pace > self._pace and self._limits.start == 0 and self._opened:
            self._pace = pace
        elif pace > self._pace:
            self._pace, self._steps, self._due = pace, 0, True
            self.is_done = not self.enabled
            moment = self.close(moment, "loop")
        self._steps += 1
        if window := self.window:
            window.steps += 1
            if window.steps >= self._limits.steps:
                return self.close(moment, "steps")
            # Better to stop at a step's end than to be cut off inside the next.
            if reason := self._limit_reached(window, moment, (window.steps + 1) / window.steps):
                return self.close(moment, reason)
        elif self._steps >= self._limits.start:
            may_precede_device_set_up = pace[0] == Signal.LOADER_ALONE
            if not (may_precede_device_set_up and torch_internals.profiler_would_wake_a_device()):
                return self._open(moment)
        return moment

    def check_limits(self) -> None:
        if window := self.window:
            moment = now()
            if reason := self._limit_reached(window, moment, 1):
                self.close(moment, reason)

    def make_way(self) -> None:
        """The program is starting a profiler of its own. Two at once lose events and crash."""
        if self._switching and (self.window is None or self.window.thread == _thread.get_ident()):
            return
        if self.enabled and (self.window or self._due):
            self._log.notice(
                "profiler_yielded",
                "The program runs a profiler of its own, so stepscope's window gave way to it. Steps and stacks "
                "are still recorded; for operators, run `stepscope summary` on the program's trace.",
            )
        self.enabled, self._yielding = False, True
        self.check_limits()
        deadline = time.monotonic() + _WAIT_FOR_STEPPING_THREAD_SECONDS
        while self.window and self.window.thread != _thread.get_ident() and time.monotonic() < deadline:
            time.sleep(0.005)

    def close(self, moment: int, ended_by: str) -> int:
        """Does nothing where stopping torch's profiler is unsafe; the caller tries again later."""
        window = self.window
        if window is None or self._switching or window.thread != _thread.get_ident() or _is_mid_flight():
            return moment
        self._switching = True
        try:
            window.tracer.pause()
            torch_internals.device_comes_to_rest(self.device, _WAIT_FOR_DEVICE_SECONDS)
            window.close(moment, ended_by)
            self._keep_one(window, ended_by)
        except Exception as error:
            self._fail(error)
        finally:
            self._switching, self._in_opening, self.window = False, False, None
        # Only stepscope.step() can still ask for another window, and it does not look at this.
        self.is_done = not self._due and self._pace[0] >= Signal.OPTIMIZER
        return self._on_pause(moment)

    def _keep_one(self, window: Window, ended_by: str) -> None:
        if self._kept is not None and not (window.steps or self._in_opening or ended_by in ("events", "time")):
            supersede(self._log, window.number)  # the loop ended just as it opened
            return
        if self._kept is not None:
            supersede(self._log, self._kept)
        self._kept = window.number

    def abandon(self) -> bool:
        """In a forked child, let go of the parent's window. Says whether there was one."""
        window, self.window, self.enabled = self.window, None, False
        if window:
            window.tracer.stop()
            torch_internals.stop_recording_operators()
        return window is not None or self._yielding

    def _open(self, moment: int) -> int:
        if not (self.enabled and self._due) or self._log.broken or _is_mid_flight():
            return moment
        if torch_internals.another_profiler_is_on():
            self.make_way()
            return moment
        self._switching, self._due = True, False
        try:
            # Work that was launched earlier is not traced, and would look like idle time.
            torch_internals.device_comes_to_rest(self.device, _WAIT_FOR_DEVICE_SECONDS)
            from_start = self._limits.start == 0
            self.window = Window(self._log, self._opened, from_start, self.check_limits, self._thread_started)
            self._opened += 1
            if not hasattr(self._per_thread, "exit"):
                self._per_thread.exit = _AtThreadExit(lambda: self.close(now(), "exit"))
            self.window.start_ns = moment = self._on_pause(moment)
            self.window.note(start_ns=moment)
            self.window.tracer.start()
        except Exception as error:
            self._fail(error)
        finally:
            self._switching = False
        return moment

    def _limit_reached(self, window: Window, moment: int, growth: float) -> str | None:
        events = window.tracer.estimated_events
        if self._yielding:
            return "profiler"
        if (moment - window.start_ns) * growth > self._limits.seconds * 1e9:
            return "time"
        opening_is_full = events > _OPENING_EVENTS or window.tracer.lines.callbacks > _OPENING_CALLBACKS
        return "events" if events * growth > self._limits.events or (self._in_opening and opening_is_full) else None

    def _thread_started(self) -> None:
        self.report_other_threads()
        # The loop may be about to run on that thread, and a window cannot be closed from there.
        self.end_opening()

    def report_other_threads(self) -> None:
        if self.window:
            self.window.note(other_threads=True)

    def _fail(self, error: Exception) -> None:
        self.enabled = False
        self._log.failure("operator window", error)


def _is_mid_flight() -> bool:
    """Autograd restores the profiler's thread state after each node, and graph capture forbids a sync."""
    return torch_internals.is_in_backward() or torch_internals.is_capturing_a_graph()
