"""The recording behind the Transformers callback and the Lightning profiler. It never raises into the job."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, Self

from stepscope.api.recording import ScheduledSession
from stepscope.capture import current
from stepscope.capture.api.session import warn
from stepscope.capture.process.log import now, tell_user
from stepscope.capture.process.signals import shielded
from stepscope.capture.torch_internals import profiler
from stepscope.capture.torch_internals.program import place_among_ranks
from stepscope.capture.windows.collectors import Operators
from stepscope.capture.windows.schedules import always, cycle, schedule_of
from stepscope.capture.windows.settings import MEMORY_WINDOW
from stepscope.contract import layout
from stepscope.contract.layout import DEFAULT_WINDOW
from stepscope.launch.folder import is_free_for

Output = str | os.PathLike[str] | None


# By default a callback opens the same windows as `stepscope run`.
_OPERATORS = Operators(max_events=DEFAULT_WINDOW.events)
_MEMORY = replace(MEMORY_WINDOW, max_events=DEFAULT_WINDOW.events)


class _CallbackSession(ScheduledSession):
    """A session that gives up its windows to the job's own profiler, and then only watches steps."""

    def start(self) -> Self:
        if profiler.is_on():
            self._schedule, self.only_watches = always(()), True
        return super().start()

    def refuse_another_profiler(self) -> None:
        """Close the window and open no more, where another session would raise."""
        self._schedule = always(())
        self._policy.take_turn(None)
        self._follow_schedule(now())


def stop_unfinished() -> None:
    """Stop the recording that an earlier training left running when it raised, if there is one."""
    if isinstance(current.session, _CallbackSession):
        current.session.stop()


class CallbackRecording:
    """Records each training into a new run folder. A failure is a warning, and ends the recording."""

    def __init__(self, output: Output, collectors: Any, schedule: Any) -> None:
        if schedule is None and collectors is None:
            schedule = [(_MEMORY, 2, 3), (_OPERATORS, 5, 8)]
        elif schedule is None:
            schedule = cycle(skip=5, active=3)
        elif isinstance(schedule, Iterator):
            schedule = list(schedule)
        schedule_of(schedule, collectors)  # This raises for a mistake now, and not once training has begun.
        self.folder: Path | None = None
        self._output, self._collectors, self._schedule = output, collectors, schedule
        self._session: _CallbackSession | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave the running session out, since trainers are copied, and pickled to start ranks."""
        return vars(self) | {"_session": None}

    @shielded
    def start(self, parent: Output) -> None:
        """Start recording, by default in `parent`, unless the job is being recorded already."""
        with self._guarding():
            stop_unfinished()
            if current.watch is None:
                wanted = Path(self._output or Path(parent or ".", "stepscope")).expanduser().resolve()
                self._session = _CallbackSession(schedule_of(self._schedule, self._collectors), _first_free(wanted))
                self._session.gives_way = True
                self.folder = self._session.start().folder
                if not place_among_ranks().get("rank"):
                    tell_user(f"recording to {self.folder}")

    @shielded
    def step(self) -> None:
        if self._session:
            with self._guarding():
                self._session.advance(layout.Marker.CALLBACK)

    @shielded
    def stop(self) -> None:
        with self._guarding():
            if self._session:
                self._session.stop()
            self._session = None

    @contextlib.contextmanager
    def _guarding(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failed, self._session = self._session, None
            with contextlib.suppress(Exception):
                if failed:
                    failed.stop()
            warn(f"The recording failed and was switched off ({error}). The program goes on.")


def _first_free(wanted: Path) -> Path:
    place = place_among_ranks() or {"rank": 0, "world_size": 1}
    names = (wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}") for number in count(1))
    return next(name for name in names if is_free_for(name, **place))
