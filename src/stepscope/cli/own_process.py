"""Settings that speed up a command, but that stepscope must not make inside a user's program."""

import atexit
import contextlib
import gc
import os
import sys
from collections.abc import Callable

from stepscope.cli.streams import forgiving_streams
from stepscope.contract import ownership

_OBJECTS_BETWEEN_COLLECTIONS = 500_000
_SECONDS_BETWEEN_THREADS = 0.0002

_is_whole_process = False


def as_whole_process(command: Callable[[], int]) -> int:
    """Run a command that has this process to itself. The process must exit with the status that this returns."""
    global _is_whole_process
    _is_whole_process = True
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)  # imports make many objects and almost no garbage
    status: list[int] = []
    if not atexit._ncallbacks():  # Handlers that are added later run first, but an earlier one would be skipped.
        atexit.register(_exit_at_once, status)
    try:
        with forgiving_streams():
            status.append(command())
        return status[0]
    finally:
        gc.freeze()  # or the interpreter would search all of them several times as it exits


def _exit_at_once(status: list[int]) -> None:
    """Taking the libraries apart would add a tenth to a quick answer."""
    if status and ownership.is_ours:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(status[0])


def prepare_to_read(*needed_later: str) -> None:
    """Tune the process for reading a source, if it is ours alone. Those modules are imported in idle moments."""
    if not _is_whole_process:
        return
    from stepscope.store import memo, preloading

    ownership.is_ours = memo.is_on = True
    preloading.needed_later += needed_later
    # A thread that comes back from NumPy, Arrow or DuckDB would wait 5 ms each time for one that runs Python.
    sys.setswitchinterval(_SECONDS_BETWEEN_THREADS)
    # OpenBLAS's threads would spin idly, and rule out a fork. `os.environ` stays, for programs that we start.
    os.putenv("OPENBLAS_NUM_THREADS", "1")
    os.putenv("ARROW_DEFAULT_MEMORY_POOL", "system")  # its own allocator would keep 40 MB that DuckDB could use
    ownership.keep_freed_memory()
