"""The tables of kernels and of copies."""

from stepscope.analyses.kernels import copies
from stepscope.contract.warnings import Topic
from stepscope.output.columns import BYTE_RATE, BYTES, CALLS, MEAN, RATES, SHARE, TENSOR_CORES, TIME, ColumnSpec
from stepscope.output.html.tables import table
from stepscope.output.html.view import Absent, Budget, Subject, View

_ABOUT_RATES = (
    "An operator's FLOPs and bytes go to its main kernels, so helpers have none. Rates, the share of the peak and the "
    "time lost are of the rated calls alone."
)
KERNEL = ColumnSpec("label", "Kernel", "kernel")
_COLUMNS = (
    KERNEL,
    TIME,
    ColumnSpec("operators", "Operator", "operator", "The most frequent of those that launched it"),
    CALLS,
    SHARE._replace(help="Of all kernels' time"),
    MEAN,
    TENSOR_CORES,
    *RATES,
    ColumnSpec("name", "Full name", "detail"),
)
_COPY_COLUMNS = (KERNEL._replace(title="Copy or memset"), TIME, CALLS, MEAN, BYTES._replace(help=""), BYTE_RATE)
_MOST_OPERATORS = 3


def view(subject: Subject, budget: Budget) -> View:
    if not subject.summary["devices"]:
        raise Absent("")
    found, labels = subject.kernels, subject.kernel_labels
    rows = [
        {
            **row,
            **({} if row["flops"] or row["bytes"] else {column.key: None for column in RATES}),
            "label": labels[row["name"]],
            "operators": (row["operators"] or [])[:_MOST_OPERATORS],
        }
        for row in found["rows"]
    ]
    moves = [{**row, "label": labels[row["name"]]} for row in copies(subject.database)]
    tables = [table("Kernels", rows, _COLUMNS, budget.rows), table("Copies", moves, _COPY_COLUMNS, budget.rows)]
    if not rows and not moves:
        raise Absent("")
    about_rates = _ABOUT_RATES if found["total_flops"] else found["no_work"] or ""
    return {
        "lead": f"What the GPU ran. {subject.totals} {about_rates}",
        "tables": [each for each in tables if each["rows"]],
        "notes": subject.notes(Topic.DEVICE, Topic.FLOPS, own=found["warnings"]),
    }
