"""Runs a drop-in's command, so that a mistake ends it with one line and a closed pipe ends it quietly."""

import io
import os
import signal
import sys
from collections.abc import Callable

from stepscope.contract.errors import StepscopeError
from stepscope.contract.units import printable


class PyProfRefusal(StepscopeError):
    """A file that `prof` cannot open, or too narrow a width. PyProf exits with 1 for these, so we do too."""


def run(name: str, work: Callable[[], None]) -> int:
    """Call `work`, and return the command's exit status."""
    if sys.stdout is None:  # It was closed when Python started.
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        work()
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (StepscopeError, OSError) as error:
        print(f"{name}: {printable(str(error))}", file=sys.stderr)
        return 1 if isinstance(error, PyProfRefusal) else 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
