"""How long is a step, and where does its time go?"""

from collections.abc import Callable

from stepscope.analyses.call_tree import library_calls
from stepscope.analyses.common.scope import COUNTED, EventTables, main_scope, recorded_tables
from stepscope.analyses.device import device, devices_per_step
from stepscope.analyses.generation import generation
from stepscope.analyses.lines import lines_of_a_step
from stepscope.analyses.memory.usage import memory_summary
from stepscope.analyses.modules import module_times
from stepscope.analyses.operators import operator_times
from stepscope.analyses.steps import step_time_warnings
from stepscope.analyses.table import Data
from stepscope.analyses.utilisation import utilisation
from stepscope.contract.warnings import STEPS_INFERRED
from stepscope.costs.kernel_names import short_name
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database, Row
from stepscope.store.schema import PHASES, STEP_KINDS

_TOP = 5
_NEARLY_ALL, _WORTH_EXPLAINING = 0.8, 0.05  # of a step
_OF_THE_MAIN_KIND = (
    "step_ns",
    "step_mean_ns",
    "step_p95_ns",
    "step_p99_ns",
    "steady_steps",
    "samples_per_second",
    "gc_ns",
    "clock",
)


def step_breakdown(database: Database, peaks: Peaks) -> Data:
    scope = main_scope(database)
    kinds = _kinds(database)
    main = kinds[0] if kinds else {}
    processes = database.rows("FROM processes ORDER BY rank, process")
    recorded = recorded_tables(database, scope)
    ops = operator_times(database, events=recorded.events)
    used = utilisation(database, scope, peaks)
    by_line = lines_of_a_step(database, scope, recorded)
    on_device = device(database)["rows"]
    measure = "self_device_ns" if on_device else "self_cpu_ns"
    worked = [row for row in ops["rows"] if on_device or row["kind"] != "annotation"] or ops["rows"]
    # Shares are of all device work, also what has no operator, module or line.
    device_ns, placed_ns = database.rows(
        "SELECT coalesce(sum(duration_ns), 0) AS everything, "
        f"coalesce(sum(duration_ns) FILTER (phase IS NOT NULL), 0) AS placed FROM {recorded.device_events}"
    )[0].values()
    worked_ns = device_ns if on_device else sum(row[measure] or 0 for row in worked)
    memory = memory_summary(database)
    has_modules = database.value("SELECT count(*) FROM module_calls")
    phases = main.get("phases") or _whole_capture_phases(database)
    is_one_line = any(row["time_ns"] > _NEARLY_ALL * by_line["total_ns"] for row in by_line["rows"][:1])
    is_unexplained = is_one_line and phases["other_ns"] > _WORTH_EXPLAINING * sum(phases.values())
    in_libraries = library_calls(database, scope) if is_unexplained else []
    return {
        "steps": sum(kind["steps"] for kind in kinds),
        "kind": scope.kind,
        **{key: main.get(key) for key in _OF_THE_MAIN_KIND},
        "phases": phases,
        "device_phases": _by_phase(database, recorded.device_events, scope.recorded_steps or 1) if on_device else None,
        "device_coverage": placed_ns / device_ns if device_ns else None,
        "kinds": kinds,
        "generation": generation(database, kinds),
        **used,
        **_outside_steady_steps(database),
        "recorded_steps": scope.recorded_steps / len(processes),
        "ops": _top(worked, lambda row: row[measure], scope.recorded_steps, worked_ns),
        "kernels": _top(_kernels(database, recorded), lambda row: row["duration_ns"], scope.recorded_steps, device_ns),
        "modules": _top(
            module_times(database, recorded)["rows"] if has_modules else [],
            lambda row: row["self_device_ns" if on_device else "self_ns"],
            scope.recorded_steps,
            worked_ns,
        ),
        "lines": _top(by_line["rows"], lambda row: row["time_ns"], scope.steady_steps, by_line["total_ns"]),
        "device_lines": _top(by_line["rows"], lambda row: row["device_ns"], scope.recorded_steps, device_ns),
        "worker_lines": _top(by_line["rows"], lambda row: row["worker_ns"], scope.steady_steps),
        "library_calls": _top(in_libraries, lambda row: row["time_ns"], scope.steady_steps, by_line["total_ns"]),
        "devices": on_device,
        "devices_per_step": devices_per_step(database, scope) if on_device else [],
        "memory": memory,
        "processes": processes,
        "warnings": step_time_warnings(database, scope)
        + ops["warnings"]
        + used["warnings"]
        + by_line["warnings"]
        + memory.pop("warnings"),
    }


