"""`stepscope.profile`. It holds its session and is none itself, so that it shows only what is documented."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from stepscope.api.sessions import ScheduledSession
from stepscope.capture.windows.schedules import cycle, schedule_of
from stepscope.contract.protocols import Window

if TYPE_CHECKING:
    from stepscope.api.loading import Profile


class profile:
    """Records the program into a run folder, in a `with` block or from `start()` to `stop()`.

    Every step is watched. `collectors` (by default `Operators()`) run throughout, or in the active steps of a
    `stepscope.cycle`; a schedule can also be a list of `(collectors, first step, step to stop before)`.
    `on_window` is called with each window once it has closed. `output` must be new or empty, unless `force`
    replaces the run in it; by default it is a new folder in `stepscope-runs`.
    """

    def __init__(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        collectors: Any = None,
        schedule: cycle | Iterable[tuple[Any, int, int]] | None = None,
        on_window: Callable[[Window], object] | None = None,
        force: bool = False,
    ) -> None:
        if on_window is not None and not callable(on_window):
            raise TypeError(f"on_window is a function that takes a window, not {on_window!r}")
        self._session = ScheduledSession(schedule_of(schedule, collectors), output, force, on_window)

    def start(self) -> Self:
        self._session.start()
        return self

    def stop(self) -> None:
        """Does nothing unless it is running."""
        self._session.stop()

    def step(self) -> None:
        """End a step."""
        self._session.step()

    def pause(self) -> None:
        """Count nothing until `resume()`. Steps are still numbered. Before `start()`, it starts paused."""
        self._session.pause()

    def resume(self) -> None:
        self._session.resume()

    def load(self) -> Profile:
        """The results so far, as `stepscope.load` gives them. A window that is still open is not among them."""
        return self._session.load()

    @property
    def folder(self) -> Path | None:
        return self._session.folder

    @property
    def step_number(self) -> int:
        """How many steps have ended."""
        return self._session.step_number

    @property
    def windows(self) -> list[Window]:
        """Those that have closed."""
        return [*self._session.windows]

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        if self.folder is None:
            return "<stepscope.profile, not started>"
        return f"<stepscope.profile of {self.step_number:,} steps in {self.folder}; .load() gives the results>"
