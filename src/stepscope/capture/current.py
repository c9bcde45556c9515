"""The recording under way in this process, and `step`, `pause` and `resume`, which act on it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from stepscope.capture.process.log import now
from stepscope.contract.layout import Marker

if TYPE_CHECKING:  # the watch needs torch, and this module must not
    from stepscope.capture.watching.watch import Watch


class ActiveSession(Protocol):
    """What the runtime and the hooks need of a profile that is running."""

    gives_way: bool

    def advance(self, marker: Marker) -> None: ...
    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def stop(self) -> None: ...
    def stop_at_exit(self) -> None: ...
    def abandon(self) -> None: ...
    def refuse_another_profiler(self) -> None: ...


# The runtime sets both.
watch: Watch | None = None
session: ActiveSession | None = None


def step() -> None:
    """End a step here, in place of stepscope's own guess. Does nothing unless the program is being recorded."""
    if watch is None or watch.is_being_compiled():
        return
    if session is not None:
        session.advance(Marker.PROGRAM)
    else:
        watch.mark_step(Marker.PROGRAM, now())


def pause() -> None:
    """Count nothing until `resume()`. Calls do not nest, and do nothing unless the program is being recorded."""
    if watch is not None and not watch.is_being_compiled():
        if session is not None:
            session.pause()
        watch.pause()


def resume() -> None:
    """Carry on after `pause()`."""
    if watch is not None and not watch.is_being_compiled():
        if session is not None:
            session.resume()
        watch.resume()
