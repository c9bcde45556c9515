"""The tables of operators."""

from collections.abc import Sequence

from stepscope.analyses.common.provenance import window_warnings
from stepscope.analyses.operators import operators, operators_by_line
from stepscope.analyses.table import Data
from stepscope.output.html.tables import BYTES, CALLS, FLOPS, LINE, PHASE, RATES, PageColumn, place, table
from stepscope.output.html.view import Absent, Budget, Subject, as_notes
from stepscope.output.text.tables import shapes_text
from stepscope.store.database import Row

_NAME = PageColumn("name", "Operator", "code")
_OWN = "Without the operators that it calls"


def view(subject: Subject, budget: Budget) -> Data:
    database = subject.database
    by_name = operators(database, subject.peaks)
    if not by_name["rows"]:
        raise Absent(" ".join(as_notes(window_warnings(database))))
    on_device = bool(subject.summary["devices"])
    own = [
        PageColumn("self_device_ns", "Own GPU", "ns", _OWN, True),
        PageColumn("self_cpu_ns", "Own CPU", "ns", _OWN, not on_device),
    ]
    total = [PageColumn("total_device_ns", "Total GPU", "ns"), PageColumn("total_cpu_ns", "Total CPU", "ns")]

    def part(title: str, rows: list[Row], columns: Sequence[PageColumn]) -> Data:
        places = {place(row.get("file"), row.get("line")) for row in rows[: budget.rows]} - {None}
        return {"title": title, "table": table(rows, columns, budget.rows), "places": sorted(map(str, places))}

    tables = [part("By name", by_name["rows"], [_NAME, CALLS, *own, *total, FLOPS, BYTES, *RATES])]
    if database.value("SELECT EXISTS (FROM events WHERE shapes IS NOT NULL)"):
        rows = operators(database, subject.peaks, by_shape=True)["rows"]
        for row in rows[: budget.rows]:
            row["shapes"] = shapes_text(row["input_shapes"])
        columns = [_NAME, PageColumn("shapes", "Input shapes", "code"), CALLS, *own, FLOPS, BYTES, *RATES]
        tables.append(part("By input shapes", rows, columns))
    if rows := operators_by_line(database):
        tables.append(part("By line", rows, [_NAME, LINE, PHASE, CALLS, *own, FLOPS, BYTES]))
    return {
        "lead": f"What torch was asked to do. {subject.totals} {by_name['no_work'] or ''}",
        "tables": tables,
        "notes": subject.notes("operators", "flops", own=by_name["warnings"]),
    }
