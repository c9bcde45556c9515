"""Queries a SQLite file without ever writing to it, or beside it."""

import contextlib
import sqlite3
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stepscope.contract.errors import StepscopeError
from stepscope.store.arrays import Array, Pool

MAGIC = b"SQLite format 3\0"

_ROWS_PER_BLOCK = 2048

Block = list[Sequence[Any]]  # a sequence for each column
Key = tuple[Any, ...]


class Rows(NamedTuple):
    """A query's result. The leading columns are `numbers`. The others repeat, so `key` is a position in `keys`."""

    numbers: list[Array]
    key: Array
    keys: list[Key]

    def described(self, describe: Callable[..., int], dtype: type[np.integer[Any]] = np.int32) -> Array:
        """Return a column of what `describe` makes of each row's key, asking once per distinct key."""
        return np.array([describe(*key) for key in self.keys], dtype)[self.key]


class SqliteFile:
    """An open database. Text comes back as bytes, since these files hold whatever bytes the program gave."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        connection.text_factory = bytes
        self._connection = connection
        self._tables = {text(name) for (name,) in self.all("SELECT name FROM sqlite_master WHERE type = 'table'")}
        self.on_rows: Callable[[int], None] = lambda rows: None

    def has(self, table: str, *columns: str) -> bool:
        if table not in self._tables:
            return False
        return {text(row[1]) for row in self.all(f"PRAGMA table_info({table})")}.issuperset(columns)

    def optional(self, table: str, column: str, default: int | str = "NULL") -> str:
        """Return SQL for a column that may be null, or that some versions lack."""
        return f"ifnull({column}, {default})" if self.has(table, column) else str(default)

    def all(self, query: str, *parameters: object) -> list[Key]:
        return self._connection.execute(query, parameters).fetchall()

    def string(self, table: str, id_column: str, string_id: int | None) -> str | None:
        found = self.all(f"SELECT value FROM {table} WHERE {id_column} = ?", string_id)
        return (text(found[0][0]) or None) if found else None

    def likely_rows(self, table: str) -> int:
        """Estimate a table's rows, since counting them would read all of it."""
        return int(self.all(f"SELECT ifnull(max(rowid), 0) FROM {table}")[0][0]) if self.has(table) else 0

    def blocks(self, query: str) -> Iterator[Block]:
        cursor = self._connection.execute(query)
        while rows := cursor.fetchmany(_ROWS_PER_BLOCK):
            yield list(zip(*rows, strict=True))
            self.on_rows(len(rows))

    def rows(self, query: str, numbers: int) -> Rows:
        return gathered(self.blocks(query), numbers)


def gathered(blocks: Iterator[Block], numbers: int) -> Rows:
    """Join blocks whose first `numbers` columns are integers, and whose other columns are the key."""
    columns, key = [array("q") for _ in range(numbers)], array("i")
    keys: Pool[Key] = Pool()
    for block in blocks:
        for column, values in zip(columns, block, strict=False):
            column.fromlist(list(values))
        key.fromlist(list(map(keys.__getitem__, zip(*block[numbers:], strict=True))))
    return Rows([np.frombuffer(column, np.int64) for column in columns], np.frombuffer(key, np.int32), list(keys))


def text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value)


@contextlib.contextmanager
def opened(file: Path, shown_as: Path, *, is_our_copy: bool) -> Iterator[SqliteFile]:
    """Open a database, and turn SQLite's errors into ours, which name `shown_as`."""
    # Even in read-only mode SQLite makes files beside a WAL database, unless told that it is immutable.
    address = file.resolve().as_uri() + ("" if is_our_copy else "?mode=ro&immutable=1")
    try:
        with contextlib.closing(sqlite3.connect(address, uri=True)) as connection:
            yield SqliteFile(connection)
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise StepscopeError(f"{shown_as}: {_why_unreadable(file, error)}") from None
    except (TypeError, OverflowError) as error:  # SQLite lets any column hold any type
        raise StepscopeError(f"{shown_as}: the database is damaged: a time or id is no integer ({error})") from None


def _why_unreadable(file: Path, error: Exception) -> str:
    with file.open("rb") as opened_file:
        header = opened_file.read(100)
    page_bytes, pages = int.from_bytes(header[16:18]), int.from_bytes(header[28:32])
    size, whole = file.stat().st_size, pages * (65536 if page_bytes == 1 else page_bytes)
    if size < max(whole, 100):
        of_whole = f" of {whole:,}" if whole > size else ""
        return f"the database is cut short, at {size:,}{of_whole} bytes; copy or export it again"
    cause = " ".join(str(error).split())[:120]
    if cause.startswith("no such"):
        return f"the database has a layout that stepscope does not know ({cause})"
    if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")):
        return f"the database could not be read ({cause})"
    return f"the database is damaged ({cause}); copy or export it again"
