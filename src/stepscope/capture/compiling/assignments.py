"""Finds the line of the user's code that changes an attribute or a global, on which a guard has failed."""

import dis
import re
import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType, FrameType, FunctionType

from stepscope.capture.process.user_code import innermost_user_frame, is_users
from stepscope.contract.compiled import Place

_GUARDED_NAME = re.compile(r"(?:[^=]*\.(?P<attribute>\w+)|G\['(?P<variable>\w+)'\])(?:\)\.item\(\))? (?:==|is) ")
_MOST_LINES = 3  # With more, none can be told for the right one.


def line_that_changes(guard: str | None) -> Place | None:
    if not (found := _GUARDED_NAME.match(guard or "")):
        return None
    if found["attribute"] == "training":
        return _last_line(("LOAD_METHOD", "LOAD_ATTR"), ("eval", "train"), tuple(_running()))
    stores = ("STORE_ATTR",) if found["attribute"] else ("STORE_GLOBAL", "STORE_NAME")
    return _last_line(stores, (found["attribute"] or found["variable"],), tuple(_running()))


@cache
def _last_line(instructions: tuple[str, ...], names: tuple[str, ...], running: tuple[CodeType, ...]) -> Place | None:
    """An earlier line of the same file usually gives the first value, as a constructor does."""
    lines = {
        (code.co_filename, each.positions.lineno, code.co_name)
        for outer in {*running, *_defined()}
        for code in _with_nested(outer)
        if code.co_name != "__init__" and any(name in code.co_names for name in names)
        for each in dis.get_instructions(code)
        if each.opname in instructions and each.argval in names and each.positions and each.positions.lineno
    }
    return max(lines) if 0 < len({line[:2] for line in lines}) <= _MOST_LINES else None


def _running() -> Iterator[CodeType]:
    frame: FrameType | None = sys._getframe()
    while frame := innermost_user_frame(frame):
        yield frame.f_code
        frame = frame.f_back


def _defined() -> Iterator[CodeType]:
    for namespace in users_modules():
        for value in list(namespace.values()):
            for each in list(vars(value).values()) if issubclass(type(value), type) else [value]:
                if type(each) is FunctionType and is_users(each.__code__.co_filename):
                    yield each.__code__


def users_modules() -> Iterator[dict[str, object]]:
    """Yield the globals of each. They are read so that a module which loads lazily stays unloaded."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), type(sys)):
            namespace = object.__getattribute__(module, "__dict__")
            if type(file := namespace.get("__file__")) is str and is_users(file):
                yield namespace


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _with_nested(each)
