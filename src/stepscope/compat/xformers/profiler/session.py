"""The object that `profile()` returns. It takes each scheduled class through its life, in the order of xformers."""

import contextlib
import os
import socket
import weakref
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from stepscope.api.recording import SavedSession
from stepscope.capture.api.session import warn
from stepscope.capture.process.log import now
from stepscope.capture.process.signals import shielded
from stepscope.capture.torch_internals.program import place_among_ranks
from stepscope.capture.windows.schedules import Turn
from stepscope.capture.windows.settings import Trace
from stepscope.capture.windows.window import Collector, ProfilerWindow
from stepscope.compat.xformers.profiler.summary import LoggedSummary, logger
from stepscope.contract.errors import CollectorUnavailable, ProfilerBusy
from stepscope.contract.layout import Marker

_STEPS_BETWEEN_TRIGGER_CHECKS = 10

_OnClosed = Callable[[ProfilerWindow, Path], None]  # It is given the window and its trace.


class ScheduleEntry(NamedTuple):
    cls: Any
    begin: int
    end: int

    def delayed(self, steps: int) -> "ScheduleEntry":
        return ScheduleEntry(self.cls, self.begin + steps, self.end + steps)


class SecondProfiler(ProfilerBusy, ValueError):
    """Another profiler is running. xformers raises a `ValueError` for that, so this is one too."""


class _Profiler(SavedSession):
    """What `profile()` returns. Each scheduled class is built with it, and asks it to open and close a window."""

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        schedule: Iterable[tuple[Any, int, int]],
        module: torch.nn.Module | None,
    ) -> None:
        super().__init__(self._requested_turn)
        self._first_entries = self._entries = _checked_schedule(schedule)
        if not self._entries:
            logger.warning("You gave an empty schedule, so no profiler will run and only steps are timed.")
        self.output_dir = Path(output_dir).absolute()
        self.output_dir.mkdir(parents=True, exist_ok=True)
        self.worker_name = worker_name() if place_among_ranks() else ""
        self.module = weakref.ref(module) if module is not None else lambda: None
        self.logged_summary = LoggedSummary()
        self.entry: ScheduleEntry | None = None  # This is the entry that is on.
        self._sub_profiler: Any = None
        self._unavailable: list[Any] = []
        self.step_ended_ns = 0
        self._is_between_steps = False
        # These three describe the window that the scheduled class has asked for.
        self._collector: Collector | Trace | None = None
        self._until: int | None = None
        self._on_closed: _OnClosed | None = None

    @property
    def summary(self) -> list[tuple[str, Any]]:
        return self.logged_summary.entries

    @summary.setter
    def summary(self, entries: list[tuple[str, Any]]) -> None:
        self.logged_summary.entries = entries

    @property
    def done_steps(self) -> int:
        return self.step_number

    @property
    def last_step(self) -> int:
        return self._entries[-1].end if self._entries else 0

    @property
    def has_model_on_a_gpu(self) -> bool:
        return self._using is not None and self._using.watch.device.index is not None

    def start(self) -> Self:
        try:
            super().start()
        except ProfilerBusy as error:
            raise SecondProfiler(str(error)) from None
        try:
            self._enter_due_entry()
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self, exc_type: object = None, exc_val: object = None, exc_tb: object = None) -> None:
        if self.is_running:
            try:
                self._exit_entry(exc_type, exc_val, exc_tb)
            finally:
                super().stop()
            if exc_type is not KeyboardInterrupt:  # Whoever interrupts does not want to wait for a measurement.
                self.logged_summary.complete()

    def __exit__(self, *exception: object) -> None:
        self.stop(*exception)

    def format_summary(self) -> str:
        return str(self.logged_summary)

    def open_window(
        self, collector: Collector | Trace, on_closed: _OnClosed | None = None, until: int | None = None
    ) -> None:
        """Open a window, which lasts until `close_window()` or until `until` steps are done."""
        self._on_closed, self._until = on_closed, until
        self._request(collector)

    def close_window(self) -> None:
        self._request(None)

    @shielded
    def advance(self, marker: Marker) -> None:
        with self._lock:
            before = self.step_number
            super().advance(marker)
            if self.step_number == before or not (using := self._using):
                return
            self._is_between_steps = True
            try:
                if self._step_ended():
                    using.watch.held_up_since(self.step_ended_ns)
            finally:
                self._is_between_steps = False

    def _create_output_filename(self, filename: str) -> Path:
        """Return a name for a scheduled class's file that no other step or rank will use."""
        if not self.worker_name:
            return self.output_dir / f"{self.done_steps:06}_{filename}"
        folder = self.output_dir / Path(filename).stem
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{self.done_steps:06}_{self.worker_name}{Path(filename).suffix}"

    def _step_ended(self) -> bool:
        """Step, leave and enter scheduled classes. Return whether any ran, since that time is charged to no step."""
        was_on = self.entry
        if was_on:
            self._sub_profiler.step()
            if self.done_steps >= was_on.end:
                self._exit_entry(None, None, None)
        if self.is_running and not self.entry:
            self._enter_due_entry()
        if self.done_steps == self.last_step:
            logger.info("xFormers profiler done. %s", self.format_summary())
        elif self.done_steps > self.last_step and _is_triggered(self.output_dir, self.done_steps):
            logger.info("Triggered at step %d: the schedule runs again from the next step.", self.done_steps)
            self._entries = [entry.delayed(self.done_steps + 1) for entry in self._first_entries]
            self.summary = []
        return bool(was_on or self.entry)

    def _enter_due_entry(self) -> None:
        entry = next((each for each in self._entries if each.begin <= self.done_steps < each.end), None)
        if entry is None or entry.cls in self._unavailable:
            return
        name = getattr(entry.cls, "__name__", entry.cls)
        logger.info("Starting %s at step %d.", name, self.done_steps)
        self.entry = entry
        try:
            self._sub_profiler = entry.cls(self)
            self._sub_profiler.__enter__()
        except BaseException as error:
            self.entry = self._sub_profiler = None
            self.close_window()
            if not isinstance(error, CollectorUnavailable):
                raise
            self._unavailable.append(entry.cls)
            warn(f"{name} cannot work here: {error}. The program goes on without it.")

    def _exit_entry(self, *exception: object) -> None:
        sub_profiler, self._sub_profiler, self.entry = self._sub_profiler, None, None
        if sub_profiler is not None:
            try:
                sub_profiler.__exit__(*exception)
            finally:
                self.close_window()

    def _request(self, collector: Collector | Trace | None) -> None:
        with self._lock:
            self._collector = collector
            self._policy.take_turn(self._requested_turn(self.step_number), is_fresh=True)
            # A window that outlasted its step by an instant would make the next one count as disturbed.
            super()._follow_schedule(self.step_ended_ns if self._is_between_steps else now())

    def _requested_turn(self, step: int) -> Turn | None:
        if self._collector is None or (self._until is not None and step >= self._until):
            return None
        return Turn((self._collector,), is_last=step + 1 == self._until)

    def _follow_schedule(self, moment: int) -> None:
        self.step_ended_ns = moment
        super()._follow_schedule(moment)

    @shielded
    def _window_closed(self, window: ProfilerWindow) -> None:
        if self._on_closed and window.trace:  # If it has no trace, the session has already warned.
            self._on_closed(window, window.trace)


