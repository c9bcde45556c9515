"""Lists the code of the user's functions, without running any of the program's own."""

import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType, FrameType, FunctionType, ModuleType

from stepscope.capture.process.user_code import innermost_user_frame, is_users
from stepscope.contract.compiled import plain_function


def users_modules() -> Iterator[dict[str, object]]:
    """Yield the globals of each. They are read so that a module which loads lazily stays unloaded."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")
            if type(file := namespace.get("__file__")) is str and is_users(file):
                yield namespace


def users_code() -> set[CodeType]:
    """Return what is running, what modules and their classes define, and all that is nested in those."""
    found: list[CodeType] = []
    frame: FrameType | None = sys._getframe()
    while frame := innermost_user_frame(frame):
        found.append(frame.f_code)
        frame = frame.f_back
    for namespace in users_modules():
        for value in list(namespace.values()):
            members = (
                list(type.__getattribute__(value, "__dict__").values()) if issubclass(type(value), type) else [value]
            )
            found += [each.__code__ for each in members if type(each) is FunctionType]
    for code in found:
        found += [each for each in code.co_consts if isinstance(each, CodeType)]
    return {code for code in found if is_users(code.co_filename)}


def qualified_name(file: str, line: int | None, name: str) -> str:
    """Add the class to a function's name. Dynamo's stacks have it bare, unlike Python's frames."""
    name = plain_function(name)
    return _functions_by_line(file).get((line, name), name) if is_users(file) else name


@cache
def _functions_by_line(file: str) -> dict[tuple[int | None, str], str]:
    own = (code for code in users_code() if code.co_filename == file)
    return {(line, code.co_name): code.co_qualname for code in own for _, _, line in code.co_lines()}
