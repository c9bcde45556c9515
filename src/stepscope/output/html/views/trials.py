"""What `stepscope tune` tried, and the patches that it wrote."""

from stepscope.contract.redaction import redact_source
from stepscope.output.columns import ColumnSpec
from stepscope.output.html.tables import LINE, table
from stepscope.output.html.view import Absent, Budget, Subject, View
from stepscope.output.text import tuning as wording

_COLUMNS = (
    ColumnSpec("label", "Change", "code"),
    ColumnSpec("outcome", "Measured speed-up", "text"),
    LINE,
    ColumnSpec("results", "Results", "text"),
    ColumnSpec("peak_bytes", "Memory", "bytes"),
    ColumnSpec("patch", "In the patch", "text"),
    ColumnSpec("instruction", "By hand", "detail"),
)
_MOST_DIFF_LINES = 300


def view(subject: Subject, budget: Budget) -> View:
    summary = subject.summary
    if not summary["tuning"]:
        raise Absent("")
    rows = [
        {
            **row,
            "outcome": wording.outcome(row),
            "results": wording.results_phrase(row),
            "instruction": None if subject.is_shared else row["instruction"],
        }
        for row in wording.tried(summary)
    ]
    patches = [
        {
            "file": each["file"],
            "sentence": wording.patch_sentence(each),
            "remarks": each["remarks"],
            "lines": _diff_lines(each["diff"]),
        }
        for each in wording.patches(summary)
    ]
    return {
        "lead": wording.baseline_sentence(summary),
        "tables": [table("Trials", rows, _COLUMNS, budget.rows)] if rows else [],
        "patches": patches,
        "verdict": None if patches else wording.why_no_patch(summary),
        "notes": list(wording.remarks(summary)),
    }


def _diff_lines(diff: str | None) -> list[str]:
    lines = redact_source(diff or "").expandtabs().splitlines()
    return [*lines[:_MOST_DIFF_LINES], "…"] if len(lines) > _MOST_DIFF_LINES else lines
