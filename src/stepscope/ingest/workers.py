"""Starts a process that answers pickled requests until its input ends, so none outlives a parent that is killed.

It is a plain subprocess, because multiprocessing would run the caller's script again. A fork needs no imports of its
own, but is safe only in a process that is ours and has no other thread.
"""

import contextlib
import importlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, ClassVar, Protocol, Self, TypeVar, cast

IS_A_WORKER = "STEPSCOPE_IS_WORKER"

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_PIPE_BYTES = 1 << 20
_KEPT_BYTES = 16 << 20


class Server(Protocol):
    @property
    def stdin(self) -> IO[bytes] | None: ...
    @property
    def stdout(self) -> IO[bytes] | None: ...
    def kill(self) -> None: ...
    def wait(self) -> object: ...


def start_server(inherited: Sequence[int], may_fork: bool) -> Server:
    server: Server = _Fork(inherited) if may_fork and _has_one_thread() else _spawn(inherited)
    for pipe in filter(None, (server.stdin, server.stdout)):
        _widen(pipe)
    return server


def _has_one_thread() -> bool:
    """Libraries' own threads count too, and only Linux lists them."""
    try:
        return len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return False


def _spawn(inherited: Sequence[int]) -> Server:
    return subprocess.Popen(
        # Isolated, so that it runs no start-up hook from PYTHONPATH and nothing from the working directory.
        [sys.executable, "-I", "-B", "-c", _PROGRAM, *filter(os.path.isabs, sys.path)],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", IS_A_WORKER: "1"},  # NumPy's threads only slow its start
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        pass_fds=inherited,
    )


class _Fork:
    def __init__(self, inherited: Sequence[int]) -> None:
        (its_input, requests), (replies, its_output) = os.pipe(), os.pipe()
        self.stdin, self.stdout = open(requests, "wb"), open(replies, "rb")  # noqa: SIM115
        with open(its_input, "rb") as its_requests, open(its_output, "wb") as its_replies:
            self._pid = os.fork()
            if not self._pid:
                try:
                    os.environ[IS_A_WORKER] = "1"
                    _let_go_of_files_but({its_input, its_output, *inherited})
                    _serve(its_requests, its_replies)
                finally:
                    os._exit(0)  # the parent's buffers and exit handlers are not this copy's

    def kill(self) -> None:
        os.kill(self._pid, signal.SIGKILL)

    def wait(self) -> None:
        os.waitpid(self._pid, 0)


def _let_go_of_files_but(kept: set[int]) -> None:
    """A pipe ends only when no process holds it. The numbers stay taken, since file objects still own them."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - kept - {nowhere}:
        os.dup2(nowhere, descriptor)


def _widen(pipe: IO[bytes]) -> None:
    """So that a worker can leave its reply and go on while this process is busy."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):  # the system's limit may be lower
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def keep_freed_memory() -> None:
    """glibc hands a freed block back to the system, and pays for its pages again, unless it has freed a larger one."""
    bytes(_KEPT_BYTES)


def serve() -> None:
    keep_freed_memory()
    _serve(sys.stdin.buffer, sys.stdout.buffer)


def _serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    with contextlib.suppress(EOFError):
        while True:
            function, item = pickle.load(requests)
            pickle.dump(function(item), replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()


# MERGED Runs a function over items in other processes, since decoding a trace holds the interpreter's lock.
#
# MERGED Only our own objects are pickled: a trace crosses the pipes as bytes and strings.


Item = TypeVar("Item")
Value = TypeVar("Value")


def possible_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # In a frozen application, sys.executable is the application itself.
    cannot_start = not sys.executable or getattr(sys, "frozen", False) or os.environ.get(IS_A_WORKER)
    return 0 if cores == 1 or cannot_start else cores


class WorkerPool:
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
