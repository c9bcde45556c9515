"""The process that starts one trial, reaps its orphans, and ends them all when the launcher says so or dies.

It reads a `Trial` from its input. It writes one line when the trial has started (empty, or why it could not), and
another with the command's status, or `FULL`. Its standard error is the trial's output.
"""

from __future__ import annotations

import contextlib
import ctypes
import marshal
import os
import select
import signal
import socket
import stat
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

from stepscope.tune.sandbox import calls
from stepscope.tune.sandbox.landlock import Landlock
from stepscope.tune.sandbox.linux import Descendants, call, remove_tree
from stepscope.tune.sandbox.overlay import Overlay
from stepscope.tune.sandbox.trial import Trial

BACKENDS: dict[str, type[Overlay | Landlock]] = {"overlay": Overlay, "landlock": Landlock}  # the best comes first
FULL = "full"
_SET_DEATH_SIGNAL, _SET_SUBREAPER = 1, 36
_ENDINGS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_CHECK_SECONDS = 0.05
_TMPFS = 0x01021994


def supervise() -> None:
    launcher = os.getppid()
    trial = Trial(*marshal.load(sys.stdin.buffer))
    os.set_inheritable(int(sys.argv[-1]), False)  # the sweeper's input, which the trial must not hold open
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    call("prctl", _SET_SUBREAPER, 1, 0, 0, 0)
    with contextlib.ExitStack() as cleanup:
        try:
            # The supervisor is confined too, so that nothing it does for the trial can reach the real files.
            backend = BACKENDS[trial.backend](trial)
            cleanup.callback(backend.close)
            cleanup.callback(_kill_all)
            for path, content in backend.trial.replaced.items():
                _replace(Path(path), content)
            signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
            for number in (signal.SIGCHLD, *_ENDINGS):
                signal.signal(number, lambda *_: None)
            child = _start(backend)
        except OSError as error:
            _report(str(error).replace("\n", " "))
            return
        _report("")
        _watch(trial, child, launcher, signals)


def sweep() -> None:
    """Delete the scratch folder once the launcher and all supervisors, who hold our input open, have ended."""
    sys.stdin.buffer.read()
    remove_tree(sys.argv[-1])


def _replace(path: Path, content: bytes | None) -> None:
    if content is None:
        path.unlink(missing_ok=True)
        return
    path = path.resolve()
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o644
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):  # a new file can be written whatever the old one's mode and group were
        path.unlink()
    path.write_bytes(content)
    path.chmod(mode)


def _start(backend: Overlay | Landlock) -> int:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not (child := os.fork()):
        _become(backend, theirs)
    theirs.close()
    while True:
        failure, listeners, *_ = socket.recv_fds(ours, 4096, 1)
        if listeners:
            threading.Thread(target=calls.serve, args=(listeners[0], backend.handle), daemon=True).start()
        elif failure:
            raise OSError(os.fsdecode(failure))
        else:  # the command has been executed, which closed the other end
            return child


def _become(backend: Overlay | Landlock, supervisor: socket.socket) -> NoReturn:
    command, subject = backend.trial.command, "seccomp"
    try:
        os.setsid()  # a program that signals its own group must not hit the supervisor
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        call("prctl", _SET_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        if (listener := backend.intercept()) is not None:
            socket.send_fds(supervisor, [b"."], [listener])
        subject = command[0]
        os.execvpe(command[0], command, backend.trial.environment)
    except Exception as error:
        supervisor.send(os.fsencode(f"{subject}: {getattr(error, 'strerror', error)}"))
    finally:
        os._exit(127)


def _watch(trial: Trial, child: int, launcher: int, signals: int) -> None:
    while os.getppid() == launcher:
        ready = select.select([0, signals], [], [], _CHECK_SECONDS)[0]
        if 0 in ready or (ready and set(os.read(signals, 4096)) & set(_ENDINGS)):
            return
        if free_bytes(trial.shared) < trial.reserve:
            _report(FULL)
            return
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child:
                    _report(str(os.waitstatus_to_exitcode(ended[1])))


def free_bytes(folder: str) -> int:
    """Return how much more can be written there. A file system in memory may promise more than the machine has."""
    status = os.statvfs(folder)
    free = status.f_bavail * status.f_frsize
    call("statfs", folder, fields := (ctypes.c_long * 32)())
    if fields[0] == _TMPFS:
        available = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
        return min(free, int(available) << 10)
    return free


def _report(line: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, os.fsencode(f"{line}\n"))


def _kill_all() -> None:
    family = Descendants(os.getpid())
    with contextlib.suppress(ChildProcessError):  # a subreaper without children has no descendants
        while True:
            for pid in family.pids():
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            time.sleep(0.002)
