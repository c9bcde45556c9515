"""The roofline of one device."""

import json

from stepscope.analyses.common.provenance import is_foreign_to_torch
from stepscope.analyses.common.roofline import totals
from stepscope.analyses.operators import work_points
from stepscope.analyses.table import Data
from stepscope.output.html.tables import BOUND, EFFICIENCY, FLOP_RATE, LINE, LOST, PHASE, PageColumn, place, table
from stepscope.output.html.view import Absent, Budget, Subject
from stepscope.output.text.tables import shapes_text
from stepscope.store.database import Row

_MOST_POINTS = 400
_NO_WORK = "It needs operators with their shapes, which `stepscope run` records in its window."
_COLUMNS = (
    PageColumn("name", "Operator", "code"),
    PageColumn("duration_ns", "Time", "ns", has_bar=True),
    PageColumn("shapes", "Input shapes", "code"),
    LINE,
    PHASE,
    PageColumn(
        "precision", "Roof", "text", "The type that it computes in: outside matrix units, narrow types use fp32"
    ),
    PageColumn("intensity", "FLOP/byte", "flops"),
    FLOP_RATE,
    BOUND,
    EFFICIENCY,
    LOST,
)
_OF_A_POINT = ("name", "shapes", "phase", "precision", "duration_ns", "intensity", "flops_per_second", "efficiency")


def view(subject: Subject, budget: Budget) -> Data:
    database, process = subject.database, subject.process["process"]
    device = database.value(
        "SELECT device FROM costs WHERE process = ? GROUP BY device ORDER BY sum(time_ns) DESC, device", [process]
    )
    points = work_points(database, subject.peaks, process, device)
    if not points:
        raise Absent(totals(database, subject.peaks)["no_work"] or _NO_WORK * (not is_foreign_to_torch(database)))
    most = min(_MOST_POINTS, budget.rows)
    shown: list[Row] = [row | {"shapes": shapes_text(json.loads(row["shapes"] or "null"))} for row in points[:most]]
    peak = subject.peaks.of.get((process, device))
    used = {row["precision"] for row in shown}
    lead = "Each dot is an operator at one shape and line, and its area is its time. "
    if peak:
        lead += f"The roof is the {peak.source} peak of {peak.name}: a large dot far below it is worth a look."
        is_above = peak.bandwidth and any((row["bytes_per_second"] or 0) > peak.bandwidth for row in shown)
        lead += " One above the slope found its data in a cache." * bool(is_above)
    return {
        "lead": lead + subject.of_one_process,
        "points": [
            {key: row[key] for key in _OF_A_POINT} | {"place": place(row["file"], row["line"])} for row in shown
        ],
        "bandwidth": peak and peak.bandwidth,
        "roofs": [
            {"precision": key, "flops": rate} for key, rate in (peak.flops if peak else {}).items() if key in used
        ],
        "table": table(shown, _COLUMNS, most) | {"total": len(points)},
        "notes": subject.notes("flops", "operators", own=subject.peaks.warnings),
    }
