"""Runs the program as a child that behaves as if the shell had started it."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.launch.journals import Journals

_HOOK = Path(__file__).with_name("hook")
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# Job control and a child's end are about the launcher itself, as is a pipe that it has broken.
_NOT_RELAYED = {signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}
_RELAYED = signal.valid_signals() - _NOT_RELAYED - {signal.SIGCHLD, signal.SIGPIPE}
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)
_GRACE_SECONDS = 0.15  # for a sender who goes through the job's processes one by one
_SAME_SENDING_NS = 500_000_000
_PR_SET_PDEATHSIG = 1

# The witness blocks every signal. Given a signal's number, it answers whether that one has reached it.
_WITNESS = """
import os, signal
while number := os.read(0, 1):
    has_come = False
    while signal.sigtimedwait(number, 0):
        has_come = True
    os.write(1, bytes([has_come]))
"""


class Outcome(NamedTuple):
    status: int  # negative if a signal ended it
    was_interrupted: bool  # somebody wanted it to stop, even if it then exited in good order


def environment(run: Path, journals: Journals | None = None) -> dict[str, str]:
    search_path = os.pathsep.join(filter(None, (str(_HOOK), os.environ.get("PYTHONPATH"))))
    launcher = journals.address if journals else str(os.getpid())
    ours = {layout.RUN_FOLDER_VARIABLE: str(run.resolve()), layout.LAUNCHER_VARIABLE: launcher}
    return {**os.environ, "PYTHONPATH": search_path, **ours}


def run(command: Sequence[str], folder: Path, on_start: Callable[[Journals, int], None] | None = None) -> Outcome:
    """Run the command to its end. `on_start` gets its pid after the fork, before which starting threads is unsafe."""
    journals = Journals()
    with _Relay(journals) as relay:
        try:
            child = subprocess.Popen(
                command, env=environment(folder, journals), close_fds=False, preexec_fn=relay.prepare_child
            )
        except OSError as error:
            raise StepscopeError(f"cannot start {command[0]}: {error.strerror}") from None
        if on_start:
            on_start(journals, child.pid)
        status = relay.wait_for(child)
        journals.recover()
    # A shell reports its child's signal as 128 more.
    return Outcome(status, relay.was_interrupted or -status in _INTERRUPTS or status - 128 in _INTERRUPTS)


class _Relay:
    """Passes on each signal that was sent to the launcher alone. A second copy could end the job's own clean-up.

    Ctrl-C and schedulers signal the whole process group, which an idle witness in that group shows. A sender who
    names both the launcher and the job is known from the job's journal. That fails, and the signal can arrive twice, if
    the job is a shell script, has its handler in C, or uses asyncio's handlers and is inside a long call.
    """

    def __init__(self, journals: Journals) -> None:
        self.was_interrupted = False
        self._journals = journals
        self._accounted: Counter[int] = Counter()  # arrivals in the job, by signal

    def __enter__(self) -> _Relay:
        # Signals are blocked and not handled, so that the child inherits every disposition, as under nohup.
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_RELAYED, signal.SIGCHLD})
        self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the status would be lost
        witness = [sys.executable, "-I", "-S", "-c", _WITNESS]
        self._witness = subprocess.Popen(witness, 0, stdin=PIPE, stdout=PIPE, stderr=subprocess.DEVNULL)
        return self

    def __exit__(self, *_: object) -> None:
        self._witness.communicate()
        while late := signal.sigtimedwait(_RELAYED, 0):
            self.was_interrupted |= late.si_signo in _INTERRUPTS
        # A later one was still meant for the job, and must not cost it its status. An interrupt may end the summary.
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask | (_RELAYED - {*_INTERRUPTS, *_FAULTS}))

    def prepare_child(self) -> None:
        """Restore the child's signals, and have it die with the launcher, since SIGKILL cannot be relayed."""
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGCHLD, self._on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def wait_for(self, child: subprocess.Popen[bytes]) -> int:
        while (status := child.poll()) is None:
            if (number := _next_signal()) in _RELAYED:
                with contextlib.suppress(OSError):  # as when the job has become another user's
                    self._pass_on(number, child)
        return status

    def _pass_on(self, number: int, child: subprocess.Popen[bytes]) -> None:
        self.was_interrupted |= number in _INTERRUPTS and signal.getsignal(number) != signal.SIG_IGN
        earliest = time.monotonic_ns() - _SAME_SENDING_NS
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS)
        if self._has_reached_witness(number):
            while signal.sigtimedwait([number], 0):  # more of the same, which the witness took for one
                pass
            self._accounted[number] = self._journals.arrivals(number)[0]
            return
        count, latest = self._journals.arrivals(number)
        if count > self._accounted[number] and latest > earliest:
            self._accounted[number] = count
        else:
            self._accounted[number] = count + 1
            child.send_signal(number)

    def _has_reached_witness(self, number: int) -> bool:
        assert self._witness.stdin and self._witness.stdout
        with contextlib.suppress(OSError):  # it has been killed
            self._witness.stdin.write(bytes([number]))
            return self._witness.stdout.read(1) == b"\x01"
        return False


def _next_signal() -> int:
    """Wait a second for a signal, or return -1. Python's `sigtimedwait` returns garbage after a long SIGSTOP."""
    libc, awaited = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    for number in (*_RELAYED, signal.SIGCHLD):
        libc.sigaddset(awaited, number)
    return int(libc.sigtimedwait(awaited, None, (ctypes.c_long * 2)(1, 0)))


def describe(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"killed by {names.get(-status, f'signal {-status}')}"


def exit_like(status: int) -> int:
    """Die by the signal that killed the child, so that a shell or scheduler sees what it would have seen."""
    if status < 0:
        atexit._run_exitfuncs()  # which end our processes and delete our temporary files
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core of the launcher would replace the child's
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status
