"""What a comparison needs of one run."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from stepscope.analyses.diff.verdict import Part, Timing
from stepscope.analyses.lines import lines_of_a_step
from stepscope.analyses.memory.history import main_history, owners
from stepscope.analyses.modules import module_times
from stepscope.analyses.operators import operator_times
from stepscope.analyses.per_step import Tables, recorded_tables
from stepscope.analyses.scope import COUNTED, Scope, is_watched
from stepscope.analyses.table import capture_warnings
from stepscope.contract.warnings import NO_STEADY_STEPS, warning
from stepscope.store.database import Database, Row, literal
from stepscope.store.schema import PHASES

SIDES = ("before", "after")


@dataclass
class Run:
    """Times and calls are per step, or else totals per process. What was not recorded is empty."""

    timing: Timing | None
    phases: dict[str, float]
    modules: list[Row]
    ops: list[Row]
    lines: list[Row]
    memory: Row
    warnings: list[Row]


def read_run(database: Database, scope: Scope) -> Run:
    processes = database.value("SELECT count(*) FROM processes")
    windowed = scope.recorded_steps if scope.kind else processes
    phases = _phases(database, scope, processes)
    # A window that holds no step of this kind has nothing to say per step.
    recorded = recorded_tables(database, scope) if windowed else Tables.where("false")
    ops = operator_times(database, events=recorded.events)
    modules = module_times(database, recorded)["rows"]
    lines = lines_of_a_step(database, scope, recorded if windowed else Tables())
    on_host_and_device = ("calls", "self_ns", "self_cpu_ns", "self_device_ns")
    return Run(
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


def _timing(database: Database, scope: Scope, phases: dict[str, float]) -> Timing:
    """Ranks wait for each other, so the same step on all of them is one observation."""
    query = f"SELECT avg(duration_ns) AS time FROM steps WHERE {_timed(scope)} GROUP BY step ORDER BY step"
    parts: dict[Part, float] = {(phase, None): time for phase, time in phases.items()}
    for phase, by_module in _module_shares(database, scope).items():
        for module, share in by_module.items():
            parts[phase, module] = share * phases[phase]
        parts[phase, None] *= max(0, 1 - sum(by_module.values()))
    return Timing(database.arrays(query)["time"], parts, database.value("SELECT min(start_ns) FROM processes"))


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
        "owners": owners(database, history)["rows"] if history else None,
        "resident_bytes": database.value("SELECT max(bytes) FROM memory_readings WHERE measure = 'resident'"),
    }


def _distortion(database: Database, scope: Scope) -> list[Row]:
    query = f"SELECT count(*) FROM steps WHERE (recorded > 0 OR warmup) AND {scope.steady}"
    if not (scope.kind and is_watched(database) and database.value(query)):
        return []
    return [warning(NO_STEADY_STEPS, "Every step was warm-up or ran under a window, so its time is not typical.")]
