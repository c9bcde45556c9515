"""Runs a function over items in other processes, since decoding a trace holds the interpreter's lock.

Only our own objects are pickled: a trace crosses the pipes as bytes and strings.
"""

import contextlib
import importlib
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, ClassVar, Self, TypeVar, cast

from stepscope.ingest.worker_process import IS_A_WORKER, Server, start_server

Item = TypeVar("Item")
Value = TypeVar("Value")


def possible_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # In a frozen application, sys.executable is the application itself.
    cannot_start = not sys.executable or getattr(sys, "frozen", False) or os.environ.get(IS_A_WORKER)
    return 0 if cores == 1 or cannot_start else cores


class Workers:
    """Work that no worker does, because none could start or one died, is done in this process."""

    # A command of our own sets these. It saves each worker's imports, and does its own while it waits for them.
    may_fork: ClassVar[bool] = False
    imports_to_come: ClassVar[Sequence[str]] = ()

    def __init__(self, count: int, descriptor: int | None = None) -> None:
        """The workers inherit `descriptor`."""
        self._count = count
        self._inherited = () if descriptor is None else (descriptor,)
        self._workers: list[_Worker] = []
        self._importing = threading.Thread(target=_import_all, args=[self.imports_to_come])

    def map(
        self, function: Callable[[Item], Value], items: Iterator[Item], ahead: int = 1
    ) -> Iterator[tuple[Item, Value]]:
        """Each item with its result, in order.

        A worker holds `ahead` items at a time. Several must fit in a pipe together, or its two pipes could deadlock.
        """
        with contextlib.suppress(OSError):
            for _ in range(self._count):
                self._workers.append(_Worker(function, start_server(self._inherited, self.may_fork)))
        busy = deque(worker.send(item) for worker, item in zip(self._workers * ahead, items, strict=False))
        if busy and self.imports_to_come:
            self._importing.start()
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
        self.finish_imports()

    def finish_imports(self) -> None:
        if self._importing.is_alive():  # two threads that import one package can each get half of it
            self._importing.join()


def _import_all(modules: Sequence[str]) -> None:
    with contextlib.suppress(Exception):  # the import that needs the module will report it
        for module in modules:
            importlib.import_module(module)


class _Worker:
    def __init__(self, function: Callable[[Any], Any], process: Server) -> None:
        self._function = function
        self._items: deque[Any] = deque()
        self._process = process
        self._requests = cast(IO[bytes], process.stdin)
        self._replies = cast(IO[bytes], process.stdout)

    def send(self, item: object) -> Self:
        self._items.append(item)
        with contextlib.suppress(OSError, ValueError):  # it died or was stopped, which `receive` makes up for
            pickle.dump((self._function, item), self._requests)
            self._requests.flush()
        return self

    def receive(self) -> tuple[Any, Any]:
        item = self._items.popleft()
        try:
            return item, pickle.load(self._replies)
        except Exception:  # it died, or a start-up file printed something; no later reply can be trusted
            self.stop()
        return item, self._function(item)

    def stop(self) -> None:
        if not self._replies.closed:
            for step in (self._process.kill, self._replies.close, self._requests.close, self._process.wait):
                with contextlib.suppress(OSError):
                    step()
