"""`load`, and the object that answers each command."""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepscope.analyses.breakdown import step_breakdown
from stepscope.analyses.device import device
from stepscope.analyses.kernels import kernels
from stepscope.analyses.lines import lines
from stepscope.analyses.memory.usage import memory_usage
from stepscope.analyses.modules import modules
from stepscope.analyses.operators import operators
from stepscope.analyses.ranks.comparison import compare_ranks, has_ranks, pace_setter, ranks_summary
from stepscope.analyses.sql import run_sql
from stepscope.analyses.steps import steps
from stepscope.analyses.table import Data, arrange, capture_warnings
from stepscope.api.result import Result
from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import ONE_RANK_SHOWN, warning
from stepscope.diagnose.findings import diagnose
from stepscope.ingest.building import OnProgress
from stepscope.ingest.databases import Databases, open_source, reporting_os_errors
from stepscope.output.exports.results import pandas_frame
from stepscope.output.files import atomic_output
from stepscope.peaks.peak import Peaks
from stepscope.peaks.selection import peaks_of
from stepscope.store.database import Database
from stepscope.store.schema import TABLES

if TYPE_CHECKING:
    import pyarrow as pa


def load(
    source: str | os.PathLike[str],
    *,
    stall: int | None = None,
    trigger: int | None = None,
    graph_capture: str | os.PathLike[str] | None = None,
    ray: str | None = None,
    on_progress: OnProgress | None = None,
) -> "Profile":
    """Open a run folder, a trace, or a folder of traces.

    `stall` narrows a run to the step of that number, as the flight recorder saved it, and `trigger` to the window
    of that request. `ray` is the address of a cluster that is to read the ranks, or `local`. `on_progress` is given
    the bytes read and in all.
    """
    databases = open_source(source, stall, trigger, graph_capture, ray, on_progress)
    return Profile(databases.source, databases)


class Profile:
    """A method per command, with the command's flags as arguments. Bad input raises `StepscopeError`."""

    def __init__(self, source: Path, databases: Databases) -> None:
        self.source = source
        self._databases = databases

    def summary(self, *, peak: str | None = None, rank: int | None = None) -> Result:
        shown = self._shown(rank)
        database, peaks = self._database(shown), self._peaks(peak, shown)
        # The figures are nearly all SQL and the findings half Python, so they overlap well.
        with database.for_another_thread() as its_own, ThreadPoolExecutor(1) as thread:
            summarised = thread.submit(step_breakdown, its_own, peaks)
            compared = self._comparison if has_ranks(self._databases.overview) else None
            found, figures = diagnose(database, peaks, compared), summarised.result()
        warnings = figures["warnings"] + found["warnings"]
        if compared and compared["ranks"] > 1:
            warnings += compared["warnings"]
        if shown != rank:
            message = (
                f"In a job this large, all but the comparison of ranks is of rank {shown}; --rank chooses another."
            )
            warnings.append(warning(ONE_RANK_SHOWN, message))
        data = found | figures | {"ranks": compared and ranks_summary(compared), "warnings": warnings}
        return _result("summary", self._databases.overview if rank is None else database, data)

    def ranks(self, *, sort: str | None = None, limit: int | None = None, rank: int | None = None) -> Result:
        """All ranks are compared even if only one's row is asked for."""
        data = copy.deepcopy(self._comparison)
        if rank is not None:
            self._databases.check(rank)
            data["rows"] = [row for row in data["rows"] if row["rank"] == rank]
        elif not sort and limit is not None and limit < len(data["rows"]):
            sort = "late_ns"  # or the straggler might be among the rows left out
        return _result("ranks", self._databases.overview, arrange(data, sort, limit))

    def whatif(
        self,
        *,
        remove: str | Sequence[str] = (),
        speedup: str | Sequence[str] = (),
        sort: str | None = None,
        limit: int | None = None,
        rank: int | None = None,
    ) -> Result:
        from stepscope.diagnose.whatif.prediction import whatif  # which no other command should wait for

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
        return self._table("memory", lambda database: memory_usage(database, by, device), sort, limit, rank)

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
        return self._table("sql", lambda database: run_sql(database, text, None if sort else limit), sort, limit, rank)

    def export(
        self,
        output: str | os.PathLike[str],
        *,
        format: str | None = None,
        table: str | None = None,
        rank: int | None = None,
    ) -> Result:
        from stepscope.output.exports.export import export  # which no other command should wait for

        database = self._database(rank)
        export(database, self.source, Path(output).expanduser(), format, table)
        return _result("export", database, {"output": os.fspath(output), "warnings": []})

    def report(
        self, output: str | os.PathLike[str], *, share: bool = False, peak: str | None = None, rank: int | None = None
    ) -> Result:
        """Write one HTML page. `share` leaves out source text, folders and the command line."""
        return self._report(output, lambda: self.summary(peak=peak, rank=rank), share, peak, rank)

    def trigger(self, *, steps: int = 3, timeout: float = 60) -> Result:
        """Open a window in the running job, and wait for it. `load(run, trigger=result.trigger)` reads it."""
        from stepscope.launch.triggering import trigger

        with reporting_os_errors(self.source):
            return Result("trigger", trigger(self.source, steps, timeout))

    def to_arrow(self, table: str = "events", *, rank: int | None = None) -> "pa.Table":
        """A whole table, of those that `sql` can query."""
        import pyarrow as pa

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

        database, peaks = self._database(self._shown(rank)), self._peaks(peak, self._shown(rank))
        compared = self._comparison if has_ranks(self._databases.overview) else None
        with atomic_output(output, [self.source]) as draft:
            draft.write_bytes(report_page(self.source, database, peaks, summarise(), share, compared))
        return _result(
            "report",
            self._databases.overview if rank is None else database,
            {"output": os.fspath(output), "warnings": []},
        )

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
        return self._databases.whole if rank is None else self._databases.of_rank(rank)

    @cached_property
    def _comparison(self) -> Data:
        return compare_ranks(self._databases.overview, self._databases.of_rank)

    def _shown(self, rank: int | None) -> int | None:
        """Of a large job, a summary and a report show the rank that sets the pace."""
        return pace_setter(self._comparison) if rank is None and self._databases.is_large else rank


def _result(command: str, database: Database, data: Data) -> Result:
    return Result(command, {**data, "warnings": capture_warnings(database) + data["warnings"]})
