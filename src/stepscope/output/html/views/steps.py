"""Step times over the whole run."""

from stepscope.analyses.steps import no_steps
from stepscope.analyses.table import Data
from stepscope.contract.criteria import FEWEST_NEIGHBOURS, StallRule
from stepscope.output.html.tables import LINE, PageColumn, table
from stepscope.output.html.view import Absent, Budget, Subject
from stepscope.store.database import Row

_STALLS = (
    PageColumn("step", "Step", "count"),
    PageColumn("on_rank", "Rank", "count"),
    PageColumn("duration_ns", "Time", "ns", has_bar=True),
    PageColumn("ratio", "Of usual", "ratio", "Against the median of the steps around it"),
    PageColumn("phase", "Grew most", "phase"),
    PageColumn("cause", "Cause", "text"),
    LINE._replace(help="The line of your code that is furthest above its usual time"),
)
_HEADROOM = 3


def view(subject: Subject, budget: Budget) -> Data:
    series, summary = subject.series, subject.summary
    if not series["steps"]:
        raise Absent(no_steps(subject.database)["message"])
    slowest = max(bar["slowest_ns"] for bar in series["bars"])
    # An empty table says that no step was far slower, which is untrue of those that passed for variation or noise.
    usual = series["median_ns"] or 0
    has_slow_steps = any(step["duration_ns"] > usual + StallRule().least_extra(usual) for step in series["slowest"])
    is_judged = summary["stalls"] or (series["steps"] > FEWEST_NEIGHBOURS and not has_slow_steps)
    lead = "Each bar is one step, split by phase."
    if series["steps_per_bar"] > 1:
        lead = (
            f"{series['steps']:,} steps do not fit, so each bar is the mean of {series['steps_per_bar']:,}, and the "
            "tick above it is the slowest of them."
        )
    return {
        "lead": lead + subject.of_one_process,
        "is_reduced": series["steps_per_bar"] > 1,
        "bars": series["bars"],
        "kind": summary["kind"],
        "median_ns": series["median_ns"],
        # A first step can take a hundred times as long as the rest, and would flatten them.
        "ceiling_ns": min(slowest, _HEADROOM * (series["usual_top_ns"] or slowest)),
        "stalls": table(_stalls(summary), _STALLS, budget.rows) if is_judged else None,
        "notes": subject.notes("step"),
    }


def _stalls(summary: Data) -> list[Row]:
    """The longest first."""
    has_peers = len({process["rank"] for process in summary["processes"]}) > 1
    return [
        stall
        | {"ratio": stall["duration_ns"] / (stall["usual_ns"] or 1), "on_rank": stall["rank"] if has_peers else None}
        for stall in sorted(summary["stalls"], key=lambda stall: -stall["duration_ns"])
    ]
