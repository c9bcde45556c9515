"""The recording under way in this process, if there is one."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepscope.capture.watch import Watch

watch: Watch | None = None


def step() -> None:
    """End a step here, in place of stepscope's own guess. Does nothing unless the program is being recorded."""
    if watch is not None:
        watch.mark_step()