def worker_name() -> str:
    name = f"{socket.gethostname()}_{os.getpid()}"
    if place := place_among_ranks():
        return f"rank{place['rank']:0{len(str(place['world_size'] - 1))}}_{name}"
    return name


def _checked_schedule(schedule: Iterable[tuple[Any, int, int]]) -> list[ScheduleEntry]:
    """Sort a schedule's entries. A mistake raises `AssertionError` as in xformers, also under `python -O`."""
    entries = sorted((ScheduleEntry(cls, begin, end) for cls, begin, end in schedule), key=lambda entry: entry.begin)
    for entry in entries:
        if not 0 <= entry.begin < entry.end:
            raise AssertionError(f"an entry needs 0 <= begin < end, but has begin={entry.begin} and end={entry.end}")
    for earlier, later in pairwise(entries):
        if later.begin < earlier.end:
            raise AssertionError(
                f"steps {earlier.begin} to {earlier.end} overlap steps {later.begin} to {later.end}, "
                "and profilers that run together disturb each other"
            )
    return entries


def _is_triggered(output_dir: Path, done_steps: int) -> bool:
    """Whether someone has asked, with the file `trigger`, for the schedule to run again from this step.

    The rank that finds the file renames it for the next check, by when every rank can see that name.
    """
    if done_steps % _STEPS_BETWEEN_TRIGGER_CHECKS:
        return False
    with contextlib.suppress(OSError):
        (output_dir / "trigger").replace(_trigger_due_at(output_dir, done_steps + _STEPS_BETWEEN_TRIGGER_CHECKS))
    return os.path.exists(_trigger_due_at(output_dir, done_steps))


def _trigger_due_at(output_dir: Path, done_steps: int) -> Path:
    return output_dir / f"trigger.{done_steps:09}"
