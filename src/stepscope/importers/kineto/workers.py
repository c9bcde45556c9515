"""Decodes the blocks of a large trace in other processes, since decoding holds the interpreter's lock.

They are plain subprocesses: multiprocessing would run the caller's script again, and a fork is unsafe beside
threads. A worker ends when its input does, so none outlives a parent that is killed. Only our own objects are
pickled: the trace crosses the pipes as bytes and strings.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from typing import IO, Self, cast

from stepscope.importers.kineto.batch import Batch, decode_blocks

_WORTHWHILE_BYTES = 64 << 20  # below this, starting the workers takes about as long as they save
_MOST_WORKERS = 4  # the parent cannot feed more
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"

Decoded = tuple[list[bytes], Batch | None]


def worth_starting(trace_bytes: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # In a frozen application, sys.executable is the application itself.
    if trace_bytes < _WORTHWHILE_BYTES or cores == 1 or not sys.executable or getattr(sys, "frozen", False):
        return 0
    return min(cores, _MOST_WORKERS)


class Workers:
    """Work that no worker does, because none could start or one died, is done in this process."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._workers: list[_Worker] = []

    def decode(self, groups: Iterator[list[bytes]]) -> Iterator[Decoded]:
        """Each group of blocks with its batch, in order."""
        with contextlib.suppress(OSError):
            for _ in range(self._count):
                self._workers.append(_Worker())
        # A worker holds one group at a time, which bounds the memory and keeps its two pipes from deadlock.
        busy = deque(worker.send(group) for worker, group in zip(self._workers, groups, strict=False))
        for group in groups:
            if busy:
                worker = busy.popleft()
                decoded = worker.receive()
                busy.append(worker.send(group))
                yield decoded
            else:
                yield group, decode_blocks(group)
        yield from (worker.receive() for worker in busy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.stop()


class _Worker:
    def __init__(self) -> None:
        self._group: list[bytes] = []
        self._process = subprocess.Popen(
            # Isolated, so that it runs no start-up hook from PYTHONPATH and nothing from the working directory.
            [sys.executable, "-I", "-B", "-c", _PROGRAM, *filter(os.path.isabs, sys.path)],
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # NumPy's threads would only slow its start
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)

    def send(self, group: list[bytes]) -> Self:
        self._group = group
        with contextlib.suppress(OSError, ValueError):  # it died or was stopped, which `receive` makes up for
            pickle.dump(group, self._requests)
            self._requests.flush()
        return self

    def receive(self) -> Decoded:
        try:
            return self._group, pickle.load(self._replies)
        except Exception:  # it died, or a start-up file printed something; no later reply can be trusted
            self.stop()
            return self._group, decode_blocks(self._group)

    def stop(self) -> None:
        with contextlib.suppress(OSError), self._process:
            self._process.kill()


def serve() -> None:
    with contextlib.suppress(EOFError):
        while True:
            pickle.dump(decode_blocks(pickle.load(sys.stdin.buffer)), sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
            sys.stdout.buffer.flush()
