"""The recording under way in this process, if there is one. Only the runtime sets these names."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stepscope.capture.process.log import now
from stepscope.contract.layout import Marker

if TYPE_CHECKING:
    from stepscope.capture.api.session import Session
    from stepscope.capture.runtime import Runtime
    from stepscope.capture.watching.watch import Watch

runtime: Runtime | None = None
watch: Watch | None = None
session: Session | None = None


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
