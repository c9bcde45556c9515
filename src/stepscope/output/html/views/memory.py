"""Memory over time and at its peak."""

from stepscope.analyses.memory.history import readings
from stepscope.analyses.memory.usage import memory_usage
from stepscope.analyses.table import Data
from stepscope.output.html.sentences import printed_by
from stepscope.output.html.tables import LINE, PageColumn, table
from stepscope.output.html.view import Absent, Budget, Subject, as_notes
from stepscope.output.text.memory import headline, module_of, reserved_text, trouble_text
from stepscope.store.schema import CATEGORIES

_OWNERS = (
    PageColumn("category", "Category", "category"),
    PageColumn("bytes", "Alive", "bytes", has_bar=True),
    PageColumn("share", "Share", "share"),
    PageColumn("blocks", "Blocks", "count"),
    PageColumn("owner", "Module", "module"),
    LINE,
    PageColumn("largest", "Largest block", "code", "What holds it, or the operator that made it"),
)
_MEASURES = {"resident": "The process", "device_allocated": "GPU, allocated", "device_reserved": "GPU, reserved"}
_MOST_READINGS = 500


def view(subject: Subject, budget: Budget) -> Data:
    found, process = subject.memory, subject.process
    over_the_run = [
        {
            "name": name,
            "ns": [row["time_ns"] - process["start_ns"] for row in rows],
            "bytes": [row["bytes"] for row in rows],
        }
        for measure, name in _MEASURES.items()
        if len(rows := readings(subject.database, process["process"], measure, _MOST_READINGS)) > 1
    ]
    if not found["peak_bytes"] and not over_the_run:
        raise Absent(" ".join(as_notes(found["warnings"])))
    owners = [
        row
        | {"share": row["bytes"] / (found["peak_bytes"] or 1), "owner": module_of(row)}
        | {"largest": row["name"] or row["operator"]}
        for row in found["rows"]
    ]
    # The moment of running out has no course of its own, so the chart is of the last window before it.
    course = memory_usage(subject.database, "time", None) if found["source"] == "out_of_memory" else found
    return {
        "lead": f"{headline(found)} {reserved_text(found)}" if found["peak_bytes"] else "",
        "trouble": printed_by(trouble_text, found),
        "history": _history(course, found) if found["peak_bytes"] else None,
        "owners": table(owners, _OWNERS, budget.rows),
        "over_the_run": over_the_run,
        "notes": subject.notes("memory", own=found["warnings"]),
    }


def _history(found: Data, highest: Data) -> Data:
    points = found["timeline"]
    start = points[0]["time_ns"]
    levels = {name: [point[f"{name}_bytes"] for point in points] for name in CATEGORIES}
    return {
        "title": "At the peak:" if found["source"] == highest["source"] else "At the peak of an earlier window:",
        "ns": [point["time_ns"] - start for point in points],
        "phase": [point["phase"] for point in points],
        "categories": [
            {"name": name, "bytes": each, "at_peak": found["categories"][name]}
            for name, each in levels.items()
            if any(each)
        ],
        "reserved": [point["reserved_bytes"] or 0 for point in points] if found["peak_reserved_bytes"] else None,
        "peak_ns": found["peak_ns"] - start,
        "peak_bytes": found["peak_bytes"],
    }
