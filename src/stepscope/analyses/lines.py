"""Which lines of the user's own code take the time?

Each phase's length is known exactly, and is shared among lines in proportion to the stack samples in that phase.
Backward's samples all show one line, so it is shared by the time of the operators that each forward line caused.
Hooks and custom backwards have samples of their own. With `libraries`, each line's time is then divided among the
lines of the libraries that it called.
"""

from collections import Counter, defaultdict
from functools import cached_property
from typing import Annotated, NamedTuple, TypedDict

from stepscope.analyses.common.fused import BY_LINE, tables_by_source
from stepscope.analyses.common.provenance import (
    has_device_work,
    has_stacks,
    is_foreign_to_torch,
    is_from_nvtx,
    is_from_ring,
    is_watched,
)
from stepscope.analyses.common.scope import (
    EVERYTHING,
    EventTables,
    Scope,
    main_scope,
    recorded_tables,
    steps_where,
    sum_by_phase,
)
from stepscope.analyses.common.stacks import FUNCTION_OF_LINE, NO_LINE, SAMPLES_WITH_LINES, Line
from stepscope.analyses.library_lines import ByPhase, LibraryLines, divided
from stepscope.contract.results import SourceFunction, SourceLine, TableResult, columns_of
from stepscope.contract.warnings import FEW_SAMPLES, LINES_ARE_FUNCTIONS, NO_LINES, WarningRow, warning
from stepscope.store.database import Database

_ENOUGH_SAMPLES_IN_A_PHASE = 5
_ENOUGH_SAMPLES_IN_ALL = 30
# This holds for a stack in which autograd called the user's own code: a hook or a custom backward.
_IN_A_HOOK = """(process, stack) IN (
    WITH RECURSIVE called AS (
        SELECT process, stack, false AS is_users FROM stacks WHERE file LIKE '%torch/autograd/%'
        UNION SELECT stacks.process, stacks.stack, is_users OR coalesce(user_stack = stacks.stack, false)
        FROM stacks JOIN called ON stacks.process = called.process AND stacks.parent = called.stack
    ) SELECT (process, stack) FROM called WHERE is_users
)"""


class LineRow(TypedDict):
    """The time of one line, where it was the innermost frame of your own code or, if asked for, of a library."""

    file: Annotated[str, "The file of your own code, or of `library`"]
    line: SourceLine
    function: SourceFunction
    time_ns: Annotated[int, "Its estimated host time over the steady steps, or over all with `--whole-run`"]
    per_step_ns: Annotated[int | None, "Its part of the summary's mean step"]
    backward_ns: Annotated[int, "The part of `time_ns` in the backward that it caused"]
    op_cpu_ns: Annotated[int | None, "The host time of its operators, in the window"]
    device_ns: Annotated[int | None, "The device work that it launched, in the window"]
    worker_ns: Annotated[int | None, "Its time inside DataLoader workers"]
    phase: Annotated[str | None, "The phase that has most of `time_ns`, apart from the backward that it caused"]
    library: Annotated[str | None, "The package that holds the line; null for your own code"]


class LibraryCoverage(TypedDict):
    """How much of the time could be followed into libraries."""

    share: Annotated[float, "The share of the host's time that is in libraries' lines"]
    backward_share: Annotated[float, "The share that is backward and stays with your lines, for lack of stacks"]
    lacks_device: Annotated[bool, "Whether a GPU was used whose work stays with your lines for the same reason"]
    samples: Annotated[int | None, "The stack samples outside backward that the times rest on; null for a trace"]


class LinesResult(TableResult[LineRow]):
    """Time by line of your own code."""

    total_ns: Annotated[int, "The time that the rows and `unattributed_ns` add up to"]
    unattributed_ns: Annotated[int, "The time that has no line of your code"]
    libraries: Annotated[LibraryCoverage | None, "What `--libraries` could follow; null without it"]


def lines(database: Database, whole_run: bool = False, libraries: bool = False) -> LinesResult:
    """Time the lines over the steady steps of every kind. `whole_run` adds start-up, warm-up and the rest."""
    scope = main_scope(database)
    inner = LibraryLines(database) if libraries else None
    if whole_run or not scope.kind:
        return _table(database, _Samples(database, EVERYTHING, inner), EventTables())
    steady = _Samples(database, steps_where("steady"), inner)
    table = _table(database, steady, EventTables())
    has_one_kind = database.value("SELECT count(*) FROM steps WHERE steady") == scope.steady_steps
    main = steady if has_one_kind else _Samples(database, scope.steady, inner)
    in_main_steps = _over_phases(main.times(recorded_tables(database, scope), scope.host_share).on_host)
    for row in table["rows"]:
        row["per_step_ns"] = round(in_main_steps[row["file"], row["line"]] / (scope.steady_steps or 1))
    return table


