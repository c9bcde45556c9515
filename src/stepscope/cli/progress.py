"""Shows how far a long import has come, on stderr."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress(name: str) -> Iterator[Callable[[int, int], None]]:
    """A terminal gets one line that is redrawn and then erased; a log gets a line now and then."""
    live = sys.stderr.isatty()
    every = 0.2 if live else 5.0
    due = time.monotonic() + every

    def update(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due or (live and done >= total):
            due = time.monotonic() + every
            text = f"Reading {name[-40:]}: {done / total:.0%} of {total / 1e6:,.0f} MB" if done < total else "Linking"
            print(f"\r\x1b[K{text}" if live else text, end="" if live else "\n", file=sys.stderr, flush=True)

    try:
        yield update
    finally:
        if live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
