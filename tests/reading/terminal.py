"""Runs the command line inside the test's process, which saves starting an interpreter."""

import contextlib
import io
from typing import NamedTuple

from rich.cells import cell_len

from stepscope.cli.main import main

TABLE_COMMANDS = ("steps", "ops", "modules", "lines", "device")


class Finished(NamedTuple):
    status: int
    out: str
    err: str


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return Finished(status, out.getvalue(), err.getvalue())


def refusal(*arguments):
    """The one line of a command that must be refused."""
    status, out, err = command(*arguments)
    assert (status, out) == (2, ""), err
    assert err.startswith("stepscope: ") and err.count("\n") == 1, err
    return err


def widest(text):
    return max(map(cell_len, text.splitlines()), default=0)
