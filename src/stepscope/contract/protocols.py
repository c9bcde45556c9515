"""What users' own collectors and callbacks can rely on."""

from pathlib import Path
from typing import Protocol, runtime_checkable


@runtime_checkable
class Window(Protocol):
    """A stretch of steps that collectors record."""

    number: int
    first_step: int
    steps: int
    folder: Path  # A collector may write its own files here.
    trace: Path | None  # The trace in Chrome's format, once the window has closed.
    graph: Path | None  # torch's execution trace, once the window has closed.
