"""The table of kernels."""

from stepscope.analyses.kernels import KernelRow
from stepscope.contract.warnings import Topic
from stepscope.output.columns import CALLS, MEAN, RATES, SHARE, TENSOR_CORES, TIME, ColumnSpec
from stepscope.output.html.tables import table
from stepscope.output.html.view import Absent, Budget, Subject, View

_ABOUT_RATES = (
    "An operator's FLOPs and bytes go to its main kernels, so helpers have none, and an algorithm that saves work, "
    "such as Winograd's, can pass the peak."
)
_COLUMNS = (
    ColumnSpec("short_name", "Kernel", "code"),
    TIME,
    ColumnSpec("called_by", "Operator", "code"),
    CALLS,
    SHARE._replace(help="Of all kernels' time"),
    MEAN,
    TENSOR_CORES,
    *RATES,
    ColumnSpec("name", "Full name", "detail"),
    ColumnSpec("place", "Line", "detail"),
    ColumnSpec("path", "Module", "detail"),
)


def view(subject: Subject, budget: Budget) -> View:
    if not (subject.summary["devices"] and subject.kernels["rows"]):
        raise Absent("")
    found, rows = subject.kernels, []
    for row in found["rows"]:
        blanked = {} if row["flops"] or row["bytes"] else {column.key: None for column in RATES}
        rows.append({**row, **blanked, "called_by": called_by(row)})
    about_rates = _ABOUT_RATES if found["total_flops"] else found["no_work"] or ""
    return {
        "lead": f"What the GPU ran. {subject.totals} {about_rates}",
        "tables": [{"title": "By name", "table": table(rows, _COLUMNS, budget.rows)}],
        "notes": subject.notes(Topic.DEVICE, Topic.FLOPS, own=found["warnings"]),
    }


def called_by(kernel: KernelRow) -> str:
    return ", ".join((kernel["operators"] or [])[:3])
