"""Threads and processes that work beside the launcher, so that what blocks or crashes in them cannot reach the job."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Value = TypeVar("Value")

_PROGRAM = """
import importlib, os, sys
sys.path[:] = sys.argv[1].split(os.pathsep)
importlib.import_module(sys.argv[2]).main(*sys.argv[3:])
"""


def start_thread(work: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the thread that relays
        work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def within(seconds: float, work: Callable[[], Value]) -> Value | None:
    """Return the result of work on files, or None if it fails or takes longer."""
    results: list[Value] = []

    def run() -> None:
        with contextlib.suppress(OSError):
            results.append(work())

    start_thread(run).join(seconds)
    return results[0] if results else None


def start_process(module: str, *arguments: str | Path, output: int = subprocess.DEVNULL) -> subprocess.Popen[bytes]:
    """Run a module's `main` outside the job's process group. Its input closes when this process ends."""
    paths = [str(Path(__file__).parents[2]), *filter(os.path.isabs, sys.path)]
    paths = paths[1:] if paths[0] in paths[1:] else paths
    return subprocess.Popen(
        # -I keeps out start-up hooks on PYTHONPATH, and modules in the working directory.
        [sys.executable, "-I", "-B", "-c", _PROGRAM, os.pathsep.join(paths), module, *arguments],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def end_process(process: subprocess.Popen[bytes] | None) -> None:
    if process:
        process.kill()
        # It may be stuck in a driver, or have been heard to its end already.
        with contextlib.suppress(subprocess.TimeoutExpired, ValueError):
            process.communicate(timeout=1)
