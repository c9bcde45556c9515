"""Finds the expression in the user's code that is behind a call."""

import os
import sys
import traceback
from collections import ChainMap, Counter
from collections.abc import Iterator
from functools import cache
from itertools import islice
from types import CodeType, FrameType

from stepscope.capture.process.user_code import is_ours, is_users
from stepscope.contract.trials import SeenCall, Site


class CallRegister:
    """Numbers the places that make each kind of call. Unlike lines, the numbers hold when the source is edited."""

    def __init__(self) -> None:
        self.calls: dict[tuple[str, Site | None], SeenCall] = {}
        self._places: Counter[str] = Counter()

    def note(self, name: str, subject: object = None) -> SeenCall:
        """Note the call under way. A library's methods of `subject`, such as its constructors, count as part of it."""
        frames = (each for each in _frames() if is_users(each.f_code.co_filename) or not _is_method_of(each, subject))
        caller = next(frames, None)
        site = current_site()
        if (name, site) not in self.calls:
            is_direct = caller is not None and is_users(caller.f_code.co_filename)
            is_torchs = caller is not None and str(caller.f_globals.get("__name__")).startswith("torch._")
            self.calls[name, site] = SeenCall(name, self._places[name], site, is_direct, is_torchs)
            self._places[name] += 1
        return self.calls[name, site]


def current_site() -> Site | None:
    return next(user_stack(), None)


def user_stack(constructing: object = None) -> Iterator[Site]:
    """Yield the user's calls that are under way, innermost first, without the constructors of `constructing`."""
    for frame in _frames():
        is_constructor = frame.f_code.co_name == "__init__" and _is_method_of(frame, constructing)
        if is_users(frame.f_code.co_filename) and not is_constructor:
            yield _site(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


def is_module_called_directly() -> bool:
    """Say whether the module's call that is under way comes from the user's own code."""
    callers = (each.f_code for each in _frames() if not str(each.f_globals.get("__name__")).startswith("torch."))
    return any(is_users(each.co_filename) for each in islice(callers, 1))


def format_stack() -> list[str]:
    """Stands in for torch's. Anomaly mode pays for every frame at every operator, and must not pay for ours."""
    return traceback.StackSummary.extract((frame, frame.f_lineno) for frame in _frames()).format()[::-1]


def user_variables() -> Iterator[tuple[str, object]]:
    """Yield the names and values of the variables of the user's functions that are under way."""
    for frame in _frames():
        if is_users(frame.f_code.co_filename):
            yield from list(frame.f_locals.items())


def user_variable(path: str) -> object:
    """Look a name such as `self.scores` up in the innermost of the user's frames that has it, or raise LookupError."""
    name, *attributes = path.split(".")
    frames = [each for each in _frames() if is_users(each.f_code.co_filename)]
    value = ChainMap(*(each.f_locals for each in frames), *(each.f_globals for each in frames))[name]
    for attribute in attributes:
        value = getattr(value, "__dict__", {})[attribute]
    return value


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if not is_ours(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _is_method_of(frame: FrameType, subject: object) -> bool:
    code = frame.f_code
    return subject is not None and code.co_argcount > 0 and frame.f_locals.get(code.co_varnames[0]) is subject


@cache
def _site(code: CodeType, file: str, offset: int) -> Site:
    """`file` is part of the cache's key, because equal code in two files compares equal."""
    line, end_line, _, end_byte = next(islice(code.co_positions(), offset // 2, None))
    return Site(os.path.abspath(file), line or 0, end_line or 0, end_byte or 0)
