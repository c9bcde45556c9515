"""Reading from Python: `load`, the `Profile` that answers each command, and `diff`.

A method imports what only it needs when it is called, so that other commands start sooner.
"""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from stepscope.analyses.table import Arranged, arrange
from stepscope.api.result import Result
from stepscope.api.source import LoadedSource
from stepscope.contract.errors import StepscopeError
from stepscope.contract.results import TableResult, Warnings, table_of
from stepscope.contract.run_folder import is_run_folder
from stepscope.ingest.databases import Databases, open_source, reporting_os_errors
from stepscope.output.document import Document, Paragraph
from stepscope.output.exports.results import pandas_frame
from stepscope.store.schema import TABLES

if TYPE_CHECKING:
    import pyarrow as pa

    from stepscope.diagnose.findings import Finding
    from stepscope.diagnose.summary import Summary

OnProgress = Callable[[int, int], None]
PathLike = str | os.PathLike[str]


class WrittenFile(TypedDict):
    """The result of a command that writes a file."""

    output: Annotated[str, "The file's name, as it was given"]
    warnings: Warnings


def load(
    source: PathLike,
    *,
    stall: int | None = None,
    trigger: int | None = None,
    graph_capture: PathLike | None = None,
    ray: str | None = None,
    on_progress: OnProgress | None = None,
) -> "Profile":
    """Open a run folder, a trace, or a folder of traces.

    `stall` narrows a run to the step of that number, as the flight recorder saved it, and `trigger` to the window
    of that request. `ray` is the address of a cluster that is to read the ranks, or `local`. `on_progress` is given
    the bytes read and in all.
    """
    return Profile(open_source(source, stall, trigger, graph_capture, ray, on_progress))


