"""The forms in which a table's columns are handed to `store.parquet`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stepscope.store.arrays import Array
from stepscope.store.schema import OWNER, TABLES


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
    """Turn rows into columns. A row has the table's columns in order, without `process` and `rank`."""
    columns = TABLES[table].columns[len(OWNER) :]
    return {column.name: [row[position] for row in rows] for position, column in enumerate(columns)}
