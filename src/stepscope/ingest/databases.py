"""Opens a source for SQL: all of it, one rank, or the small tables by which ranks are compared."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import FILE_SKIPPED
from stepscope.store.cache import holds, note_use, source_of
from stepscope.store.database import Database
from stepscope.store.memo import remembered

if TYPE_CHECKING:
    from stepscope.ingest.building import OnProgress, TableBuilder

_RANKS_LISTED = 16


class _FirstTables(TypedDict):
    folder: str
    fingerprint: str
    is_large: bool


def open_source(
    source: str | os.PathLike[str],
    stall: int | None,
    trigger: int | None,
    graph_capture: str | os.PathLike[str] | None,
    ray: str | None,
    on_progress: "OnProgress | None",
) -> "Databases":
    """Import a source, or find its tables. This needs no analysis, so a command can start it before importing any."""
    if not os.fspath(source):  # as from an unset shell variable; Path would take it for the working folder
        raise StepscopeError("the source is an empty string; name a run folder, a trace or a folder of traces")
    path = Path(source).expanduser()
    captured = None if graph_capture is None else Path(graph_capture).expanduser()

    @cache
    def builder() -> "TableBuilder":
        # The readers are imported only if the tables are not known yet, since that takes longer than many answers.
        from stepscope.ingest.building import TableBuilder
        from stepscope.ingest.sources.narrowing import narrowing

        whole = partial(open_source, path, None, None, captured, ray, on_progress)
        return TableBuilder(path, None, captured, ray, narrowing(path, stall, trigger, lambda: whole().overview))

    def first_tables() -> _FirstTables:
        builder().on_progress = on_progress
        folder = builder().first().resolve()
        builder().on_progress = None  # later builds happen after the caller's `load` has returned
        return {"folder": str(folder), "fingerprint": source_of(folder), "is_large": builder().is_large}

    with reporting_os_errors(path):
        question = "tables", path, stall, trigger, captured
        tables = remembered(question, first_tables, _can_be_reused)
        return Databases(path, Path(tables["folder"]), tables["is_large"], builder)


def _can_be_reused(tables: _FirstTables) -> bool:
    if is_intact := holds(Path(tables["folder"]), tables["fingerprint"]):
        note_use(Path(tables["folder"]))
    return is_intact


class Databases:
    """The databases of one source. `overview` has every rank, but of a large source only the small tables."""

    def __init__(self, source: Path, folder: Path, is_large: bool, builder: Callable[[], "TableBuilder"]) -> None:
        self.source, self.folder, self.is_large, self._builder = source, folder, is_large, builder
        self.overview = Database(folder)
        self._of_rank: dict[int, Database] = {}

    @cached_property
    def whole(self) -> Database:
        with reporting_os_errors(self.source):
            return Database(self._builder().whole().resolve()) if self.is_large else self.overview

    def of_rank(self, rank: int) -> Database:
        if rank not in self._of_rank:
            self.check(rank)
            folder = self.folder
            if self.is_large:
                processes = self.overview.value("SELECT list(process) FROM processes WHERE rank = ?", [rank])
                with reporting_os_errors(self.source):
                    folder = self._builder().of_processes(dict.fromkeys(processes, rank)).resolve()
            self._of_rank[rank] = Database(folder, rank)
        return self._of_rank[rank]

    def check(self, rank: int) -> None:
        """Refuse a rank that the source does not have."""
        ranks = self.overview.value("SELECT list(DISTINCT rank ORDER BY rank) FROM processes")
        if rank not in ranks:
            listed = ", ".join(map(str, ranks[:_RANKS_LISTED])) + (", ..." if len(ranks) > _RANKS_LISTED else "")
            skipped = self.overview.value(f"SELECT '. ' || min(message) FROM warnings WHERE code = '{FILE_SKIPPED}'")
            raise StepscopeError(f"{self.source}: has no rank {rank}; its ranks are {listed}{skipped or ''}")


@contextlib.contextmanager
def reporting_os_errors(source: Path) -> Iterator[None]:
    """Turn an OSError into a one-line error that names the file."""
    try:
        yield
    except OSError as error:
        raise StepscopeError(f"{error.filename or source}: {error.strerror or error}") from None