def lines_of_a_step(database: Database, scope: Scope, recorded: EventTables, libraries: bool = False) -> LinesResult:
    """Time the lines over the steady steps of the main kind, whose length the summary quotes."""
    samples = _Samples(database, scope.steady, LibraryLines(database) if libraries else None)
    table = _table(database, samples, recorded, scope.host_share)
    if scope.steady_steps:
        for row in table["rows"]:
            row["per_step_ns"] = round(row["time_ns"] / scope.steady_steps)
    return table


def lines_where(database: Database, where: str, recorded: EventTables) -> LinesResult:
    """Time the lines in the phases and samples that meet a condition in SQL."""
    return _table(database, _Samples(database, where), recorded)


class _Times(NamedTuple):
    on_host: ByPhase
    in_operators: ByPhase


class _Samples:
    """The stepping thread's phases and stack samples that meet a condition in SQL."""

    def __init__(self, database: Database, where: str, inner: LibraryLines | None = None) -> None:
        self._database, self.where, self.inner = database, where, inner
        self.is_watched = is_watched(database)
        self.counts = sum_by_phase(database, "1", "samples", f"worker IS NULL AND {where}")
        self._lengths = sum_by_phase(database, "duration_ns", "phases", where)
        self._weights = _sum_by_line(database, "weight_ns", SAMPLES_WITH_LINES, f"worker IS NULL AND {where}")

    def times(self, recorded: EventTables, host_share: float) -> _Times:
        operators = _sum_by_line(
            self._database,
            "self_ns",
            tables_by_source(self._database, recorded, BY_LINE).events,
            "kind != 'annotation'",
        )
        on_host = self._host_times(operators, host_share)
        if not self.inner:
            return _Times(on_host, operators)
        of_operators = self.inner.of_operators(recorded.events)
        of_samples = self.inner.of_samples(f"worker IS NULL AND phase != 'backward' AND {self.where}")
        return _Times(divided(on_host, of_operators | of_samples), divided(operators, of_operators))

    def _host_times(self, operators: ByPhase, host_share: float) -> ByPhase:
        """Share each phase's length among lines, by their `operators` where samples cannot tell."""
        times: ByPhase = {}
        for phase, on_host in self._lengths.items():
            length = round(on_host * host_share)
            enough = _ENOUGH_SAMPLES_IN_A_PHASE if self.is_watched and phase != "other" else 1
            has_operators = bool(operators[phase].keys() - {NO_LINE})
            if has_operators and phase == "backward":
                times[phase] = self._backward_times(length, operators)
            elif has_operators and self.counts[phase] < enough:
                times[phase] = _shared(length, operators[phase])
            else:
                times[phase] = _shared(length, self._weights[phase])
        return times

    def _backward_times(self, length: int, operators: ByPhase) -> Counter[Line]:
        # A forward line that autograd calls is being recomputed by checkpointing, and is no hook.
        hooks = self._in_hooks.keys() - operators["forward"].keys()
        own = Counter({line: length * self._in_hooks[line] // self._weights["backward"].total() for line in hooks})
        others = Counter({line: ns for line, ns in operators["backward"].items() if line not in own})
        return own + _shared(length - own.total(), others)

    @cached_property
    def _in_hooks(self) -> Counter[Line]:
        where = f"worker IS NULL AND {self.where} AND phase = 'backward' AND {_IN_A_HOOK}"
        return _over_phases(_sum_by_line(self._database, "weight_ns", SAMPLES_WITH_LINES, where))


def _table(database: Database, samples: _Samples, recorded: EventTables, host_share: float = 1) -> LinesResult:
    inner, of_workers = samples.inner, f"worker IS NOT NULL AND {samples.where}"
    times, operators = samples.times(recorded, host_share)
    work = tables_by_source(database, recorded, BY_LINE).device_events
    launched = _sum_by_line(database, "duration_ns", work, EVERYTHING)
    loading = _sum_by_line(database, "weight_ns", SAMPLES_WITH_LINES, of_workers)
    if inner:
        launched = divided(launched, inner.of_device_work(recorded.device_events))
        loading = divided(loading, inner.of_samples(of_workers))
    on_host, in_operators, on_device, in_workers = map(_over_phases, (times, operators, launched, loading))
    in_backward, functions = times.get("backward", Counter()), _functions(database)
    libraries = inner.libraries if inner else {}
    without_operators = libraries if inner and not inner.knows_operators else {}
    rows: list[LineRow] = [
        {
            "file": file,
            "line": line,
            "function": inner.function_at((file, line), functions[file, line]) if inner else functions[file, line],
            "time_ns": on_host[file, line],
            "per_step_ns": None,
            "backward_ns": in_backward[file, line],
            "op_cpu_ns": in_operators[file, line] if in_operators and (file, line) not in without_operators else None,
            "device_ns": on_device[file, line] if on_device and (file, line) not in without_operators else None,
            "worker_ns": in_workers[file, line] if in_workers else None,
            "phase": _main_phase(times, (file, line)),
            "library": libraries.get((file, line)),
        }
        for file, line in {*on_host, *in_backward, *in_operators, *on_device, *in_workers}
        if file is not None
    ]
    rows.sort(key=lambda row: (-row["time_ns"], -(row["worker_ns"] or 0), row["file"], row["line"] or 0))
    return {
        "columns": columns_of(LineRow),
        "rows": rows,
        "total_ns": on_host.total(),
        "unattributed_ns": on_host[NO_LINE],
        "libraries": _coverage(database, samples, inner, times) if inner else None,
        "warnings": _warnings(database, samples, bool(rows)),
    }


def _main_phase(times: ByPhase, line: Line) -> str | None:
    phases = [phase for phase, of_lines in times.items() if of_lines[line]]
    return max(phases, key=lambda phase: (phase != "backward", times[phase][line]), default=None)


def _coverage(database: Database, samples: _Samples, inner: LibraryLines, times: ByPhase) -> LibraryCoverage:
    on_host = _over_phases(times)
    total = on_host.total() or 1
    has_gpu = has_device_work(database) or database.has_rows("processes WHERE device_name != 'CPU'")
    return {
        "share": sum(on_host[line] for line in inner.libraries) / total,
        "backward_share": 0 if inner.knows_operators else times.get("backward", Counter()).total() / total,
        "lacks_device": bool(has_gpu) and not inner.knows_operators,
        "samples": samples.counts.total() - samples.counts["backward"] if samples.is_watched else None,
    }


def _functions(database: Database) -> dict[Line, str | None]:
    rows = database.rows(
        f"""
        SELECT file, line, {FUNCTION_OF_LINE} AS function
        FROM (
            SELECT file, line, function FROM events UNION SELECT file, line, function FROM stacks
            UNION SELECT file, line, function FROM compiled_parts
        ) GROUP BY ALL
        """
    )
    return {(row["file"], row["line"]): row["function"] for row in rows}


def _sum_by_line(database: Database, amount: str, table: str, where: str) -> ByPhase:
    query = f"SELECT phase, file, line, sum({amount})::BIGINT AS amount FROM {table} WHERE {where} GROUP BY ALL"
    amounts: ByPhase = defaultdict(Counter)
    for row in database.rows(query):
        amounts[row["phase"]][row["file"], row["line"]] = row["amount"]
    return amounts


def _over_phases(amounts: ByPhase) -> Counter[Line]:
    """Add the phases up, and drop the lines that have nothing."""
    return sum(amounts.values(), Counter())


def _shared(length: int, weights: Counter[Line]) -> Counter[Line]:
    """Share `length` in proportion to `weights`. What rounding leaves over goes to no line."""
    total = weights.total() or 1
    shares = Counter({line: length * weight // total for line, weight in weights.items()})
    shares[NO_LINE] += length - shares.total()
    return shares


def _warnings(database: Database, samples: _Samples, has_lines: bool) -> list[WarningRow]:
    count = samples.counts.total()
    if samples.is_watched and count < _ENOUGH_SAMPLES_IN_ALL:
        return [warning(FEW_SAMPLES, f"Few stack samples fell here ({count}), so times by line are rough.")]
    if is_foreign_to_torch(database):
        return []
    if not samples.is_watched and is_from_ring(database):
        return [warning(NO_LINES, "A saved stall has lines only while its file lies in its run folder.")]
    if not has_lines and is_from_nvtx(database):
        return [warning(NO_LINES, "Only PyProf's markers give Nsight and nvprof lines. Or use `stepscope run`.")]
    if samples.is_watched:
        return []
    if not has_lines and has_stacks(database):
        message = "The trace's stacks hold only Python's and installed packages' frames here, and none of your code."
        return [warning(NO_LINES, message)]
    if not has_lines:
        message = "The trace has no frames of the user's code. Record it with with_stack=True, or use `stepscope run`."
        return [warning(NO_LINES, message)]
    if count:
        return [
            warning(
                LINES_ARE_FUNCTIONS, "In a trace, a line number is where its function begins, not the line that ran."
            )
        ]
    return []
