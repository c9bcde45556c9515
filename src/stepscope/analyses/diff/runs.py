"""Reads what a comparison needs of each run, and matches the names of files and models between the sides."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import NamedTuple

from stepscope.analyses.common.provenance import is_watched, window_warnings
from stepscope.analyses.common.scope import EventTables, Scope, recorded_tables, sum_by_phase, with_launched_time
from stepscope.analyses.diff.step_change import RunTiming, StepPart
from stepscope.analyses.lines import lines_of_a_step
from stepscope.analyses.memory.history import OwnerRow, main_history, owners
from stepscope.analyses.modules import ModuleTimes, module_times
from stepscope.analyses.operators import OperatorTimes, operator_times
from stepscope.analyses.table import capture_warnings
from stepscope.contract.warnings import NO_STEADY_STEPS, WarningRow, warning
from stepscope.store.database import Database, literal
from stepscope.store.schema import PHASES

_NOTEBOOK_CELL = re.compile(r"In\[\d+\]")


class LineFigures(NamedTuple):
    file: str
    function: str | None
    line: int | None
    time_ns: float


@dataclass
class RunFigures:
    """Phases and lines are per step, and modules and operators are totals over `recorded_steps`.

    In a run without steps, each process counts as one. What was not recorded is empty.
    """

    timing: RunTiming | None = None
    phases: dict[str, float] = field(default_factory=dict)
    evaluation_ns: float = 0  # for each training step
    recorded_steps: float = 0
    modules: list[ModuleTimes] = field(default_factory=list)
    ops: list[OperatorTimes] = field(default_factory=list)
    lines: list[LineFigures] = field(default_factory=list)
    peak_bytes: int | None = None
    resident_bytes: int | None = None
    owners: list[OwnerRow] | None = None
    warnings: list[WarningRow] = field(default_factory=list)

    def per_step(self, total: int | None) -> float:
        return total / self.recorded_steps if total else 0


def read_run(database: Database, scope: Scope) -> RunFigures:
    processes = database.value("SELECT count(*) FROM processes")
    recorded_steps = scope.recorded_steps if scope.kind else processes
    steady_steps = scope.steady_steps or processes
    phases = _phases(database, scope, processes)
    # A window that holds no step of this kind has nothing to say per step.
    recorded = recorded_tables(database, scope) if recorded_steps else EventTables.where("false")
    ops = operator_times(database, events=with_launched_time(recorded) if recorded_steps else recorded.events)
    lines = lines_of_a_step(database, scope, recorded if recorded_steps else EventTables())
    history = main_history(database)
    return RunFigures(
        timing=_timing(database, scope, phases) if scope.kind else None,
        phases=phases,
        evaluation_ns=_evaluation(database) if scope.kind == "train" else 0,
        recorded_steps=recorded_steps,
        modules=module_times(database, recorded),
        # An annotation's self time is what ran outside operators, which phases, modules and lines place better.
        ops=[row for row in ops if row["kind"] != "annotation" or row["self_device_ns"]],
        lines=[
            LineFigures(row["file"], row["function"], row["line"], row["time_ns"] / steady_steps)
            for row in lines["rows"]
        ],
        peak_bytes=history["peak_bytes"] if history else None,
        resident_bytes=database.value("SELECT max(bytes) FROM memory_readings WHERE measure = 'resident'"),
        owners=owners(database, history) if history else None,
        warnings=capture_warnings(database) + window_warnings(database) + _unsteady_warnings(database, scope),
    )


def has_timed_steps(database: Database, scope: Scope) -> bool:
    return bool(database.value(f"SELECT count(*) FROM steps WHERE {_timed(scope)}"))


def align_names(before: list[RunFigures], after: list[RunFigures]) -> list[RunFigures]:
    """Give the files and models of the runs before the names that they have after.

    Two versions often lie in different checkouts, or are two scripts with a class each.
    """
    before = _in_later_cells(before, after)
    files = paired_names(*({each.file for run in side for each in run.lines} for side in (before, after)))
    models = paired_names(*({each["model"] for run in side for each in run.modules} for side in (before, after)))
    return [_with_names(run, files, models) for run in before]


def paired_names(before: set[str], after: set[str]) -> dict[str, str]:
    """Pair paths by their shortest ending that is unique on both sides, and then the last one left on each."""
    gone, new = before - after, after - before
    pairs: dict[str, str] = {}
    for depth in range(1, max((len(PurePath(name).parts) for name in gone), default=0) + 1):
        old_by_ending, new_by_ending = _by_unique_ending(gone, depth), _by_unique_ending(new, depth)
        pairs |= {name: new_by_ending[ending] for ending, name in old_by_ending.items() if ending in new_by_ending}
        gone, new = gone - pairs.keys(), new - set(pairs.values())
    return pairs | ({gone.pop(): new.pop()} if len(gone) == len(new) == 1 else {})


def _by_unique_ending(names: set[str], depth: int) -> dict[tuple[str, ...], str]:
    endings = {name: PurePath(name).parts[-depth:] for name in names}
    counts = Counter(endings.values())
    return {ending: name for name, ending in endings.items() if counts[ending] == 1}


def _in_later_cells(before: list[RunFigures], after: list[RunFigures]) -> list[RunFigures]:
    """A notebook's cell gets a new number each time that it runs, so there a function is known by its name alone."""
    old, new = (
        {(each.function, each.file) for run in side for each in run.lines if _NOTEBOOK_CELL.fullmatch(each.file)}
        for side in (before, after)
    )
    gone, added = (Counter(function for function, _ in places) for places in (old - new, new - old))
    cells = {function: cell for function, cell in new - old if gone[function] == added[function] == 1}
    moved = {(function, cell): cells[function] for function, cell in old - new if function in cells}
    return [
        replace(run, lines=[each._replace(file=moved.get((each.function, each.file), each.file)) for each in run.lines])
        for run in before
    ]


