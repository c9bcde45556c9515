"""Flame graphs of Python's stacks, and the table of the user's lines."""

import heapq
import itertools
from collections.abc import Iterator
from typing import TypedDict

from stepscope.analyses.call_tree import CallNode, call_tree, timed_stacks
from stepscope.analyses.common.scope import EVERYTHING
from stepscope.analyses.common.stacks import StackFrame
from stepscope.contract.warnings import Topic
from stepscope.output.columns import SHARE, ColumnSpec
from stepscope.output.html.names import place
from stepscope.output.html.tables import LINE, table
from stepscope.output.html.view import Absent, Budget, Subject, View, as_notes
from stepscope.store.database import Row

_ABOUT_GRAPHS = "Width is time, and each box was called by the one above it."
_NO_GRAPH = "No Python stacks were timed in these steps, so there is no flame graph. `stepscope run` samples them."


class _Boxes(TypedDict):
    """The boxes of a flame graph, each after its parent and its wider siblings. Box 0 is the root."""

    parent: list[int]
    name: list[str]
    place: list[str | None]
    is_users: list[int]
    ns: list[int]
    left_out_below_ns: float | None


def view(subject: Subject, budget: Budget) -> View:
    by_line, graphs = subject.lines, list(_graphs(subject, budget))
    in_libraries = _library_rows(subject)
    if not (graphs or by_line["rows"] or in_libraries):
        raise Absent(" ".join(as_notes(by_line["warnings"])))
    timed = [row for row in by_line["rows"] if row["time_ns"] or row["device_ns"] or row["worker_ns"]]
    timed.sort(key=lambda row: -max(row["time_ns"], row["worker_ns"] or 0))
    rows = [{**row, "share": row["time_ns"] / (by_line["total_ns"] or 1)} for row in timed]
    per = "a step" if subject.scope.kind else "in all"
    of_libraries = (
        LINE._replace(help=""),
        ColumnSpec("function", "Function", "code"),
        ColumnSpec("library", "Library", "text"),
        ColumnSpec("host_ns", f"Host, {per}", "ns", has_bar=True),
        ColumnSpec("gpu_ns", f"GPU, {per}", "ns", "The work that it launched", has_bar=True),
    )
    tables = [
        table("Lines of your code", rows, _columns(subject), budget.rows),
        table("The largest lines in libraries", in_libraries, of_libraries, budget.rows),
    ]
    return {
        "lead": subject.with_rank(_ABOUT_GRAPHS) if graphs else _NO_GRAPH,
        "graphs": graphs,
        "tables": [each for each in tables if each["rows"]],
        "notes": subject.notes(Topic.LINES, own=by_line["warnings"]),
    }


def _library_rows(subject: Subject) -> list[Row]:
    rows: dict[object, Row] = {}
    summary = subject.summary
    for key, listed in (("host_ns", summary["library_calls"]), ("gpu_ns", summary["device_library_calls"])):
        for row in listed:
            rows.setdefault((row["file"], row["line"]), dict(row))[key] = row["amount_ns"]
    return list(rows.values())


def _columns(subject: Subject) -> list[ColumnSpec]:
    over = "steady steps" if subject.scope.kind else "in all"
    recorded = "recorded steps" if subject.scope.kind else "in all"
    return [
        LINE,
        ColumnSpec("function", "Function", "code"),
        SHARE,
        ColumnSpec("per_step_ns", "Per step", "ns", "In a mean step of the kind that the overview quotes"),
        ColumnSpec("time_ns", f"Total, {over}", "ns", "Backward counts for the line of its forward", has_bar=True),
        ColumnSpec("backward_ns", f"Backward, {over}", "ns"),
        ColumnSpec("worker_ns", f"Workers, {over}", "ns", "Sampled in DataLoader workers, beside the step"),
        ColumnSpec("device_ns", f"GPU, {recorded}", "ns"),
    ]


def _graphs(subject: Subject, budget: Budget) -> Iterator[View]:
    database, scope, process = subject.database, subject.scope, subject.process["process"]

    def graph(title: str, where: str, steps: float, in_workers: bool = False) -> Iterator[View]:
        if timed := timed_stacks(database, process, where, in_workers):
            own = _widest_boxes(call_tree(subject.stacks, timed, only_users=True), steps or 1, budget.frames)
            whole = _widest_boxes(call_tree(subject.stacks, timed, only_users=False), steps or 1, budget.frames)
            yield {
                "title": title,
                "unit": "per step" if steps else "in all",
                "own": own if any(own["is_users"]) else None,
                "all": whole,
            }

    query = f"SELECT count(*) FROM steps WHERE process = ? AND {scope.steady}"
    steps = database.value(query, [process]) if scope.kind else 0
    if steps:
        yield from graph("Steps", scope.steady, steps / (scope.host_share or 1))
    yield from graph("DataLoader workers", scope.steady, steps, in_workers=True)
    if not steps or subject.process["watched"]:
        yield from graph("Whole run", EVERYTHING, 0)


def _widest_boxes(root: CallNode, steps: float, most: int) -> _Boxes:
    boxes: list[tuple[int, StackFrame, CallNode]] = []
    arrival = itertools.count()  # It settles ties in the heap.
    waiting = [(-root.ns, next(arrival), -1, StackFrame("all"), root)]
    while waiting and len(boxes) < most:
        _, _, parent, frame, node = heapq.heappop(waiting)
        for called, child in node.children.items():
            width = root.ns if node is root else child.ns  # The phases all tie, and so keep their own order.
            heapq.heappush(waiting, (-width, next(arrival), len(boxes), called, child))
        boxes.append((parent, frame, node))
    return {
        "parent": [parent for parent, _, _ in boxes],
        "name": [frame.function for _, frame, _ in boxes],
        "place": [place(frame.file, frame.line) for _, frame, _ in boxes],
        "is_users": [int(frame.is_users) for _, frame, _ in boxes],
        "ns": [round(node.ns / steps) for _, _, node in boxes],
        "left_out_below_ns": -waiting[0][0] / steps if waiting else None,
    }
