"""Notices that the program is exiting, so that the launcher can get ready while Python takes torch apart.

Only the launcher's own child counts. A process that a shell started may be followed by others, which come first.
"""

import contextlib
import signal
import threading
from collections.abc import Callable
from pathlib import Path

from stepscope.launch.journals import Journal, Journals

_SECONDS_BETWEEN_LOOKS = 0.05
_SECONDS_BETWEEN_SEARCHES = 0.5


class Lookout:
    def __init__(self, get_ready: Callable[[Path], None]) -> None:
        """`get_ready` is given the child's folder, on a thread. If it fails, that work is left for later."""
        self._get_ready = get_ready
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, journals: Journals, child: int) -> None:
        # It is no daemon, since Python would end that in the middle of a library's import, which can abort the process.
        thread = threading.Thread(target=self._watch, args=(journals, child))
        with contextlib.suppress(RuntimeError):  # there are no threads to be had
            thread.start()
            self._thread = thread

    def stop_looking(self) -> None:
        self._stopping.set()

    def wait(self) -> None:
        """Call this before importing what `get_ready` does."""
        if self._thread:
            self._thread.join()

    def _watch(self, journals: Journals, child: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the thread that relays
        own: Journal | None = None
        while not self._stopping.wait(_SECONDS_BETWEEN_LOOKS if own else _SECONDS_BETWEEN_SEARCHES):
            if own is None:
                own = next((each for each in journals.unfinished() if each.header.pid == child), None)
            elif journals.read(own.start) is None:
                with contextlib.suppress(Exception):
                    self._get_ready(own.folder)
                return
