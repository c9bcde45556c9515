"""Reads other threads' frames without letting those threads run meanwhile.

On Python 3.11, making a frame object can start a garbage collection, which can hand the GIL to the thread that owns
the frame. If it then returns from that frame, `f_back` reads freed memory. So collection is held off, and since the
program must not see that, everything in between is done by built-ins, among which threads never switch.
"""

import gc
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, compress
from operator import attrgetter, call
from types import FrameType
from typing import Any

_caller = attrgetter("f_back")


def _without_collecting(built_in: Callable[[], Any]) -> Any:
    was_enabled: list[bool] = []
    remember = partial(was_enabled.extend, map(call, [gc.isenabled]))
    in_turn: Iterable[Callable[[], Any]] = chain([remember, gc.disable, built_in], compress([gc.enable], was_enabled))
    return list(map(call, in_turn))[2]


def innermost_frames() -> dict[int, FrameType]:
    frames: dict[int, FrameType] = _without_collecting(sys._current_frames)
    return frames


def with_callers(innermost: Iterable[FrameType | None]) -> list[FrameType]:
    """For one frame, its stack from the inside out."""
    frames = list(filter(None, innermost))
    _without_collecting(partial(frames.extend, filter(None, map(_caller, frames))))  # reads the list as it grows
    return frames
