"""Step times over the whole run, and the stalls among them."""

import math
from collections.abc import Iterator

import numpy as np

from stepscope.analyses.common.step_totals import ALL_STEPS
from stepscope.analyses.machine import MachineReadings
from stepscope.analyses.steps import StepSeries, no_steps, steps
from stepscope.contract.counters import COUNTERS
from stepscope.contract.criteria import FEWEST_NEIGHBOURS, StallRule
from stepscope.contract.units import duration
from stepscope.contract.warnings import Topic
from stepscope.diagnose.summary import Summary
from stepscope.output.columns import TIME, ColumnSpec
from stepscope.output.html.tables import LINE, table
from stepscope.output.html.view import Absent, Budget, Subject, View
from stepscope.output.text.summary import rank_count
from stepscope.output.text.tables import step_note
from stepscope.store.database import Row
from stepscope.store.schema import PHASES

_HEADROOM = 3
_NOTICEABLE = 0.01
_STEP_COLUMNS = (
    ColumnSpec("step", "Step", "step"),
    TIME,
    ColumnSpec("ratio", "Of a mean step", "ratio", "Against the mean steady step of its kind"),
    *(ColumnSpec(f"{phase}_ns", phase.title(), "ns") for phase in PHASES),
    ColumnSpec("kind", "Kind", "text"),
    ColumnSpec("remark", "Remark", "text"),
)
_STALL_COLUMNS = (
    ColumnSpec("step", "Step", "step"),
    ColumnSpec("rank", "Rank", "rank"),
    TIME,
    ColumnSpec("ratio", "Of its neighbours", "ratio", "Against the median of the steps around it"),
    ColumnSpec("phase", "Grew most", "phase"),
    ColumnSpec("cause", "Cause", "text"),
    LINE._replace(help="The line of your code that is furthest above its usual time"),
)


def view(subject: Subject, budget: Budget) -> View:
    series, summary = subject.series, subject.summary
    if not series.steps:
        raise Absent(no_steps(subject.database)["message"])
    lead = "Each bar is one step, split by phase."
    if series.steps_per_bar > 1:
        lead = (
            f"{series.steps:,} steps do not fit, so each bar is the mean of {series.steps_per_bar:,}, and the "
            "line above it reaches the slowest of them."
        )
    slowest = max(bar["slowest_ns"] for bar in series.bars)
    rows, usual = _step_rows(subject), _usual_steps(subject)
    title = "Each bar's slowest step" if series.steps_per_bar > 1 else "Steps, the slowest first"
    for row in rows:
        row["ratio"] = row["duration_ns"] / mean if (mean := sum(usual.get(row["kind"], ()))) else None
    tables = [
        table("Stalls", _longest_stalls(summary), _STALL_COLUMNS, budget.rows),
        table(title, rows, _STEP_COLUMNS, budget.rows),
    ]
    return {
        "lead": subject.with_rank(lead),
        "is_reduced": series.steps_per_bar > 1,
        "bars": [
            {key: value for key, value in bar.items() if key not in ("start_ns", "end_ns")} for bar in series.bars
        ],
        "counters": list(_counters(subject)),
        "kind": summary["kind"],
        "median_ns": series.median_ns,
        # A first step can take a hundred times as long as the rest, and would flatten them.
        "ceiling_ns": min(slowest, _HEADROOM * (series.p90_ns or slowest)),
        "slowest": _slowest_sentence(series, rows, usual),
        "usual": usual,
        "rank": subject.process["rank"],
        "has_no_stall": not summary["stalls"] and _has_no_slow_step(series),
        "tables": [each for each in tables if each["rows"]],
        "notes": subject.notes(Topic.STEP),
    }


def _step_rows(subject: Subject) -> list[Row]:
    """The steps that a bar or a stall leads to, the slowest first."""
    numbers = {bar["slowest_step"] for bar in subject.series.bars} | {
        each["step"] for each in subject.summary["stalls"]
    }
    listed = ", ".join(f"{number:d}" for number in numbers if number is not None) or "NULL"
    rows = steps(subject.database, f"process = {subject.process['process']:d} AND step IN ({listed})")["rows"]
    return [{**row, "remark": step_note(row)} for row in sorted(rows, key=lambda row: -row["duration_ns"])]


def _usual_steps(subject: Subject) -> dict[str, list[int]]:
    """The phases of this process's mean steady step, for each kind of step."""
    means = ", ".join(f"(sum({phase}_ns) / sum(steady_steps))::BIGINT" for phase in PHASES)
    query = f"SELECT kind, [{means}] AS phases FROM {ALL_STEPS} WHERE process = ? AND steady_steps > 0 GROUP BY kind"
    return {row["kind"]: row["phases"] for row in subject.database.rows(query, [subject.process["process"]])}


def _slowest_sentence(series: StepSeries, rows: list[Row], usual: dict[str, list[int]]) -> View | None:
    row = next((row for row in rows if row["steady"]), None)
    if not row or series.steps < 2:
        return None
    mean = usual[row["kind"]]
    extra, phase = max((row[f"{phase}_ns"] - ns, phase) for phase, ns in zip(PHASES, mean, strict=True))
    text = f"took {duration(row['duration_ns'])}, against {duration(sum(mean))} for a mean one."
    return {
        "step": row["step"],
        "text": f"{text} The phase that grew most is {phase}, by {duration(extra)}." if extra > 0 else text,
    }


def _counters(subject: Subject) -> Iterator[View]:
    """Give each of the machine's counters a value beside each bar. One that shows no trouble at all is left out."""
    readings = MachineReadings(subject.database, subject.process["process"])
    start, end = np.array([(bar["start_ns"], bar["end_ns"]) for bar in subject.series.bars]).T
    for counter in (each for each in COUNTERS if each.name in readings.values):
        means = readings.mean(readings.values[counter.name], start, end)
        if not np.isnan(means).all() and (np.nanmax(means) > _NOTICEABLE or not counter.is_trouble):
            values = [None if math.isnan(each) else round(each, 3) for each in means.tolist()]
            yield {"label": counter.label, "unit": counter.unit, "is_trouble": counter.is_trouble, "values": values}


def _has_no_slow_step(series: StepSeries) -> bool:
    """An empty table says that no step was far slower, which is untrue if a slow one passed for variation or noise."""
    usual = series.median_ns or 0
    slowest = series.slowest["duration_ns"] if series.slowest else 0
    return series.steps > FEWEST_NEIGHBOURS and slowest <= usual + StallRule().least_extra(usual)


def _longest_stalls(summary: Summary) -> list[dict[str, object]]:
    has_peers = rank_count(summary) > 1
    return [
        {**each, "ratio": each["duration_ns"] / (each["usual_ns"] or 1), "rank": each["rank"] if has_peers else None}
        for each in sorted(summary["stalls"], key=lambda stall: -stall["duration_ns"])
    ]
