"""How long did each step take, and in which phases? What does a typical step take, and what lies outside them?"""

import math
from typing import Annotated, Literal, NamedTuple, TypedDict

from stepscope.analyses.common.provenance import is_foreign_to_torch, is_from_nvtx, is_watched
from stepscope.analyses.common.scope import COMPILATIONS, COUNTED, EVERYTHING, Scope
from stepscope.analyses.common.step_totals import ALL_STEPS, percentiles
from stepscope.contract.results import Rank, TableResult, columns_of, select_keys
from stepscope.contract.warnings import NO_STEADY_STEPS, NO_STEPS, STEPS_INFERRED, WarningRow, warning
from stepscope.store.database import Database
from stepscope.store.schema import PHASES, STEP_KINDS

StepKind = Annotated[str, "`train`, `eval`, `inference`, `prefill`, `decode`, `mixed`, `call` or `other`"]
StepClock = Annotated[Literal["host", "device"] | None, "`device` where CUDA events or kernels timed the steps"]


class PhaseTimes(TypedDict):
    """Time by phase."""

    input_ns: Annotated[int, "Waiting for a loader's batch"]
    forward_ns: Annotated[int, "The model's calls"]
    backward_ns: Annotated[int, "The backward pass"]
    optimizer_ns: Annotated[int, "The optimizer's step"]
    other_ns: Annotated[int, "Everything else"]


class _StepLength(TypedDict):
    rank: Rank
    step: Annotated[int, "Its number, counted from 0, or a trace's own `ProfilerStep` number"]
    kind: StepKind
    duration_ns: Annotated[int, "Its length without pauses, which the five phases add up to"]


class StepRow(_StepLength, PhaseTimes):
    """One step of one rank."""

    gc_ns: Annotated[int | None, "Garbage collection, which is part of the phases"]
    samples: Annotated[int | None, "The batch size, summed over accumulated batches"]
    resident_bytes: Annotated[int | None, "The process's memory at the last reading before its end"]
    warmup: Annotated[bool, "Whether it is part of warm-up"]
    steady: Annotated[bool, "Whether it counts towards the quoted step time of its kind"]
    recorded: Annotated[float, "The share of it that a window covers"]
    clock: StepClock
    start_ns: Annotated[int, "When it began on the host"]


class StepsResult(TableResult[StepRow]):
    """Each step's time, by phase."""


class StepTimes(TypedDict):
    """The times of the steady steps of one kind, over all ranks."""

    step_ns: Annotated[int | None, "The median steady step"]
    step_mean_ns: Annotated[int | None, "The mean steady step"]
    step_p95_ns: Annotated[int | None, "The 95th percentile of the steady steps"]
    step_p99_ns: Annotated[int | None, "The 99th percentile of the steady steps"]
    steady_steps: Annotated[int | None, "How many steady steps those figures are of, over all ranks"]
    samples_per_second: Annotated[float | None, "Throughput, by the mean step"]
    gc_ns: Annotated[int | None, "Garbage collection in a mean step"]
    clock: StepClock


class StepsOfKind(StepTimes):
    """The steps of one kind."""

    kind: StepKind
    steps: Annotated[int, "How many there are, on the rank that has most"]
    phases: Annotated[PhaseTimes, "The mean steady step, by phase"]


class ProcessTotals(TypedDict):
    """Figures of the whole capture, each from the rank where it is largest."""

    total_ns: Annotated[int, "The length of the whole capture"]
    startup_ns: Annotated[int | None, "The time before the first step"]
    warmup_steps: Annotated[int | None, "How many steps were warm-up"]
    warmup_ns: Annotated[int | None, "The time of those steps"]
    compile_ns: Annotated[int | None, "The time in [torch.compile](compile.md)'s compiler, in warm-up or later"]
    paused_ns: Annotated[int | None, "The time for which stepscope held the job up"]
    user_paused_ns: Annotated[int | None, "The time between the program's `pause()` and `resume()`"]
    peak_resident_bytes: Annotated[int | None, "The most memory that the process had"]
    peak_device_bytes: Annotated[int | None, "The most memory that it reserved on the GPU"]


