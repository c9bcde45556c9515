"""What users' own collectors and callbacks can rely on."""

from pathlib import Path
from typing import Protocol, runtime_checkable


@runtime_checkable
class Window(Protocol):
    """The steps that collectors record in one go, as `on_window` and collectors are given them.

    It has a `number`, a `first_step`, the count of its `steps`, and a `folder` in which a collector may write. Once it
    has closed, `trace` is the path of its trace in Chrome's format and `graph` that of its execution trace, or None.
    """

    number: int
    first_step: int
    steps: int
    folder: Path
    trace: Path | None
    graph: Path | None
