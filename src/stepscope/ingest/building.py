"""Imports a source into folders of tables, or finds the tables built from it before."""

import atexit
import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from stepscope.contract import __version__, layout
from stepscope.contract.run_folder import is_run_folder
from stepscope.contract.warnings import FILE_SKIPPED
from stepscope.costs.user import REGISTERED
from stepscope.ingest.importing import ImportTask, import_all, remove_process, size_of
from stepscope.ingest.rank_identity import settle_ranks, uncounted_processes
from stepscope.ingest.recording import Notice
from stepscope.ingest.sources.recognition import Source, recognise
from stepscope.store import cache, memo
from stepscope.store.columns import from_rows
from stepscope.store.schema import SMALL_TABLES, TABLES

# Called with the bytes read so far and the bytes in all.
OnProgress = Callable[[int, int], None]

# A source with more parts is large: it gets only its small tables at first, and the rest when they are asked for.
MOST_PARTS_IN_FULL = 16


def tables_of(path: Path) -> Path:
    """Return the folder that holds all tables of a source."""
    return TableBuilder(path).whole()


def store_tables(run: Path, on_progress: OnProgress | None = None) -> None:
    """Build a finished run's tables inside its folder."""
    TableBuilder(run, on_progress).store()


class TableBuilder:
    """Builds the tables of one source. Each method that returns a folder of tables looks in the cache first."""

    def __init__(
        self,
        path: Path,
        on_progress: OnProgress | None = None,
        capture: Path | None = None,
        ray: str | None = None,
        narrow: Callable[[Source], Source] = lambda whole: whole,
    ) -> None:
        if ray is not None:  # its workers have another working folder
            path, capture = path.absolute(), capture and capture.absolute()
        self._path, self._source = path, narrow(recognise(path, capture))
        self.on_progress, self._ray = on_progress, ray
        self.is_large = len(self._source.parts) > MOST_PARTS_IN_FULL
        self._key = f"{self._fingerprint(portable=False)}-{memo.release()[:12]}" + self._source.cache_suffix
        if REGISTERED or self._source.is_growing:
            memo.may_change()

    def first(self) -> Path:
        """Return all tables, or the small ones of a large source. A run's own tables are used if they are current."""
        stored = self._path / layout.TABLES
        is_plain = is_run_folder(self._path) and not (REGISTERED or self._source.variant)
        if is_plain and stored.is_dir() and cache.holds(stored, self._fingerprint(portable=True)):
            return stored
        return self._cached("", partial(self._build, only_small=self.is_large))

    def whole(self) -> Path:
        return self._cached("-whole", self._build) if self.is_large else self.first()

    def of_processes(self, ranks: Mapping[int, int]) -> Path:
        """Return all tables of the parts that hold some processes. `ranks` maps each of those to its rank."""
        return self._cached(f"-{min(ranks)}", partial(self._build, ranks=ranks))

    def store(self) -> None:
        """Build the tables of `first` inside the run's folder."""
        build = partial(self._build, only_small=self.is_large)
        _build_at(self._path / layout.TABLES, self._fingerprint(portable=True), build)

    def _fingerprint(self, portable: bool) -> str:
        """Include the version, since another release may read or price the same files differently."""
        files = self._source.files
        contents = cache.checksum_of(files) if portable and not self.is_large else ""  # a large job would take too long
        return f"{__version__}-{cache.fingerprint(self._path, files, portable=portable)}{contents}"

    def _cached(self, variant: str, build: Callable[[Path], None]) -> Path:
        # A user's formula has no fingerprint, so tables that depend on one cannot be kept. Those of a running job would
        # never be used again.
        if not (REGISTERED or self._source.is_growing):
            tables = cache.cache_folder() / (key := self._key + variant)
            if cache.holds(tables, key):
                cache.note_use(tables)
                return tables
            with contextlib.suppress(OSError):  # a read-only or full home folder should cost only the caching
                _build_at(tables, key, build)
                cache.trim(tables.parent)
                return tables
        memo.may_change()
        scratch = Path(tempfile.mkdtemp(prefix="stepscope-"))
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        build(scratch)
        return scratch

    def _build(self, folder: Path, only_small: bool = False, ranks: Mapping[int, int] | None = None) -> None:
        source, stride = self._source, len(self._source.parts)
        wanted = range(stride) if ranks is None else sorted({process % stride for process in ranks})
        tables = SMALL_TABLES if only_small else tuple(TABLES)
        tasks = [ImportTask(source.read, source.parts[at], at, stride, tables) for at in wanted]
        if ranks is None:
            results = import_all(tasks, folder, self._progress(), self._ray)
        else:  # one rank is not worth a connection to Ray
            results = import_all(tasks, folder, lambda _: None, ray=None)
        identities = [identity for result in results for identity in result.identities]
        failures = [failure for result in results for failure in result.failures] + source.losses
        if not identities:
            raise failures[0]

        uncounted = uncounted_processes(identities)
        for process in uncounted:
            remove_process(folder, process)
        identities = [each for each in identities if each.process not in uncounted]
        assigned, notices = settle_ranks(identities) if ranks is None else (ranks, [])
        prefix = os.path.join(source.parts[0].parent, "")
        losses = [str(failure).removeprefix(prefix) for failure in failures] + list(uncounted.values())
        notices += [Notice(FILE_SKIPPED, 1, f"Left out: {loss}") for loss in losses]

        from stepscope.store.parquet import merge_files, set_rank, write_table  # cached tables need no Arrow

        for each in identities:
            # One that names no rank was written with its own number, which is mostly the one that it gets.
            if each.rank is None and (rank := assigned.get(each.process, -1)) != each.process:
                for name in tables:
                    set_rank(folder / name / f"{each.process}.parquet", rank)
        if notices:
            write_table(folder, "warnings", None, None, from_rows("warnings", notices))
        if only_small:
            for name in TABLES:
                if name in SMALL_TABLES:
                    merge_files(folder / name)
                else:
                    write_table(folder, name, None, None, from_rows(name, []))

    def _progress(self) -> Callable[[int], None]:
        total, done = sum(map(size_of, self._source.files)), 0

        def advance(size: int) -> None:
            nonlocal done
            done += size
            if self.on_progress:
                self.on_progress(done, total)

        return advance


def _build_at(tables: Path, key: str, build: Callable[[Path], None]) -> None:
    """Build beside `tables` and then rename, so that no reader sees half of them."""
    tables.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=tables.parent, prefix=".building-") as scratch:
        built = Path(scratch, "tables")
        built.mkdir()
        build(built)
        cache.stamp(built, key)
        if not cache.holds(tables, key):  # another process may have been quicker
            shutil.rmtree(tables, ignore_errors=True)
            with contextlib.suppress(FileExistsError):
                built.rename(tables)
