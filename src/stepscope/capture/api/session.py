"""A recording that the program starts and stops itself. `stepscope.profile` and every drop-in are one."""

import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

from stepscope.capture import current, runtime
from stepscope.capture.process.log import Log, now, tell_user
from stepscope.capture.process.signals import get_ident, shielded
from stepscope.capture.process.user_code import is_ours
from stepscope.capture.sampling.recorder import Recorder
from stepscope.capture.torch_internals import kineto, profiler, program
from stepscope.capture.torch_internals.compiler import hide_from_compiler
from stepscope.capture.watching.watch import Watch
from stepscope.capture.windows.controller import WindowClient
from stepscope.capture.windows.policies import CLOSE_STEPS, Scheduled
from stepscope.capture.windows.schedules import Schedule
from stepscope.capture.windows.window import ProfilerWindow, is_mid_flight
from stepscope.contract.errors import ProfilerBusy, StepscopeError, StepscopeWarning
from stepscope.contract.layout import Marker
from stepscope.contract.warnings import STARTED_MID_FLIGHT, STEP_ON_OTHER_THREAD, WINDOW_FULL

_WAIT_FOR_DAEMON_SECONDS = 2
_SHARE = 0.5  # of free disk and memory; more than a job's own, since the program has asked for it


def warn(message: str) -> None:
    """Issue a Python warning that points at the program's line."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    level = next((level for level, frame in enumerate(frames, 1) if not is_ours(frame.f_code.co_filename)), 1)
    try:
        warnings.warn(message, StepscopeWarning, stacklevel=level)
    except StepscopeWarning:  # the program has made warnings errors, and must go on all the same
        tell_user(message)


class _Running(NamedTuple):
    """What a running session uses. The runtime and the watch are its own, or those of the `stepscope run` around it."""

    runtime: runtime.Runtime
    watch: Watch
    recorder: Recorder
    log: Log

    @property
    def is_in_a_job(self) -> bool:
        """Whether it runs inside `stepscope run`, whose recording gains the profile's windows but not its pauses."""
        return self.recorder is not self.watch.recorder


