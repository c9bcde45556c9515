"""Step times over the whole run, and the stalls among them."""

import math
from collections.abc import Iterator

import numpy as np

from stepscope.analyses.machine import MachineReadings
from stepscope.analyses.steps import StepSeries, no_steps
from stepscope.contract.counters import COUNTERS
from stepscope.contract.criteria import FEWEST_NEIGHBOURS, StallRule
from stepscope.contract.warnings import Topic
from stepscope.diagnose.summary import Summary
from stepscope.output.columns import TIME, ColumnSpec
from stepscope.output.html.tables import LINE, table
from stepscope.output.html.view import Absent, Budget, Subject, View
from stepscope.output.text.summary import rank_count

_HEADROOM = 3
_NOTICEABLE = 0.01
_STALL_COLUMNS = (
    ColumnSpec("step", "Step", "count"),
    ColumnSpec("rank", "Rank", "count"),
    TIME,
    ColumnSpec("ratio", "Of usual", "ratio", "Against the median of the steps around it"),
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
            "tick above it is the slowest of them."
        )
    slowest = max(bar["slowest_ns"] for bar in series.bars)
    has_table = summary["stalls"] or _has_no_slow_step(series)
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
        "stalls": table(_longest_stalls(summary), _STALL_COLUMNS, budget.rows) if has_table else None,
        "notes": subject.notes(Topic.STEP),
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
