"""A pool of processes for importing many ranks, much of which holds the interpreter's lock.

No library's pool is safe inside a user's program. `multiprocessing` and `concurrent.futures` either fork that program
or run its script again. loky does neither, but leaves helper processes behind, and its workers outlive a parent that
is killed. So a worker here is a fresh interpreter that answers requests on a pipe until the pipe closes.

A command owns its process, and forks its workers instead, which saves each of them about 0.2 s of imports.
Only our own objects are pickled.
"""

import contextlib
import fcntl
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.context import ForkProcess
from pathlib import Path
from typing import Any, Self, TypeVar

from stepscope.contract import ownership
from stepscope.contract.machine import usable_cores
from stepscope.ingest.files import MachineError
from stepscope.store.preloading import meanwhile

Item = TypeVar("Item")
Value = TypeVar("Value")

# Ctrl-C reaches the workers too, and is left to their parent. SIG_IGN would be inherited by programs that they start.
_PROGRAM = f"""
import signal, sys
signal.signal(signal.SIGINT, lambda *_: None)
sys.path[:] = sys.argv[3:]
from {__name__} import _serve
_serve(int(sys.argv[1]), int(sys.argv[2]))
"""
_PIPE_BYTES = 1 << 20  # so that a worker can leave its reply and go on while its parent is busy
_REMEDY = "to read in one process, allow it one core, as with `taskset -c 0`"


def possible_workers() -> int:
    """Return how many workers could run at once, or 0 if this process must do the work itself."""
    # In a frozen application, sys.executable is the application itself.
    has_python = os.access(sys.executable or "", os.X_OK) and not getattr(sys, "frozen", False)
    return usable_cores() if has_python and usable_cores() > 1 else 0


class WorkerPool:
    """Runs one `map` in `count` workers."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._workers: list[_Worker] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.stop()

    def map(self, function: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[tuple[Item, Value]]:
        """Yield each item with its result, in order. Raise what `function` raises, or MachineError if a worker dies."""
        forks, items = ownership.is_ours and _has_one_thread(), iter(items)
        try:
            self._workers.extend(_Worker(forks) for _ in range(self._count))
        except OSError as error:
            raise MachineError(f"a worker process could not be started ({error.strerror}); {_REMEDY}") from None
        pending = deque(zip(self._workers, items, strict=False))
        for worker, item in pending:
            worker.send(function, item)
        with meanwhile():
            for following in items:
                worker, item = pending.popleft()
                result = worker.receive()
                worker.send(function, following)
                pending.append((worker, following))
                yield item, result
            yield from ((item, worker.receive()) for worker, item in pending)


class _Worker:
    def __init__(self, forks: bool) -> None:
        (its_requests, requests), (replies, its_replies) = _pipe(), _pipe()
        self._requests, self._replies = open(requests, "wb"), open(replies, "rb")  # noqa: SIM115
        try:
            if forks:
                self._process: _Fork | subprocess.Popen[bytes] = _Fork(its_requests, its_replies)
            else:
                self._process = _spawn(its_requests, its_replies)
        finally:
            os.close(its_requests)
            os.close(its_replies)

    def send(self, function: Callable[[Any], Any], item: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` reports the worker's death
            pickle.dump((function, item), self._requests)
            self._requests.flush()

    def receive(self) -> Any:
        try:
            result, error = pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            ending = f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"
            cause = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
            raise MachineError(f"a worker process {ending}{cause}; {_REMEDY}") from None
        if error:
            raise error
        return result

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._replies.close()
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()


def _has_one_thread() -> bool:
    """Count libraries' own threads too. Where /proc is not mounted, there may be any number."""
    try:
        return len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return False


def _pipe() -> list[int]:
    """Make a large pipe. Its ends avoid the numbers of the standard streams, which are free if those are closed."""
    ends = os.pipe()
    moved = [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3) for end in ends]
    for end in ends:
        os.close(end)
    with contextlib.suppress(OSError):  # the system's limit may be lower
        fcntl.fcntl(moved[0], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return moved


def _spawn(requests: int, replies: int) -> subprocess.Popen[bytes]:
    paths, our_folder = list(filter(os.path.isabs, sys.path)), str(Path(__file__).parents[2])
    if our_folder not in paths:  # it was reached by a relative entry, and the worker must import the same stepscope
        paths.insert(0, our_folder)
    return subprocess.Popen(
        # -I keeps out start-up hooks on PYTHONPATH, and modules in the working directory.
        [sys.executable, "-I", "-B", "-c", _PROGRAM, str(requests), str(replies), *paths],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # NumPy's threads only slow its start
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[requests, replies],
    )


class _Fork(ForkProcess):
    """A forked worker, which can be waited for like a `Popen`."""

    def __init__(self, requests: int, replies: int) -> None:
        super().__init__(daemon=True)
        self._ends = requests, replies
        self.start()

    def run(self) -> None:
        ownership.is_ours = False
        signal.signal(signal.SIGINT, lambda *_: None)
        # A pipe ends only when no process holds it, and a fork holds its siblings' pipes and its parent's output.
        # Their numbers stay taken, since file objects still own them. Standard error is kept for a crash's traceback.
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {2, *self._ends}:
            os.dup2(nowhere, descriptor)
        _serve(*self._ends)

    def wait(self) -> int:
        self.join()
        return self.exitcode or 0


def _serve(requests_end: int, replies_end: int) -> None:
    ownership.keep_freed_memory()
    parent_has_gone = contextlib.suppress(EOFError, pickle.UnpicklingError, BrokenPipeError)
    with parent_has_gone, open(requests_end, "rb") as requests, open(replies_end, "wb") as replies:
        while True:
            pickle.dump(_call(*pickle.load(requests)), replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()


def _call(function: Callable[[Any], Any], item: object) -> tuple[Any, Exception | None]:
    try:
        return function(item), None
    except Exception as error:
        error.add_note(f"In a worker process:\n{traceback.format_exc()}")
        return None, error
