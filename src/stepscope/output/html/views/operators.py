"""The tables of operators."""

from collections.abc import Sequence

from stepscope.analyses.operators import operators
from stepscope.analyses.scope import window_warnings
from stepscope.analyses.table import Data
from stepscope.analyses.work_points import operators_by_line
from stepscope.output.html.notes import as_notes
from stepscope.output.html.places import place
from stepscope.output.html.subject import Absent, Budget, Subject
from stepscope.output.html.tables import BYTES, CALLS, FLOPS, LINE, PHASE, RATES, Column, table
from stepscope.output.text.work_tables import shapes_text
from stepscope.store.database import Row

_NAME = Column("name", "Operator", "code")
_OWN = "Without the operators that it calls"


def view(subject: Subject, budget: Budget) -> Data:
    database = subject.database
    by_name = operators(database, subject.peaks)
    if not by_name["rows"]:
        raise Absent(" ".join(as_notes(window_warnings(database))))
    on_device = bool(subject.summary["devices"])
    own = [
        Column("self_device_ns", "Own GPU", "ns", _OWN, True),
        Column("self_cpu_ns", "Own CPU", "ns", _OWN, not on_device),
    ]
    total = [Column("total_device_ns", "Total GPU", "ns"), Column("total_cpu_ns", "Total CPU", "ns")]

    def part(title: str, rows: list[Row], columns: Sequence[Column]) -> Data:
        places = {place(row.get("file"), row.get("line")) for row in rows[: budget.rows]} - {None}
        return {"title": title, "table": table(rows, columns, budget.rows), "places": sorted(map(str, places))}

    tables = [part("By name", by_name["rows"], [_NAME, CALLS, *own, *total, FLOPS, BYTES, *RATES])]
    if database.value("SELECT EXISTS (FROM events WHERE shapes IS NOT NULL)"):
        rows = operators(database, subject.peaks, by_shape=True)["rows"]
        for row in rows[: budget.rows]:
            row["shapes"] = shapes_text(row["input_shapes"])
        columns = [_NAME, Column("shapes", "Input shapes", "code"), CALLS, *own, FLOPS, BYTES, *RATES]
        tables.append(part("By input shapes", rows, columns))
    if rows := operators_by_line(database):
        tables.append(part("By line", rows, [_NAME, LINE, PHASE, CALLS, *own, FLOPS, BYTES]))
    return {
        "lead": f"What torch was asked to do. {subject.totals} {by_name['no_work'] or ''}",
        "tables": tables,
        "notes": subject.notes("operators", "flops", own=by_name["warnings"]),
    }
