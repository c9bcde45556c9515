"""The tables of operators: by name, by input shapes and by line."""

from stepscope.analyses.common.provenance import has_shapes, window_warnings
from stepscope.analyses.operators import operators, operators_by_line
from stepscope.contract.warnings import Topic
from stepscope.output import columns
from stepscope.output.columns import RATES, ColumnSpec, shapes_text
from stepscope.output.html.tables import LINE, OPERATOR, PHASE, table
from stepscope.output.html.view import Absent, Budget, Subject, View, as_notes

_SHAPES = ColumnSpec("shapes", "Input shapes", "code")


def view(subject: Subject, budget: Budget) -> View:
    database = subject.database
    by_name = operators(database, subject.peaks)
    if not by_name["rows"]:
        raise Absent(" ".join(as_notes(window_warnings(database))))
    own = [columns.CALLS, columns.SELF_DEVICE, columns.SELF_CPU._replace(has_bar=not subject.summary["devices"])]
    work = [columns.FLOPS, columns.BYTES]
    totals = [columns.TOTAL_DEVICE, columns.TOTAL_CPU]
    tables = [table("By name", by_name["rows"], [OPERATOR, *own, *totals, *work, *RATES], budget.rows)]
    if has_shapes(database):
        by_shape = operators(database, subject.peaks, by_shape=True)["rows"]
        rows = [{**row, "shapes": shapes_text(row["input_shapes"])} for row in by_shape[: budget.rows]]
        tables.append(table("By input shapes", rows, [OPERATOR, _SHAPES, *own, *work, *RATES], budget.rows))
        tables[-1]["total"] = len(by_shape)
    if by_line := operators_by_line(database):
        tables.append(table("By line", by_line, [OPERATOR, LINE, PHASE, *own, *work], budget.rows))
    return {
        "lead": f"What torch was asked to do. {subject.totals} {by_name['no_work'] or ''}",
        "tables": tables,
        "notes": subject.notes(Topic.OPERATORS, Topic.FLOPS, own=by_name["warnings"]),
    }
