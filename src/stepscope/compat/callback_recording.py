"""What the Trainer callback and the Lightning profiler share: a profile that never raises into the job."""

import contextlib
import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, Self

from stepscope.api.sessions import ScheduledSession
from stepscope.capture import current
from stepscope.capture.api.session import warn
from stepscope.capture.process.log import now, tell_user
from stepscope.capture.process.signals import shielded
from stepscope.capture.torch_internals import profiler
from stepscope.capture.torch_internals.program import place_among_ranks
from stepscope.capture.windows.collectors import Operators
from stepscope.capture.windows.schedules import always, cycle, schedule_of
from stepscope.capture.windows.settings import Trace
from stepscope.contract import layout
from stepscope.launch.folder import is_free_for

Output = str | os.PathLike[str] | None


class _Memory(Trace):
    name = "Memory"


# The windows of `stepscope run`.
_MOST_EVENTS = 200_000
_OPERATORS = Operators(max_events=_MOST_EVENTS)
_MEMORY = _Memory(memory=True, lines=True, owners=True, only_memory=True, max_events=_MOST_EVENTS)


class _Profile(ScheduledSession):
    def start(self) -> Self:
        if profiler.is_on():
            self._schedule, self.only_watches = always(()), True
        return super().start()

    def refuse_another_profiler(self) -> None:
        """The job's own profiler comes first. Steps are still watched."""
        self._schedule = always(())
        self._policy.take_turn(None)
        self._follow_schedule(now())


def stop_unfinished() -> None:
    """That of a training which ended in an exception, if there is one."""
    if isinstance(current.session, _Profile):
        current.session.stop()


class CallbackRecording:
    def __init__(self, output: Output, collectors: Any, schedule: Any) -> None:
        if schedule is None and collectors is None:
            schedule = [(_MEMORY, 2, 3), (_OPERATORS, 5, 8)]
        elif schedule is None:
            schedule = cycle(skip=5, active=3)
        elif isinstance(schedule, Iterator):
            schedule = list(schedule)
        schedule_of(schedule, collectors)  # a mistake shows here, and not once training has begun
        self.folder: Path | None = None
        self._output, self._collectors, self._schedule = output, collectors, schedule
        self._profile: _Profile | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Trainers are pickled to start ranks, and copied."""
        return vars(self) | {"_profile": None}

    @shielded
    def start(self, parent: Output) -> None:
        """Does nothing if the job is being recorded already."""
        with self._guarding():
            stop_unfinished()
            if current.watch is None:
                wanted = Path(self._output or Path(parent or ".", "stepscope")).expanduser().resolve()
                self._profile = _Profile(schedule_of(self._schedule, self._collectors), _first_free(wanted))
                self._profile.gives_way = True
                self.folder = self._profile.start().folder
                if not place_among_ranks().get("rank"):
                    tell_user(f"recording to {self.folder}")

    @shielded
    def step(self) -> None:
        if self._profile:
            with self._guarding():
                self._profile.advance(layout.Marker.CALLBACK)

    @shielded
    def stop(self) -> None:
        with self._guarding():
            if self._profile:
                self._profile.stop()
            self._profile = None

    @contextlib.contextmanager
    def _guarding(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failed, self._profile = self._profile, None
            with contextlib.suppress(Exception):
                if failed:
                    failed.stop()
            warn(f"The recording failed and was switched off ({error}). The program goes on.")


def _first_free(wanted: Path) -> Path:
    place = place_among_ranks() or {"rank": 0, "world_size": 1}
    names = (wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}") for number in count(1))
    return next(name for name in names if is_free_for(name, **place))
