"""What users' own collectors and callbacks can rely on."""

from pathlib import Path
from typing import Protocol, runtime_checkable


@runtime_checkable
class Window(Protocol):
    """A stretch of steps that collectors record."""

    number: int
    first_step: int
    steps: int
    folder: Path  # to write in
    trace: Path | None  # in Chrome's format, once it has closed
    graph: Path | None  # torch's execution trace, likewise
