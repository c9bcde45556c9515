"""Flame graphs of Python's stacks, and the table of lines."""

import heapq
from collections.abc import Iterator

from stepscope.analyses.call_tree import Node, call_tree, weighed_stacks
from stepscope.analyses.common.scope import EVERYTHING, share_of_host_time
from stepscope.analyses.common.stacks import StackFrame
from stepscope.analyses.lines import lines
from stepscope.analyses.table import Data
from stepscope.output.html.tables import LINE, PageColumn, place, table
from stepscope.output.html.view import Absent, Budget, Subject, as_notes

_OF_A_GRAPH = "Width is time, and each box was called by the one above it."
_NO_GRAPH = "No Python stacks were timed in these steps, so there is no flame graph. `stepscope run` samples them."
_LINES = (
    LINE,
    PageColumn("function", "Function", "code"),
    PageColumn("time_ns", "Time", "ns", "Backward counts for the line of its forward", has_bar=True),
    PageColumn("share", "Share", "share"),
    PageColumn("per_step_ns", "Per step", "ns", "In a mean step of the kind that the overview quotes"),
    PageColumn("backward_ns", "In backward", "ns"),
    PageColumn("device_ns", "GPU", "ns", "Of the recorded steps only"),
    PageColumn("worker_ns", "In workers", "ns", "Sampled in DataLoader workers, beside the step"),
)


def view(subject: Subject, budget: Budget) -> Data:
    by_line, graphs = lines(subject.database), list(_graphs(subject, budget))
    if not graphs and not by_line["rows"]:
        raise Absent(" ".join(as_notes(by_line["warnings"])))
    timed = (row for row in by_line["rows"] if row["time_ns"] or row["device_ns"] or row["worker_ns"])
    rows = [row | {"share": row["time_ns"] / (by_line["total_ns"] or 1)} for row in timed]
    rows.sort(key=lambda row: -max(row["time_ns"], row["worker_ns"] or 0))
    return {
        "lead": _OF_A_GRAPH + subject.of_one_process if graphs else _NO_GRAPH,
        "graphs": graphs,
        "lines": table(rows, _LINES, budget.rows),
        "notes": subject.notes("lines", own=by_line["warnings"]),
    }


def _graphs(subject: Subject, budget: Budget) -> Iterator[Data]:
    database, scope, process = subject.database, subject.scope, subject.process["process"]
    steps = scope.kind and database.value(f"SELECT count(*) FROM steps WHERE process = ? AND {scope.steady}", [process])
    parts = [("Steps", scope.steady, False, steps / (share_of_host_time(database, scope) or 1))] if steps else []
    parts.append(("DataLoader workers", scope.steady, True, steps))
    if not steps or subject.process["watched"]:
        parts.append(("Whole run", EVERYTHING, False, 0))
    for title, where, in_workers, count in parts:
        if weighed := weighed_stacks(database, process, where, in_workers):
            trees = (call_tree(subject.stacks, weighed, only_users) for only_users in (True, False))
            own, whole = (_flat(tree, count or 1, budget.frames) for tree in trees)
            yield {
                "title": title,
                "unit": "per step" if count else "in all",
                "own": own if any(own["is_users"]) else None,
                "all": whole,
                "places": sorted({at for at, is_users in zip(own["place"], own["is_users"], strict=True) if is_users}),
            }


def _flat(root: Node, steps: float, most: int) -> Data:
    """The widest boxes, each after its parent and its wider siblings. Box 0 is the root."""
    boxes: list[tuple[int, StackFrame, Node]] = []
    waiting, seen = [(-root.ns, 0, -1, StackFrame("all"), root)], 1
    while waiting and len(boxes) < most:
        *_, parent, frame, node = heapq.heappop(waiting)
        for position, (called, child) in enumerate(node.children.items(), seen):
            # Phases keep their own order.
            heapq.heappush(waiting, (-(child.ns if boxes else root.ns), position, len(boxes), called, child))
        seen += len(node.children)
        boxes.append((parent, frame, node))
    return {
        "parent": [parent for parent, _, _ in boxes],
        "name": [frame.function for _, frame, _ in boxes],
        "place": [place(frame.file, frame.line) for _, frame, _ in boxes],
        "is_users": [int(frame.is_users) for _, frame, _ in boxes],
        "ns": [round(node.ns / steps) for _, _, node in boxes],
        "left_out_below_ns": -waiting[0][0] / steps if waiting else None,
    }
