"""Queries a SQLite file without ever writing to it, or beside it.

Python would make an object of every value of a large table. So SQLite joins each column of a block of rows into one
text, on several threads, and NumPy reads the numbers from that.
"""

import contextlib
import secrets
import sqlite3
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stepscope.contract.errors import StepscopeError
from stepscope.contract.machine import usable_cores
from stepscope.store.arrays import Array, Pool, grouped

MAGIC = b"SQLite format 3\0"
# It stands between a block's texts, none of which can have foreseen it.
SEPARATOR = f"\x1e{secrets.token_urlsafe(6)}".encode()

_ROWS_PER_BLOCK = 1 << 15
_MOST_THREADS = 4
_NULL = -(1 << 31) - 1  # in a key, whose columns have 32 bits or no sign

Key = tuple[Any, ...]


class Block(NamedTuple):
    """Some rows, as columns of integers and one column of text."""

    numbers: list[Array]
    keys: list[Array]
    texts: bytes = b""  # with SEPARATOR between them


class Rows(NamedTuple):
    """A query's result. Some columns are `numbers`. The others repeat, so `key` is a position in `keys`."""

    numbers: list[Array]
    key: Array
    keys: list[Key]

    def described(self, describe: Callable[..., int], dtype: type[np.integer[Any]] = np.int32) -> Array:
        """Return a column of what `describe` makes of each row's key, asking once per distinct key."""
        return np.array([describe(*key) for key in self.keys], dtype)[self.key]

    def by_first_key(self) -> dict[Any, "Rows"]:
        """Split the rows by the first part of their keys, which is then left out."""
        firsts: Pool[Any] = Pool()
        of_key = np.array([firsts[key[0]] for key in self.keys], np.int32)
        of_row, parts = of_key[self.key], {}
        for first, code in firsts.items():
            rows, position = np.flatnonzero(of_row == code), np.cumsum(of_key == code, dtype=np.int32) - 1
            keys = [key[1:] for key in self.keys if key[0] == first]
            parts[first] = Rows([column[rows] for column in self.numbers], position[self.key[rows]], keys)
        return parts


class SqliteFile:
    """An open database. Text comes back as bytes, since these files hold whatever bytes the program gave."""

    def __init__(self, connect: Callable[[], sqlite3.Connection]) -> None:
        self._connect, self._connection = connect, connect()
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

    def rows(self, table: str, numbers: Sequence[str], keys: Sequence[str]) -> Rows:
        return gathered(self.blocks(table, numbers, keys), len(numbers))

    def blocks(
        self, table: str, numbers: Sequence[str], keys: Sequence[str], texts: str = "NULL", where: str = "1"
    ) -> Iterator[Block]:
        """Read the rows in their order. All but `table` are SQL, and only keys may be null."""
        joined = [f"group_concat({each})" for each in (*numbers, *(f"ifnull({key}, {_NULL})" for key in keys))]
        query = f"""
            SELECT count(*), group_concat({texts}, '{SEPARATOR.decode()}'), {", ".join(joined)}
            FROM {table} NOT INDEXED WHERE rowid BETWEEN ? AND ? AND {where}
        """
        idle = [self._connect() for _ in range(min(usable_cores(), _MOST_THREADS))]

        def read(first: int) -> Block | None:
            connection = idle.pop()
            try:
                last = min(first + _ROWS_PER_BLOCK, 1 << 63) - 1
                ((count, texts, *columns),) = connection.execute(query, (first, last))
            finally:
                idle.append(connection)
            integers = [_integers(column, count, table) for column in columns]
            return Block(integers[: len(numbers)], integers[len(numbers) :], texts or b"") if count else None

        with ThreadPoolExecutor(threads := len(idle)) as pool:
            submitted = (pool.submit(read, first) for first in self._starts_of_blocks(table))
            ahead = deque(islice(submitted, threads))
            while ahead:
                ahead.extend(islice(submitted, 1))
                if block := ahead.popleft().result():
                    self.on_rows(len(block.numbers[0]))
                    yield block
        for connection in idle:
            connection.close()

    def fetched(self, query: str) -> Iterator[list[Sequence[Any]]]:
        """Read a query that cannot be cut by rows, such as a join, as Python's objects: a sequence for each column."""
        cursor = self._connection.execute(query)
        while rows := cursor.fetchmany(_ROWS_PER_BLOCK):
            yield list(zip(*rows, strict=True))
            self.on_rows(len(rows))

    def _starts_of_blocks(self, table: str) -> Iterator[int]:
        """Rows' ids can have gaps, which are passed over."""
        least = -(1 << 63)
        while least < 1 << 63:
            ((first,),) = self.all(f"SELECT min(rowid) FROM {table} WHERE rowid >= ?", least)
            if first is None:
                return
            yield first
            least = first + _ROWS_PER_BLOCK


def gathered(blocks: Iterable[Block], numbers: int) -> Rows:
    """Join blocks that have so many columns of numbers. Keys are listed in the order in which they first appear."""
    columns, key = [bytearray() for _ in range(numbers)], bytearray()
    keys: Pool[Key] = Pool()
    for block in blocks:
        for column, values in zip(columns, block.numbers, strict=True):
            column += values.data
        order, is_first = grouped([each for each in block.keys if each.min() < each.max()] or block.keys[:1])
        firsts = order[is_first]
        codes = np.empty(len(firsts), np.int32)
        distinct = zip(*(each[np.sort(firsts)].tolist() for each in block.keys), strict=True)
        codes[np.argsort(firsts)] = list(map(keys.__getitem__, distinct))
        of_rows = np.empty(len(order), np.int32)
        of_rows[order] = codes[np.cumsum(is_first) - 1]
        key += of_rows.data
    listed = [tuple(None if part == _NULL else part for part in each) for each in keys]
    return Rows([np.frombuffer(column, np.int64) for column in columns], np.frombuffer(key, np.int32), listed)


def _integers(joined: bytes | None, count: int, table: str) -> Array:
    """A null leaves no trace in the text, so it shows in the count."""
    joined = joined or b""
    if not joined.translate(None, b"0123456789,-"):
        with contextlib.suppress(ValueError):
            if len(values := np.fromstring(joined, np.int64, sep=",")) == count:
                return values
    raise TypeError(f"{table} has a null, a fraction or text")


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
        with contextlib.ExitStack() as connections:

            def connect() -> sqlite3.Connection:
                connection = sqlite3.connect(address, uri=True, check_same_thread=False)
                connection.text_factory = bytes
                return connections.enter_context(contextlib.closing(connection))

            yield SqliteFile(connect)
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
