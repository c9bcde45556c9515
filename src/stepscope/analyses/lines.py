"""Which lines of the user's own code take the time?

Each phase's length is known exactly, and is shared among lines in proportion to the stack samples in that phase.
Backward's samples all show one line, so it is shared by the time of the operators that each forward line caused.
Hooks and custom backwards have samples of their own.
"""

from collections import Counter, defaultdict
from functools import cached_property
from typing import Annotated, TypedDict

from stepscope.analyses.common.provenance import has_stacks, is_foreign_to_torch, is_from_nvtx, is_from_ring, is_watched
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
        FROM stacks JOIN called ON (stacks.process, stacks.parent) = (called.process, called.stack)
    ) SELECT (process, stack) FROM called WHERE is_users
)"""

_ByPhase = dict[str, Counter[Line]]


class LineRow(TypedDict):
    """The time of one line, where it was the innermost frame of your own code."""

    file: Annotated[str, "The file of your own code"]
    line: SourceLine
    function: SourceFunction
    time_ns: Annotated[int, "Its estimated host time over the steady steps, or over all with `--whole-run`"]
    per_step_ns: Annotated[int | None, "Its part of the summary's mean step"]
    backward_ns: Annotated[int, "The part of `time_ns` in the backward that it caused"]
    op_cpu_ns: Annotated[int | None, "The host time of its operators, in the window"]
    device_ns: Annotated[int | None, "The device work that it launched, in the window"]
    worker_ns: Annotated[int | None, "Its time inside DataLoader workers"]


class LinesResult(TableResult[LineRow]):
    """Time by line of your own code."""

    total_ns: Annotated[int, "The time that the rows and `unattributed_ns` add up to"]
    unattributed_ns: Annotated[int, "The time that has no line of your code"]


def lines(database: Database, whole_run: bool = False) -> LinesResult:
    """Time the lines over the steady steps of every kind. `whole_run` adds start-up, warm-up and the rest."""
    scope = main_scope(database)
    if whole_run or not scope.kind:
        return lines_where(database, EVERYTHING, EventTables())
    steady = _Samples(database, steps_where("steady"))
    table = _table(database, steady, EventTables())
    has_one_kind = database.value("SELECT count(*) FROM steps WHERE steady") == scope.steady_steps
    main = steady if has_one_kind else _Samples(database, scope.steady)
    operators = _operator_times(database, recorded_tables(database, scope))
    in_main_steps = _over_phases(main.host_times(operators, scope.host_share))
    for row in table["rows"]:
        row["per_step_ns"] = round(in_main_steps[row["file"], row["line"]] / (scope.steady_steps or 1))
    return table


def lines_of_a_step(database: Database, scope: Scope, recorded: EventTables) -> LinesResult:
    """Time the lines over the steady steps of the main kind, whose length the summary quotes."""
    table = _table(database, _Samples(database, scope.steady), recorded, scope.host_share)
    if scope.steady_steps:
        for row in table["rows"]:
            row["per_step_ns"] = round(row["time_ns"] / scope.steady_steps)
    return table


def lines_where(database: Database, where: str, recorded: EventTables) -> LinesResult:
    """Time the lines in the phases and samples that meet a condition in SQL."""
    return _table(database, _Samples(database, where), recorded)


class _Samples:
    """The stepping thread's phases and stack samples that meet a condition in SQL."""

    def __init__(self, database: Database, where: str) -> None:
        self._database, self.where = database, where
        self.is_watched = is_watched(database)
        self.counts = sum_by_phase(database, "1", "samples", f"worker IS NULL AND {where}")
        self._lengths = sum_by_phase(database, "duration_ns", "phases", where)
        self._weights = _sum_by_line(database, "weight_ns", SAMPLES_WITH_LINES, f"worker IS NULL AND {where}")

    def host_times(self, operators: _ByPhase, host_share: float) -> _ByPhase:
        """Share each phase's length among lines, by their `operators` where samples cannot tell."""
        times: _ByPhase = {}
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

    def _backward_times(self, length: int, operators: _ByPhase) -> Counter[Line]:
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
    operators = _operator_times(database, recorded)
    times = samples.host_times(operators, host_share)
    on_host, in_backward, in_operators = _over_phases(times), times.get("backward", Counter()), _over_phases(operators)
    on_device = _over_phases(_sum_by_line(database, "duration_ns", recorded.device_events, EVERYTHING))
    of_workers = f"worker IS NOT NULL AND {samples.where}"
    in_workers = _over_phases(_sum_by_line(database, "weight_ns", SAMPLES_WITH_LINES, of_workers))
    functions = _functions(database)
    rows: list[LineRow] = [
        {
            "file": file,
            "line": line,
            "function": functions[file, line],
            "time_ns": on_host[file, line],
            "per_step_ns": None,
            "backward_ns": in_backward[file, line],
            "op_cpu_ns": in_operators[file, line] if in_operators else None,
            "device_ns": on_device[file, line] if on_device else None,
            "worker_ns": in_workers[file, line] if in_workers else None,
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
        "warnings": _warnings(database, samples, bool(rows)),
    }


def _operator_times(database: Database, recorded: EventTables) -> _ByPhase:
    return _sum_by_line(database, "self_ns", recorded.events, "kind != 'annotation'")


def _functions(database: Database) -> dict[Line, str | None]:
    rows = database.rows(
        f"""
        SELECT file, line, {FUNCTION_OF_LINE} AS function
        FROM (SELECT file, line, function FROM events UNION SELECT file, line, function FROM stacks) GROUP BY ALL
        """
    )
    return {(row["file"], row["line"]): row["function"] for row in rows}


def _sum_by_line(database: Database, amount: str, table: str, where: str) -> _ByPhase:
    query = f"SELECT phase, file, line, sum({amount})::BIGINT AS amount FROM {table} WHERE {where} GROUP BY ALL"
    amounts: _ByPhase = defaultdict(Counter)
    for row in database.rows(query):
        amounts[row["phase"]][row["file"], row["line"]] = row["amount"]
    return amounts


def _over_phases(amounts: _ByPhase) -> Counter[Line]:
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
        return [warning(NO_LINES, "A ring has lines only while it lies in its run folder.")]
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
        return [warning(LINES_ARE_FUNCTIONS, "torch records where each function begins, not the line that ran.")]
    return []
