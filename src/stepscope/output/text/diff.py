"""A comparison as text, and as the one table that CSV needs."""

from collections.abc import Callable, Iterator

from stepscope.analyses.diff.comparison import SIDES, DiffResult, GateOutcome, limit_rows
from stepscope.analyses.diff.parts import MemoryChange, OwnerChange, PartChange, PartTable, SizeChange
from stepscope.contract.results import TableResult
from stepscope.contract.units import UNKNOWN, counted, duration, location, module_name, size
from stepscope.contract.warnings import BUSY_MACHINE, has_warning
from stepscope.output.document import BLANK, Document, Paragraph, TextColumn, TextTable, caveats_text
from stepscope.store.database import Row

TITLES: dict[PartTable, str] = {
    "phases": "Phase",
    "lines": "Function, at the line that changed most",
    "modules": "Module, by self time",
    "device_modules": "Module, by device time",
    "ops": "Operator, by self time",
    "device_ops": "Operator, by device time",
}
_OF_THE_WINDOW: tuple[PartTable, ...] = ("modules", "device_modules", "ops", "device_ops")
WINDOW_CAVEAT = (
    "Modules and operators are timed under a profiler, which slows steps: they show where the change is, and need not "
    "add up to it."
)
_CSV_COLUMNS = [
    "section",
    "name",
    "line",
    "status",
    "stands_out",
    "before_ns",
    "after_ns",
    "change_ns",
    "change_low_ns",
    "change_high_ns",
    "excess_ns",
    "before_calls",
    "after_calls",
    "before_bytes",
    "after_bytes",
    "change_bytes",
]
_VERDICTS = {"slower": "Slower", "faster": "Faster", "no_change": "No change beyond noise"}

_BRIEF_ROWS = 5
_WIDE = 0.2


def diff_text(result: DiffResult) -> Document:
    yield from caveats_text(result["warnings"])
    yield from verdict_paragraphs(result)
    if result["gate"]:
        yield Paragraph(gate_sentence(result["gate"]), "bold")
    for table in TITLES:
        yield from _parts_text(result, table)
    if result["per_step"] and any(result[table] for table in _OF_THE_WINDOW):
        yield BLANK
        yield Paragraph(WINDOW_CAVEAT, "dim")
    yield from _memory_text(result["memory"])
    if any(row["stands_out"] for table in TITLES for row in result[table]):
        yield BLANK
        yield Paragraph("A star marks a row that changed unlike the rest of its table.", "dim")


def brief_diff_text(result: DiffResult) -> Document:
    return diff_text(limit_rows(result, _BRIEF_ROWS))


def as_one_table(result: DiffResult) -> TableResult[Row]:
    """Join the tables into one, for CSV. The step and the gate come first, with their verdicts as `status`."""
    step = {
        "section": "step",
        "name": "mean",
        "status": result["verdict"],
        "before_ns": result["before"]["step_mean_ns"],
        "after_ns": result["after"]["step_mean_ns"],
        "change_ns": result["change_ns"],
        "change_low_ns": result["change_low_ns"],
        "change_high_ns": result["change_high_ns"],
    }
    rows: list[Row] = [step]
    if result["gate"]:
        rows.append({"section": "gate", "name": "fail_above", "status": result["gate"]["status"]})
    rows += ({"section": table, **row} for table in TITLES for row in result[table])
    memory = result["memory"]
    rows.append({"section": "memory", "name": "peak", **memory["peak"]})
    rows.append({"section": "memory", "name": "resident", **memory["resident"]})
    rows += ({"section": "memory_categories", **row} for row in memory["categories"])
    rows += ({"section": "memory_modules", **row} for row in memory["modules"])
    return {"columns": _CSV_COLUMNS, "rows": [dict.fromkeys(_CSV_COLUMNS) | row for row in rows], "warnings": []}


