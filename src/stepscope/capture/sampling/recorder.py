"""The part of a process's recording that needs no torch: its log, stacks, memory and garbage collections."""

import contextlib
import gc
import os
import sys
from collections.abc import Callable
from functools import partial
from itertools import repeat
from operator import itemgetter
from time import perf_counter_ns
from types import CodeType
from typing import Any

from stepscope.capture.process import footprint
from stepscope.capture.process.log import EPOCH_NS, Log, now, tell_user
from stepscope.capture.process.user_code import innermost_user_frame, site_of
from stepscope.capture.sampling.gil import SwitchInterval
from stepscope.capture.sampling.journal import LauncherLink, release
from stepscope.capture.sampling.sampler import Sampler
from stepscope.contract import layout
from stepscope.contract.machine import cpu_name, granted_cores

# Workers are restarted every epoch, and later ones do what the first did.
_MOST_WORKERS = 32
_BYTES_OF_A_WORKER = 2 << 20  # about half an hour of samples


def process_folder(run: str, pid: int) -> str:
    return os.path.join(run, layout.PROCESSES, layout.process_name(pid))


class Recorder:
    """Writes nothing until it is started, so that a job's many helper processes leave no trace."""

    def __init__(
        self, run: str, interval: SwitchInterval, tell: Callable[[str], None], launcher: LauncherLink | None = None
    ) -> None:
        self.run = run
        self.started = False
        self.samples = True  # A timed trial does without, so that nothing interrupts it.
        self.on_start: Callable[[], None] | None = None
        folder = first_choice = process_folder(run, os.getpid())
        while os.path.exists(folder):  # exec keeps the process id, and the system reuses them
            folder = f"{first_choice}-{now()}"
        self.log = Log(os.path.join(folder, layout.LOG), tell)
        self.segment_bytes: int | None = None
        if launcher:
            launcher.allow_reading()
            self.log.ending = os.path.join(run, layout.ENDING)
        self.sampler = Sampler(self.log, interval)
        self._launcher = launcher
        self._collection_callbacks = _collection_callbacks(self.log)
        self._settings: set[tuple[object, ...]] = set()
        self.start_ns = now()
        facts = {"pid": os.getpid(), "start_ns": self.start_ns, "python_version": sys.version.split()[0]}
        self.log.add(("facts", facts | {"executable": sys.executable}))

    def start(self) -> None:
        if self.started:
            return
        self.started = True
        self.log.add(("facts", {"cpu_name": cpu_name(), "cores": granted_cores()}))
        self.log.flush()
        if self._launcher and not self.log.broken:
            self.log.journal = self._launcher.new_journal(self.log.path)
            if self.log.journal is not None:  # Without a launcher on this host, nobody would fold the segments.
                self.log.segment_bytes = self.segment_bytes or self.log.segment_bytes
                self.log.add(("facts", {"launcher": layout.process_name(self._launcher.pid or 0)}))
            self.log.flush()
        if self.on_start:
            self.on_start()
        self.resume()

    def resume(self) -> None:
        if self.samples:
            gc.callbacks.extend(self._collection_callbacks)
            self.sampler.start()

    def suspend(self, waits: bool = False) -> None:
        self.sampler.stop(waits)
        gc.callbacks[:] = [each for each in gc.callbacks if each not in self._collection_callbacks]

    def finish(self, waits: bool) -> None:
        """End the recording. With `waits`, also wait for the sampler's thread to end."""
        if self.started:
            self.started = False
            footprint.log_resident_memory(self.log)
            self.log.add(("facts", {"end_ns": now()}))
            self.suspend(waits)
            self.log.flush()
            journal, self.log.journal = self.log.journal, None
            if journal:
                release(journal)

    def abandon(self) -> None:
        """Stop without writing, in a forked child, where the log and its journal are still the parent's."""
        self.started, self.log.broken, self.log.journal = False, True, None
        self.suspend()

    def note_setting(self, name: str, is_made_here: bool = False) -> None:
        """Log a setting that slows a whole program, with the user's current line if it `is_made_here`."""
        frame = innermost_user_frame(sys._getframe()) if is_made_here else None
        setting = (name, *(site_of(frame.f_code, frame.f_lineno) if frame else (None, None, None)))
        if setting not in self._settings and (frame or not is_made_here):
            self._settings.add(setting)
            self.log.add(("settings", setting))

    def new_worker_sampler(self, parent: int | None, loader: int, outermost: CodeType) -> Sampler | None:
        """Make a sampler for a DataLoader's worker, whose stacks go into the folder of the process that it serves."""
        if not self.samples:
            return None
        folder = os.path.join(process_folder(self.run, parent or 0), layout.WORKERS)
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder)
            if len(os.listdir(folder)) >= _MOST_WORKERS:
                return None
        except OSError:  # the parent is not recorded
            return None
        log = Log(os.path.join(folder, f"{os.getpid()}-{loader}.jsonl"), tell_user)
        log.ending, log.most_bytes = self.log.ending, _BYTES_OF_A_WORKER
        log.add(("facts", {"pid": os.getpid()}))
        return Sampler(log, self.sampler.interval, outermost)


def _collection_callbacks(log: Log) -> list[Callable[[str, dict[str, int]], object]]:
    """Make the callbacks that time garbage collections.

    They are made of built-ins alone, since Python code would run signal handlers, whose errors the collector drops.
    Each is called with "start" or "stop", and the details. The first keeps those. The second reads the property of that
    name, which draws the next item from an endless iterator.
    """
    seen: dict[str, Any] = {"began": now()}
    clock = map(EPOCH_NS.__add__, iter(perf_counter_ns, None))
    began, details = (map(itemgetter(key), repeat(seen)) for key in ("began", "stop"))
    records = zip(repeat("collections"), zip(began, clock, map(itemgetter("generation"), details), strict=False))
    starts, stops = map(seen.__setitem__, repeat("began"), clock), map(log.add, records)
    timer = type("Timer", (), {"start": property(partial(next, starts)), "stop": property(partial(next, stops))})()
    return [seen.__setitem__, partial(getattr, timer)]
