"""Keeps Dynamo away from stepscope's code, and hears the calls of compiled code."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch as _torch

from stepscope.capture.process.patches import Patches

torch: Any = _torch  # much of what follows has no type stubs


class _WithOneMore:
    """Stands in for a compiled region's list of hooks, and yields ours after them."""

    def __init__(self, hooks: list[Any], one_more: Any) -> None:
        self._hooks, self._one_more = hooks, one_more
        self.append = hooks.append

    def __iter__(self) -> Iterator[Any]:
        return iter([*self._hooks, self._one_more])


def on_compiled_call(patches: Patches, owner: Any, name: str, enter: Callable[[object], Callable[[], None]]) -> None:
    """Run `enter(region)` before each call of compiled code, and what it returns after, both unseen by Dynamo.

    The patch is a property, so that it reaches regions that were compiled earlier, and leaves nothing in them.
    """

    def read(region: Any) -> _WithOneMore:
        return _WithOneMore(vars(region)[name], lambda: enter(region))

    def write(region: Any, hooks: list[Any]) -> None:
        vars(region)[name] = hooks

    for accessor in (read, write):
        hide_from_compiler(accessor, callees_too=True)
    setattr(owner, name, property(read, write))
    patches.on_undo(lambda: delattr(owner, name))


def compiled_call_arguments() -> object:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame and (frame.f_locals.get("args"), frame.f_locals.get("kwargs"))


def outermost_compiled_call() -> FrameType | None:
    frame, found = sys._getframe().f_back, None
    while frame:
        found = frame if frame.f_code.co_name == "compile_wrapper" else found
        frame = frame.f_back
    return found


def compiled_calls_under_way() -> int:
    """Count the calls of compiled code on this thread's stack."""
    frame: Any = sys._getframe()
    count = 0
    while frame := frame.f_back:
        count += frame.f_code.co_name == "compile_wrapper"
    return count


def hide_from_compiler(function: Any, *, callees_too: bool) -> None:
    """Have Dynamo skip a function's frames, and with `callees_too` those of all that it calls."""
    with contextlib.suppress(AttributeError):  # `features.COMPILER` reports a missing name
        frames = torch._C._dynamo.eval_frame
        callees = frames._FrameAction.SKIP if callees_too else frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees))
