"""Runs a function over many items as Ray tasks."""

import contextlib
import pickle
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import Any, TypeVar

from stepscope.contract import __version__
from stepscope.contract.errors import StepscopeError
from stepscope.launch.ray.cluster import connected, first_line, import_ray

Item = TypeVar("Item")
Value = TypeVar("Value")

_ATTEMPTS = 3
# Each CPU gets several tasks, so that a slow item at the head of the line idles no CPU, and an autoscaler sees demand.
_TASKS_PER_CPU = 2
_RECOUNT_SECONDS = 5


def map_on_ray(
    function: Callable[[Item], Value], items: Iterable[Item], address: str
) -> Generator[Value | StepscopeError, None, None]:
    """Yields `function(item)` in the order of `items`, or a StepscopeError for an item whose worker always dies.

    What `function` raises is raised here. Results wait in the cluster's object store, and this process fetches one
    at a time. The connection lasts until the generator is exhausted or closed.
    """
    ray = import_ray()
    with connected(address):
        tasks, waiting = _Tasks(ray, function), iter(items)
        started: deque[tuple[Item, Any]] = deque()
        try:
            while True:
                room = max(tasks.most_at_once() - len(started), 0)
                started.extend((item, tasks.start(item)) for item in islice(waiting, room))
                if not started:
                    return
                yield tasks.result(*started.popleft())
        finally:
            for _, task in started:
                with contextlib.suppress(Exception):  # the cluster may be gone
                    ray.cancel(task)


class _Tasks:
    def __init__(self, ray: Any, function: Callable[[Any], Any]) -> None:
        self._ray = ray
        self._function = ray.put(ray.cloudpickle.dumps(function))
        # Retries are ours, since Ray's never end for a worker that it killed for lack of memory.
        self._remote = ray.remote(max_retries=0)(_entry_point())
        self._cpus = 1
        self._recount_at = 0.0

    def most_at_once(self) -> int:
        if time.monotonic() >= self._recount_at:
            self._cpus = max(int(self._ray.cluster_resources().get("CPU", 0)), 1)
            self._recount_at = time.monotonic() + _RECOUNT_SECONDS
        return _TASKS_PER_CPU * self._cpus

    def start(self, item: object) -> Any:
        return self._remote.remote(__version__, self._function, self._ray.cloudpickle.dumps(item))

    def result(self, item: object, task: Any) -> Any:
        errors = self._ray.exceptions
        for attempt in range(_ATTEMPTS):
            try:
                result = self._ray.get(self.start(item) if attempt else task)
            except errors.RayTaskError as error:
                raise error.cause from error
            except errors.RayError as error:
                cause = first_line(error).partition(". ")[0].rstrip(".")
                continue
            if isinstance(result, str):
                raise StepscopeError(result)
            return pickle.loads(result)
        return StepscopeError(f"its Ray worker died {_ATTEMPTS} times, perhaps for lack of memory ({cause})")


def _entry_point() -> Callable[[str, bytes, bytes], bytes | str]:
    """Return a nested function, which travels as code, so that a worker which lacks stepscope can still say so."""

    def run_stepscope_task(version: str, function: bytes, item: bytes) -> bytes | str:
        import socket
        from importlib import import_module

        try:
            found = import_module("stepscope").__version__
        except ImportError:
            found = None
        if found != version:
            has = f"has stepscope {found}" if found else "lacks stepscope"
            return f"the Ray worker on {socket.gethostname()} {has}; install version {version} on every node"
        # The result travels as bytes, or arrays would be read-only views of the object store, which they may outlive.
        return pickle.dumps(pickle.loads(function)(pickle.loads(item)), pickle.HIGHEST_PROTOCOL)

    return run_stepscope_task
