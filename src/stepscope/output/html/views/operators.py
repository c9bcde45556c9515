"""The tables of operators: by name, by input shapes and by line."""

from stepscope.analyses.common.provenance import has_shapes, window_warnings
from stepscope.analyses.operators import operators, operators_by_line
from stepscope.contract.warnings import Topic
from stepscope.output import columns
from stepscope.output.columns import RATES, ColumnSpec, shapes_text
from stepscope.output.html.tables import LINE, PHASE, place, table
from stepscope.output.html.view import Absent, Budget, Subject, View, as_notes

_NAME = ColumnSpec("name", "Operator", "code")
_SHAPES = ColumnSpec("shapes", "Input shapes", "code")


def view(subject: Subject, budget: Budget) -> View:
    database = subject.database
    by_name = operators(database, subject.peaks)
    if not by_name["rows"]:
        raise Absent(" ".join(as_notes(window_warnings(database))))
    own = [columns.CALLS, columns.SELF_DEVICE, columns.SELF_CPU._replace(has_bar=not subject.summary["devices"])]
    work = [columns.FLOPS, columns.BYTES]
    shown = table(by_name["rows"], [_NAME, *own, columns.TOTAL_DEVICE, columns.TOTAL_CPU, *work, *RATES], budget.rows)
    tables: list[View] = [{"title": "By name", "table": shown, "places": []}]
    if has_shapes(database):
        by_shape = operators(database, subject.peaks, by_shape=True)["rows"]
        rows = [{**row, "shapes": shapes_text(row["input_shapes"])} for row in by_shape[: budget.rows]]
        shown = table(rows, [_NAME, _SHAPES, *own, *work, *RATES], budget.rows)
        tables.append({"title": "By input shapes", "table": {**shown, "total": len(by_shape)}, "places": []})
    if by_line := operators_by_line(database):
        shown = table(by_line, [_NAME, LINE, PHASE, *own, *work], budget.rows)
        places = {at for row in by_line[: budget.rows] if (at := place(row["file"], row["line"]))}
        tables.append({"title": "By line", "table": shown, "places": sorted(places)})
    return {
        "lead": f"What torch was asked to do. {subject.totals} {by_name['no_work'] or ''}",
        "tables": tables,
        "notes": subject.notes(Topic.OPERATORS, Topic.FLOPS, own=by_name["warnings"]),
    }