def _with_names(run: RunFigures, files: dict[str, str], models: dict[str, str]) -> RunFigures:
    run = replace(
        run,
        lines=[each._replace(file=files.get(each.file, each.file)) for each in run.lines],
        modules=[{**row, "model": models.get(row["model"], row["model"])} for row in run.modules],
    )
    if run.owners:
        run.owners = [{**row, "model": models.get(row["model"] or "", row["model"])} for row in run.owners]
    if run.timing:
        parts = {
            (phase, module and (models.get(module[0], module[0]), module[1])): time
            for (phase, module), time in run.timing.parts.items()
        }
        run.timing = run.timing._replace(parts=parts)
    return run


def _phases(database: Database, scope: Scope, processes: int) -> dict[str, float]:
    if not scope.kind:
        return {phase: total / processes for phase, total in sum_by_phase(database, "duration_ns", "phases").items()}
    means = ", ".join(f"avg({phase}_ns) AS {literal(phase)}" for phase in PHASES)
    by_step = f"SELECT {means} FROM steps WHERE {_timed(scope)} GROUP BY step"
    return database.rows(f"SELECT avg(COLUMNS(*)) FROM ({by_step})")[0]


def _evaluation(database: Database) -> float:
    query = "SELECT sum(duration_ns) FILTER (kind = 'eval') / count(*) FILTER (kind = 'train') FROM steps"
    return database.value(query) or 0


def _timed(scope: Scope) -> str:
    return f"{scope.steady} AND duration_ns > 0"


def _timing(database: Database, scope: Scope, phases: dict[str, float]) -> RunTiming:
    """Ranks wait for each other, so the same step on all of them is one observation."""
    query = f"SELECT avg(duration_ns) AS time FROM steps WHERE {_timed(scope)} GROUP BY step ORDER BY step"
    parts: dict[StepPart, float] = {(phase, None): time for phase, time in phases.items()}
    for phase, by_module in _module_shares(database, scope).items():
        for module, share in by_module.items():
            parts[phase, module] = share * phases[phase]
        parts[phase, None] *= max(0, 1 - sum(by_module.values()))
    return RunTiming(database.arrays(query)["time"], parts, database.value("SELECT min(start_ns) FROM processes"))


def _module_shares(database: Database, scope: Scope) -> dict[str, dict[tuple[str, str], float]]:
    """Return each module's share of forward and of backward in the window."""
    # Shares of the host's time do not fit steps that the device's clock timed.
    if not scope.recorded_steps or database.value("SELECT bool_or(clock = 'device') FROM steps"):
        return {}
    rows = database.rows(
        f"""
        SELECT phase, model, modules.path, sum(self_ns) AS time FROM (
            SELECT process, step, module, phase, self_ns FROM module_calls WHERE phase = 'forward' UNION ALL
            SELECT process, step, module, phase, self_ns FROM events WHERE phase = 'backward'
        ) JOIN modules USING (process, module) WHERE {scope.recorded} GROUP BY ALL ORDER BY ALL
        """
    )
    times: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for row in (row for row in rows if row["time"]):
        times[row["phase"]][row["model"], row["path"]] = row["time"]
    lengths = sum_by_phase(database, "duration_ns", "phases", scope.recorded)
    return {
        phase: {module: time / max(lengths[phase], own.total()) for module, time in own.items()}
        for phase, own in times.items()
    }


def _unsteady_warnings(database: Database, scope: Scope) -> list[WarningRow]:
    query = f"SELECT count(*) FROM steps WHERE (recorded > 0 OR warmup) AND {scope.steady}"
    if not (scope.kind and is_watched(database) and database.value(query)):
        return []
    return [
        warning(NO_STEADY_STEPS, "Every step was warm-up or was profiled, so its time is not typical. Run more steps.")
    ]
