"""The databases of one source: of everything, of one rank, and of what is compared across ranks."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from stepscope.api.building import Builder
from stepscope.errors import StepscopeError
from stepscope.store.database import Database

_RANKS_LISTED = 16


@contextlib.contextmanager
def reading(source: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StepscopeError(f"{error.filename or source}: {error.strerror or error}") from None


class Databases:
    """`overview` has at least the small tables of every rank."""

    def __init__(self, source: Path, builder: Builder) -> None:
        self._source, self._builder, self.is_large = source, builder, builder.is_large
        self.folder = builder.first().resolve()
        builder.on_progress = None  # it was for the caller's `load`, which has returned by the next build
        self.overview = Database(self.folder)
        self._of_rank: dict[int, Database] = {}

    @cached_property
    def whole(self) -> Database:
        with reading(self._source):
            return Database(self._builder.whole().resolve()) if self.is_large else self.overview

    def of_rank(self, rank: int) -> Database:
        if rank not in self._of_rank:
            self.check(rank)
            folder = self.folder
            if self.is_large:
                processes = self.overview.value("SELECT list(process) FROM processes WHERE rank = ?", [rank])
                with reading(self._source):
                    folder = self._builder.of_processes(dict.fromkeys(processes, rank)).resolve()
            self._of_rank[rank] = Database(folder, rank)
        return self._of_rank[rank]

    def check(self, rank: int) -> None:
        ranks = self.overview.value("SELECT list(DISTINCT rank ORDER BY rank) FROM processes")
        if rank not in ranks:
            listed = ", ".join(map(str, ranks[:_RANKS_LISTED])) + (", ..." if len(ranks) > _RANKS_LISTED else "")
            skipped = self.overview.value("SELECT '. ' || min(message) FROM warnings WHERE code = 'file_skipped'")
            raise StepscopeError(f"{self._source}: has no rank {rank}; its ranks are {listed}{skipped or ''}")
