"""Writes one process's columns as Parquet, a row group at a time.

Arrow arrays are made from buffers. `pa.array` would import pandas wherever that is installed, and handles a mask value
by value. Arrow's `take` and `cast` are slow to import.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stepscope.contract.redaction import redact_text
from stepscope.contract.units import as_utf8
from stepscope.store.arrays import Array, Pool, used_codes
from stepscope.store.columns import Coded, Columns, Nullable, Values
from stepscope.store.schema import TABLES, Column

_ROWS_PER_GROUP = 1 << 16
_VALUES_AT_ONCE = 1 << 14
_MOST_ROWS_WAITING = 2 * _ROWS_PER_GROUP
_ARROW_TYPES = {"integer": pa.int64(), "real": pa.float64(), "boolean": pa.bool_(), "text": pa.string()}
_NUMPY_TYPES = {"integer": np.int64, "real": np.float64, "boolean": np.bool_}

# Called with a piece of writing and the number of rows that it holds. Pieces must run in order.
Runner = Callable[[Callable[[], None], int], None]


@contextmanager
def in_background() -> Iterator[Runner]:
    """Give `write_table` a thread. Arrow encodes without the interpreter's lock, while the next rows are made."""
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
    """Write one process's file of a table. If `process` is None, the rows are about the source as a whole."""
    first = next(iter(columns.values()))
    rows = len(first[0] if isinstance(first, tuple) else first)
    same = np.broadcast_to(0, rows)
    given = {"process": Coded(same, [process]), "rank": Coded(same, [rank]), **columns}
    slicers = {column.name: slicer(given[column.name], column) for column in TABLES[name].columns}
    file = _TableFile(folder / name / f"{'source' if process is None else process}.parquet")
    for start in range(0, rows or 1, _ROWS_PER_GROUP):
        stop = min(start + _ROWS_PER_GROUP, rows)
        group = pa.Table.from_arrays([sliced(slice(start, stop)) for sliced in slicers.values()], names=list(slicers))
        if rows > _ROWS_PER_GROUP:
            run(partial(file.write, group, is_last=stop == rows), stop - start)
        else:  # sooner done here than behind a large table
            file.write(group, is_last=True)
        del group  # before the next is made


def set_rank(file: Path, rank: int) -> None:
    """Rewrite a table's file with another rank in every row."""
    renumbered = file.with_suffix(".new")
    with (
        _opened(file, "rb") as source,
        _opened(renumbered, "wb") as sink,
        pq.ParquetFile(source) as old,
        pq.ParquetWriter(sink, old.schema_arrow, compression="zstd") as new,
    ):
        for batch in old.iter_batches():
            new.write_batch(batch.set_column(1, "rank", _with_nulls(np.full(len(batch), rank, np.int64))))
    renumbered.replace(file)


def merge_files(table: Path) -> None:
    """Merge a table's files into one, since every query would open each of them. One row group is held at a time."""
    files = sorted(table.glob("*.parquet"), key=lambda file: file.stem.zfill(20))
    schema = pa.schema([(column.name, _ARROW_TYPES[column.type]) for column in TABLES[table.name].columns])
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


def slicer(values: Values, column: Column) -> Callable[[slice], Any]:
    """Return a function that copies some rows of the column into an Arrow array.

    Every text of every source passes through here, so this is where secrets are redacted.
    """
    if isinstance(values, Nullable):
        return lambda rows: _nullable(values.numbers[rows])
    if isinstance(values, Coded):
        return _coded_texts(values) if column.type == "text" else _coded_numbers(values, column)
    if column.type == "text":
        return lambda rows: _texts([text and redact_text(text) for text in values[rows]])
    if isinstance(values, np.ndarray):
        return lambda rows: _with_nulls(values[rows].astype(_NUMPY_TYPES[column.type]))
    return lambda rows: _with_nulls(*_numbers_and_known(values[rows], column))


