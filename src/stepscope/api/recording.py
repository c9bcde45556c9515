"""Recording from Python: a session that has a run folder, and `stepscope.profile` around one.

The drop-ins subclass the sessions. `profile` only holds one, so that it shows nothing but what is documented.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from stepscope.capture.api.session import Session, warn
from stepscope.capture.process.log import tell_user
from stepscope.capture.process.signals import shielded
from stepscope.capture.torch_internals.compiler import hide_from_compiler
from stepscope.capture.torch_internals.program import place_among_ranks
from stepscope.capture.windows.policies import CLOSE_STEPS
from stepscope.capture.windows.schedules import Schedule, cycle, schedule_of
from stepscope.capture.windows.window import ProfilerWindow
from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.protocols import Window
from stepscope.launch import folder as folders
from stepscope.launch.scrubbing import scrub

if TYPE_CHECKING:
    from stepscope.api.reading import Profile

_SMALL_TRACE_BYTES = 1 << 16


class SavedSession(Session):
    def __init__(self, schedule: Schedule, output: str | os.PathLike[str] | None = None, force: bool = False) -> None:
        super().__init__(schedule)
        self._output = None if output is None else Path(output).expanduser()
        self._force = force

    def load(self) -> Profile:
        """The results so far, as `stepscope.load` gives them. A window that is still open is not among them."""
        if self.folder is None:
            raise StepscopeError("the profile has not been started, so it has no results")
        from stepscope.api.reading import load

        self.flush()
        return load(self.folder)

    def stop(self) -> None:
        was_running = self.is_running
        try:
            super().stop()
        finally:
            if was_running and self.folder and not self.is_running:
                _scrub_own_files(self.folder)

    def _make_folder(self) -> Path:
        script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "profile")
        manifest = {"git_commit": folders.git_commit(script.parent)}
        place = place_among_ranks()
        is_one_of_many = place.get("world_size", 1) > 1
        if self._output and is_one_of_many:
            return folders.join(self._output, **place, force=self._force, manifest=manifest).resolve()
        name = script.stem.strip("_") + (f"-rank{place['rank']}" if is_one_of_many else "")
        try:
            folder = folders.create(self._output, name, force=self._force, manifest=manifest)
        except StepscopeError as error:
            if self._output:
                raise
            warn(f"{error}; a temporary one is used")
            folder = folders.create(Path(tempfile.mkdtemp(prefix="stepscope-")), name, force=False, manifest=manifest)
        if self._output is None:
            tell_user(f"recording to {folder}")
        return folder.resolve()


@shielded
def _scrub_own_files(run: Path) -> None:
    own = layout.process_name(os.getpid())
    for process in run.glob(f"{layout.PROCESSES}/*"):
        if f"{process.name}-".startswith(f"{own}-"):
            scrub(process)


hide_from_compiler(SavedSession.stop, callees_too=True)


class ScheduledSession(SavedSession):
    def __init__(
        self,
        schedule: Schedule,
        output: str | os.PathLike[str] | None = None,
        force: bool = False,
        on_window: Callable[[ProfilerWindow], object] | None = None,
    ) -> None:
        super().__init__(schedule, output, force)
        self._on_window = on_window

    def start(self) -> Self:
        ended = self.step_number
        if not self.is_running:
            self.step_number = 0
        try:
            return super().start()
        except StepscopeError:
            self.step_number = ended
            raise

    def _may_open_a_window_soon(self) -> bool:
        return any(self._schedule(self.step_number + ahead) for ahead in range(CLOSE_STEPS + 1))

    def _window_closed(self, window: ProfilerWindow) -> None:
        if _opened_in_vain(window):
            self.windows.remove(window)
            window.supersede()
        elif self._on_window:
            self._on_window(window)


def _opened_in_vain(window: ProfilerWindow) -> bool:
    """Nothing tells that a loop's last `step()` is the last, so it may open a window that gets no work."""
    if window.steps or window.ended_by != "exit" or not window.first_step or not window.trace:
        return False
    if window.trace.stat().st_size > _SMALL_TRACE_BYTES:
        return False
    text = window.trace.read_bytes()
    return not any(category in text for category in (b'"cpu_op"', b'"kernel"'))


class profile:
    """Records the program into a run folder, in a `with` block or from `start()` to `stop()`.

    Every step is timed. `collectors`, by default `Operators()`, record throughout, or in the active steps of a
    `stepscope.cycle`. An empty list only times the steps. A schedule can also be a list of
    `(collectors, first step, step to stop before)` that do not overlap. Steps count from 0. `on_window` is called with
    each window once it has closed.

    `output` must be new or empty, unless `force` replaces the run in it. By default it is a new folder in
    `stepscope-runs`. The ranks of an initialised process group may all name the same one.

    A window belongs to the thread that opened it, and has only that thread's operators. From another thread, `stop()`
    raises and `step()` is ignored with a warning. No window opens or closes during backward or the capture of a CUDA
    graph. Forked children and a loader's workers record nothing. A profile that is never stopped is saved at exit.
    Under `stepscope run`, the run gets the profile's windows too. A profile wakes a GPU's driver even if it records
    only the CPU, because no later profiler could otherwise see kernels.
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
        """Start recording."""
        self._session.start()
        return self

    def stop(self) -> None:
        """Stop recording. This does nothing unless the profile is running."""
        self._session.stop()

    def step(self) -> None:
        """End a step. A schedule needs this, and otherwise steps are found as under `stepscope run`."""
        self._session.step()

    def pause(self) -> None:
        """Count nothing until `resume()`. Steps are still numbered. Before `start()`, it starts paused."""
        self._session.pause()

    def resume(self) -> None:
        """Carry on after `pause()`, in a new window. Figures add up over all windows."""
        self._session.resume()

    def load(self) -> Profile:
        """The results so far, as `stepscope.load` gives them. A window that is still open is not among them."""
        return self._session.load()

    @property
    def folder(self) -> Path | None:
        """The run folder, once the profile has started."""
        return self._session.folder

    @property
    def step_number(self) -> int:
        """How many steps have ended."""
        return self._session.step_number

    @property
    def windows(self) -> list[Window]:
        """The windows that have closed."""
        return [*self._session.windows]

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        if self.folder is None:
            return "<stepscope.profile, not started>"
        return f"<stepscope.profile of {self.step_number:,} steps in {self.folder}; .load() gives the results>"