class StepBar(TypedDict):
    """The mean of some steps in a row, as one bar of a chart."""

    first: int
    last: int
    start_ns: int
    end_ns: int
    kind: str
    phases: list[int]
    slowest_ns: int
    slowest_step: int | None  # It is unknown among steps that were folded.
    warmup: bool
    window: bool
    stalls: int


class StepExtent(TypedDict):
    """Where one step lies in time. Without a number, it stands for a whole capture."""

    step: int | None
    start_ns: int
    end_ns: int
    duration_ns: int
    recorded: float
    warmup: bool


class StepSeries(NamedTuple):
    """How the step time moved over one process's run."""

    steps: int
    steps_per_bar: int
    bars: list[StepBar]
    slowest: StepExtent | None  # of the steady steps
    median_ns: float | None
    p90_ns: int | None  # Each kind of step has one, and this is the largest.


def steps(database: Database, where: str = EVERYTHING) -> StepsResult:
    columns = columns_of(StepRow)
    rows = database.rows_as(StepRow, f"SELECT {', '.join(columns)} FROM steps WHERE {where} ORDER BY rank, start_ns")
    return {"columns": columns, "rows": rows, "warnings": [] if rows else [no_steps(database)]}


def steps_by_kind(database: Database) -> list[StepsOfKind]:
    """The main kind comes first."""
    means = ", ".join(f"'{phase}_ns': (sum({phase}_ns) / nullif(sum(steady_steps), 0))::BIGINT" for phase in PHASES)
    times = percentiles(database, (0.5, 0.95, 0.99))
    rows = database.rows(
        f"""
        SELECT kind, max(on_rank)::BIGINT AS steps, sum(steady_steps)::BIGINT AS steady_steps,
               (sum(duration_ns) / nullif(sum(steady_steps), 0))::BIGINT AS step_mean_ns,
               CASE WHEN sum(without_samples) = 0 THEN 1e9 * sum(samples) / nullif(sum(period_ns), 0)
               END AS samples_per_second,
               (sum(gc_ns) / sum(steady_steps) FILTER (gc_ns NOT NULL AND steady_steps > 0))::BIGINT AS gc_ns,
               CASE WHEN sum(on_device) > 0 THEN 'device' WHEN sum(steady_steps) > 0 THEN 'host' END AS clock,
               {{{means}}} AS phases
        FROM (SELECT *, sum(steps) OVER (PARTITION BY rank, kind) AS on_rank FROM {ALL_STEPS}) GROUP BY kind
        """
    )
    for row in rows:
        row["step_ns"], row["step_p95_ns"], row["step_p99_ns"] = times.get(row["kind"], [None] * 3)
    return [select_keys(StepsOfKind, row) for row in sorted(rows, key=lambda row: STEP_KINDS.index(row["kind"]))]


