"""How long did each step take, and in which phases? What does a typical step take, and what lies outside them?"""

import math
from typing import Annotated, Literal, NamedTuple, TypedDict

from stepscope.analyses.common.provenance import is_foreign_to_torch, is_from_nvtx, is_watched
from stepscope.analyses.common.scope import COMPILATIONS, COUNTED, Scope
from stepscope.contract.results import Rank, TableResult, columns_of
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
    kind: str
    phases: list[int]
    slowest_ns: int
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


def steps(database: Database) -> StepsResult:
    columns = columns_of(StepRow)
    rows = database.rows_as(StepRow, f"SELECT {', '.join(columns)} FROM steps ORDER BY rank, start_ns")
    return {"columns": columns, "rows": rows, "warnings": [] if rows else [no_steps(database)]}


def steps_by_kind(database: Database) -> list[StepsOfKind]:
    """The main kind comes first."""
    means = ", ".join(f"'{phase}_ns': (avg({phase}_ns) FILTER (steady))::BIGINT" for phase in PHASES)
    rows = database.rows_as(
        StepsOfKind,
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
        """,
    )
    return sorted(rows, key=lambda row: STEP_KINDS.index(row["kind"]))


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
    count = database.value(f"SELECT count(*) FROM steps WHERE {own}")
    per_bar = math.ceil(count / most_bars) or 1
    bars = database.rows_as(
        StepBar,
        f"""
        SELECT arg_min(step, start_ns) AS first, arg_max(step, start_ns) AS last, mode(kind) AS kind,
               [{", ".join(f"avg({phase}_ns)::BIGINT" for phase in PHASES)}] AS phases, max(duration_ns) AS slowest_ns,
               bool_or(warmup) AS warmup, {watched} AND bool_or(recorded > 0) AS window,
               count(*) FILTER (step IN (SELECT step FROM stalls WHERE {own})) AS stalls
        FROM (SELECT *, row_number() OVER (ORDER BY start_ns) - 1 AS position FROM steps WHERE {own})
        GROUP BY position // {per_bar:d} ORDER BY min(position)
        """,
    )
    steady = f"FROM steps WHERE {own} AND steady"
    slowest = step_extents(database, f"{own} AND steady ORDER BY duration_ns DESC, step LIMIT 1")
    median = database.value(f"SELECT median(duration_ns) {steady} AND kind = ?", [kind])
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
    message = "Every step was warm-up or ran under a window, so the step time is higher than that of an ordinary step."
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