class Session:
    """The base of every profile. Subclasses say where the run folder is, and may act on windows as they close.

    Each public method tells the policy what ought to be recorded, and `_follow_schedule` then makes it so.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.folder: Path | None = None
        self.step_number = 0
        self.windows: list[ProfilerWindow] = []
        self.gives_way = False  # if set, another profile that starts stops this one
        self.only_watches = False  # if set, it can start beside torch's own profiler
        self._schedule = schedule
        self._policy = Scheduled()
        self._undelivered: list[ProfilerWindow] = []
        self._failed: set[str] = set()
        self._error_at_start = id(None)  # a profile may run inside the handler of an earlier failure
        self._step_range: Any = None
        self._using: _Running | None = None
        self._last_step_with_window = 0
        self._lock = threading.RLock()
        self._starting_or_stopping: int | None = None  # the thread that is doing so
        self._is_stop_due = False

    def _make_folder(self) -> Path:
        raise NotImplementedError

    def _window_opened(self, window: ProfilerWindow) -> None:
        """Act on a window whose collectors have started, before the job goes on."""

    def _window_closed(self, window: ProfilerWindow) -> None:
        """Act on a window whose files are saved."""

    def _turns_ended(self) -> None:
        """Act on the end of a window's last scheduled step, even if a pause kept that window from opening."""

    def _may_open_a_window_soon(self) -> bool:
        """Guess whether to keep CUPTI attached. A schedule can be the program's own code, so it is not asked ahead."""
        return self.step_number - self._last_step_with_window < CLOSE_STEPS

    @property
    def is_running(self) -> bool:
        return self._using is not None

    @property
    def is_paused(self) -> bool:
        return self._policy.is_paused

    @property
    def _window(self) -> ProfilerWindow | None:
        """The profile's window, whether open or only prepared."""
        return self._using.watch.windows.profiles_window if self._using else None

    def start(self) -> Self:
        was_running, self._is_stop_due = self.is_running, False
        try:
            self._alone(self._start)
        except BaseException:  # after a signal's exception, `with` would never stop it
            if not was_running:
                self.stop()
            raise
        if self._is_stop_due:
            self.stop()
        return self

    def stop(self) -> None:
        """Does nothing unless it is running."""
        # A signal's handler or a collector can ask while torch's profiler is half started or half stopped.
        using = self._using
        is_switching = bool(using and using.watch.windows.is_switching and not self._is_another_threads())
        self._is_stop_due = is_switching or self._starting_or_stopping == get_ident()
        if self._is_stop_due or not using:
            return
        try:
            self._alone(self._stop)
        finally:
            if not self._using:
                try:
                    self._deliver(now())
                finally:
                    using.log.close()  # only now, since the last window may be withdrawn as it is delivered

    def step(self) -> None:
        """End a step."""
        if not program.is_compiling():
            self.advance(Marker.PROFILE)

    def pause(self) -> None:
        """Count nothing until `resume()`. Steps are still numbered. Before `start()`, it starts paused."""
        with self._lock:
            if not self.is_paused:
                self._set_paused(True)
                self._follow_schedule(now())

    def resume(self) -> None:
        with self._lock:
            if self.is_paused:
                self._set_paused(False)
                self._follow_schedule(now())

    def flush(self) -> None:
        """Bring the run folder up to date, but for a window that is open."""
        if using := self._using:
            _flush(using)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def advance(self, marker: Marker) -> None:
        with self._lock:
            if not (using := self._using) or using.watch.windows.is_switching:
                return
            if self._is_another_threads():
                message = "step() was called on another thread than the one with the open window, and was ignored."
                using.log.warn(STEP_ON_OTHER_THREAD, message)
                return
            moment, is_last = now(), bool(self._policy.turn and self._policy.turn.is_last)
            try:
                self._end_step(using, marker, moment, is_last)
                if is_last:
                    self._end_turns(using, moment)
            finally:  # a callback may raise, or stop the profile
                if self._using:
                    self._policy.take_turn(self._schedule(self.step_number))
                    self._follow_schedule(moment)
                    self._detach_between_windows(using, moment)

    def refuse_another_profiler(self) -> None:
        if self._window and self._window.holds_the_profiler:
            raise ProfilerBusy("torch's profiler cannot start while a stepscope profile is recording; stop that first")

    def abandon(self) -> None:
        """In a forked child, let go of the parent's recording."""
        self._using, self._lock = None, threading.RLock()

    def stop_at_exit(self) -> None:
        if (using := self._using) and self._is_another_threads():  # a daemon's tracer sees the pause
            self.pause()
            deadline = time.monotonic() + _WAIT_FOR_DAEMON_SECONDS
            while self._window and (using.watch.windows.is_switching or time.monotonic() < deadline):
                time.sleep(0.01)
        if not self._is_another_threads():
            self.stop()

    @shielded
    def _alone(self, start_or_stop: Callable[[], None]) -> None:
        with self._lock:
            before, self._starting_or_stopping = self._starting_or_stopping, get_ident()
            try:
                start_or_stop()
            finally:
                self._starting_or_stopping = before

    def _start(self) -> None:
        runtime.claim_profiler(self.only_watches)
        try:
            turn = self._schedule(self.step_number)
            self.folder = self._make_folder()
            start, folder = now(), str(self.folder.resolve())
            owner = runtime.Runtime.active or runtime.Runtime(folder, tell=warn)
            recorder = owner.join(self, folder, warn)
        except BaseException:
            runtime.release_profiler()
            raise
        assert current.watch
        self._using = using = _Running(owner, current.watch, recorder, recorder.log)
        self.windows, self._error_at_start, using.log.share = [], id(sys.exception()), _SHARE
        using.log.add(("facts", program.facts(None)))
        using.watch.resume()
        using.watch.windows.profile = WindowClient(
            self._policy, using.log, self._window_opened, self._closed, self._failed, lambda: self.step_number
        )
        self._policy.take_turn(turn, is_fresh=True)
        if self.is_paused:
            self._set_paused(True)
        using.watch.held_up_since(start := max(start, recorder.start_ns))
        self._follow_schedule(start)
        if turn and not self.is_paused and is_mid_flight():
            message = "No window can open during backward or CUDA graph capture, so it waits for the next step()."
            using.log.warn(STARTED_MID_FLIGHT, message)

    def _stop(self) -> None:
        if not (using := self._using):
            return
        if self._is_another_threads():
            raise StepscopeError("a profile with an open window must be stopped on the thread that opened it")
        if self._window and is_mid_flight():
            raise StepscopeError("a profile cannot be stopped during backward, or while a CUDA graph is captured")
        if id(error := sys.exception()) != self._error_at_start:
            using.watch.note_error(error, is_fatal=True)
        try:
            self._policy.take_turn(None)
            if self._window:
                using.watch.windows.close(now(), "exit")
            if using.is_in_a_job:
                using.watch.device.catch_up()
                using.log.add(("facts", program.facts(using.watch.device.index)))
        finally:
            self._using, self._policy.is_paused, using.watch.windows.profile = None, False, None
            using.runtime.leave()
            runtime.release_profiler()

    @shielded
    def _set_paused(self, is_paused: bool) -> None:
        self._policy.is_paused = is_paused
        if (using := self._using) and using.is_in_a_job:
            using.watch.note_pause_boundary(using.log)
        elif using and is_paused:
            using.watch.pause()
        elif using:
            using.watch.resume()

    @shielded
    def _end_step(self, using: _Running, marker: Marker, moment: int, is_last: bool) -> None:
        if self._step_range is not None:
            profiler.end_range(self._step_range)
            self._step_range = None
        using.watch.mark_step(marker, moment)
        self.step_number += 1
        if (window := self._window) and window.is_open and window.end_step(is_last):
            using.watch.held_up_since(moment)

    def _end_turns(self, using: _Running, moment: int) -> None:
        self._policy.end_window(is_open=self._window is not None)
        self._follow_schedule(moment)
        try:
            self._turns_ended()
        finally:
            using.watch.held_up_since(moment)

    def _detach_between_windows(self, using: _Running, moment: int) -> None:
        if self._window:
            self._last_step_with_window = self.step_number
        elif self._using and kineto.cupti.is_attached and not self._may_open_a_window_soon():
            using.watch.windows.detach(moment)

    def _follow_schedule(self, moment: int) -> None:
        """Close and open windows as the policy wants. The job has been waiting since `moment`."""
        if not (using := self._using) or using.watch.windows.is_switching or is_mid_flight():
            return
        if not self._is_another_threads():
            using.watch.windows.close_if_due(moment)
            self._deliver(moment)  # a callback may pause the profile, or stop it
            if self._using:
                using.watch.windows.open_if_due(moment)
            self._begin_step_range()
            if self._is_stop_due:
                self.stop()

    def _closed(self, window: ProfilerWindow) -> None:
        self._step_range = None
        if not (using := self._using):
            return
        if using.recorder.sampler.others_run_user_code:
            window.note(other_threads=True)
        if window.ended_by == "events" and window.settings:
            limit = f"about {window.settings.max_events:,.0f} events"
            using.log.warn(
                WINDOW_FULL, f"A window reached {limit} and closed early. Use a schedule, or raise max_events."
            )
        if window.has_collected:
            if using.is_in_a_job:
                window.copy_to(using.watch.recorder.log)
            self.windows.append(window)
            self._undelivered.append(window)

    def _deliver(self, moment: int) -> None:
        while self._undelivered:
            using = self._using
            try:
                self._window_closed(self._undelivered.pop(0))
            finally:
                if using:
                    using.watch.held_up_since(moment)

    def _is_another_threads(self) -> bool:
        return (window := self._window) is not None and window.thread != get_ident()

    @shielded
    def _begin_step_range(self) -> None:
        window = self._window
        if window and window.ranges and window.settings and window.settings.step_ranges and not self._step_range:
            self._step_range = window.ranges.begin(f"ProfilerStep#{self.step_number}")


@shielded
def _flush(using: _Running) -> None:
    using.watch.recorder.log.flush()
    using.log.flush()


for _entry in (Session.start, Session.stop, Session.step, Session.pause, Session.resume):
    hide_from_compiler(_entry, callees_too=True)
