"""Writes one process's columns as Parquet, a slice at a time."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stepscope.store.columns import OWNER, Column
from stepscope.store.recording import Array, Pool
from stepscope.store.schema import TABLES

_ROWS_PER_GROUP = 1 << 17
_ARROW_TYPES = {"integer": pa.int64(), "real": pa.float64(), "boolean": pa.bool_(), "text": pa.string()}


class Coded(NamedTuple):
    """A column given as positions in `values`; -1 is null."""

    codes: Array
    values: Sequence[Any]


class Nullable(NamedTuple):
    """An integer column in which negative means null."""

    numbers: Array


Values = Array | Coded | Nullable | list[Any]
Columns = Mapping[str, Values]


def from_rows(table: str, rows: Sequence[Sequence[Any]]) -> Columns:
    columns = TABLES[table].columns[len(OWNER) :]
    return {column.name: [row[position] for row in rows] for position, column in enumerate(columns)}


def write_table(folder: Path, name: str, process: int | None, rank: int | None, columns: Columns) -> None:
    """Without a process, the rows speak of the source as a whole."""
    first = next(iter(columns.values()))
    rows = len(first[0] if isinstance(first, tuple) else first)
    same = np.broadcast_to(0, rows)
    given = {"process": Coded(same, [process]), "rank": Coded(same, [rank]), **columns}
    declared = TABLES[name].columns
    names = [column.name for column in declared]
    slicers = [_slicer(given[column.name], column) for column in declared]

    def group(start: int) -> Any:
        return pa.table([slicer(slice(start, start + _ROWS_PER_GROUP)) for slicer in slicers], names=names)

    (folder / name).mkdir(exist_ok=True)
    head = group(0)
    with pq.ParquetWriter(
        folder / name / f"{'source' if process is None else process}.parquet",
        head.schema,
        compression="zstd",
        use_dictionary=[column.name for column in declared if column.type == "text"],
        # Times and ids mostly rise, so their differences leave zstd far less to compress.
        column_encoding={column.name: "DELTA_BINARY_PACKED" for column in declared if column.type == "integer"},
        write_statistics=False,
        store_schema=False,
    ) as writer:
        writer.write_table(head)
        for start in range(_ROWS_PER_GROUP, rows, _ROWS_PER_GROUP):
            writer.write_table(group(start))


def _slicer(values: Values, column: Column) -> Callable[[slice], Any]:
    if isinstance(values, Nullable):
        return lambda rows: _with_nulls(values.numbers[rows].astype(np.int64, copy=False), values.numbers[rows] >= 0)
    if isinstance(values, list) and column.type == "text":
        return lambda rows: pa.array([text and as_utf8(text) for text in values[rows]], pa.string())
    if isinstance(values, np.ndarray) and column.type == "boolean":
        return lambda rows: _booleans(values[rows].astype(np.int8))
    if not isinstance(values, Coded):
        return lambda rows: pa.array(values[rows], _ARROW_TYPES[column.type])
    # The code -1 picks the last place.
    decoded = (*values.values, None)
    if column.type == "integer":
        numbers = np.array([value or 0 for value in decoded], np.int64)
        known = np.array([value is not None for value in decoded])
        return lambda rows: _with_nulls(numbers.take(values.codes[rows]), known.take(values.codes[rows]))
    if column.type == "boolean":
        states = np.array([-1 if value is None else value for value in decoded], np.int8)
        return lambda rows: _booleans(states.take(values.codes[rows]))
    # A Parquet dictionary may hold neither nulls nor duplicates.
    distinct: Pool[str | None] = Pool({None: 0})
    recode = np.array([distinct[text and as_utf8(text)] for text in decoded], np.intp)
    texts = np.array(list(distinct), object)
    return lambda rows: _with_dictionary(recode.take(values.codes[rows]), texts)


def as_utf8(text: str) -> str:
    """A file name or a command line can hold bytes that are not text."""
    return text.encode(errors="replace").decode()


def _with_dictionary(codes: Array, texts: Array) -> Any:
    """Of only the texts in use, because each row group stores its own. The code 0 is null."""
    used = np.zeros(len(texts), bool)
    used[codes] = True
    used[0] = False
    positions = (np.cumsum(used, dtype=np.int32) - 1).take(codes)
    return pa.DictionaryArray.from_arrays(_with_nulls(positions, codes > 0), pa.array(texts[used], pa.string()))


def _with_nulls(numbers: Array, known: Array) -> Any:
    """Arrow's own handling of a mask goes value by value, and its `take` and `cast` are slow to import."""
    buffers = np.packbits(known, bitorder="little"), np.ascontiguousarray(numbers)
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), list(map(pa.py_buffer, buffers)))


def _booleans(states: Array) -> Any:
    """Each state is 0, 1, or -1 for null."""
    buffers = (np.packbits(bits, bitorder="little") for bits in (states >= 0, states > 0))
    return pa.Array.from_buffers(pa.bool_(), len(states), list(map(pa.py_buffer, buffers)))


def set_rank(file: Path, rank: int) -> None:
    renumbered = file.with_suffix(".new")
    with pq.ParquetFile(file) as old, pq.ParquetWriter(renumbered, old.schema_arrow, compression="zstd") as new:
        for batch in old.iter_batches():
            new.write_batch(batch.set_column(1, "rank", pa.repeat(rank, len(batch))))
    renumbered.replace(file)


def merge_files(table: Path) -> None:
    """Into one, since every query would open each of them. Only a row group is in memory at a time."""
    files = sorted(table.glob("*.parquet"), key=lambda file: file.stem.zfill(20))
    schema = pa.schema([(column.name, _ARROW_TYPES[column.type]) for column in TABLES[table.name].columns])
    with pq.ParquetWriter(table / "all.parquet", schema, compression="zstd") as merged:
        batches: list[Any] = []
        rows = 0
        for file in files:
            with pq.ParquetFile(file) as part:
                batches += part.iter_batches(use_threads=False)
                rows += part.metadata.num_rows
            file.unlink()
            if rows >= _ROWS_PER_GROUP or file == files[-1]:
                merged.write_table(pa.Table.from_batches(batches, schema))
                batches, rows = [], 0
