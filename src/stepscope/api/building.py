"""Imports a source into a folder of tables, or finds the tables built from it before."""

import atexit
import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path

from stepscope.costs.user import REGISTERED
from stepscope.derive.tables import derive_tables
from stepscope.errors import StepscopeError
from stepscope.importers.nvidia.staging import NotConverted
from stepscope.importers.sources import Source, recognise
from stepscope.store import cache, layout
from stepscope.store.recording import Notice, Recording
from stepscope.store.run_folder import is_run_folder
from stepscope.store.writer import set_rank, write_table

# Called with the bytes read so far and the bytes in all.
OnProgress = Callable[[int, int], None]


def tables_of(path: Path, on_progress: OnProgress | None = None, graph_capture: Path | None = None) -> Path:
    source = recognise(path, graph_capture)
    if REGISTERED:  # a function has no fingerprint, so tables that depend on one cannot be kept
        return _build_for_now(source, on_progress)
    stored = path / layout.TABLES
    if is_run_folder(path) and cache.holds(stored, cache.fingerprint(path, source.files, portable=True)):
        return stored
    key = cache.fingerprint(path, source.files)
    tables = cache.cache_folder() / key
    try:
        if cache.holds(tables, key):
            os.utime(tables)
        else:
            _build_at(tables, source, key, on_progress)
            cache.trim(tables.parent)
    except OSError:  # a read-only or full home folder should cost only the caching
        return _build_for_now(source, on_progress)
    return tables


def _build_for_now(source: Source, on_progress: OnProgress | None) -> Path:
    scratch = Path(tempfile.mkdtemp(prefix="stepscope-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    _build(scratch, source, on_progress)
    return scratch


def store_tables(run: Path, on_progress: OnProgress | None = None) -> None:
    """Build a finished run's tables inside its folder."""
    source = recognise(run)
    _build_at(run / layout.TABLES, source, cache.fingerprint(run, source.files, portable=True), on_progress)


def _build_at(tables: Path, source: Source, key: str, on_progress: OnProgress | None) -> None:
    tables.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=tables.parent, prefix=".building-") as scratch:
        built = Path(scratch, "tables")
        built.mkdir()
        _build(built, source, on_progress)
        cache.stamp(built, key)
        if not cache.holds(tables, key):  # another process may have been quicker
            shutil.rmtree(tables, ignore_errors=True)
            with contextlib.suppress(FileExistsError):
                built.rename(tables)


def _build(folder: Path, source: Source, on_progress: OnProgress | None) -> None:
    total, done = sum(file.stat().st_size for file in source.files), 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if on_progress:
            on_progress(done, total)

    declared_ranks: list[int | None] = []
    failures: list[StepscopeError] = []
    for part in source.parts:
        try:
            for recording in source.read(part, advance):
                declared_ranks.append(_write_process(folder, len(declared_ranks), part, recording))
                del recording  # before the next is read
        except NotConverted:
            raise
        except StepscopeError as failure:
            failures.append(failure)
    if not declared_ranks:
        raise failures[0]
    notices = [Notice("file_skipped", 1, f"Left out: {failure}") for failure in failures]
    notices += _settle_ranks(folder, declared_ranks)
    if notices:
        codes, counts, messages = map(list, zip(*notices, strict=True))
        columns = {"code": codes, "count": counts, "message": messages}
        write_table(folder, "warnings", None, None, columns)


def _write_process(folder: Path, process: int, part: Path, recording: Recording) -> int | None:
    try:
        for name, columns in derive_tables(recording):
            write_table(folder, name, process, recording.process.rank or 0, columns)
            del columns  # before the next table is made
    except StepscopeError as error:
        raise StepscopeError(f"{part}: {error}") from None
    return recording.process.rank


def _settle_ranks(folder: Path, declared: list[int | None]) -> list[Notice]:
    """Give each process without a rank one of its own, which is only possible once all are read."""
    known = [rank for rank in declared if rank is not None]
    free = (rank for rank in count() if rank not in known)
    for process, rank in enumerate(declared):
        if rank is None and (assigned := next(free)):
            for file in folder.glob(f"*/{process}.parquet"):
                set_rank(file, assigned)
    assumed = "Processes that name no rank were numbered in order of file name, then of GPU."
    notices = [
        Notice("rank_assumed", len(declared) - len(known), assumed),
        Notice("rank_repeated", len(known) - len(set(known)), "Captures that name the same rank are added together."),
    ]
    return [notice for notice in notices if notice.occurrences and len(declared) > 1]
