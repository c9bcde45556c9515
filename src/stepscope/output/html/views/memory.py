"""Memory over time and at its peak."""

from stepscope.analyses.memory.history import OwnerRow, TimelinePoint, levels_by_category
from stepscope.analyses.memory.leaks import readings
from stepscope.analyses.memory.usage import MemoryOverview, MemoryResult, memory_usage
from stepscope.contract.warnings import Topic
from stepscope.output.columns import ColumnSpec
from stepscope.output.html.tables import LINE, table
from stepscope.output.html.view import Absent, Budget, Subject, View, as_notes
from stepscope.output.text.memory import allocator_sentences, headline, module_of, trouble_sentences
from stepscope.store.database import Row

_OWNERS = (
    ColumnSpec("category", "Category", "category"),
    ColumnSpec("bytes", "Alive", "bytes", has_bar=True),
    ColumnSpec("share", "Share", "share"),
    ColumnSpec("blocks", "Blocks", "count"),
    ColumnSpec("owner", "Module", "module"),
    LINE,
    ColumnSpec("largest", "Largest block", "code", "What holds it, or the operator that made it"),
)
_MEASURES = {"resident": "The process", "device_allocated": "GPU, allocated", "device_reserved": "GPU, reserved"}
_MOST_READINGS = 500


def view(subject: Subject, budget: Budget) -> View:
    result, process = subject.memory, subject.process
    over_the_run = [
        {
            "name": name,
            "ns": [row["time_ns"] - process["start_ns"] for row in rows],
            "bytes": [row["bytes"] for row in rows],
        }
        for measure, name in _MEASURES.items()
        if len(rows := readings(subject.database, process["process"], measure, _MOST_READINGS)) > 1
    ]
    if not result["peak_bytes"] and not over_the_run:
        raise Absent(" ".join(as_notes(result["warnings"])))
    content = history_view(result, budget)
    if result["source"] == "out_of_memory":
        # The moment of running out has no course of its own, so the chart is of the last window before it.
        earlier = memory_usage(subject.database, "time", None)
        if result["peak_bytes"] and earlier["source"] != "out_of_memory":
            content["history"] = _chart(earlier, earlier["timeline"], "At the peak of an earlier window:")
    return content | {"over_the_run": over_the_run, "notes": subject.notes(Topic.MEMORY, own=result["warnings"])}


def history_view(result: MemoryResult[OwnerRow], budget: Budget) -> Row:
    """Return the view of one history alone, without what is known of the rest of the run."""
    peak_bytes = result["peak_bytes"]
    owners = [
        {
            **row,
            "share": row["bytes"] / (peak_bytes or 1),
            "owner": module_of(row),
            "largest": row["name"] or row["operator"],
        }
        for row in result["rows"]
    ]
    return {
        "lead": f"{headline(result)} {allocator_sentences(result)}" if peak_bytes else "",
        "trouble": trouble_sentences(result),
        "history": _chart(result, result["timeline"], "At the peak:") if peak_bytes else None,
        "tables": [table("Alive at the peak", owners, _OWNERS, budget.rows)] if owners else [],
        "over_the_run": [],
        "notes": as_notes(result["warnings"]),
    }


def _chart(memory: MemoryOverview, points: list[TimelinePoint], title: str) -> Row:
    start, at_peak = points[0]["time_ns"], memory["categories"] or {}
    return {
        "title": title,
        "ns": [point["time_ns"] - start for point in points],
        "phase": [point["phase"] for point in points],
        "categories": [
            {"name": name, "bytes": sizes, "at_peak": at_peak[name]}
            for name, sizes in levels_by_category(points).items()
        ],
        "reserved": [point["reserved_bytes"] or 0 for point in points] if memory["peak_reserved_bytes"] else None,
        "peak_ns": (memory["peak_ns"] or 0) - start,
        "peak_bytes": memory["peak_bytes"],
    }
