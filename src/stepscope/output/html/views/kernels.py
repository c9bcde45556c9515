"""The table of kernels."""

from stepscope.analyses.kernels import kernels
from stepscope.analyses.table import Data
from stepscope.output.html.tables import CALLS, RATES, PageColumn, table
from stepscope.output.html.view import Absent, Budget, Subject

_OF_RATES = (
    "An operator's FLOPs and bytes go to its main kernels, so helpers have none, and an algorithm that saves work, "
    "such as Winograd's, can pass the peak."
)
_COLUMNS = (
    PageColumn("short_name", "Kernel", "code"),
    PageColumn("duration_ns", "Time", "ns", has_bar=True),
    PageColumn("called_by", "Operator", "code"),
    CALLS,
    PageColumn("share", "Share", "share", "Of all kernels' time"),
    PageColumn("mean_ns", "Mean", "ns"),
    PageColumn("tensor_cores", "Tensor Cores", "yes", "As far as its name tells"),
    *RATES,
    PageColumn("name", "Full name", "detail"),
    PageColumn("place", "Line", "detail"),
    PageColumn("path", "Module", "detail"),
)


def view(subject: Subject, budget: Budget) -> Data:
    found = kernels(subject.database, subject.peaks) if subject.summary["devices"] else {"rows": []}
    if not found["rows"]:
        raise Absent("")
    rows = [row | {"called_by": ", ".join((row["operators"] or ())[:3])} for row in found["rows"]]
    for row in rows:
        row |= {} if row["flops"] or row["bytes"] else {column.key: None for column in RATES}
    callers = {row["name"]: row["called_by"] for row in rows}
    of_rates = _OF_RATES if found["total_flops"] else found["no_work"] or ""
    return {
        "lead": f"What the GPU ran. {subject.totals} {of_rates}",
        "tables": [{"title": "By name", "table": table(rows, _COLUMNS, budget.rows)}],
        "callers": [callers.get(row["name"]) for row in subject.summary["kernels"]],  # for the overview
        "notes": subject.notes("device", "flops", own=found["warnings"]),
    }
