"""Step times over the whole run, and the stalls among them."""

from stepscope.analyses.steps import StepSeries, no_steps
from stepscope.contract.criteria import FEWEST_NEIGHBOURS, StallRule
from stepscope.contract.warnings import Topic
from stepscope.diagnose.summary import Summary
from stepscope.output.columns import TIME, ColumnSpec
from stepscope.output.html.tables import LINE, table
from stepscope.output.html.view import Absent, Budget, Subject, View
from stepscope.output.text.summary import rank_count

_HEADROOM = 3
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
        "bars": series.bars,
        "kind": summary["kind"],
        "median_ns": series.median_ns,
        # A first step can take a hundred times as long as the rest, and would flatten them.
        "ceiling_ns": min(slowest, _HEADROOM * (series.p90_ns or slowest)),
        "stalls": table(_longest_stalls(summary), _STALL_COLUMNS, budget.rows) if has_table else None,
        "notes": subject.notes(Topic.STEP),
    }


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
