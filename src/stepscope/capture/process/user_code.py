"""Tells the user's own code from libraries, and from stepscope."""

import contextlib
import os
import re
import sys
from functools import cache
from types import CodeType, FrameType

from stepscope.contract.compiled import plain_function
from stepscope.contract.criteria import INSTALLED_OR_GENERATED

Site = tuple[str, int, str]  # file, line, function

_STEPSCOPE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_NOT_WRITTEN_BY_THE_USER = re.compile(INSTALLED_OR_GENERATED)
_TOP_LEVEL = re.compile(rb"^[^/,\n]+", re.MULTILINE)


def is_ours(file: str) -> bool:
    return file.startswith(_STEPSCOPE)


def is_pythons(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and not _NOT_WRITTEN_BY_THE_USER.search(file)


@cache
def is_users(file: str) -> bool:
    if file.startswith("<") or is_ours(file):
        return file == "<stdin>" or file.startswith("<ipython") or (file == "<string>" and sys.argv[:1] == ["-c"])
    if file.startswith(_package_run_as_main()):
        return True
    torch_folder = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or _STANDARD_LIBRARY)
    is_library = file.startswith((_STANDARD_LIBRARY, torch_folder + os.sep))
    return not (is_library or _NOT_WRITTEN_BY_THE_USER.search(file) or _within_target(file))


@cache
def _within_target(file: str) -> str | None:
    """Return the file's path below the folder of `sys.path` into which `pip install --target` put it, if any."""
    if file.startswith(("<", _STANDARD_LIBRARY)) or _NOT_WRITTEN_BY_THE_USER.search(file):
        return None
    with contextlib.suppress(OSError):  # the working folder has been removed
        whole = os.path.abspath(file)
        for folder in [os.path.abspath(entry) + os.sep for entry in sys.path if type(entry) is str]:
            if whole.startswith(folder) and whole[len(folder) :].partition(os.sep)[0] in _installed_in(folder):
                return whole[len(folder) :]
    return None


@cache
def _installed_in(folder: str) -> set[str]:
    """List the top-level names that an installer put in a folder. The user's own files may lie beside them."""
    names: set[str] = set()
    with contextlib.suppress(OSError):
        for name in [name for name in os.listdir(folder) if name.endswith(".dist-info")]:
            with contextlib.suppress(OSError), open(os.path.join(folder, name, "RECORD"), "rb") as record:
                names.update(map(os.fsdecode, set(_TOP_LEVEL.findall(record.read()))))
    return names


def _package_run_as_main() -> tuple[str, ...]:
    """Return the folders of the package that `-m` runs, which is the user's program even if it is installed."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    package = spec.name.partition(".")[0] if spec else None
    if package is None or package == "torch" or package in sys.stdlib_module_names:
        return ()
    return tuple(folder + os.sep for folder in getattr(sys.modules.get(package), "__path__", ()))


def site_of(code: CodeType, line: int) -> Site:
    return file_name(code.co_filename), line, plain_function(code.co_qualname)


def file_name(file: str) -> str:
    """Return the name under which a source file is logged.

    A notebook's cell has the path of a temporary file, and is known to its user as `In[2]`. A library outside
    `site-packages` is named from its package on, as in torch's traces, so that readers know it.
    """
    if not is_users(file):
        return _within_target(file) or file
    try:
        return str(sys.modules["IPython"].get_ipython().compile.format_code_name(file)[1])
    except (KeyError, AttributeError, TypeError):  # no IPython, none running, or not a cell
        return file


def innermost_user_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def crash_of(error: BaseException) -> tuple[str, str | None, int | None, str | None]:
    """Return the error's class and the user's innermost line. The message is left out, since it can hold data."""
    place: tuple[str | None, int | None, str | None] = None, None, None
    entry = error.__traceback__
    while entry is not None:
        if is_users((code := entry.tb_frame.f_code).co_filename):
            place = site_of(code, entry.tb_lineno)
        entry = entry.tb_next
    return type(error).__name__, *place
