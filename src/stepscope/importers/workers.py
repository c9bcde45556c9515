"""Runs a function over items in other processes, since decoding a trace holds the interpreter's lock.

They are plain subprocesses: multiprocessing would run the caller's script again, and a fork is unsafe beside
threads. A worker ends when its input does, so none outlives a parent that is killed. Only our own objects are
pickled: a trace crosses the pipes as bytes and strings.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import IO, Any, Self, TypeVar, cast

Item = TypeVar("Item")
Value = TypeVar("Value")

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_IS_A_WORKER = "STEPSCOPE_IS_WORKER"


def possible_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # In a frozen application, sys.executable is the application itself.
    cannot_start = not sys.executable or getattr(sys, "frozen", False) or os.environ.get(_IS_A_WORKER)
    return 0 if cores == 1 or cannot_start else cores


class Workers:
    """Work that no worker does, because none could start or one died, is done in this process."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._workers: list[_Worker] = []

    def map(self, function: Callable[[Item], Value], items: Iterator[Item]) -> Iterator[tuple[Item, Value]]:
        """Each item with its result, in order."""
        with contextlib.suppress(OSError):
            for _ in range(self._count):
                self._workers.append(_Worker(function))
        # A worker holds one item at a time, which bounds the memory and keeps its two pipes from deadlock.
        busy = deque(worker.send(item) for worker, item in zip(self._workers, items, strict=False))
        for item in items:
            if busy:
                worker = busy.popleft()
                done = worker.receive()
                busy.append(worker.send(item))
                yield done
            else:
                yield item, function(item)
        yield from (worker.receive() for worker in busy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.stop()


class _Worker:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._item: Any = None
        self._process = subprocess.Popen(
            # Isolated, so that it runs no start-up hook from PYTHONPATH and nothing from the working directory.
            [sys.executable, "-I", "-B", "-c", _PROGRAM, *filter(os.path.isabs, sys.path)],
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", _IS_A_WORKER: "1"},  # NumPy's threads only slow its start
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)

    def send(self, item: object) -> Self:
        self._item = item
        with contextlib.suppress(OSError, ValueError):  # it died or was stopped, which `receive` makes up for
            pickle.dump((self._function, item), self._requests)
            self._requests.flush()
        return self

    def receive(self) -> tuple[Any, Any]:
        try:
            return self._item, pickle.load(self._replies)
        except Exception:  # it died, or a start-up file printed something; no later reply can be trusted
            self.stop()
        return self._item, self._function(self._item)

    def stop(self) -> None:
        with contextlib.suppress(OSError), self._process:
            self._process.kill()


def serve() -> None:
    with contextlib.suppress(EOFError):
        while True:
            function, item = pickle.load(sys.stdin.buffer)
            pickle.dump(function(item), sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
            sys.stdout.buffer.flush()
