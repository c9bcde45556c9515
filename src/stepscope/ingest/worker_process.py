"""Starts a process that answers pickled requests until its input ends, so none outlives a parent that is killed.

It is a plain subprocess, because multiprocessing would run the caller's script again. A fork needs no imports of its
own, but is safe only in a process that is ours and has no other thread.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import IO, Protocol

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
