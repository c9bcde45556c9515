"""torch's profiler serves one user at a time. With two it loses events and later crashes, and says nothing."""

import os
import threading

from stepscope.capture import current
from stepscope.capture.torch_internals import profiler
from stepscope.errors import ProfilerBusy

_claim = threading.Lock()


def claim(only_watches: bool = False) -> None:
    """Take the profiler, from `stepscope run` too, or raise `ProfilerBusy`."""
    if current.session and current.session.gives_way:
        current.session.stop()
    if not _claim.acquire(blocking=False):
        raise ProfilerBusy("a stepscope profile or benchmark is already running in this process; stop it first")
    if current.watch:
        current.watch.windows.hold("profiler")
    if profiler.is_on() and not (only_watches or profiler.only_emits_nvtx()):
        release()
        raise ProfilerBusy("torch's profiler is already running in this process; stop it first")


def release() -> None:
    _claim.release()
    if current.watch:
        current.watch.windows.release("profiler")


def _forget_parents_claim() -> None:
    global _claim
    _claim = threading.Lock()


os.register_at_fork(after_in_child=_forget_parents_claim)
