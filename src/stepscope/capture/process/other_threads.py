"""Reads other threads' stacks without letting those threads run meanwhile.

A frame that is held while its thread goes on keeps the program's tensors alive. Worse, on Python 3.11 making a frame
object can start a garbage collection, which can hand over the GIL, and `f_back` then reads freed memory. So collection
is held off, and every step is done by built-ins, among which threads never switch.
"""

import gc
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, compress
from operator import attrgetter, call
from types import CodeType, FrameType
from typing import Any

Position = tuple[CodeType, int]  # a function's code, and the offset of the instruction that it is at

_caller = attrgetter("f_back")
_position = attrgetter("f_code", "f_lasti")


def positions(is_wanted: Callable[[int], bool]) -> list[Position]:
    """Read the stacks of the threads whose ids pass `is_wanted`, which must be a built-in.

    For a single thread, the result is its stack from the inside out.
    """
    innermost: dict[int, FrameType] = {}
    frames: list[FrameType] = []
    found: list[Position] = []
    threads = filter(is_wanted, chain.from_iterable([innermost]))
    run_undisturbed(
        partial(list, map(innermost.update, map(call, [sys._current_frames]))),
        partial(frames.extend, map(innermost.__getitem__, threads)),
        partial(frames.extend, filter(None, map(_caller, frames))),
        partial(found.extend, map(_position, frames)),
        innermost.clear,
        frames.clear,
    )
    return found


def run_undisturbed(*steps: Callable[[], Any]) -> None:
    """Run the steps with no garbage collection and no switch of threads.

    Each step must be made of built-ins. Its iterators are lazy, and so see what the steps before have filled in.
    """
    was_enabled: list[bool] = []
    first: Iterable[Callable[[], Any]] = (partial(was_enabled.extend, map(call, [gc.isenabled])), gc.disable)
    try:
        list(map(call, chain(first, steps, compress([gc.enable], was_enabled))))
    except MemoryError:
        if any(was_enabled):
            gc.enable()
        raise


def line_at(code: CodeType, offset: int) -> int:
    """Return an instruction's line. The jump that ends a loop can have none, and gets the line before it."""
    earlier = [line for start, _, line in code.co_lines() if start <= offset and line]
    return earlier[-1] if earlier else code.co_firstlineno
