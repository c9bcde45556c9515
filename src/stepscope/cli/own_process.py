"""Settings that speed up a command, but that stepscope must not make inside a user's program."""

import gc
import os
import sys
from collections.abc import Callable

from stepscope.cli.streams import forgiving_streams

_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_SECONDS_BETWEEN_THREADS = 0.0002
_BLAS_THREADS = "OPENBLAS_NUM_THREADS"
_NEEDED_AFTER_DECODING = (
    "stepscope.ingest.derive.pipeline",
    "stepscope.store.parquet",
    "numpy.ma",
    "duckdb",
    "stepscope.api.reading",
)

_is_ours = False


def as_whole_process(command: Callable[[], int]) -> int:
    """Run a command that has this process to itself. The process must exit when this returns."""
    global _is_ours
    _is_ours = True
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)  # imports make many objects and almost no garbage
    try:
        with forgiving_streams():
            return command()
    finally:
        gc.freeze()  # or the interpreter would search all of them several times as it exits


def prepare_to_read() -> None:
    """Tune the process for reading a source, if it is ours alone."""
    if not _is_ours:
        return
    # A thread that comes back from NumPy, Arrow or DuckDB would wait 5 ms each time for one that runs Python.
    sys.setswitchinterval(_SECONDS_BETWEEN_THREADS)
    _import_numpy_without_threads()
    from stepscope.ingest.workers import WorkerPool, keep_freed_memory

    keep_freed_memory()
    WorkerPool.may_fork, WorkerPool.modules_to_preload = True, _NEEDED_AFTER_DECODING


def _import_numpy_without_threads() -> None:
    """OpenBLAS's threads would spin idly, and rule out a fork. Programs that we start must not inherit the setting."""
    given = os.environ.get(_BLAS_THREADS)
    os.environ[_BLAS_THREADS] = "1"
    try:
        import numpy  # noqa: F401
    finally:
        if given is None:
            del os.environ[_BLAS_THREADS]
        else:
            os.environ[_BLAS_THREADS] = given