class Profile:
    """A method per command, with the command's flags as arguments. Bad input raises `StepscopeError`."""

    def __init__(self, databases: Databases) -> None:
        self.source = databases.source
        self._loaded = LoadedSource(databases)

    def summary(self, *, peak: str | None = None, rank: int | None = None) -> Result:
        from stepscope.output.text.summary import summary_text

        return Result(self._loaded.summary(peak, rank), summary_text, _findings_table)

    def ranks(self, *, sort: str | None = None, limit: int | None = None, rank: int | None = None) -> Result:
        """All ranks are compared even if only one's row is asked for."""
        from stepscope.output.text.ranks import ranks_text

        result = copy.deepcopy(self._loaded.ranks)
        if rank is not None:
            self._loaded.databases.check(rank)
            result["rows"] = [row for row in result["rows"] if row["rank"] == rank]
        elif not sort and limit is not None and limit < len(result["rows"]):
            sort = "late_ns"  # Otherwise the straggler might be among the rows that are left out.
        return self._table(result, ranks_text, sort, limit, None)

    def hang(self, *, sort: str | None = None, limit: int | None = None, rank: int | None = None) -> Result:
        """The verdict is of all ranks, even if only one's threads are asked for."""
        from stepscope.analyses.hangs import hang_with_threads
        from stepscope.output.text.hangs import threads_text

        result = hang_with_threads(self.source, self._loaded.hangs())
        if rank is not None:
            result["rows"] = [row for row in result["rows"] if rank in row["ranks"]]
        return self._table(result, threads_text, sort, limit, None)

    def whatif(
        self,
        *,
        remove: str | Sequence[str] = (),
        speedup: str | Sequence[str] = (),
        sort: str | None = None,
        limit: int | None = None,
        rank: int | None = None,
    ) -> Result:
        from stepscope.diagnose.whatif.prediction import whatif
        from stepscope.output.text.whatif import whatif_text

        removed, faster = ([each] if isinstance(each, str) else each or () for each in (remove, speedup))
        return self._table(whatif(self._loaded.database(rank), removed, faster), whatif_text, sort, limit, rank)

    def steps(self, *, sort: str | None = None, limit: int | None = None, rank: int | None = None) -> Result:
        from stepscope.analyses.steps import steps
        from stepscope.output.text.tables import steps_text

        return self._table(steps(self._loaded.database(rank)), steps_text, sort, limit, rank)

    def ops(
        self,
        *,
        by_shape: bool = False,
        peak: str | None = None,
        sort: str | None = None,
        limit: int | None = None,
        rank: int | None = None,
    ) -> Result:
        from stepscope.analyses.operators import operators
        from stepscope.output.text.tables import ops_text

        result = operators(self._loaded.database(rank), self._loaded.peaks(peak, rank), by_shape)
        return self._table(result, ops_text, sort, limit, rank)

    def modules(
        self,
        *,
        by: str = "module",
        peak: str | None = None,
        sort: str | None = None,
        limit: int | None = None,
        rank: int | None = None,
    ) -> Result:
        """`by` is "module", "class", or "role" for each attribute of each class, such as `Qwen2MLP.down_proj`."""
        from stepscope.analyses.module_groups import module_groups
        from stepscope.analyses.modules import modules
        from stepscope.output.text.tables import module_classes_text, module_roles_text, modules_text

        if by not in ("module", "class", "role"):
            raise StepscopeError(f"cannot group modules by {by!r}; use module, class or role")
        database, peaks = self._loaded.database(rank), self._loaded.peaks(peak, rank)
        if by == "module":
            return self._table(modules(database, peaks), modules_text, sort, limit, rank)
        as_text = module_roles_text if by == "role" else module_classes_text
        return self._table(module_groups(database, peaks, by_role=by == "role"), as_text, sort, limit, rank)

    def kernels(
        self,
        *,
        by_launch: bool = False,
        peak: str | None = None,
        sort: str | None = None,
        limit: int | None = None,
        rank: int | None = None,
    ) -> Result:
        from stepscope.analyses.kernels import kernels
        from stepscope.output.text.tables import kernels_text

        result = kernels(
            self._loaded.database(rank), self._loaded.peaks(peak, rank), by_launch, None if sort else limit
        )
        return self._table(result, kernels_text, sort, limit, rank)

    def lines(
        self,
        *,
        whole_run: bool = False,
        libraries: bool = False,
        sort: str | None = None,
        limit: int | None = None,
        rank: int | None = None,
    ) -> Result:
        """`libraries` goes on from your lines into those of the libraries that they call, but not into torch."""
        from stepscope.analyses.lines import lines
        from stepscope.output.text.tables import lines_text

        return self._table(lines(self._loaded.database(rank), whole_run, libraries), lines_text, sort, limit, rank)

    def device(self, *, sort: str | None = None, limit: int | None = None, rank: int | None = None) -> Result:
        from stepscope.analyses.device import device
        from stepscope.output.text.tables import device_text

        return self._table(device(self._loaded.database(rank)), device_text, sort, limit, rank)

    def compile(self, *, sort: str | None = None, limit: int | None = None, rank: int | None = None) -> Result:
        from stepscope.analyses.compile.overview import compile_overview
        from stepscope.analyses.tuning import read_tuning
        from stepscope.output.text.compile import compile_text

        result = compile_overview(self._loaded.database(rank), read_tuning(self.source))
        return self._table(result, compile_text, sort, limit, rank)

    def memory(
        self,
        *,
        by: str = "owner",
        device: int | str | None = None,
        sort: str | None = None,
        limit: int | None = None,
        rank: int | None = None,
    ) -> Result:
        from stepscope.analyses.memory.usage import memory_usage
        from stepscope.output.text.memory import memory_text

        return self._table(memory_usage(self._loaded.database(rank), by, device), memory_text, sort, limit, rank)

    def diff(
        self,
        after: "Sources",
        *,
        fail_above: str | float | None = None,
        limit: int | None = None,
        rank: int | None = None,
        report: PathLike | None = None,
        share: bool = False,
    ) -> Result:
        return diff(self, after, fail_above=fail_above, limit=limit, rank=rank, report=report, share=share)

    def sql(self, text: str, *, sort: str | None = None, limit: int | None = None, rank: int | None = None) -> Result:
        from stepscope.analyses.sql import run_sql
        from stepscope.output.text.tables import sql_text

        result = run_sql(self._loaded.database(rank), text, None if sort else limit)
        return self._table(result, sql_text, sort, limit, rank)

    def export(
        self,
        output: PathLike,
        *,
        format: str | None = None,
        table: str | None = None,
        rank: int | None = None,
    ) -> Result:
        from stepscope.output.exports.export import export

        export(self._loaded.database(rank), self.source, Path(output).expanduser(), format, table)
        return self._written(output, rank)

    def report(
        self, output: PathLike, *, share: bool = False, peak: str | None = None, rank: int | None = None
    ) -> Result:
        """Write one HTML page. `share` leaves out source text, folders and the command line."""
        self._loaded.write_report(output, share=share, peak=peak, rank=rank)
        return self._written(output, rank)

    def trigger(self, *, steps: int = 3, timeout: float = 60) -> Result:
        """Open a window in the running job, and wait for it. `load(run, trigger=result.trigger)` reads it."""
        from stepscope.launch.triggering import trigger
        from stepscope.output.text.trigger import trigger_text

        with reporting_os_errors(self.source):
            return Result(trigger(self.source, steps, timeout), trigger_text)

    def to_arrow(self, table: str = "events", *, rank: int | None = None) -> "pa.Table":
        """Convert one whole table, of those that `sql` can query."""
        import pyarrow as pa

        if table not in TABLES:
            raise StepscopeError(f"there is no table {table!r}; use one of {', '.join(TABLES)}")
        return pa.table(self._loaded.database(rank).connection.table(table))

    def to_pandas(self, table: str = "events", *, rank: int | None = None) -> Any:
        """The same as a DataFrame. This needs pandas."""
        return pandas_frame(self.to_arrow(table, rank=rank))

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def __repr__(self) -> str:
        return f"stepscope.load({str(self.source)!r})"

    def _table(
        self,
        result: Arranged,
        as_text: Callable[[Arranged], Document],
        sort: str | None,
        limit: int | None,
        rank: int | None,
    ) -> Result:
        result["warnings"] = self._loaded.warnings(rank) + result["warnings"]
        return Result(arrange(result, sort, limit), as_text)

    def _written(self, output: PathLike, rank: int | None) -> Result:
        return Result(WrittenFile(output=os.fspath(output), warnings=self._loaded.warnings(rank)), _written_text)


