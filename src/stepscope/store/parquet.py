"""Writes one process's columns as Parquet, a slice at a time."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stepscope.store.arrow_columns import ARROW_TYPES, slicer, with_nulls
from stepscope.store.schema import TABLES
from stepscope.store.writer import Coded, Columns

_ROWS_PER_GROUP = 1 << 17
_VALUES_AT_ONCE = 1 << 14
_MOST_ROWS_WAITING = 2 * _ROWS_PER_GROUP

# Called with a piece of writing and the number of rows that it holds. Pieces must run in order.
Runner = Callable[[Callable[[], None], int], None]


@contextmanager
def in_background() -> Iterator[Runner]:
    """Arrow encodes without the interpreter's lock, so the caller can prepare the next rows meanwhile."""
    waiting: deque[tuple[Future[None], int]] = deque()

    def run(piece: Callable[[], None], rows: int) -> None:
        waiting.append((thread.submit(piece), rows))
        while sum(held for _, held in waiting) > _MOST_ROWS_WAITING:
            waiting.popleft()[0].result()

    with ThreadPoolExecutor(1) as thread:
        yield run
        for written, _ in waiting:
            written.result()


def write_table(
    folder: Path,
    name: str,
    process: int | None,
    rank: int | None,
    columns: Columns,
    run: Runner = lambda piece, _: piece(),
) -> None:
    """Without a process, the rows speak of the source as a whole."""
    first = next(iter(columns.values()))
    rows = len(first[0] if isinstance(first, tuple) else first)
    same = np.broadcast_to(0, rows)
    given = {"process": Coded(same, [process]), "rank": Coded(same, [rank]), **columns}
    slicers = {column.name: slicer(given[column.name], column) for column in TABLES[name].columns}
    file = _File(folder / name / f"{'source' if process is None else process}.parquet")
    for start in range(0, rows or 1, _ROWS_PER_GROUP):
        stop = min(start + _ROWS_PER_GROUP, rows)
        group = pa.Table.from_arrays([sliced(slice(start, stop)) for sliced in slicers.values()], names=list(slicers))
        if rows > _ROWS_PER_GROUP:
            run(partial(file.write, group, is_last=stop == rows), stop - start)
        else:  # sooner done here than behind a large table
            file.write(group, is_last=True)
        del group  # before the next is made


def _opened(path: Path, mode: str) -> Any:
    """Given a name, Arrow would need it to be UTF-8, and could take it for a URL."""
    return pa.OSFile(os.fsencode(path), mode)


class _File:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._sink: Any = None
        self._writer: Any = None

    def write(self, group: Any, is_last: bool) -> None:
        self._writer = self._writer or self._open(group.schema)
        self._writer.write_table(group)
        if is_last:
            self._writer.close()
            self._sink.close()

    def _open(self, schema: Any) -> Any:
        self._path.parent.mkdir(exist_ok=True)
        declared = TABLES[self._path.parent.name].columns
        self._sink = _opened(self._path, "wb")
        return pq.ParquetWriter(
            self._sink,
            schema,
            compression="zstd",
            use_dictionary=[column.name for column in declared if column.type == "text"],
            # Times and ids mostly rise, so their differences leave zstd far less to compress.
            column_encoding={column.name: "DELTA_BINARY_PACKED" for column in declared if column.type == "integer"},
            write_statistics=["start_ns"],  # so that reading a few steps skips most groups
            write_batch_size=_VALUES_AT_ONCE,
            store_schema=False,
        )


def set_rank(file: Path, rank: int) -> None:
    renumbered = file.with_suffix(".new")
    with (
        _opened(file, "rb") as source,
        _opened(renumbered, "wb") as sink,
        pq.ParquetFile(source) as old,
        pq.ParquetWriter(sink, old.schema_arrow, compression="zstd") as new,
    ):
        for batch in old.iter_batches():
            new.write_batch(batch.set_column(1, "rank", with_nulls(np.full(len(batch), rank, np.int64))))
    renumbered.replace(file)


def merge_files(table: Path) -> None:
    """Into one, since every query would open each of them. Only a row group is in memory at a time."""
    files = sorted(table.glob("*.parquet"), key=lambda file: file.stem.zfill(20))
    schema = pa.schema([(column.name, ARROW_TYPES[column.type]) for column in TABLES[table.name].columns])
    with _opened(table / "all.parquet", "wb") as sink, pq.ParquetWriter(sink, schema, compression="zstd") as merged:
        batches: list[Any] = []
        rows = 0
        for file in files:
            with _opened(file, "rb") as source, pq.ParquetFile(source) as part:
                batches += part.iter_batches(use_threads=False)
                rows += part.metadata.num_rows
            file.unlink()
            if rows >= _ROWS_PER_GROUP or file == files[-1]:
                merged.write_table(pa.Table.from_batches(batches, schema))
                batches, rows = [], 0
