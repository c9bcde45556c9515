"""What share of the device's peak does a step use?

HFU counts all matrix work that ran, and MFU leaves out what was computed a second time. Each is the time that the
work would take at the peak of its own precision, over the time of a step.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Annotated, Any, TypedDict

from stepscope.analyses.common.roofline import FlopsCoverage, PeaksUsed, rated, work_totals
from stepscope.analyses.common.scope import COUNTED, EVERYTHING, Scope, steps_where
from stepscope.analyses.common.uncovered import Uncovered, uncovered
from stepscope.contract.results import Warnings, columns_of, select_keys
from stepscope.contract.warnings import ABOVE_PEAK, UNKNOWN_PEAK, warning
from stepscope.costs.model import MATRIX_FAMILIES
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database, Row, literal

_IS_MATRIX_WORK = f"family IN {tuple(map(str, MATRIX_FAMILIES))}"
_NEGLIGIBLE = 0.01


class _StepWork(TypedDict):
    mfu: Annotated[float | None, "The [share of the peak](flops.md#mfu-and-hfu) that the model's matrix work uses"]
    hfu: Annotated[float | None, "The same, with the work that was computed a second time"]
    flops_per_step: Annotated[float | None, "The FLOPs of a step, in all families of operators"]
    matrix_flops_per_step: Annotated[float | None, "Those of products, convolutions, attention, experts and RNN layers"]
    flops_per_second: Annotated[float | None, "The FLOPs of a step over its time"]


class Utilisation(_StepWork):
    """The work of a step, or of a capture without steps, as the mean over its processes."""

    flops_coverage: FlopsCoverage
    uncovered: Annotated[list[Uncovered], "The rest of the time, by why its FLOPs are unknown, the largest first"]
    peaks: PeaksUsed
    warnings: Warnings


def utilisation(database: Database, scope: Scope, peaks: Peaks) -> Utilisation:
    recorded_steps = f"kind = {literal(scope.kind or '')} AND {scope.is_recorded}"
    # A step that is recorded only in part says nothing about the work of a whole one.
    whole_steps = f"{recorded_steps} AND recorded > 0.99"
    whole_steps += " AND EXISTS (FROM costs WHERE costs.process = steps.process AND costs.step = steps.step)"
    where = steps_where(whole_steps) if scope.kind else EVERYTHING
    totals, warnings = work_totals(database, peaks, where)
    work, spans = {}, []
    if totals["total_flops"] is not None:
        work = {row["process"]: row for row in _work(database, peaks, where)}
        spans = _steps(database, scope, whole_steps) if scope.kind else _captures(database)
    each = [_of_process(work[span["process"]], span) for span in spans if span["process"] in work and span["step_ns"]]
    mean = _mean(each)
    lacking = sorted({precision for row in work.values() for precision in row["lacking"] or ()})
    if lacking and mean["mfu"] is None and not peaks.warnings:
        message = f"MFU needs the device's peak for {', '.join(lacking)}. Give --peak {lacking[0]}=FLOPS."
        warnings.append(warning(UNKNOWN_PEAK, message))
    if (mean["hfu"] or 0) > 1:
        message = (
            "There is no MFU, because the work would have run faster than the peak. Either the peak is too low, and "
            "--peak corrects it, or the work ran on a device that was not recorded, or on tensors without data."
        )
        warnings.append(warning(ABOVE_PEAK, message))
    if any(each["code"] == ABOVE_PEAK for each in warnings):
        mean["mfu"] = mean["hfu"] = None
    coverage = totals["flops_coverage"]
    if coverage is None and scope.kind:  # No step has any costs, so none counted as whole above.
        where = steps_where(recorded_steps)
    rest = [] if coverage == 1 else uncovered(database, where)
    return {**mean, "flops_coverage": coverage, "uncovered": rest, "peaks": totals["peaks"], "warnings": warnings}


def _work(database: Database, peaks: Peaks, where: str) -> list[Row]:
    """In a process that uses a device, only the work done there has a time."""
    return database.rows(
        f"""
        SELECT process, coalesce(sum(flops), 0) AS flops, sum(flops) FILTER (is_matrix_work) AS matrix_flops,
               sum(compute_ns) FILTER (is_matrix_work) AS hardware_ns,
               sum(compute_ns * (flops - recomputed_flops) / flops) FILTER (is_matrix_work) AS model_ns,
               coalesce(sum(flops) FILTER (is_matrix_work AND compute_ns IS NULL), 0) AS flops_without_peak,
               list(DISTINCT precision) FILTER (is_matrix_work AND compute_ns IS NULL AND precision NOT NULL)
                   AS lacking,
               count(DISTINCT coalesce(device, -1)) FILTER (is_matrix_work) AS devices
        FROM (SELECT *, {_IS_MATRIX_WORK} AND flops > 0 AS is_matrix_work FROM {rated(peaks)})
        WHERE {COUNTED} AND {where} AND time_ns IS NOT NULL GROUP BY process
        """
    )


def _steps(database: Database, scope: Scope, whole_steps: str) -> list[Row]:
    """The work is that of the recorded steps, and the time that of the summary's mean step."""
    query = f"SELECT process, count(*) AS steps, ? AS step_ns FROM steps WHERE {whole_steps} GROUP BY process"
    return database.rows(query, [scope.mean_step_ns])


def _captures(database: Database) -> list[Row]:
    """Take each process as one step, from its first work to its last, without the time between windows."""
    return database.rows(
        """
        WITH work AS (
            SELECT process, start_ns, duration_ns FROM device_events
            UNION ALL
            SELECT process, start_ns, duration_ns FROM events
            WHERE flops IS NOT NULL AND process NOT IN (SELECT process FROM device_events)
        )
        SELECT process, 1 AS steps, sum(span_ns) AS step_ns FROM (
            SELECT work.process, max(work.start_ns + duration_ns) - min(work.start_ns) AS span_ns
            FROM work ASOF LEFT JOIN windows ON windows.process = work.process AND windows.start_ns <= work.start_ns
            GROUP BY work.process, windows.window
        ) GROUP BY process
        """
    )


def _of_process(work: Row, span: Row) -> _StepWork:
    time_ns = span["steps"] * span["step_ns"]
    has_peak = work["matrix_flops"] and work["flops_without_peak"] <= _NEGLIGIBLE * work["matrix_flops"]
    return _StepWork(
        mfu=work["model_ns"] / time_ns / work["devices"] if has_peak else None,
        hfu=work["hardware_ns"] / time_ns / work["devices"] if has_peak else None,
        flops_per_step=work["flops"] / span["steps"],
        matrix_flops_per_step=(work["matrix_flops"] or 0) / span["steps"],
        flops_per_second=1e9 * work["flops"] / time_ns,
    )


def _mean(processes: Sequence[Mapping[str, Any]]) -> _StepWork:
    """A figure's mean is unknown if it is so for any process, or if there are none."""
    figures = {key: [each[key] for each in processes] for key in columns_of(_StepWork)}
    means = {key: fmean(values) if values and None not in values else None for key, values in figures.items()}
    return select_keys(_StepWork, means)
