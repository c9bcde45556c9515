"""How the drop-ins' commands end: one line for a mistake, and none for a pipe that was closed."""

import io
import os
import signal
import sys
from collections.abc import Callable

from stepscope.contract.errors import StepscopeError
from stepscope.contract.units import printable


class Refused(StepscopeError):
    """One of the two mistakes for which PyProf exits with 1."""


def run(name: str, work: Callable[[], None]) -> int:
    if sys.stdout is None:  # it was closed when Python started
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
        return 1 if isinstance(error, Refused) else 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