def process_totals(database: Database) -> ProcessTotals:
    (totals,) = database.rows_as(
        ProcessTotals,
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
               (SELECT sum(duration_ns)::BIGINT FROM {COMPILATIONS} WHERE NOT is_earlier
                GROUP BY process ORDER BY 1 DESC LIMIT 1) AS compile_ns,
               (max(coalesce(paused_ns, 0)) FILTER (watched))::BIGINT AS paused_ns,
               max(user_paused_ns)::BIGINT AS user_paused_ns,
               (SELECT max(bytes) FROM memory_readings WHERE measure = 'resident') AS peak_resident_bytes,
               (SELECT max(bytes) FROM memory_readings WHERE measure = 'device_reserved') AS peak_device_bytes
        FROM (
            -- What comes before a trace's first mark is only the rest of an earlier step.
            SELECT *, watched OR process IN (SELECT process FROM warnings WHERE code = '{STEPS_INFERRED}') AS is_whole
            FROM processes
        ) LEFT JOIN stepped USING (process) LEFT JOIN paused USING (process)
        """,
    )
    return totals


def step_series(database: Database, process: int, watched: bool, kind: str | None, most_bars: int) -> StepSeries:
    """Reduce one process's steps to at most `most_bars` bars. The median is that of the steps of `kind`."""
    own = f"process = {process:d}"
    phases = [f"{phase}_ns" for phase in PHASES]
    # A total has the phases of its steady steps alone.
    parts = f"""(
        SELECT first_step, last_step, start_ns, end_ns, kind, steps, steady_steps AS timed, {", ".join(phases)},
               slowest_ns, NULL AS step, false AS warmup, false AS in_window, stalls FROM folded_steps WHERE {own}
        UNION ALL
        SELECT step, step, start_ns, end_ns, kind, 1, 1, {", ".join(phases)}, duration_ns, step, warmup,
               recorded > 0, (step IN (SELECT step FROM stalls WHERE {own}))::INT
        FROM steps WHERE {own} AND NOT folded
    )"""
    count, widest = database.rows(f"SELECT coalesce(sum(steps), 0) AS n, max(steps) AS widest FROM {parts}")[0].values()
    per_bar = max(math.ceil(count / most_bars), widest or 1)
    bars = database.rows_as(
        StepBar,
        f"""
        SELECT arg_min(first_step, start_ns) AS first, arg_max(last_step, end_ns) AS last,
               min(start_ns) AS start_ns, max(end_ns) AS end_ns, arg_max(kind, of_kind) AS kind,
               [{", ".join(f"(sum({name}) / greatest(sum(timed), 1))::BIGINT" for name in phases)}] AS phases,
               max(slowest_ns) AS slowest_ns, bool_or(warmup) AS warmup, {watched} AND bool_or(in_window) AS window,
               first(step ORDER BY slowest_ns DESC, step) AS slowest_step, sum(stalls)::BIGINT AS stalls
        FROM (
            SELECT *, sum(steps) OVER (PARTITION BY bar, kind) AS of_kind FROM (
                SELECT *, (sum(steps) OVER (ORDER BY start_ns ROWS UNBOUNDED PRECEDING) - steps) // {per_bar:d} AS bar
                FROM {parts}
            )
        ) GROUP BY bar ORDER BY bar
        """,
    )
    steady = f"FROM steps WHERE {own} AND steady"
    slowest = step_extents(database, f"{own} AND steady ORDER BY duration_ns DESC, step LIMIT 1")
    median = percentiles(database, (0.5,), own).get(kind or "", [None])[0]
    p90 = database.value(f"SELECT max(ns) FROM (SELECT quantile_disc(duration_ns, 0.9) AS ns {steady} GROUP BY kind)")
    return StepSeries(count, per_bar, bars, slowest[0] if slowest else None, median, p90)


def step_extents(database: Database, where: str) -> list[StepExtent]:
    return database.rows_as(StepExtent, f"SELECT {', '.join(columns_of(StepExtent))} FROM steps WHERE {where}")


def in_phase_order(times: PhaseTimes) -> list[int]:
    return [times["input_ns"], times["forward_ns"], times["backward_ns"], times["optimizer_ns"], times["other_ns"]]


def step_time_warnings(database: Database, scope: Scope) -> list[WarningRow]:
    """Warn where the step time that is quoted may not be that of an ordinary step."""
    if not scope.kind:
        return [no_steps(database)]
    distorted = database.value(
        f"""
        SELECT count(*) FROM steps JOIN processes USING (process)
        WHERE watched AND tool IS NULL AND (recorded > 0 OR warmup) AND {scope.steady}
        """
    )
    message = "Every step was warm-up or was profiled, so the step time is too high. Run at least 30 steps."
    return [warning(NO_STEADY_STEPS, message, distorted)] if distorted else []


def no_steps(database: Database) -> WarningRow:
    message = "No steps were found, so figures cover the whole capture."
    if is_foreign_to_torch(database):
        return warning(NO_STEPS, message)
    if is_from_nvtx(database):
        message += " Put an NVTX range named `step N` around each to mark them."
    elif is_watched(database):
        message += " Call stepscope.step() in the loop to mark them."
    else:
        message += " Call the profiler's step(), under a schedule, to mark them."
    return warning(NO_STEPS, message)
