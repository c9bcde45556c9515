"""A folder of Parquet tables, opened for SQL."""

import contextlib
import copy
import glob
import re
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from stepscope.contract.errors import StepscopeError
from stepscope.contract.results import RowType, columns_of
from stepscope.contract.units import as_utf8
from stepscope.store.preloading import meanwhile
from stepscope.store.schema import TABLES

if TYPE_CHECKING:  # Printing a kept answer needs neither, and many commands need no NumPy.
    import duckdb

    from stepscope.store.arrays import Array

Row = dict[str, Any]

_TABLE_NAME = re.compile(rf"\b(?:{'|'.join(TABLES)})\b")
# Most queries join these. Planning takes longer than running for a small file, and half as long for a table in memory.
_OFTEN_JOINED, _SMALL_BYTES = ("processes", "steps", "phases"), 1 << 18
_MOST_ROWS_KEPT = 64


class _Fetched(NamedTuple):
    names: list[str]
    rows: list[tuple[Any, ...]]

    def by_name(self) -> list[Row]:
        return [dict(zip(self.names, values, strict=True)) for values in self.rows]


def literal(text: str) -> str:
    """Quote text for the few statements that take no parameters."""
    return "'" + text.replace("'", "''") + "'"


class Database:
    """Each table of the schema as a view, narrowed to one rank if asked. A view is made when a query first names it."""

    def __init__(self, folder: Path, rank: int | None = None) -> None:
        import duckdb  # late, so that decoding a trace starts sooner

        # DuckDB would otherwise spill into the working directory, or into a folder of its own that anyone may read.
        self._spill = tempfile.TemporaryDirectory(prefix="stepscope-")
        with meanwhile():
            self._connection = duckdb.connect(
                config={
                    "autoinstall_known_extensions": False,
                    "python_enable_replacements": False,
                    "temp_directory": self._spill.name,
                }
            )
        self._hide_progress_bar()
        # The files never change, and each query would parse their footers again. Old versions lack the setting.
        with contextlib.suppress(duckdb.Error):
            self._connection.execute("SET GLOBAL parquet_metadata_cache = true")
        self._narrowed = "" if rank is None else f"WHERE coalesce(rank = {rank:d}, true)"
        self._folder = self.reachable(folder)
        self._views: set[str] = set()
        self._making_views = threading.Lock()
        self._fetched: dict[str, _Fetched] = {}

    @property
    def connection(self) -> "duckdb.DuckDBPyConnection":
        """DuckDB's own interface, with the views of all tables."""
        self._make_views(TABLES)
        self._fetched.clear()  # The caller may set variables or add tables.
        return self._connection

    def execute(self, query: str, parameters: Sequence[Any] | Row | None = None) -> "duckdb.DuckDBPyConnection":
        self._make_views(_TABLE_NAME.findall(query))
        return self._connection.execute(query, parameters)

    def _make_views(self, names: Iterable[str]) -> None:
        with self._making_views:
            for name in set(names) - self._views:
                # Listed here because DuckDB's own patterns take a backslash in a folder's name for a separator.
                files = sorted((self._folder / name).glob("*.parquet"))
                listed = ", ".join(literal(glob.escape(str(file))) for file in files)
                is_held = name in _OFTEN_JOINED and sum(file.stat().st_size for file in files) < _SMALL_BYTES
                self._connection.execute(
                    f"CREATE {'TABLE' if is_held else 'VIEW'} {name} AS "
                    f"FROM read_parquet([{listed}], hive_partitioning = false) {self._narrowed}"
                )
                self._views.add(name)

    def reachable(self, folder: Path) -> Path:
        """Name a folder as DuckDB needs: in UTF-8, and with no start that looks like a URL or a home folder."""
        folder = folder.absolute()
        if as_utf8(str(folder)) == str(folder):
            return folder
        link = Path(tempfile.mkdtemp(dir=self._spill.name), "folder")
        link.symlink_to(folder)
        return link

    @contextlib.contextmanager
    def for_another_thread(self) -> Iterator["Database"]:
        """Open the same views on a second connection, since one connection serves one thread."""
        twin = copy.copy(self)
        with self._connection.cursor() as twin._connection:
            twin._hide_progress_bar()
            yield twin

    def _hide_progress_bar(self) -> None:
        import duckdb

        # A notebook without ipywidgets refuses the setting, and has no bar.
        with contextlib.suppress(duckdb.InvalidInputException):
            self._connection.execute("SET enable_progress_bar = false")

    def close(self) -> None:
        self._connection.close()
        self._spill.cleanup()

    def rows(self, query: str, parameters: Sequence[Any] | Row | None = None) -> list[Row]:
        return self._fetch(query, parameters).by_name()

    def rows_as(
        self, row_type: type[RowType], query: str, parameters: Sequence[Any] | Row | None = None
    ) -> list[RowType]:
        """Rows as a TypedDict. mypy cannot see into SQL, so the query's columns are checked against its keys here."""
        fetched = self._fetch(query, parameters)
        if differing := set(fetched.names) ^ set(columns_of(row_type)):
            raise TypeError(f"the query and {row_type.__name__} differ in {', '.join(sorted(differing))}")
        return cast(list[RowType], fetched.by_name())

    def value(self, query: str, parameters: Sequence[Any] | None = None) -> Any:
        """The first value of the first row, or None if there is no row."""
        rows = self._fetch(query, parameters).rows
        return rows[0][0] if rows else None

    def has_rows(self, rows: str) -> bool:
        """Whether a table, which a WHERE clause may follow, has any row."""
        return bool(self.value(f"SELECT EXISTS (FROM {rows})"))

    def arrays(self, query: str, parameters: Sequence[Any] | None = None) -> "dict[str, Array]":
        with _refusing_overflow():
            return dict(self.execute(query, parameters).fetchnumpy())

    def _fetch(self, query: str, parameters: Sequence[Any] | Row | None) -> _Fetched:
        """Analyses ask many of the same small questions, so those are kept, unless a caller could change the values."""
        if fetched := self._fetched.get(key := repr((query, parameters))):
            return fetched
        with _refusing_overflow():
            cursor = self.execute(query, parameters)
            fetched = _Fetched([column[0] for column in cursor.description], cursor.fetchall())
        values = (value for row in fetched.rows for value in row)
        if len(fetched.rows) <= _MOST_ROWS_KEPT and not any(isinstance(value, list | dict) for value in values):
            self._fetched[key] = fetched
        return fetched


@contextlib.contextmanager
def _refusing_overflow() -> Iterator[None]:
    """Report a sum that overflows as damage. Importers bound each value, but very many can still add up to too much."""
    import duckdb

    try:
        yield
    except (duckdb.OutOfRangeException, duckdb.ConversionException) as error:
        if "Overflow in" not in str(error) and "out of range for" not in str(error):
            raise
        raise StepscopeError("the capture is damaged: its times or sizes add up to more than 64 bits hold") from None
