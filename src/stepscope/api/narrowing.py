"""Narrows a run to one stall or one triggered window."""

from collections.abc import Callable
from pathlib import Path

from stepscope.importers.sources import Source
from stepscope.store.database import Database


def narrowing(
    run: Path, stall: int | None, trigger: int | None, overview: Callable[[], Database]
) -> Callable[[Source], Source]:
    return lambda whole: whole
