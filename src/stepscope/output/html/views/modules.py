"""The tree of modules, with their time, work and memory."""

from collections import defaultdict
from collections.abc import Iterator

from stepscope.analyses.memory.history import ModuleMemoryRow, module_rows
from stepscope.analyses.module_groups import group_table
from stepscope.analyses.modules import ModuleRow, call_sites, measure_modules, module_table
from stepscope.contract.warnings import Topic
from stepscope.output import columns
from stepscope.output.columns import ColumnSpec
from stepscope.output.html.names import module_label
from stepscope.output.html.tables import LINE, table
from stepscope.output.html.view import Absent, Budget, Subject, View, as_notes

_CLASS = ColumnSpec("type", "Class", "class")
_FIGURES = (
    columns.CALLS,
    columns.SELF_DEVICE._replace(help=columns.SELF_TIME.help, has_bar=False),
    columns.FORWARD_DEVICE,
    columns.BACKWARD_DEVICE,
    columns.SELF_TIME,
    columns.FORWARD_CPU,
    columns.BACKWARD_CPU,
    columns.FLOPS,
    columns.RATED,
    columns.EFFICIENCY,
)
_CLASS_COLUMNS = (_CLASS, ColumnSpec("instances", "Copies", "count"), *_FIGURES)
_COLUMNS = (
    ColumnSpec("name", "Module", "module"),
    _CLASS,
    *_FIGURES,
    ColumnSpec(
        "at_peak_bytes", "Held at the peak", "bytes", "Its weights, gradients, state and activations alive then"
    ),
    ColumnSpec("peak_bytes", "Rise in a call", "bytes", "The most that one call raised live memory"),
    LINE._replace(title="Called at", help="The line of your own code that called it most"),
)


def view(subject: Subject, budget: Budget) -> View:
    measured = measure_modules(subject.database, subject.peaks)
    found = module_table(measured)
    if not found["rows"]:
        raise Absent(" ".join(as_notes(found["warnings"])))
    history, callers = subject.memory_history, call_sites(subject.database)
    held = {(row["model"], row["module"]): row for row in module_rows(subject.database, history)} if history else {}
    # Rows come largest first, and a container is as large as any of its children, so cutting them leaves a tree.
    walked = list(_depth_first(found["rows"][: budget.rows]))
    keyed = (((row["model"], row["path"]), row) for _, row in walked)
    rows = [_cells(row, held.get(key)) | callers.get(key, {}) for key, row in keyed]
    tree = table("Tree", rows, _COLUMNS, budget.rows)
    tree["total"], tree["depths"] = len(found["rows"]), [depth for depth, _ in walked]
    return {
        "lead": f"Each module with all that it holds, except in its own time. {subject.totals}",
        "tables": [tree, table("By class", group_table(measured, False)["rows"], _CLASS_COLUMNS, budget.rows)],
        "notes": subject.notes(Topic.OPERATORS, own=found["warnings"]),
    }


def _depth_first(rows: list[ModuleRow]) -> Iterator[tuple[int, ModuleRow]]:
    """Yield each module with its depth, followed by its children in the order that they have in `rows`."""
    children: dict[tuple[str, str] | None, list[ModuleRow]] = defaultdict(list)
    for row in rows:
        children[(row["model"], row["path"].rpartition(".")[0]) if row["path"] else None].append(row)

    def walk(parent: tuple[str, str] | None, depth: int) -> Iterator[tuple[int, ModuleRow]]:
        for row in children[parent]:
            yield depth, row
            yield from walk((row["model"], row["path"]), depth + 1)

    return walk(None, 0)


def _cells(row: ModuleRow, memory: ModuleMemoryRow | None) -> dict[str, object]:
    return {
        **row,
        "name": module_label(row["model"], row["path"]),
        "at_peak_bytes": memory["at_peak_bytes"] if memory else None,
        "peak_bytes": memory["peak_bytes"] if memory else None,
    }
