"""Writes one process's columns as Parquet, a slice at a time."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stepscope.store.recording import Array, Pool
from stepscope.store.schema import TABLES, Column

_ROWS_PER_GROUP = 1 << 18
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
        write_statistics=False,
        store_schema=False,
    ) as writer:
        writer.write_table(head)
        for start in range(_ROWS_PER_GROUP, rows, _ROWS_PER_GROUP):
            writer.write_table(group(start))


def _slicer(values: Values, column: Column) -> Callable[[slice], Any]:
    arrow_type = _ARROW_TYPES[column.type]
    if isinstance(values, Nullable):
        return lambda rows: _with_nulls(values.numbers[rows]).cast(arrow_type)
    if not isinstance(values, Coded):
        return lambda rows: pa.array(values[rows], arrow_type)
    if column.type != "text":
        known = pa.array(values.values, arrow_type)
        return lambda rows: known.take(_with_nulls(values.codes[rows]))
    # A Parquet dictionary may hold neither nulls nor duplicates.
    distinct: Pool[str] = Pool()
    recode = np.array([-1 if text is None else distinct[text] for text in (*values.values, None)], np.int32)
    dictionary = pa.array(list(distinct), arrow_type)
    return lambda rows: pa.DictionaryArray.from_arrays(_with_nulls(recode[values.codes[rows]]), dictionary)


def _with_nulls(numbers: Array) -> Any:
    return pa.array(numbers, mask=numbers < 0)


def set_rank(file: Path, rank: int) -> None:
    renumbered = file.with_suffix(".new")
    with pq.ParquetFile(file) as old, pq.ParquetWriter(renumbered, old.schema_arrow, compression="zstd") as new:
        for batch in old.iter_batches():
            new.write_batch(batch.set_column(1, "rank", pa.repeat(rank, len(batch))))
    renumbered.replace(file)
