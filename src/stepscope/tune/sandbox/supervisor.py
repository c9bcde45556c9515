"""The process that starts one trial, reaps its orphans, and ends them all when the launcher says so or dies.

It reads a `Trial` from its input. It writes one line when the trial has started (empty, or why it could not), and
another with the command's status. Its standard error is the trial's output.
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
import time
from pathlib import Path
from typing import NoReturn

from stepscope.tune.sandbox import overlay
from stepscope.tune.sandbox.linux import Descendants, call, remove_tree
from stepscope.tune.sandbox.trial import Trial

_SET_DEATH_SIGNAL, _SET_SUBREAPER = 1, 36
_ENDINGS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_CHECK_SECONDS = 0.1
_TMPFS = 0x01021994


def supervise() -> None:
    trial = Trial(*marshal.load(sys.stdin.buffer))
    os.set_inheritable(int(sys.argv[-1]), False)  # the sweeper's input, which the trial must not hold open
    call("prctl", _SET_SUBREAPER, 1, 0, 0, 0)
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, *_ENDINGS):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    ours, theirs = socket.socketpair()
    try:
        if not (child := os.fork()):
            _become(trial, theirs)
        theirs.close()
        _watch(trial, child, ours, signals)
    finally:
        _kill_all()
        remove_tree(trial.folder)


def sweep() -> None:
    """Delete the scratch folder once the launcher and all supervisors, who hold our input open, have ended."""
    sys.stdin.buffer.read()
    remove_tree(sys.argv[-1])


def _become(trial: Trial, supervisor: socket.socket) -> NoReturn:
    try:
        os.setsid()  # a program that signals its own group must not hit the supervisor
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        overlay.enter(trial)
        for path, content in trial.replaced.items():
            _replace(Path(path), content)
        call("prctl", _SET_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execvpe(trial.command[0], trial.command, trial.environment)
        except OSError as error:
            raise OSError(f"{trial.command[0]}: {error.strerror}") from None
    except BaseException as error:
        supervisor.sendall(os.fsencode(str(error).replace("\n", " ") or repr(error)))
    finally:
        os._exit(127)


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


def _watch(trial: Trial, child: int, start: socket.socket, signals: int) -> None:
    launcher, is_full = os.getppid(), False
    awaited = [0, signals, start.fileno()]
    while os.getppid() == launcher:
        ready = select.select(awaited, [], [], _CHECK_SECONDS)[0]
        if 0 in ready or (signals in ready and set(os.read(signals, 4096)) & set(_ENDINGS)):
            return
        if start.fileno() in ready:
            _report(start.recv(4096))
            awaited.remove(start.fileno())
        if start.fileno() in awaited:
            continue
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child:
                    _report(b"%d" % os.waitstatus_to_exitcode(ended[1]))
        if not is_full and (is_full := free_bytes(trial.folder) < trial.reserve):
            _kill_all()
            remove_tree(trial.folder)
            place = os.path.dirname(os.path.dirname(trial.folder))
            print(
                f"\nstepscope ended this trial because {place} is nearly full. Set TMPDIR to a larger disk.",
                file=sys.stderr,
                flush=True,
            )
            _report(b"%d" % -signal.SIGKILL)


def free_bytes(folder: str) -> int:
    """Return how much more can be written there. A file system in memory may promise more than the machine has."""
    status = os.statvfs(folder)
    free = status.f_bavail * status.f_frsize
    call("statfs", folder, fields := (ctypes.c_long * 32)())
    if fields[0] == _TMPFS:
        available = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
        return min(free, int(available) << 10)
    return free


def _report(line: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, line + b"\n")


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
