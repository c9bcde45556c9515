"""The process's one MXNet profiler: its settings, its flags `running` and `paused`, and what it has recorded.

Operators are recorded in windows, which are open while the flags allow it. Their traces are read when the program asks
for results.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from stepscope.api.recording import SavedSession
from stepscope.capture import current
from stepscope.capture.api.session import warn
from stepscope.capture.process.forks import after_fork
from stepscope.capture.process.log import now
from stepscope.capture.process.signals import shielded
from stepscope.capture.watching.annotation_log import AnnotationLog
from stepscope.capture.windows.schedules import Turn
from stepscope.capture.windows.window import ProfilerWindow
from stepscope.compat.mxnet import scopes
from stepscope.compat.mxnet.aggregates import Aggregate, Aggregates
from stepscope.compat.mxnet.base import MXNetError
from stepscope.compat.mxnet.config import Config, SavedWindow, config_of_environment
from stepscope.compat.mxnet.records import RecordKind, Records, Series, TraceFile
from stepscope.contract.errors import StepscopeError
from stepscope.contract.layout import AnnotationKind

if TYPE_CHECKING:
    from stepscope.compat.mxnet.trace_reader import LiveBlocks


class ProfilerState:
    """A profile lasts from a first `run()` to a finishing `dump()`, and includes user objects from before it."""

    def __init__(self) -> None:
        self.begin_anew(config_of_environment())

    def begin_anew(self, config: Config) -> None:
        self.lock = threading.RLock()
        self.config = config
        self._is_running = self._is_paused = False
        self._session: _FlagSession | None = None
        self._file: TraceFile | None = None
        self._live_blocks: LiveBlocks | None = None
        self._unwritten = Records()
        self._aggregates = Aggregates()
        self._finished: Aggregates | None = None
        self._warned: set[str] = set()

    @shielded
    def configure(self, config: Config) -> None:
        with self.lock, self._session.between_windows() if self._session else contextlib.nullcontext():
            if self.config.aggregate_stats and not config.aggregate_stats:
                self._aggregates.clear()
            self.config, self._finished = config, None
            self._file = _file_of(config)
            if self._session:
                self._session.config = config
            with contextlib.suppress(OSError):  # Writing it will fail too, and say why.
                if self._file.path.is_file():
                    self._file.path.unlink()

    def run(self) -> None:
        with self.lock:
            if self._session is None:
                self._session, self._finished = _FlagSession(self.config, self._finish_at_exit).start(), None
                self._session.add_earlier(self._unwritten)
                scopes.continue_in_new_profile()
            self._set_flags(is_running=True, is_paused=False)

    def stop(self) -> None:
        self._set_flags(is_running=False, is_paused=True)

    def set_paused(self, is_paused: bool) -> None:
        with self.lock:
            self._set_flags(self._is_running, is_paused)

    def record(self, series: Series, start: int, amount: float) -> None:
        """Add the record of a task, frame, event, counter or marker, unless the profiler is paused."""
        with self.lock:
            if not self._is_paused:
                self._unwritten.add(series, start, amount)
                self._aggregates.add(series, Aggregate(1, amount, amount, amount, amount))
                if current.watch:
                    _log_annotation(current.watch.annotations, series, start, amount)

    @shielded
    def aggregates(self) -> Aggregates:
        """Return the statistics so far, or those of the profile that has just been finished."""
        with self.lock:
            if self._session:
                with self._session.between_windows():
                    self._write(self._session)
            return self._aggregates if self._finished is None else self._finished

    @shielded
    def dump(self, finished: bool) -> None:
        with self.lock:
            if not (session := self._session):
                if self._finished is None:
                    raise MXNetError("there is nothing to dump: call set_state('run') first")
                return
            if finished:
                try:
                    session.stop()
                except StepscopeError as error:
                    raise MXNetError(f"dump() cannot finish the profile: {error}") from None
            with session.between_windows():
                self._write(session)
                self._write_live_blocks()
            if finished:
                self._session = self._live_blocks = None
                self._file = TraceFile(self._file.path) if self._file else None
                self._finished, self._aggregates, self._is_running = self._aggregates, Aggregates(), False

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _set_flags(self, is_running: bool, is_paused: bool) -> None:
        with self.lock:
            self._is_running, self._is_paused = is_running, is_paused
            if self._session:
                self._session.follow(is_running, is_paused)

    def _write(self, session: _FlagSession) -> None:
        # The import is late because it loads NumPy and msgspec into the job.
        from stepscope.compat.mxnet.trace_reader import LiveBlocks, read_window

        self._live_blocks = self._live_blocks or LiveBlocks()
        while session.unread:
            trace, window = session.unread.pop(0)
            try:
                records = read_window(trace, window, self._live_blocks, self._aggregates)
            except (OSError, StepscopeError) as error:
                warn(f"A window's operators are left out, because its trace could not be read: {error}")
            else:
                self._append(records)
        records, self._unwritten = self._unwritten, Records()
        self._append(records)

    def _append(self, records: Records) -> None:
        self._file = self._file or _file_of(self.config)
        try:
            self._file.append(records)
        except OSError as error:
            self.warn_once(f"Cannot write {self._file.path} ({error.strerror}). The run folder holds the profile.")

    def _write_live_blocks(self) -> None:
        path = Path(f"{self.config.gpu_memory_profile_filename_prefix}-pid_{os.getpid()}.csv")
        try:
            if self._live_blocks:
                self._live_blocks.write_csv(path)
        except OSError as error:
            self.warn_once(f"Cannot write {path} ({error.strerror}).")

    def _finish_at_exit(self) -> None:
        if self._session:  # A forked child has no session.
            try:
                self.dump(finished=True)
            except MXNetError:
                warn("A daemon thread was still recording at exit, so its operators since the last pause are lost.")
                self.dump(finished=False)


class _FlagSession(SavedSession):
    """The run folder's side of a profile. A window is open while the profiler is running and not paused."""

    def __init__(self, config: Config, at_exit: Callable[[], None]) -> None:
        super().__init__(self._turn_at)
        self._at_exit = at_exit
        self.config = config
        self.unread: list[tuple[Path, SavedWindow]] = []
        self._records_operators = True
        self._open_window = SavedWindow(config, 0, [])

    def stop_at_exit(self) -> None:
        try:
            self._at_exit()
        finally:
            super().stop_at_exit()

    def follow(self, is_running: bool, is_paused: bool) -> None:
        with self._lock:
            self._records_operators = is_running
            self._policy.take_turn(self._turn_at(self.step_number))
            if is_paused:
                self.pause()
            else:
                self.resume()
            self._follow_schedule(now())
            is_unwanted = is_paused or not is_running
            if self._window and is_unwanted != len(self._open_window.switches) % 2:
                self._open_window.switches.append(now())

    @contextlib.contextmanager
    def between_windows(self) -> Iterator[None]:
        """Close the open window, if this thread can. The time until the next one opens is not the program's."""
        with self._lock:
            moment = now()
            self._policy.take_turn(None)
            self._follow_schedule(moment)
            try:
                yield
            finally:
                self._policy.take_turn(self._turn_at(self.step_number))
                if self._using:
                    self._using.watch.held_up_since(moment)
                self._follow_schedule(now())
                self.flush()

    def add_earlier(self, records: Records) -> None:
        """Log records from before the start, in this folder only: a surrounding `stepscope run` already has them."""
        if self._using:
            log = AnnotationLog(self._using.log, lambda: None)
            for record in records:
                _log_annotation(log, *record)

    def _turn_at(self, step: int) -> Turn | None:
        collectors = self.config.collectors
        return Turn(collectors) if self._records_operators and collectors else None

    def _window_opened(self, window: ProfilerWindow) -> None:
        self._open_window = SavedWindow(self.config, now() - time.time_ns(), [])

    def _window_closed(self, window: ProfilerWindow) -> None:
        if window.trace:
            self.unread.append((window.trace, self._open_window))


def _log_annotation(log: AnnotationLog, series: Series, start: int, amount: float) -> None:
    if series.kind is RecordKind.COUNTER:
        log.count(series.name, series.domain, amount)
    else:
        kind = AnnotationKind.MARK if series.kind is RecordKind.MARKER else AnnotationKind.TASK
        log.add(kind, series.name, series.domain, start, start + int(amount))


def _file_of(config: Config) -> TraceFile:
    return TraceFile(Path(config.filename or os.devnull).absolute())


the_profiler = ProfilerState()
after_fork.append(lambda: the_profiler.begin_anew(the_profiler.config))