Source = PathLike | Profile
Sources = Source | Iterable[Source]


def diff(
    before: Sources,
    after: Sources,
    *,
    fail_above: str | float | None = None,
    limit: int | None = None,
    rank: int | None = None,
    report: PathLike | None = None,
    share: bool = False,
    on_progress: OnProgress | None = None,
) -> Result:
    """Compare step time. Each side is a source, a loaded profile, a folder of runs, or a list of those.

    `fail_above` is a threshold such as "5%" or 0.05. A failed gate raises nothing: read the result's `gate`.
    `report` names a file for a before-and-after page, and `share` leaves folders out of it.
    """
    from stepscope.analyses.diff.comparison import NamedRun, compare_runs, limit_rows, parse_threshold
    from stepscope.output.text.diff import as_one_table, brief_diff_text, diff_text

    threshold = None if fail_above is None else parse_threshold(fail_above)
    if limit is not None and limit < 0:
        raise StepscopeError(f"the limit must be 0 or more, not {limit}")
    if share and report is None:
        raise StepscopeError("sharing applies to the page; name a file for it with --report")
    sides = [_runs(name, side, on_progress) for name, side in (("before", before), ("after", after))]
    old, new = ([NamedRun(str(run.source), run._loaded.database(rank)) for run in side] for side in sides)
    whole = compare_runs(old, new, threshold)
    if report is not None:
        from stepscope.output.files import atomic_output
        from stepscope.output.html.diff_page import diff_page

        with atomic_output(report, [run.source for side in sides for run in side]) as draft:
            summaries = [side[0]._loaded.summary(rank=rank) for side in sides]
            draft.write_bytes(diff_page(whole, [*old, *new], summaries, share))
    return Result(limit_rows(whole, limit), brief_diff_text if limit is None else diff_text, as_one_table)


def _runs(name: str, side: Sources, on_progress: OnProgress | None) -> list[Profile]:
    runs: dict[Path, Profile] = {}
    for given in side if isinstance(side, Iterable) and not isinstance(side, str) else [side]:
        for source in _expanded(given):
            run = source if isinstance(source, Profile) else load(source, on_progress=on_progress)
            if (place := run.source.resolve()) in runs:
                raise StepscopeError(f"{run.source}: named twice among the runs {name}, which would hide their noise")
            runs[place] = run
    if not runs:
        raise StepscopeError(f"no runs were named for the side `{name}`")
    return list(runs.values())


def _expanded(source: Source) -> list[Source]:
    """A folder stands for the run folders in it, or for its subfolders if it has nothing else. Files are ranks."""
    if not isinstance(source, str | os.PathLike | Profile):
        raise StepscopeError(f"a source is a path or what stepscope.load returns, not {type(source).__name__}")
    if isinstance(source, Profile) or not os.fspath(source):
        return [source]
    folder = Path(source).expanduser()
    try:
        if not folder.is_dir() or is_run_folder(folder):
            return [source]
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
        runs = entries if all(entry.is_dir() for entry in entries) else list(filter(is_run_folder, entries))
    except OSError as error:
        raise StepscopeError(f"{error.filename or folder}: {error.strerror or error}") from None
    return [*runs] or [source]


def _findings_table(summary: "Summary") -> "TableResult[Finding]":
    from stepscope.diagnose.findings import Finding

    return table_of(Finding, summary["findings"])


def _written_text(result: WrittenFile) -> Document:
    yield Paragraph(f"Wrote {result['output']}", wraps=False)
