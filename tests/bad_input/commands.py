"""Every command that reads a source, and what all must do whatever they are given."""

import contextlib
import ctypes
import functools
import json
import os
from unittest import mock

from reading.terminal import command
from stepscope.ingest import databases

_PRINTING = (
    "summary",
    "steps",
    "ops",
    "modules",
    "kernels",
    "lines",
    "device",
    "memory",
    "ranks",
    "whatif",
    "compile",
    "hang",
)
_FORMATS = ("text", "json", "csv")
_OVERRIDES_PERMISSIONS = 0b110  # CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH
_CAPABILITY_VERSION = 0x20080522


def _all_commands(source, outputs, turn=0):
    """Each `turn` prints every command in another format."""
    printing = [*([name, source] for name in _PRINTING), ["diff", source, source], ["sql", source, "FROM processes"]]
    return [
        *([*words, "--format", _FORMATS[(at + turn) % 3]] for at, words in enumerate(printing)),
        ["trigger", source, "--timeout", 0],
        ["report", source, "-o", outputs / "page.html"],
        *(["export", source, "-o", outputs / name] for name in ("out.json", "out.speedscope.json", "out.parquet")),
    ]


def answer_or_one_line(*arguments):
    """An exception leaves `command` as it would leave the program, and so fails the test."""
    finished = status, out, err = command(*arguments)
    if status:
        assert (status, out) == (2, ""), arguments
        assert err.startswith("stepscope: ") and err.count("\n") == 1, err
    elif "-o" in arguments:
        assert os.path.exists(arguments[arguments.index("-o") + 1])
    else:
        assert "warnings" in json.loads(out) if "json" in arguments else out
    return finished


def ask_everything(source, outputs, turn=0):
    """Each command's name and ending. They share a connection to the same tables, which is half of what one costs."""
    with mock.patch.object(databases, "Database", functools.cache(databases.Database)):
        return [(words[0], answer_or_one_line(*words)) for words in _all_commands(source, outputs, turn)]


def refused(answers):
    return {name for name, finished in answers if finished.status}


@contextlib.contextmanager
def bound_by_permissions():
    """Root ignores a file's mode. This thread, and those that it starts, give up that right for a while."""
    libc, header = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)
    sets = (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective = sets[0]
    sets[0] &= ~_OVERRIDES_PERMISSIONS
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        assert libc.capset(header, sets) == 0
