"""Opens and closes every window, as the policies ask, and only where that cannot harm the job."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from stepscope.capture.process import nvtx_ranges
from stepscope.capture.process.log import Log, now
from stepscope.capture.process.signals import get_ident, gettrace, shielded
from stepscope.capture.torch_internals import cuda, features, graph_captures, kineto, profiler
from stepscope.capture.torch_internals.program import is_in_backward
from stepscope.capture.windows import gpu_tracing
from stepscope.capture.windows.policies import CLOSE_STEPS, Automatic, Policy, Triggered, limit_reached
from stepscope.capture.windows.schedules import Turn
from stepscope.capture.windows.settings import can_trace_lines, has_room_for_a_window
from stepscope.capture.windows.step_detector import Progress, StepBoundary
from stepscope.capture.windows.triggers import Triggers
from stepscope.capture.windows.window import ProfilerWindow, is_mid_flight
from stepscope.contract.layout import WindowLimits
from stepscope.contract.warnings import PROFILER_YIELDED, WINDOW_WITHHELD

YIELDED = "it runs a profiler of its own"
SWITCHED_OFF = "its windows are switched off"

_CANNOT_WAIT = ("exit", "profiler")
_WAIT_FOR_ITS_THREAD_SECONDS = 0.5


class WindowListener(Protocol):
    """Hears from the controller of each window that opens, and of each wait that it causes."""

    def held_up_since(self, start: int) -> int:
        """Note that stepscope has kept the job waiting since `start`, and return the time."""

    def window_opened(self, window: ProfilerWindow) -> None: ...


@dataclass(eq=False)
class WindowClient:
    """A party that wants windows: the job, a trigger or a profile."""

    policy: Policy
    log: Log
    on_open: Callable[[ProfilerWindow], None] = lambda window: None  # called before the job goes on
    on_close: Callable[[ProfilerWindow], None] = lambda window: None
    failed: set[str] = field(default_factory=set)  # the collectors that are switched off
    step_number: Callable[[], int] = int
    why_no_shapes: str | None = None


class WindowController:
    """Runs one window at a time. While a profile runs the window is that profile's, and otherwise the job's."""

    def __init__(
        self, log: Log, listener: WindowListener, progress: Progress, limits: WindowLimits | None = None, run: str = ""
    ) -> None:
        """Without `limits` there is no job, and only a profile gets windows."""
        self.window: ProfilerWindow | None = None  # the one that is open
        self.profile: WindowClient | None = None
        self.why_off: str | None = None  # the reason why the job's own windows are off
        self.is_switching = False
        self._log, self._listener, self._progress = log, listener, progress
        self._automatic = Automatic(limits or WindowLimits(0, 0, 1, 0), self._progress)
        self.triggers = Triggers(run, log, Triggered(limits, self._progress)) if limits else None
        self._jobs = [WindowClient(self._automatic, log)] if limits else []
        if self.triggers:
            self._jobs.append(WindowClient(self.triggers.policy, log, self.triggers.opened, self.triggers.closed))
        self._owned: tuple[ProfilerWindow, WindowClient] | None = None  # open or prepared
        self._abandoned: dict[int, ProfilerWindow] = {}  # by the thread that has yet to let go of it
        self._holds: set[str] = set()
        self._withheld_with_cuda: bool | None = None
        self._steps_since_off = 0
        self._per_thread = threading.local()

    @property
    def profiles_window(self) -> ProfilerWindow | None:
        """The profile's window, whether open or only prepared."""
        owned = self._owned
        return owned[0] if owned and owned[1] is self.profile else None

    @property
    def may_refer_to_tensors(self) -> bool:
        return bool(self.window or self._abandoned)

    def open_at_start(self, is_importing: bool = False) -> None:
        """Open the opening window if it is safe. This is tried at torch's import, CUDA's start and a first forward."""
        if self._progress.steps or not self._automatic.is_due:
            return
        # Without the tracer nothing would limit an opening window.
        is_allowed = gpu_tracing.allows_opening(is_importing) and not gettrace() and can_trace_lines(self._log)
        self._automatic.offer_start(is_allowed or self._automatic.starts_at_once)
        self.open_if_due(now())
        self._automatic.offer_start(False)

    def end_opening(self) -> None:
        if self._automatic.end_opening():
            self.close_if_due(now())

    def step_ended(self, moment: int) -> int:
        """Act on the end of a step, and return the time, which is later than `moment` if the job was kept waiting."""
        progress = self._progress
        has_work = self._owned or kineto.cupti.is_attached or (self.triggers and self.triggers.policy.request)
        if self._automatic.is_idle and progress.steps > 1 and not (has_work or progress.growing_bytes):
            return moment  # nearly all steps of a job end here
        progress.is_on_a_gpu, owner, growth = cuda.is_in_use(), self._owned and self._owned[1], 1.0
        for client in self._jobs:
            if client.policy.step_ended() and client is owner and (window := self.window):
                window.end_step()
                growth = (window.steps + 1) / window.steps
                if client.policy is self._automatic and window.may_keep_tensors:
                    window.must_end_by = "memory"
        if progress.source[0] is StepBoundary.CALL:  # any sooner, the tracer could close the window early
            self._holds.add("call")
        if self.profile:
            return moment
        # The job's own window comes first, and a requested one lets the step pass that follows another's saving.
        is_own_ahead = bool(self.window) or self._automatic.is_about_to_open
        if owner:
            moment = self.close_if_due(moment, growth)
        # The program may not have chosen its GPUs while only a loader runs.
        if not (self.window or (progress.source[0] == StepBoundary.LOADER_ALONE and cuda.may_have_a_sleeping_device())):
            moment = self.open_if_due(moment, is_step_end=True, only_first=is_own_ahead)
        if self.why_off and not self.window:
            self._steps_since_off += 1
            if self.triggers:
                self.triggers.refuse(self.why_off)
            return self.detach(moment) if self._steps_since_off > CLOSE_STEPS else moment
        is_unneeded = kineto.cupti.is_attached and not any(client.policy.is_due_soon for client in self._jobs)
        return self.detach(moment) if is_unneeded else moment

    @shielded
    def open_if_due(self, moment: int, is_step_end: bool = False, only_first: bool = False) -> int:
        if self.window or self.is_switching:
            return moment
        for client in [self._owned[1]] if self._owned else self._clients()[: 1 if only_first else None]:
            if (turn := client.policy.turn_to_open(is_step_end)) and self._may_open(client, turn):
                moment = self._open(client, turn, moment)
                self.check()
                break
        return moment

    @shielded
    def close_if_due(self, moment: int, growth: float = 1) -> int:
        if not (owned := self._owned):
            return moment
        reason = owned[1].policy.reason_to_close(owned[0]) or self._reason_to_cut_short(*owned, moment, growth)
        return self.close(moment, reason) if reason else moment

    def check(self) -> None:
        """Close the window if it has to be cut short. This may be called from the middle of a step, and often."""
        if self._abandoned and not is_mid_flight() and (abandoned := self._abandoned.pop(get_ident(), None)):
            with graph_captures.held_off():  # a swap of tensors could otherwise be under way
                abandoned.let_go_and_measure()
        if (owned := self._owned) and (reason := self._reason_to_cut_short(*owned, moment := now(), 1)):
            self.close(moment, reason)

    @shielded
    def close(self, moment: int, ended_by: str) -> int:
        """Close the window, unless stopping torch's profiler is unsafe now, in which case `check` tries again later."""
        if not (owned := self._owned) or self.is_switching or is_mid_flight():
            return moment
        window, client = owned
        if window.is_open and window.thread != get_ident():
            return moment
        with self._switching(client) as is_safe:
            if self._owned is not owned or (window.is_open and not (is_safe or ended_by in _CANNOT_WAIT)):
                return moment
            try:
                if window.is_open:
                    window.close(moment, ended_by)
                else:
                    window.discard()
            finally:
                self.window = self._owned = None
            if window.ended_by:
                self._report(window, client)
        return self._listener.held_up_since(moment)

    def finish(self) -> None:
        self.close(now(), "exit")
        _supersede(self._automatic.conclude())
        if self.triggers:
            self.triggers.refuse("the program ended first")

    @shielded
    def hold(self, reason: str) -> None:
        """Keep the job's windows closed until `release`. `reason` is how the open one is said to have ended."""
        self._holds.add(reason)
        self._close_from_any_thread(must_be_gone=reason == "profiler")

    @shielded
    def release(self, reason: str) -> None:
        self._holds.discard(reason)
        if not self.profile:
            self.open_if_due(now())

    def call_begins(self) -> None:
        """Open a due window as a server's call begins. It closes as the call ends, since the thread may end with it."""
        self._holds.discard("call")
        if not self.profile:
            self.open_if_due(now(), is_step_end=True)

    def call_ends(self, are_more_to_come: bool) -> None:
        if are_more_to_come:
            self._holds.add("call")
        if not self.profile:
            self.close(now(), "call")

    def yield_to_program(self) -> None:
        """Give way to a profiler that the program is starting, since two at once lose events and crash."""
        if self._automatic.is_due and not self.why_off:
            self._log.notice(
                PROFILER_YIELDED,
                "The program runs a profiler of its own, so stepscope's window gave way to it. Steps and stacks "
                "are still recorded; for operators, run `stepscope summary` on the program's trace.",
            )
        self.why_off, self._steps_since_off = YIELDED, 0
        self._close_from_any_thread(must_be_gone=True)
        if is_in_backward():  # no window can close there
            if self.window and not self.profiles_window:
                self._take_away(self.window)
            for window in self._abandoned.values():
                window.leave_this_node()
            kineto.end_abandoned()
        _supersede(self._automatic.conclude())

    def abandon(self) -> None:
        """In a forked child, let go of the parent's windows."""
        for window in self._abandoned.values():
            window.let_go()
        if self._owned:
            self._owned[0].abandon(is_forked=True)
            self._owned[0].let_go()
        self.window, self._owned, self.profile, self._abandoned, self._jobs = None, None, None, {}, []

    def look_from_sampler(self) -> bool:
        """Mute a window that overflows. One native call can run operators without end, unchecked by its own thread."""
        return (window := self.window) is not None and not self.is_switching and window.mute_if_overfull()

    def detach(self, moment: int) -> int:
        return self._listener.held_up_since(moment) if not self._owned and gpu_tracing.detach(self._log) else moment

    @property
    def has_idle_cupti(self) -> bool:
        """Whether CUPTI has been attached in vain for too long. The steps that were to detach it may never come."""
        is_due = self._automatic.is_due and not (self._owned or self._holds or self.why_off)
        patience = gpu_tracing.IDLE_SECONDS_BEFORE_A_WINDOW if is_due else gpu_tracing.IDLE_SECONDS
        is_ours_to_end = not (self.window or self.profiles_window) if self._owned else gpu_tracing.may_detach()
        return is_ours_to_end and gpu_tracing.idle_seconds() > patience

    def give_up_idle_cupti(self) -> None:
        """Take one step towards detaching. A prepared window goes first, since it collects a record of every launch."""
        if self._owned:
            self.close(now(), "pause")
        else:
            self.detach(now())

    def _clients(self) -> list[WindowClient]:
        if self.profile:
            return [self.profile]
        return [] if self._holds or self.why_off else self._jobs

    def _reason_to_cut_short(
        self, window: ProfilerWindow, client: WindowClient, moment: int, growth: float
    ) -> str | None:
        if client not in self._clients():
            if self.why_off:
                return "profiler" if self.why_off == YIELDED else "exit"
            return min(self._holds, default="exit")
        if client.policy.is_paused:  # a pause from another thread, or during backward, could not close it
            return "pause"
        if window.must_end_by or not (window.is_open and window.settings):
            return window.must_end_by
        lines = window.tracer.lines.callbacks if window.tracer else 0
        return limit_reached(window.settings, moment - window.start_ns, window.events, lines, growth)

    def _may_open(self, client: WindowClient, turn: Turn) -> bool:
        if is_mid_flight() or (self._owned and (turn.is_warmup or turn.collectors != self._owned[0].collectors)):
            return False
        self.check()
        if client is self.profile or self._owned:
            return True
        if self._log.broken or self._withholds(client) or not has_room_for_a_window(self._log):
            return False
        if not features.PROFILER.is_usable(self._log):
            self.why_off = SWITCHED_OFF
        elif profiler.is_on() or nvtx_ranges.nsight_traces_the_gpu():
            self.yield_to_program()
        return not self.why_off

    def _withholds(self, client: WindowClient) -> bool:
        if client.policy.is_asked_for:
            return False
        if self._withheld_with_cuda is cuda.is_in_use():  # nothing has changed since the last step
            return True
        if harm := gpu_tracing.why_not_unasked():
            self._withheld_with_cuda = cuda.is_in_use()
            self._log.notice(WINDOW_WITHHELD, f"No window was opened. {harm}")
        return harm is not None

    def _open(self, client: WindowClient, turn: Turn, moment: int) -> int:
        with self._switching(client) as is_safe:
            if not is_safe:
                return moment
            window = self._owned[0] if self._owned else self._new_window(client, turn)
            self._owned, window.thread = (window, client), get_ident()
            if not hasattr(self._per_thread, "exit_hook"):
                self._per_thread.exit_hook = _ThreadExitHook(self._thread_exits)
            if turn.is_warmup:
                window.prepare()
                return self._listener.held_up_since(moment)
            client.policy.opened()
            self.window, window.first_step = window, client.step_number()
            window.open(self.check, self._thread_started)
            client.on_open(window)
            moment = self._listener.held_up_since(moment)
            self._listener.window_opened(window)
            window.begin(moment)
            if window.has_failures and client is not self.profile:
                self.why_off = SWITCHED_OFF if window.is_timed else None
                window.must_end_by = "exit"
        return moment

    def _new_window(self, client: WindowClient, turn: Turn) -> ProfilerWindow:
        # Even asking whether there is a GPU wakes its driver.
        may_trace_gpu = client.policy.is_asked_for or cuda.driver_is_awake()
        failed = client.failed if client is self.profile else set()
        return ProfilerWindow(client.log, turn.collectors, failed, may_trace_gpu, client.why_no_shapes)

    def _report(self, window: ProfilerWindow, client: WindowClient) -> None:
        if window.has_kept_tensors:
            window.ended_by = "shapes" if window.ended_by == "memory" else window.ended_by
            for each in (*self._jobs, client):
                each.why_no_shapes = "with them torch would keep its temporaries in memory"
        _supersede(client.policy.closed(window))
        client.on_close(window)

    def _close_from_any_thread(self, must_be_gone: bool) -> None:
        """Wait briefly for the window's thread to close it. Only that one can, and it may be waiting for this one."""
        self.check()
        deadline = time.monotonic() + _WAIT_FOR_ITS_THREAD_SECONDS
        while (window := self.window) and window.thread != get_ident():
            if self.profiles_window:
                break
            if time.monotonic() > deadline and not self.is_switching:
                if must_be_gone:
                    self._take_away(window)
                break
            time.sleep(0.005)

    def _take_away(self, window: ProfilerWindow) -> None:
        if owned := self._owned:
            with self._switching(owned[1]):
                if self._owned is owned:
                    self.window, self._owned, self._abandoned[window.thread] = None, None, window
                    window.abandon(is_forked=False)
                    kineto.end_abandoned()
                    self._report(window, owned[1])

    @contextlib.contextmanager
    def _switching(self, client: WindowClient) -> Iterator[bool]:
        """Guard an opening or closing. Yield False if another thread captures a graph, which CUPTI might disturb."""
        with graph_captures.held_off():  # this also keeps other threads from switching
            self.is_switching = True
            try:
                yield client is self.profile or not cuda.is_any_capture_under_way()
            except Exception as error:
                client.log.failure("operator window", error)
                self.why_off = self.why_off or SWITCHED_OFF
                if self.window:
                    self.window.must_end_by = "exit"
            finally:
                self.is_switching = False

    def _thread_started(self) -> None:
        if self.window:
            self.window.note(other_threads=True)
        self.end_opening()  # the loop may be about to run on that thread, and could not close this window

    def _thread_exits(self) -> None:
        self.check()
        if self._owned and self._owned[0].thread == get_ident():
            self.close(now(), "exit")


def _supersede(windows: list[ProfilerWindow]) -> None:
    for window in windows:
        window.supersede()


class _ThreadExitHook:
    """Runs an action as a thread ends, by being kept in that thread's own storage."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._owner = action, (os.getpid(), get_ident())

    def __del__(self) -> None:
        # In a forked child, and when the controller is dropped, this runs on another thread than its own.
        if not sys.is_finalizing() and self._owner == (os.getpid(), get_ident()):
            self._action()
