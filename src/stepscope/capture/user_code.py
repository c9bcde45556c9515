"""Tells the user's own code from libraries, and from stepscope."""

import os
import re
import sys
from functools import cache
from types import CodeType, FrameType

from stepscope.library_paths import INSTALLED_OR_GENERATED

Site = tuple[str, int, str]  # file, line, function

_STEPSCOPE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_NOT_WRITTEN_BY_THE_USER = re.compile(INSTALLED_OR_GENERATED)


def is_ours(file: str) -> bool:
    return file.startswith(_STEPSCOPE)


@cache
def is_users(file: str) -> bool:
    if file.startswith("<") or is_ours(file):
        return file == "<stdin>" or file.startswith("<ipython") or (file == "<string>" and sys.argv[:1] == ["-c"])
    if file.startswith(_package_run_as_main()):
        return True
    torch_folder = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or _STANDARD_LIBRARY)
    is_library = file.startswith((_STANDARD_LIBRARY, torch_folder + os.sep))
    return not is_library and not _NOT_WRITTEN_BY_THE_USER.search(file)


def _package_run_as_main() -> tuple[str, ...]:
    """Under `-m`, that package is the user's program even if it is installed."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    package = spec.name.partition(".")[0] if spec else None
    if package is None or package == "torch" or package in sys.stdlib_module_names:
        return ()
    return tuple(folder + os.sep for folder in getattr(sys.modules.get(package), "__path__", ()))


def site_of(code: CodeType, line: int) -> Site:
    return file_name(code.co_filename), line, code.co_qualname


def file_name(file: str) -> str:
    """A notebook's cell has the path of a temporary file, and is known to its user as `In[2]`."""
    try:
        return str(sys.modules["IPython"].get_ipython().compile.format_code_name(file)[1])
    except (KeyError, AttributeError, TypeError):  # no IPython, none running, or not a cell
        return file


def innermost_user_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def crash_of(error: BaseException) -> tuple[str, str | None, int | None, str | None]:
    """Its class, and the user's innermost line. Its message is left out, since it can hold data."""
    place: tuple[str | None, int | None, str | None] = None, None, None
    entry = error.__traceback__
    while entry is not None:
        if is_users((code := entry.tb_frame.f_code).co_filename):
            place = site_of(code, entry.tb_lineno)
        entry = entry.tb_next
    return type(error).__name__, *place
