"""Runs the program as a child that behaves as if the shell had started it."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from stepscope.errors import StepscopeError
from stepscope.store import layout

_HOOK = Path(__file__).with_name("hook")
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_RELAYED = (*_INTERRUPTS, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1


class Outcome(NamedTuple):
    status: int  # negative if a signal ended it
    was_interrupted: bool  # somebody wanted it to stop, even if it then exited in good order


def environment(run: Path) -> dict[str, str]:
    search_path = os.pathsep.join(filter(None, (str(_HOOK), os.environ.get("PYTHONPATH"))))
    return {**os.environ, "PYTHONPATH": search_path, layout.RUN_FOLDER_VARIABLE: str(run.resolve())}


def run(command: Sequence[str], folder: Path, on_start: Callable[[], None] | None = None) -> Outcome:
    """`on_start` may start threads, which would be unsafe before the fork."""
    with _Relay() as relay:
        try:
            relay.child = subprocess.Popen(
                command, env=environment(folder), close_fds=False, preexec_fn=_die_with_launcher
            )
        except OSError as error:
            raise StepscopeError(f"cannot start {command[0]}: {error.strerror}") from None
        if on_start:
            on_start()
        status = relay.child.wait()
    # A shell reports its child's signal as 128 more.
    return Outcome(status, relay.was_interrupted or -status in _INTERRUPTS or status - 128 in _INTERRUPTS)


def _die_with_launcher() -> None:
    """SIGKILL cannot be relayed, yet whoever sends it means the job."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class _Relay:
    """Passes on signals that were sent to the launcher alone.

    Ctrl-C and schedulers signal the whole process group, and a second copy would interrupt the program's own
    clean-up. An idle witness in the same group tells the two cases apart, by dying or not.
    """

    def __init__(self) -> None:
        self.child: subprocess.Popen[bytes] | None = None
        self.was_interrupted = False
        self._witness = self._new_witness()
        self._handlers = {number: signal.getsignal(number) for number in _RELAYED}

    def __enter__(self) -> "_Relay":
        for number, handler in self._handlers.items():
            if handler != signal.SIG_IGN:  # as under nohup, which the child must inherit
                signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._witness.communicate()

    @staticmethod
    def _new_witness() -> subprocess.Popen[bytes]:
        idle = [sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)"]
        return subprocess.Popen(idle, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.was_interrupted |= number in _INTERRUPTS
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._witness.wait(0.1)
        reached_the_group = self._witness.returncode == -number
        if self._witness.returncode is not None:
            self._witness.communicate()
            self._witness = self._new_witness()
        if self.child and not reached_the_group:
            self.child.send_signal(number)


def describe(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"killed by {names.get(-status, f'signal {-status}')}"


def exit_like(status: int) -> int:
    """Die by the signal that killed the child, so that a shell or scheduler sees what it would have seen."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core of the launcher would replace the child's
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status
