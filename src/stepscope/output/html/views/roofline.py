"""The roofline of the device that did most of one process's work."""

import json

from stepscope.analyses.common.provenance import is_foreign_to_torch
from stepscope.analyses.common.roofline import work_totals
from stepscope.analyses.common.scope import COUNTED
from stepscope.analyses.operators import RooflinePoint, roofline_points
from stepscope.contract.units import covered
from stepscope.contract.warnings import Topic
from stepscope.output.columns import BOUND, FLOP_RATE, LOST, TIME, ColumnSpec, shapes_text
from stepscope.output.html.names import place
from stepscope.output.html.tables import LINE, OPERATOR, PHASE, table
from stepscope.output.html.view import Absent, Budget, Subject, View

_MOST_POINTS = 400
_NO_WORK = "It needs operators with their shapes, which `stepscope run` records in its window."
_COLUMNS = (
    OPERATOR,
    TIME,
    ColumnSpec("shapes", "Input shapes", "code"),
    LINE,
    PHASE,
    ColumnSpec(
        "precision", "Roof", "text", "The type that it computes in: outside matrix units, narrow types use fp32"
    ),
    ColumnSpec("intensity", "FLOP/byte", "rate"),
    FLOP_RATE,
    BOUND,
    ColumnSpec("of_roof", "Of the roof", "share", "Above 100%, its data came from a cache or its algorithm saved work"),
    LOST,
)


def view(subject: Subject, budget: Budget) -> View:
    database, process = subject.database, subject.process["process"]
    device = database.value(
        "SELECT device FROM costs WHERE process = ? GROUP BY device ORDER BY sum(time_ns) DESC, device", [process]
    )
    points = roofline_points(database, subject.peaks, process, device)
    if not points:
        totals, _ = work_totals(database, subject.peaks)
        raise Absent(totals["no_work"] or ("" if is_foreign_to_torch(database) else _NO_WORK))
    shown = points[: min(_MOST_POINTS, budget.rows)]
    dots = [_dot(point) for point in shown]
    lead = "Each dot is an operator at one shape and line, and its area is its time. "
    lead += f"{subject.totals} {_what_is_left_out(subject, device, shown)}"
    roofs = []
    if peak := subject.peaks.of.get((process, device)):
        used = {point["precision"] for point in shown}
        roofs = [{"precision": precision, "flops": rate} for precision, rate in peak.flops.items() if precision in used]
        lead += f" The roof is the {peak.source} peak of {peak.name}: a large dot far below it is worth a look."
        if peak.bandwidth and any((point["bytes_per_second"] or 0) > peak.bandwidth for point in shown):
            lead += " One above the slope found its data in a cache."
    rows = [{**point, **dot} for point, dot in zip(shown, dots, strict=True)]
    return {
        "lead": subject.with_rank(lead),
        "points": dots,
        "bandwidth": peak.bandwidth if peak else None,
        "roofs": roofs,
        "tables": [{**table("The dots", rows, _COLUMNS, len(rows)), "total": len(points)}],
        "notes": subject.notes(Topic.FLOPS, Topic.OPERATORS, own=subject.peaks.warnings),
    }


def _what_is_left_out(subject: Subject, device: int | None, shown: list[RooflinePoint]) -> str:
    process = subject.process["process"]
    if device is None:
        query = f"SELECT sum(self_ns) FROM events WHERE process = {process:d} AND {COUNTED} AND kind = 'operator'"
    else:
        own = f"process = {process:d} AND device = {device:d}"
        query = f"SELECT sum(duration_ns) FROM device_events WHERE {own} AND coalesce({COUNTED}, true)"
    drawn = sum(point["duration_ns"] for point in shown)
    share = covered(drawn / max(subject.database.value(query) or 0, drawn))
    whose = "operators'" if device is None else "GPU's"
    return (
        f"The dots hold {share} of the {whose} time. Work with no FLOPs, such as copies and communication, and work "
        "whose FLOPs are unknown, has no dot."
    )


def _dot(point: RooflinePoint) -> View:
    return {
        "name": point["name"],
        "shapes": shapes_text(json.loads(point["shapes"] or "null")),
        "place": place(point["file"], point["line"]),
        "phase": point["phase"],
        "precision": point["precision"],
        "duration_ns": point["duration_ns"],
        "intensity": point["intensity"],
        "flops_per_second": point["flops_per_second"],
        "of_roof": point["of_roof"],
    }
