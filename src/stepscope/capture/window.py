"""One window: torch's profiler and the tracer, started and stopped together."""

import _thread
import contextlib
import json
import os
import sys
import time
from collections.abc import Callable

from stepscope.capture import torch_internals
from stepscope.capture.log import EPOCH_NS, Log, now
from stepscope.capture.tracer import Tracer
from stepscope.store import layout


def _ahead_of_wall_clock() -> int:
    """torch stamps events by the wall clock. The tightest of a few readings is the least disturbed."""
    readings = [(now(), time.time_ns(), now()) for _ in range(9)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return (before + after) // 2 - wall


class Window:
    def __init__(
        self,
        log: Log,
        number: int,
        cuda_may_start: bool,
        check_limits: Callable[[], None],
        on_thread_start: Callable[[], None],
    ) -> None:
        self.number = number
        self.thread = _thread.get_ident()
        self.steps = 0
        self._log = log
        if sys.gettrace() is not None:
            log.notice(
                "lines_not_traced", "A debugger or coverage tool is tracing, so operators have no module or line."
            )
        self.tracer = Tracer(check_limits, on_thread_start)
        # Written at once, so that a kill in the next instant still shows that a window was lost.
        self.note(start_ns=now(), shift_ns=_ahead_of_wall_clock())
        log.flush()
        self._profiler = torch_internals.OperatorProfiler(cuda_may_start)
        self.start_ns = now()

    def close(self, moment: int, ended_by: str) -> None:
        try:
            self.tracer.stop()
            # A range that began in this window and ended in a later one would corrupt torch's memory.
            for user_range in list(self.tracer.open_ranges):
                torch_internals.end_range(user_range)
        finally:
            self._profiler.stop()
        self.note(end_ns=moment, ended_by=ended_by)
        if self._log.broken:
            return
        traced = self.tracer.result(EPOCH_NS)
        with open(self._path(layout.window_python), "w", encoding="utf-8", errors="replace") as file:
            file.write(json.dumps(traced, ensure_ascii=False))
        self._profiler.save(self._path(layout.window_trace))
        self.note(saved=os.path.exists(self._path(layout.window_trace)))
        self._log.flush()

    def note(self, **news: object) -> None:
        self._log.add(("windows", {"window": self.number, **news}))

    def _path(self, name: Callable[[int], str]) -> str:
        return os.path.join(self._log.folder, name(self.number))


def supersede(log: Log, number: int) -> None:
    log.add(("windows", {"window": number, "superseded": True}))
    log.flush()
    for name in (layout.window_trace, layout.window_python):
        with contextlib.suppress(OSError):
            os.remove(os.path.join(log.folder, name(number)))
