"""Imports what a command will need later, while native code works without the interpreter's lock."""

import contextlib
import importlib
import threading
from collections.abc import Iterator

from stepscope.contract import ownership

needed_later: list[str] = []  # a command names its own modules here


@contextlib.contextmanager
def meanwhile(*needed_next: str) -> Iterator[None]:
    """Import these modules and then those that are needed later, one after another, until the block ends.

    The block must not import them itself: two threads that enter a package by two ways can each get half of it.
    """
    if not ownership.is_ours:
        yield
        return
    is_over = threading.Event()

    def preload() -> None:
        with contextlib.suppress(Exception):  # the import that needs the module will report it
            for module in (*needed_next, *needed_later):
                if not is_over.is_set():
                    importlib.import_module(module)

    thread = threading.Thread(target=preload)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