def _kinds(database: Database) -> list[Row]:
    """Counts are of the rank with the most steps; times are over the steady steps of all ranks."""
    means = ", ".join(f"'{phase}_ns': (avg({phase}_ns) FILTER (steady))::BIGINT" for phase in PHASES)
    rows = database.rows(
        f"""
        SELECT kind, max(on_rank) AS steps, count(*) FILTER (steady) AS steady_steps,
               (median(duration_ns) FILTER (steady))::BIGINT AS step_ns,
               (avg(duration_ns) FILTER (steady))::BIGINT AS step_mean_ns,
               (quantile_cont(duration_ns, 0.95) FILTER (steady))::BIGINT AS step_p95_ns,
               (quantile_cont(duration_ns, 0.99) FILTER (steady))::BIGINT AS step_p99_ns,
               CASE WHEN bool_and(samples IS NOT NULL) FILTER (steady)
                    THEN 1e9 * sum(samples) FILTER (period_ns NOT NULL) / nullif(sum(period_ns), 0)
               END AS samples_per_second,
               (avg(gc_ns) FILTER (steady))::BIGINT AS gc_ns,
               min(clock) FILTER (steady) AS clock,
               {{{means}}} AS phases
        FROM (
            SELECT *, count(*) OVER (PARTITION BY rank, kind) AS on_rank,
                   -- A server's calls overlap or leave gaps, so its rate goes by how soon the next one comes.
                   CASE WHEN steady AND kind != 'call' THEN duration_ns
                        WHEN steady AND lead(steady) OVER in_turn THEN lead(start_ns) OVER in_turn - start_ns
                   END AS period_ns
            FROM steps WINDOW in_turn AS (PARTITION BY process ORDER BY start_ns)
        ) GROUP BY kind
        """
    )
    return sorted(rows, key=lambda row: STEP_KINDS.index(row["kind"]))


def _kernels(database: Database, recorded: EventTables) -> list[Row]:
    rows = database.rows(
        f"""
        SELECT name, sum(duration_ns) AS duration_ns FROM {recorded.device_events}
        GROUP BY name ORDER BY 2 DESC, 1 LIMIT {_TOP}
        """
    )
    return [row | {"short_name": short_name(row["name"])} for row in rows]


def _by_phase(database: Database, table: str, divisor: float) -> Row:
    query = f"SELECT phase, sum(duration_ns) AS amount FROM {table} GROUP BY phase"
    amounts = {row["phase"]: row["amount"] for row in database.rows(query)}
    return {f"{phase}_ns": round(amounts.get(phase, 0) / divisor) for phase in PHASES}


def _whole_capture_phases(database: Database) -> Row:
    return _by_phase(database, "phases", database.value("SELECT count(*) FROM processes"))


def _outside_steady_steps(database: Database) -> Row:
    """Of the rank where each is largest."""
    return database.rows(
        f"""
        WITH stepped AS (
            SELECT process, min(start_ns) AS first_ns, count(*) FILTER (warmup) AS warmup_steps,
                   coalesce(sum(duration_ns) FILTER (warmup), 0) AS warmup_ns
            FROM steps GROUP BY process
        ), paused AS (
            SELECT process, sum(duration_ns) FILTER (phase = 'profiler') AS paused_ns,
                   sum(duration_ns) FILTER (phase = 'paused') AS user_paused_ns,
                   sum(duration_ns) FILTER (start_ns < first_ns) AS paused_at_start_ns
            FROM phases LEFT JOIN stepped USING (process) WHERE NOT {COUNTED} GROUP BY process
        )
        SELECT max(end_ns - start_ns) AS total_ns,
               (max(first_ns - start_ns - coalesce(paused_at_start_ns, 0)) FILTER (is_whole))::BIGINT AS startup_ns,
               max(warmup_steps) FILTER (is_whole OR warmup_steps > 0) AS warmup_steps,
               (max(warmup_ns) FILTER (is_whole OR warmup_steps > 0))::BIGINT AS warmup_ns,
               (max(coalesce(paused_ns, 0)) FILTER (watched))::BIGINT AS paused_ns,
               max(user_paused_ns)::BIGINT AS user_paused_ns,
               (SELECT max(bytes) FROM memory_readings WHERE measure = 'resident') AS peak_resident_bytes,
               (SELECT max(bytes) FROM memory_readings WHERE measure = 'device_reserved') AS peak_device_bytes
        FROM (
            -- What comes before a trace's first mark is only the rest of an earlier step.
            SELECT *, watched OR process IN (SELECT process FROM warnings WHERE code = '{STEPS_INFERRED}') AS is_whole
            FROM processes
        ) LEFT JOIN stepped USING (process) LEFT JOIN paused USING (process)
        """
    )[0]


def _top(rows: list[Row], amount: Callable[[Row], int | None], steps: float, whole: int = 0) -> list[Row]:
    """The largest few, each with its `amount_ns` (per step, if there are steps) and its share of the whole."""
    ranked = sorted(((size, row) for row in rows if (size := amount(row))), key=lambda pair: -pair[0])
    whole = max(whole, sum(size for size, _ in ranked))
    return [row | {"amount_ns": round(size / (steps or 1)), "share": size / whole} for size, row in ranked[:_TOP]]
