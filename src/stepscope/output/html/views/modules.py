"""The module tree."""

from collections import defaultdict
from collections.abc import Iterator

from stepscope.analyses.memory.history import by_module, main_history
from stepscope.analyses.modules import modules
from stepscope.analyses.table import Data
from stepscope.contract.units import module_name
from stepscope.output.html.tables import CALLS, EFFICIENCY, FLOPS, PageColumn, table
from stepscope.output.html.view import Absent, Budget, Subject, as_notes
from stepscope.store.database import Row

_COLUMNS = (
    PageColumn("name", "Module", "code"),
    PageColumn("full_name", "Path", "hidden"),
    PageColumn("type", "Class", "text"),
    CALLS,
    PageColumn("forward_device_ns", "Forward GPU", "ns", has_bar=True),
    PageColumn("backward_device_ns", "Backward GPU", "ns", has_bar=True),
    PageColumn("forward_ns", "Forward CPU", "ns", has_bar=True),
    PageColumn("backward_ns", "Backward CPU", "ns", has_bar=True),
    FLOPS,
    EFFICIENCY,
    PageColumn(
        "at_peak_bytes", "Held at the peak", "bytes", "Its weights, gradients, state and activations alive then"
    ),
    PageColumn("peak_bytes", "Rise in a call", "bytes", "The most that one call raised live memory"),
)
Key = tuple[str, str]


def view(subject: Subject, budget: Budget) -> Data:
    found = modules(subject.database, subject.peaks)
    if not found["rows"]:
        raise Absent(" ".join(as_notes(found["warnings"])))
    history = main_history(subject.database)
    holders = by_module(subject.database, history)["rows"] if history else []
    held = {(row["model"], row["module"]): row for row in holders}
    children: dict[Key | None, list[Row]] = defaultdict(list)
    # Rows come largest first, and a container is as large as any of its children.
    for row in found["rows"][: budget.rows]:
        memory = held.get((row["model"], row["path"]), {})
        row |= {key: memory.get(key) for key in ("at_peak_bytes", "peak_bytes")}
        row["full_name"] = module_name(row["model"], row["path"], None)
        parent, _, name = row["path"].rpartition(".")
        children[(row["model"], parent) if row["path"] else None].append(row | {"name": name or row["model"]})

    def walk(key: Key | None, depth: int) -> Iterator[Row]:
        for row in children[key]:
            yield row | {"depth": depth}
            yield from walk((row["model"], row["path"]), depth + 1)

    rows = list(walk(None, 0))
    tree = table(rows, _COLUMNS, budget.rows) | {"total": len(found["rows"]), "depths": [row["depth"] for row in rows]}
    return {
        "lead": f"Each module with all that it holds, the largest first. {subject.totals}",
        "tables": [{"title": "Tree", "table": tree}],
        "notes": subject.notes("operators", own=found["warnings"]),
    }
