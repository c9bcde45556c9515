"""The run folder's side of a profile: windows that are open while MXNet's two flags say so."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stepscope.api.sessions import SavedSession
from stepscope.capture.annotation_log import AnnotationLog
from stepscope.capture.log import now
from stepscope.capture.schedules import Turn
from stepscope.capture.window import Window
from stepscope.compat.mxnet.config import Config
from stepscope.compat.mxnet.records import Kind, Records, Source
from stepscope.contract.layout import AnnotationKind


@dataclass
class Stretch:
    """One window, and what is needed to read its trace."""

    config: Config
    shift_ns: int
    # Only its own thread can close a window, and not in backward. These are the pauses and resumptions it outlived.
    switches: list[int] = field(default_factory=list)


class FlagSession(SavedSession):
    def __init__(self, config: Config, at_exit: Callable[[], None]) -> None:
        super().__init__(self._turn_at)
        self._at_exit = at_exit
        self.config = config
        self.unread: list[tuple[Path, Stretch]] = []
        self._records_operators = True
        self._stretch = Stretch(config, 0)

    def stop_at_exit(self) -> None:
        try:
            self._at_exit()
        finally:
            super().stop_at_exit()

    def follow(self, is_running: bool, is_paused: bool) -> None:
        with self._lock:
            self._records_operators = is_running
            self._policy.take_turn(self._turn_at(self.step_number))
            (self.pause if is_paused else self.resume)()
            self._follow_schedule(now())
            is_unwanted = is_paused or not is_running
            if self._window and is_unwanted != len(self._stretch.switches) % 2:
                self._stretch.switches.append(now())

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
        """To this folder alone: a `stepscope run` around the program has had them already."""
        if self._using:
            log = AnnotationLog(self._using.log, lambda: None)
            for record in records:
                annotate_run(log, *record)

    def _turn_at(self, step: int) -> Turn | None:
        collectors = self.config.collectors
        return Turn(collectors) if self._records_operators and collectors else None

    def _window_opened(self, window: Window) -> None:
        self._stretch = Stretch(self.config, now() - time.time_ns())

    def _window_closed(self, window: Window) -> None:
        if window.trace:
            self.unread.append((window.trace, self._stretch))


def annotate_run(log: AnnotationLog, source: Source, start: int, amount: float) -> None:
    if source.kind is Kind.COUNTER:
        log.count(source.name, source.domain, amount)
    else:
        kind = AnnotationKind.MARK if source.kind is Kind.MARKER else AnnotationKind.TASK
        log.add(kind, source.name, source.domain, start, start + int(amount))
