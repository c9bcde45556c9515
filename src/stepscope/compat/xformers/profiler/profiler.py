"""Takes each scheduled class through its life, in the order that xformers does."""

import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import torch

from stepscope.capture.api.session import warn
from stepscope.capture.torch_internals.program import place_among_ranks
from stepscope.compat.xformers.profiler import entries, trace_files, trigger
from stepscope.compat.xformers.profiler.logs import logger
from stepscope.compat.xformers.profiler.memory_profiler import MemSnapshotsProfiler
from stepscope.compat.xformers.profiler.reports import Reports
from stepscope.compat.xformers.profiler.session import OnDemandSession
from stepscope.compat.xformers.profiler.sub_profilers import NsightProfiler, PyTorchProfiler, PyTorchProfiler_CUDAOnly
from stepscope.contract.errors import CollectorUnavailable, ProfilerBusy

__all__ = ["MemSnapshotsProfiler", "NsightProfiler", "PyTorchProfiler", "PyTorchProfiler_CUDAOnly", "_Profiler"]


class SecondProfiler(ProfilerBusy, ValueError):
    """xformers raises a `ValueError` for this."""


class _Profiler(OnDemandSession):
    """What `profile()` returns, and what each scheduled class is built with."""

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        schedule: Iterable[tuple[Any, int, int]],
        module: torch.nn.Module | None,
    ) -> None:
        super().__init__()
        self._first_entries = self._entries = entries.checked(schedule)
        if not self._entries:
            logger.warning("You gave an empty schedule, so no profiler will run and only steps are timed.")
        self.output_dir = Path(output_dir).absolute()
        self.output_dir.mkdir(parents=True, exist_ok=True)
        self.worker_name = trace_files.worker_name() if place_among_ranks() else ""
        self.module = weakref.ref(module) if module is not None else lambda: None
        self.summary: list[tuple[str, Any]] = []
        self.reports = Reports(self)
        self.entry: entries.ScheduleEntry | None = None  # the one that is on
        self._sub_profiler: Any = None
        self._unavailable: list[Any] = []

    @property
    def done_steps(self) -> int:
        return self.step_number

    @property
    def last_step(self) -> int:
        return self._entries[-1].end if self._entries else 0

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
            if exc_type is not KeyboardInterrupt:  # whoever interrupts does not want to wait for a measurement
                self.reports.complete()

    def __exit__(self, *exception: object) -> None:
        self.stop(*exception)

    def format_summary(self) -> str:
        if not self.summary:
            return ""
        width = max(len(title) for title, _ in self.summary)
        return "\n".join(["summary:", *(f"  {title:<{width}}: {value}" for title, value in self.summary)])

    def _create_output_filename(self, filename: str) -> Path:
        """A name for a scheduled class's file, which no other step or rank will use."""
        if not self.worker_name:
            return self.output_dir / f"{self.done_steps:06}_{filename}"
        folder = self.output_dir / Path(filename).stem
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{self.done_steps:06}_{self.worker_name}{Path(filename).suffix}"

    def _step_ended(self) -> bool:
        was_on = self.entry
        if was_on:
            self._sub_profiler.step()
            if self.done_steps >= was_on.end:
                self._exit_entry(None, None, None)
        if self.is_running and not self.entry:
            self._enter_due_entry()
        if self.done_steps == self.last_step:
            logger.info("xFormers profiler done. %s", self.format_summary())
        elif self.done_steps > self.last_step and trigger.is_triggered(self.output_dir, self.done_steps):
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
