"""The process's one profiler: its settings, its two flags, and what it has recorded."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from stepscope.capture import current
from stepscope.capture.session import warn
from stepscope.capture.signals import shielded
from stepscope.compat.mxnet import scopes
from stepscope.compat.mxnet.aggregates import Aggregates, Figures
from stepscope.compat.mxnet.base import MXNetError
from stepscope.compat.mxnet.config import Config, config_of_environment
from stepscope.compat.mxnet.records import Records, Source
from stepscope.compat.mxnet.session import FlagSession, annotate_run
from stepscope.compat.mxnet.trace_file import TraceFile
from stepscope.contract.errors import StepscopeError

if TYPE_CHECKING:
    from stepscope.compat.mxnet.storage import Storage


class Profiler:
    """A profile lasts from a first `run()` to `finish()`. User objects from before it belong to it."""

    def __init__(self) -> None:
        self.begin_anew(config_of_environment())

    def begin_anew(self, config: Config) -> None:
        self.lock = threading.RLock()
        self.config = config
        self._is_running = self._is_paused = False
        self._session: FlagSession | None = None
        self._file: TraceFile | None = None
        self._storage: Storage | None = None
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
            with contextlib.suppress(OSError):  # writing it will fail too, and say why
                if self._file.path.is_file():
                    self._file.path.unlink()

    def run(self) -> None:
        with self.lock:
            if self._session is None:
                self._session, self._finished = FlagSession(self.config, self._finish_at_exit).start(), None
                self._session.add_earlier(self._unwritten)
                scopes.continue_in_new_profile()
            self._set_flags(is_running=True, is_paused=False)

    def stop(self) -> None:
        self._set_flags(is_running=False, is_paused=True)

    def set_paused(self, is_paused: bool) -> None:
        with self.lock:
            self._set_flags(self._is_running, is_paused)

    def record(self, source: Source, start: int, amount: float) -> None:
        """For a user object, as it ends."""
        with self.lock:
            if not self._is_paused:
                self._unwritten.add(source, start, amount)
                self._aggregates.add(source, Figures(1, amount, amount, amount, amount))
                if current.watch:
                    annotate_run(current.watch.annotations, source, start, amount)

    @shielded
    def aggregates(self) -> Aggregates:
        """Up to now, or those of the profile that has just been finished."""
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
                self._session = self._storage = None
                self._file = self._file and TraceFile(self._file.path)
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

    def _write(self, session: FlagSession) -> None:
        from stepscope.compat.mxnet.storage import Storage
        from stepscope.compat.mxnet.windows import read_window

        self._storage = self._storage or Storage()
        while session.unread:
            trace, stretch = session.unread.pop(0)
            try:
                records = read_window(trace, stretch, self._storage, self._aggregates)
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
            if self._storage:
                self._storage.write_live_blocks(path)
        except OSError as error:
            self.warn_once(f"Cannot write {path} ({error.strerror}).")

    def _finish_at_exit(self) -> None:
        if self._session:  # a forked child has none
            try:
                self.dump(finished=True)
            except MXNetError:
                warn("A daemon thread was still recording at exit, so its operators since the last pause are lost.")
                self.dump(finished=False)


def _file_of(config: Config) -> TraceFile:
    return TraceFile(Path(config.filename or os.devnull).absolute())


the_profiler = Profiler()
current.after_fork.append(lambda: the_profiler.begin_anew(the_profiler.config))
