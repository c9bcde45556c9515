"""A folder of Parquet tables, opened for SQL."""

import contextlib
import copy
import glob
import re
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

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
        self._has_rows: dict[str, bool] = {}

    @property
    def connection(self) -> "duckdb.DuckDBPyConnection":
        """DuckDB's own interface, with the views of all tables."""
        self._make_views(TABLES)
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
                self._connection.execute(
                    f"CREATE VIEW {name} AS FROM read_parquet([{listed}], hive_partitioning = false) {self._narrowed}"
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
        with _refusing_overflow():
            cursor = self.execute(query, parameters)
            names = [column[0] for column in cursor.description]
            return [dict(zip(names, values, strict=True)) for values in cursor.fetchall()]

    def rows_as(
        self, row_type: type[RowType], query: str, parameters: Sequence[Any] | Row | None = None
    ) -> list[RowType]:
        """Rows as a TypedDict. mypy cannot see into SQL, so the query's columns are checked against its keys here."""
        rows = self.rows(query, parameters)
        if differing := {column[0] for column in self._connection.description} ^ set(columns_of(row_type)):
            raise TypeError(f"the query and {row_type.__name__} differ in {', '.join(sorted(differing))}")
        return cast(list[RowType], rows)

    def value(self, query: str, parameters: Sequence[Any] | None = None) -> Any:
        """The first value of the first row, or None if there is no row."""
        with _refusing_overflow():
            # A result that is not fetched to its end keeps the connection busy.
            rows = self.execute(query, parameters).fetchall()
        return rows[0][0] if rows else None

    def has_rows(self, rows: str) -> bool:
        """Whether a table, which a WHERE clause may follow, has any row. Many analyses ask the same, so it is kept."""
        if rows not in self._has_rows:
            self._has_rows[rows] = self.value(f"SELECT EXISTS (FROM {rows})")
        return self._has_rows[rows]

    def arrays(self, query: str, parameters: Sequence[Any] | None = None) -> "dict[str, Array]":
        with _refusing_overflow():
            return dict(self.execute(query, parameters).fetchnumpy())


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