class _TableFile:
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
            compression="lz4",
            use_dictionary=[column.name for column in declared if column.type == "text"],
            # Times and ids mostly rise, so their differences leave far less to compress.
            column_encoding={column.name: "DELTA_BINARY_PACKED" for column in declared if column.type == "integer"},
            # With these, DuckDB skips groups and columns that are all null. They would leave out a NaN.
            write_statistics=[column.name for column in declared if column.type != "real"],
            write_batch_size=_VALUES_AT_ONCE,
            store_schema=False,
        )


def _opened(path: Path, mode: str) -> Any:
    """Open a file for Arrow, which would need a plain name to be UTF-8, and could take it for a URL."""
    return pa.OSFile(os.fsencode(path), mode)


def _nullable(numbers: Array) -> Any:
    known = numbers >= 0
    return _with_nulls(numbers.astype(np.int64), known) if known.any() else _nulls("integer", len(numbers))


def _coded_numbers(coded: Coded, column: Column) -> Callable[[slice], Any]:
    numbers, known = _numbers_and_known([*coded.values, None], column)  # the code -1 picks the last place

    def sliced(rows: slice) -> Any:
        codes = coded.codes[rows]
        if _is_constant(codes):
            count, code = len(codes), codes[0]
            return _with_nulls(np.full(count, numbers[code])) if known[code] else _nulls(column.type, count)
        codes = codes.astype(np.intp, copy=False)
        return _with_nulls(numbers[codes], known[codes])

    return sliced


def _coded_texts(coded: Coded) -> Callable[[slice], Any]:
    values = [*coded.values, None]
    cleaned = cache(lambda text: text and redact_text(as_utf8(text)))

    def sliced(rows: slice) -> Any:
        codes = coded.codes[rows]
        looked_up = (codes[:1] if _is_constant(codes) else codes).astype(np.intp, copy=False)
        position = np.full(len(values), -1, np.int32)
        # Each row group stores its own dictionary, which may hold neither nulls nor duplicates.
        texts: Pool[str] = Pool()
        used = [code for code in used_codes(looked_up, len(values)) if values[code] is not None]
        position[used] = [texts[cleaned(values[code])] for code in used]
        positions = position[looked_up] if len(looked_up) > 1 else np.repeat(position[looked_up], len(codes))
        return pa.DictionaryArray.from_arrays(_with_nulls(positions, positions >= 0), _texts(list(texts)), safe=False)

    return sliced


def _is_constant(codes: Array) -> bool:
    return bool(len(codes) and codes[0] == codes[-1] and codes.min() == codes.max())


def _nulls(type: str, count: int) -> Any:
    """Many columns are all null, and can share their memory."""
    return pa.Array.from_buffers(_ARROW_TYPES[type], count, [_zeros(8 * max(count, _ROWS_PER_GROUP))] * 2, count)


@lru_cache(1)
def _zeros(size: int) -> Any:
    return pa.py_buffer(bytes(size))


def _texts(texts: Sequence[str | None]) -> Any:
    encoded = [(text or "").encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)])
    if offsets[-1] >= 1 << 31:
        raise MemoryError("a column has over 2 GiB of text in one group of rows")
    buffers = [_bits(_known(texts)), pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def _with_nulls(numbers: Array, known: Array | None = None) -> Any:
    data = np.packbits(numbers, bitorder="little") if numbers.dtype == bool else np.ascontiguousarray(numbers)
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [_bits(known), pa.py_buffer(data)])


def _bits(known: Array | None) -> Any:
    return None if known is None or known.all() else pa.py_buffer(np.packbits(known, bitorder="little"))


def _known(values: Sequence[Any]) -> Array:
    return np.array([value is not None for value in values], bool)


def _numbers_and_known(values: Sequence[Any], column: Column) -> tuple[Array, Array]:
    return np.array([0 if value is None else value for value in values], _NUMPY_TYPES[column.type]), _known(values)
