"""`load`, and the object that answers each command."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from stepscope.analyses.device import device
from stepscope.analyses.kernels import kernels
from stepscope.analyses.lines import lines
from stepscope.analyses.memory.answer import memory
from stepscope.analyses.modules import modules
from stepscope.analyses.operators import operators
from stepscope.analyses.query import query
from stepscope.analyses.steps import steps
from stepscope.analyses.summary import summary
from stepscope.analyses.table import Data, arrange, capture_warnings
from stepscope.api.building import OnProgress, tables_of
from stepscope.api.exporting import export
from stepscope.api.output import replacing
from stepscope.api.peaks import peaks_of
from stepscope.api.result import Result
from stepscope.costs.peaks.peak import Peaks
from stepscope.errors import StepscopeError
from stepscope.findings.answer import findings
from stepscope.render.frames import pandas_frame
from stepscope.replay.whatif import whatif
from stepscope.store.database import Database
from stepscope.store.schema import TABLES


def load(
    source: str | os.PathLike[str],
    *,
    graph_capture: str | os.PathLike[str] | None = None,
    on_progress: OnProgress | None = None,
) -> "Profile":
    """Open a run folder, a trace, or a folder of traces. `on_progress` is given the bytes read and in all."""
    if not os.fspath(source):  # as from an unset shell variable; Path would take it for the working folder
        raise StepscopeError("the source is an empty string; name a run folder, a trace or a folder of traces")
    path = Path(source).expanduser()
    try:
        captured = None if graph_capture is None else Path(graph_capture).expanduser()
        return Profile(path, tables_of(path, on_progress, captured).resolve())
    except OSError as error:
        raise StepscopeError(f"{error.filename or path}: {error.strerror or error}") from None


class Profile:
    """A method per command, with the command's flags as arguments. Bad input raises `StepscopeError`."""

    def __init__(self, source: Path, tables: Path) -> None:
        self.source = source
        self._tables = tables
        self._databases: dict[int | None, Database] = {None: Database(tables)}

    def summary(self, *, peak: str | None = None, rank: int | None = None) -> Result:
        database = self._database(rank)
        peaks = self._peaks(peak, rank)
        figures, found = summary(database, peaks), findings(database, peaks)
        return _result("summary", database, found | figures | {"warnings": figures["warnings"] + found["warnings"]})

    def whatif(
        self,
        *,
        remove: str | Sequence[str] = (),
        speedup: str | Sequence[str] = (),
        sort: str | None = None,
        limit: int | None = None,
        rank: int | None = None,
    ) -> Result:
        removed, faster = ([each] if isinstance(each, str) else each or () for each in (remove, speedup))
        return self._table("whatif", lambda database: whatif(database, removed, faster), sort, limit, rank)

    def steps(self, *, sort: str | None = None, limit: int | None = None, rank: int | None = None) -> Result:
        return self._table("steps", steps, sort, limit, rank)

    def ops(
        self,
        *,
        by_shape: bool = False,
        peak: str | None = None,
        sort: str | None = None,
        limit: int | None = None,
        rank: int | None = None,
    ) -> Result:
        peaks = self._peaks(peak, rank)
        return self._table("ops", lambda database: operators(database, peaks, by_shape), sort, limit, rank)

    def modules(
        self, *, peak: str | None = None, sort: str | None = None, limit: int | None = None, rank: int | None = None
    ) -> Result:
        peaks = self._peaks(peak, rank)
        return self._table("modules", lambda database: modules(database, peaks), sort, limit, rank)

    def kernels(
        self,
        *,
        by_launch: bool = False,
        peak: str | None = None,
        sort: str | None = None,
        limit: int | None = None,
        rank: int | None = None,
    ) -> Result:
        peaks, first = self._peaks(peak, rank), None if sort else limit
        return self._table("kernels", lambda database: kernels(database, peaks, by_launch, first), sort, limit, rank)

    def lines(
        self, *, whole_run: bool = False, sort: str | None = None, limit: int | None = None, rank: int | None = None
    ) -> Result:
        return self._table("lines", lambda database: lines(database, whole_run), sort, limit, rank)

    def device(self, *, sort: str | None = None, limit: int | None = None, rank: int | None = None) -> Result:
        return self._table("device", device, sort, limit, rank)

    def memory(
        self,
        *,
        by: str = "owner",
        device: int | str | None = None,
        sort: str | None = None,
        limit: int | None = None,
        rank: int | None = None,
    ) -> Result:
        return self._table("memory", lambda database: memory(database, by, device), sort, limit, rank)

    def diff(
        self,
        after: "str | os.PathLike[str] | Profile | Iterable[str | os.PathLike[str] | Profile]",
        *,
        fail_above: str | float | None = None,
        limit: int | None = None,
        rank: int | None = None,
        report: str | os.PathLike[str] | None = None,
        share: bool = False,
    ) -> Result:
        from stepscope.api.comparing import diff  # which loads its sources through this module

        return diff(self, after, fail_above=fail_above, limit=limit, rank=rank, report=report, share=share)

    def sql(self, text: str, *, sort: str | None = None, limit: int | None = None, rank: int | None = None) -> Result:
        return self._table("sql", lambda database: query(database, text, None if sort else limit), sort, limit, rank)

    def export(
        self,
        output: str | os.PathLike[str],
        *,
        format: str | None = None,
        table: str | None = None,
        rank: int | None = None,
    ) -> Result:
        database = self._database(rank)
        export(database, self.source, Path(output).expanduser(), format, table)
        return _result("export", database, {"output": os.fspath(output), "warnings": []})

    def report(
        self, output: str | os.PathLike[str], *, share: bool = False, peak: str | None = None, rank: int | None = None
    ) -> Result:
        """Write one HTML page. `share` leaves out source text, folders and the command line."""
        return self._report(output, lambda: self.summary(peak=peak, rank=rank), share, peak, rank)

    def to_arrow(self, table: str = "events", *, rank: int | None = None) -> pa.Table:
        """A whole table, of those that `sql` can query."""
        if table not in TABLES:
            raise StepscopeError(f"there is no table {table!r}; use one of {', '.join(TABLES)}")
        return pa.table(self._database(rank).connection.table(table))

    def to_pandas(self, table: str = "events", *, rank: int | None = None) -> Any:
        return pandas_frame(self.to_arrow(table, rank=rank))

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _report(
        self,
        output: str | os.PathLike[str],
        summarise: Callable[[], Result],
        share: bool = False,
        peak: str | None = None,
        rank: int | None = None,
    ) -> Result:
        from stepscope.api.reporting import report_page  # which no other command should wait for

        database = self._database(rank)
        with replacing(output, [self.source]) as draft:
            draft.write_bytes(report_page(self.source, database, self._peaks(peak, rank), summarise(), share))
        return _result("report", database, {"output": os.fspath(output), "warnings": []})

    def __repr__(self) -> str:
        return f"stepscope.load({str(self.source)!r})"

    def _table(
        self, command: str, analysis: Callable[[Database], Data], sort: str | None, limit: int | None, rank: int | None
    ) -> Result:
        database = self._database(rank)
        return _result(command, database, arrange(analysis(database), sort, limit))

    def _peaks(self, given: str | None, rank: int | None) -> Peaks:
        return peaks_of(self.source, self._database(rank), given)

    def _database(self, rank: int | None) -> Database:
        if rank not in self._databases:
            ranks = self._databases[None].value("SELECT list(DISTINCT rank ORDER BY rank) FROM processes")
            if rank not in ranks:
                listed = ", ".join(map(str, ranks[:16])) + (", ..." if len(ranks) > 16 else "")
                raise StepscopeError(f"{self.source}: has no rank {rank}; its ranks are {listed}")
            self._databases[rank] = Database(self._tables, rank)
        return self._databases[rank]


def _result(command: str, database: Database, data: Data) -> Result:
    return Result(command, {**data, "warnings": capture_warnings(database) + data["warnings"]})