def verdict_paragraphs(result: DiffResult) -> Iterator[Paragraph]:
    """Yield the headline and then its details, for the terminal and the report alike."""
    if _was_busy(result):
        yield Paragraph("No verdict: the machine was busy, so these times are not the program's own.", "bold")
    elif result["verdict"] == "unknown":
        yield Paragraph("Cannot tell whether step time changed beyond noise.", "bold")
    else:
        amount = f"{_share(result['change'])}, or {_signed(result['change_ns'])} a step"
        interval = (
            f"{result['confidence']:.0%} interval {_share(result['change_low'])} to {_share(result['change_high'])}"
        )
        yield Paragraph(f"{_VERDICTS[result['verdict']]}: {amount} ({interval})", "bold", indent="  ")
    if result["verdict"] == "no_change" and (result["change_high"] or 0) - (result["change_low"] or 0) > _WIDE:
        yield Paragraph("That interval is wide enough to hide a real change. More runs narrow it.")
    for name in SIDES if result["per_step"] else ():
        side = result[name]
        text = f"{name.title()}: mean {duration(side['step_mean_ns'])}, median {duration(side['step_ns'])}, "
        text += f"{counted(side['steps'] or 0, 'step')}, {counted(side['runs'], 'run')}"
        if side["runs"] > 1:
            text += f" ({duration(min(side['run_means_ns']))} to {duration(max(side['run_means_ns']))})"
        yield Paragraph(text, indent="  ")
    if result["rest_change"] is not None and f"{result['change']:.0%}" != f"{result['measured_change']:.0%}":
        moved = f"The mean moved by {_share(result['measured_change'])}, of which {_share(result['rest_change'])}"
        yield Paragraph(f"{moved} affected all parts alike and is put down to the machine.")
    if causes := [part_label(row) for row in result["causes"].values() if row]:
        yield Paragraph(f"Look at: {'; '.join(dict.fromkeys(causes))}", indent="  ")
    elif result["verdict"] in ("slower", "faster") and result["comparable"]:
        yield Paragraph("No part stands out. A machine that changed its speed would look the same.")
    if not result["comparable"]:
        yield Paragraph("The runs differ in input or set-up, which may be the cause.", "yellow")


def part_label(row: PartChange) -> str:
    if "file" in row:
        return location(row["file"], row["line"], row["function"])
    return module_name(row["model"], row["path"], row["type"]) if "path" in row else row["name"]


def calls_text(row: PartChange) -> str:
    if row["before_calls"] is None:
        return ""
    before, after = (f"{calls:,.1f}".removesuffix(".0") for calls in (row["before_calls"], row["after_calls"]))
    both = "" if before == after else f"{before} to {after}"
    return {"new": f"{after} new", "gone": f"{before} gone", "both": both}[row["status"]]


def memory_rows(memory: MemoryChange) -> list[OwnerChange]:
    named: list[tuple[str, SizeChange]] = [
        ("Tensors at their peak", memory["peak"]),
        *((f"  {row['name']}", row) for row in memory["categories"]),
        *((f"  of {row['name']}", row) for row in memory["modules"]),
        ("The process at its peak", memory["resident"]),
    ]
    return [{**change, "name": name} for name, change in named if change["change_bytes"] is not None]


def gate_sentence(gate: GateOutcome) -> str:
    threshold = f"{gate['threshold'] * 100:g}%"
    return {
        "failed": f"Gate failed: the step is surely more than {threshold} slower.",
        "passed": f"Gate passed: the runs do not prove a slowdown above {threshold}.",
        "not_judged": f"Gate not judged: the runs cannot show whether the step is {threshold} slower.",
    }[gate["status"]]


def why_not_judged(result: DiffResult) -> str:
    return "the machine was busy during a side's runs" if _was_busy(result) else "each side needs at least two steps"


def _parts_text(result: DiffResult, table: PartTable) -> Document:
    if not (rows := result[table]):
        return
    yield BLANK
    columns = [
        TextColumn(TITLES[table], [part_label(row) for row in rows], is_text=True),
        TextColumn("Before", [UNKNOWN if row["status"] == "new" else duration(row["before_ns"]) for row in rows]),
        TextColumn("After", [UNKNOWN if row["status"] == "gone" else duration(row["after_ns"]) for row in rows]),
        TextColumn("Change", [_signed(row["change_ns"]) + (" *" if row["stands_out"] else "  ") for row in rows]),
    ]
    if any(calls := [calls_text(row) for row in rows]):
        columns.append(TextColumn("Calls", calls))
    yield TextTable(columns)
    if hidden := result["total_rows"][table] - len(rows):
        yield Paragraph(f"{hidden:,} more; --limit {result['total_rows'][table]} shows all.", "dim")


def _memory_text(memory: MemoryChange) -> Document:
    if rows := memory_rows(memory):
        yield BLANK
        columns = [
            TextColumn("Memory", [row["name"] for row in rows], is_text=True),
            TextColumn("Before", [size(row["before_bytes"]) for row in rows]),
            TextColumn("After", [size(row["after_bytes"]) for row in rows]),
            TextColumn("Change", [_signed(row["change_bytes"], size) for row in rows]),
        ]
        yield TextTable(columns)


def _was_busy(result: DiffResult) -> bool:
    return has_warning(result["warnings"], BUSY_MACHINE)


def _share(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:+.1%}"


def _signed(amount: int | None, unit: Callable[[int], str] = duration) -> str:
    if amount is None:
        return UNKNOWN
    return ("+" if amount > 0 else "-" if amount else "") + unit(abs(amount))
