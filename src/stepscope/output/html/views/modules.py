"""The tree of modules, with their time, work and memory."""

from collections import defaultdict
from collections.abc import Iterator

from stepscope.analyses.memory.history import ModuleMemoryRow, main_history, module_rows
from stepscope.analyses.modules import ModuleRow, modules
from stepscope.contract.units import module_name
from stepscope.contract.warnings import Topic
from stepscope.output import columns
from stepscope.output.columns import ColumnSpec
from stepscope.output.html.tables import table
from stepscope.output.html.view import Absent, Budget, Subject, View, as_notes

_COLUMNS = (
    ColumnSpec("name", "Module", "code"),
    ColumnSpec("full_name", "Path", "hidden"),
    ColumnSpec("type", "Class", "text"),
    columns.CALLS,
    columns.FORWARD_DEVICE,
    columns.BACKWARD_DEVICE,
    columns.FORWARD_CPU,
    columns.BACKWARD_CPU,
    columns.FLOPS,
    columns.EFFICIENCY,
    ColumnSpec(
        "at_peak_bytes", "Held at the peak", "bytes", "Its weights, gradients, state and activations alive then"
    ),
    ColumnSpec("peak_bytes", "Rise in a call", "bytes", "The most that one call raised live memory"),
)


def view(subject: Subject, budget: Budget) -> View:
    found = modules(subject.database, subject.peaks)
    if not found["rows"]:
        raise Absent(" ".join(as_notes(found["warnings"])))
    history = main_history(subject.database)
    held = {(row["model"], row["module"]): row for row in module_rows(subject.database, history)} if history else {}
    # Rows come largest first, and a container is as large as any of its children, so cutting them leaves a tree.
    walked = list(_depth_first(found["rows"][: budget.rows]))
    tree = table([_cells(row, held.get((row["model"], row["path"]))) for _, row in walked], _COLUMNS, budget.rows)
    tree["total"], tree["depths"] = len(found["rows"]), [depth for depth, _ in walked]
    return {
        "lead": f"Each module with all that it holds, the largest first. {subject.totals}",
        "tables": [{"title": "Tree", "table": tree}],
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
        "name": row["path"].rpartition(".")[2] or row["model"],
        "full_name": module_name(row["model"], row["path"], None),
        "at_peak_bytes": memory["at_peak_bytes"] if memory else None,
        "peak_bytes": memory["peak_bytes"] if memory else None,
    }
