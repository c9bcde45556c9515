"""What a comparison needs of one run."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from stepscope.analyses.common.provenance import is_watched
from stepscope.analyses.common.scope import COUNTED, EventTables, Scope, recorded_tables
from stepscope.analyses.diff.step_change import Part, RunTiming
from stepscope.analyses.lines import lines_of_a_step
from stepscope.analyses.memory.history import main_history, owners
from stepscope.analyses.modules import module_times
from stepscope.analyses.operators import operator_times
from stepscope.analyses.table import capture_warnings
from stepscope.contract.warnings import NO_STEADY_STEPS, warning
from stepscope.store.database import Database, Row, literal
from stepscope.store.schema import PHASES

SIDES = ("before", "after")


@dataclass
class RunFigures:
    """Times and calls are per step, or else totals per process. What was not recorded is empty."""

    timing: RunTiming | None
    phases: dict[str, float]
    modules: list[Row]
    ops: list[Row]
    lines: list[Row]
    memory: Row
    warnings: list[Row]


def read_run(database: Database, scope: Scope) -> RunFigures:
    processes = database.value("SELECT count(*) FROM processes")
    windowed = scope.recorded_steps if scope.kind else processes
    phases = _phases(database, scope, processes)
    # A window that holds no step of this kind has nothing to say per step.
    recorded = recorded_tables(database, scope) if windowed else EventTables.where("false")
    ops = operator_times(database, events=recorded.events)
    modules = module_times(database, recorded)["rows"]
    lines = lines_of_a_step(database, scope, recorded if windowed else EventTables())
    on_host_and_device = ("calls", "self_ns", "self_cpu_ns", "self_device_ns")
    return RunFigures(
        _timing(database, scope, phases) if scope.kind else None,
        phases,
        _divided(modules, on_host_and_device, windowed),
        # An annotation's self time is what ran outside operators, which phases, modules and lines place better.
        _divided([row for row in ops["rows"] if _is_work(row)], on_host_and_device, windowed),
        _divided(lines["rows"], ("time_ns",), scope.steady_steps or processes),
        _memory(database),
        capture_warnings(database) + ops["warnings"] + _distortion(database, scope),
    )


def _is_work(op: Row) -> bool:
    return bool(op["kind"] != "annotation" or op["self_device_ns"])


def _divided(rows: list[Row], keys: tuple[str, ...], divisor: float) -> list[Row]:
    return [row | {key: row[key] / divisor for key in keys if row.get(key)} for row in rows]


def _phases(database: Database, scope: Scope, processes: int) -> dict[str, float]:
    if not scope.kind:
        return {phase: total / processes for phase, total in _phase_totals(database, "true").items()}
    means = ", ".join(f"avg({phase}_ns) AS {literal(phase)}" for phase in PHASES)
    by_step = f"SELECT {means} FROM steps WHERE {_timed(scope)} GROUP BY step"
    return database.rows(f"SELECT avg(COLUMNS(*)) FROM ({by_step})")[0]


def _phase_totals(database: Database, where: str) -> dict[str, int]:
    query = f"SELECT phase, sum(duration_ns) AS total FROM phases WHERE {COUNTED} AND {where} GROUP BY 1 ORDER BY 1"
    return {row["phase"]: row["total"] for row in database.rows(query)}


def has_timed_steps(database: Database, scope: Scope) -> bool:
    return bool(database.value(f"SELECT count(*) FROM steps WHERE {_timed(scope)}"))


def _timed(scope: Scope) -> str:
    return f"{scope.steady} AND duration_ns > 0"


def _timing(database: Database, scope: Scope, phases: dict[str, float]) -> RunTiming:
    """Ranks wait for each other, so the same step on all of them is one observation."""
    query = f"SELECT avg(duration_ns) AS time FROM steps WHERE {_timed(scope)} GROUP BY step ORDER BY step"
    parts: dict[Part, float] = {(phase, None): time for phase, time in phases.items()}
    for phase, by_module in _module_shares(database, scope).items():
        for module, share in by_module.items():
            parts[phase, module] = share * phases[phase]
        parts[phase, None] *= max(0, 1 - sum(by_module.values()))
    return RunTiming(database.arrays(query)["time"], parts, database.value("SELECT min(start_ns) FROM processes"))


def _module_shares(database: Database, scope: Scope) -> dict[str, dict[tuple[str, str], float]]:
    """Each module's share of forward and of backward in the window. Host shares do not fit the device's clock."""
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
    times: dict[str, Counter[Any]] = defaultdict(Counter)
    for row in (row for row in rows if row["time"]):
        times[row["phase"]][row["model"], row["path"]] = row["time"]
    lengths = _phase_totals(database, scope.recorded)
    return {
        phase: {module: time / max(lengths.get(phase, 0), own.total()) for module, time in own.items()}
        for phase, own in times.items()
    }


def _memory(database: Database) -> Row:
    history = main_history(database)
    return {
        "peak_bytes": history["peak_bytes"] if history else None,
        "owners": owners(database, history) if history else None,
        "resident_bytes": database.value("SELECT max(bytes) FROM memory_readings WHERE measure = 'resident'"),
    }


def _distortion(database: Database, scope: Scope) -> list[Row]:
    query = f"SELECT count(*) FROM steps WHERE (recorded > 0 OR warmup) AND {scope.steady}"
    if not (scope.kind and is_watched(database) and database.value(query)):
        return []
    return [warning(NO_STEADY_STEPS, "Every step was warm-up or ran under a window, so its time is not typical.")]


# MERGED Gives the files and models of the runs before the names that they have after.

_CELL = re.compile(r"In\[\d+\]")


def align_names(before: list[RunFigures], after: list[RunFigures]) -> list[RunFigures]:
    """Two versions often lie in different checkouts, or are two scripts with a class each."""
    before = _in_later_cells(before, after)
    files = paired_names(*({row["file"] for run in side for row in run.lines} for side in (before, after)))
    models = paired_names(*({row["model"] for run in side for row in run.modules} for side in (before, after)))
    return [_with_names(run, files, models) for run in before]


def _in_later_cells(before: list[RunFigures], after: list[RunFigures]) -> list[RunFigures]:
    """A notebook's cell gets a new number each time that it runs, so there a function is known by its name alone."""
    old, new = (
        {(row["function"], row["file"]) for run in side for row in run.lines if _CELL.fullmatch(row["file"] or "")}
        for side in (before, after)
    )
    gone, come = (Counter(function for function, _ in each) for each in (old - new, new - old))
    cells = {function: cell for function, cell in new - old if gone[function] == come[function] == 1}
    moved = {(function, cell): cells[function] for function, cell in old - new if function in cells}

    def in_its_cell(row: Row) -> Row:
        return row | {"file": moved.get((row["function"], row["file"]), row["file"])}

    return [replace(run, lines=list(map(in_its_cell, run.lines))) for run in before]


def paired_names(before: set[str], after: set[str]) -> dict[str, str]:
    """By the shortest ending of a path that is unique on both sides. Then, if one name is left on each, those."""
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


def _with_names(run: RunFigures, files: dict[str, str], models: dict[str, str]) -> RunFigures:
    def swapped(rows: list[Row], key: str, names: dict[str, str]) -> list[Row]:
        return [row | {key: names.get(row[key], row[key])} for row in rows]

    timing = run.timing
    if timing:
        parts = {
            (phase, module and (models.get(module[0], module[0]), module[1])): time
            for (phase, module), time in timing.parts.items()
        }
        timing = timing._replace(parts=parts)
    owners = run.memory["owners"]
    return replace(
        run,
        timing=timing,
        lines=swapped(run.lines, "file", files),
        modules=swapped(run.modules, "model", models),
        memory=run.memory | {"owners": owners and swapped(owners, "model", models)},
    )
