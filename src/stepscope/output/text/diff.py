"""A comparison as text, and as the one table that CSV needs."""

from collections.abc import Callable

from stepscope.analyses.table import Data
from stepscope.contract.units import UNKNOWN, counted, duration, location, module_name, size
from stepscope.contract.warnings import BUSY_MACHINE
from stepscope.output.document import BLANK, Document, Paragraph, TextColumn, TextTable
from stepscope.store.database import Row

TITLES = {
    "phases": "Phase",
    "lines": "Function, at the line that changed most",
    "modules": "Module, by self time",
    "device_modules": "Module, by device time",
    "ops": "Operator, by self time",
    "device_ops": "Operator, by device time",
}
_OF_THE_WINDOW = ("modules", "device_modules", "ops", "device_ops")
WINDOW_CAVEAT = (
    "Modules and operators are timed under a profiler, which slows steps: they show where the change is, and need not "
    "add up to it."
)
_CSV_COLUMNS = [
    *("section", "name", "line", "status", "stands_out", "before_ns", "after_ns", "change_ns", "change_low_ns"),
    *("change_high_ns", "excess_ns", "before_calls", "after_calls", "before_bytes", "after_bytes", "change_bytes"),
]


def diff_text(data: Data) -> Document:
    yield from verdict_text(data)
    for table in TITLES:
        yield from _parts_text(data, table)
    if data["per_step"] and any(data[table] for table in _OF_THE_WINDOW):
        yield BLANK
        yield Paragraph(WINDOW_CAVEAT, "dim")
    yield from _memory_text(data["memory"])
    if any(row["stands_out"] for table in TITLES for row in data[table]):
        yield BLANK
        yield Paragraph("* moved against the rest of its table.", "dim")
    if data["gate"]:
        yield BLANK
        yield Paragraph(gate_sentence(data), "bold")


def verdict_text(data: Data) -> Document:
    if _was_busy(data):
        yield Paragraph("No verdict: the machine was busy, so these times are not the program's own.", "bold")
    elif data["verdict"] == "unknown":
        yield Paragraph("Cannot tell whether step time changed beyond noise.", "bold")
    else:
        word = {"slower": "Slower", "faster": "Faster", "no_change": "No change beyond noise"}[data["verdict"]]
        amount = f"{_share(data['change'])}, or {_signed(data['change_ns'])} a step"
        interval = f"{data['confidence']:.0%} interval {_share(data['change_low'])} to {_share(data['change_high'])}"
        yield Paragraph(f"{word}: {amount} ({interval})", "bold", indent="  ")
    for name in ("before", "after") if data["per_step"] else ():
        side = data[name]
        text = f"{name.title()}: mean {duration(side['step_mean_ns'])}, median {duration(side['step_ns'])}, "
        text += f"{counted(side['steps'], 'step')}, {counted(side['runs'], 'run')}"
        if side["runs"] > 1:
            text += f" ({duration(min(side['run_means_ns']))} to {duration(max(side['run_means_ns']))})"
        yield Paragraph(text, indent="  ")
    if data["rest_change"] is not None and f"{data['change']:.0%}" != f"{data['measured_change']:.0%}":
        moved = f"The mean moved by {_share(data['measured_change'])}, of which {_share(data['rest_change'])}"
        yield Paragraph(f"{moved} fell on all parts alike and is taken for drift.")
    if causes := [part_label(table, row) for table, row in data["causes"].items() if row]:
        yield Paragraph(f"Look at: {'; '.join(dict.fromkeys(causes))}", indent="  ")
    elif data["verdict"] in ("slower", "faster") and data["comparable"]:
        yield Paragraph("No part stands out. A machine that changed its speed would look the same.")
    if not data["comparable"]:
        yield Paragraph("The runs differ in input or set-up; see the notes.", "yellow")


def _parts_text(data: Data, table: str) -> Document:
    if not (rows := data[table]):
        return
    yield BLANK
    columns = [
        TextColumn(TITLES[table], [part_label(table, row) for row in rows], is_text=True),
        TextColumn("Before", [UNKNOWN if row["status"] == "new" else duration(row["before_ns"]) for row in rows]),
        TextColumn("After", [UNKNOWN if row["status"] == "gone" else duration(row["after_ns"]) for row in rows]),
        TextColumn("Change", [_signed(row["change_ns"]) + (" *" if row["stands_out"] else "  ") for row in rows]),
    ]
    if any(calls := [calls_text(row) for row in rows]):
        columns.append(TextColumn("Calls", calls))
    yield TextTable(columns)
    if hidden := data["total_rows"][table] - len(rows):
        yield Paragraph(f"{hidden:,} more; --limit {data['total_rows'][table]} shows all.", "dim")


def part_label(table: str, row: Row) -> str:
    if table == "lines":
        return location(row["file"], row["line"], row["function"])
    return module_name(row["model"], row["path"], row["type"]) if "path" in row else str(row["name"])


def calls_text(row: Row) -> str:
    if row["before_calls"] is None:
        return ""
    before, after = (f"{row[key]:,.1f}".removesuffix(".0") for key in ("before_calls", "after_calls"))
    both = "" if before == after else f"{before} to {after}"
    return {"new": f"{after} new", "gone": f"{before} gone", "both": both}[row["status"]]


def _memory_text(memory: Row) -> Document:
    if rows := memory_rows(memory):
        yield BLANK
        columns = [
            TextColumn("Memory", [row["name"] for row in rows], is_text=True),
            *(TextColumn(side.title(), [size(row[f"{side}_bytes"]) for row in rows]) for side in ("before", "after")),
            TextColumn("Change", [_signed(row["change_bytes"], size) for row in rows]),
        ]
        yield TextTable(columns)


def memory_rows(memory: Row) -> list[Row]:
    rows = [
        {"name": "Tensors at their peak", **memory["peak"]},
        *(row | {"name": f"  {row['name']}"} for row in memory["categories"]),
        *(row | {"name": f"  of {row['name']}"} for row in memory["modules"]),
        {"name": "The process at its peak", **memory["resident"]},
    ]
    return [row for row in rows if row["change_bytes"] is not None]


def gate_sentence(data: Data) -> str:
    threshold = f"{data['gate']['threshold'] * 100:g}%"
    return {
        "failed": f"Gate failed: the whole interval lies above {threshold}.",
        "passed": f"Gate passed: no slowdown above {threshold} is established.",
        "not_judged": f"Gate not judged: there is no interval to hold against {threshold}.",
    }[data["gate"]["status"]]


def why_not_judged(data: Data) -> str:
    return "the machine was busy during a side's runs" if _was_busy(data) else "each side needs at least two steps"


def _was_busy(data: Data) -> bool:
    return any(each["code"] == BUSY_MACHINE for each in data["warnings"])


def _share(share: float) -> str:
    return f"{share:+.1%}"


def _signed(amount: int, unit: Callable[[int], str] = duration) -> str:
    return ("+" if amount > 0 else "-" if amount else "") + unit(abs(amount))


def as_one_table(data: Data) -> Data:
    """The step and the gate come first, with their verdicts as `status`."""
    step = {"section": "step", "name": "mean", "status": data["verdict"]}
    step |= {f"{side}_ns": data[side]["step_mean_ns"] for side in ("before", "after")}
    step |= {key: data[key] for key in ("change_ns", "change_low_ns", "change_high_ns")}
    memory = data["memory"]
    rows = [
        step,
        *([{"section": "gate", "name": "fail_above", "status": data["gate"]["status"]}] if data["gate"] else []),
        *({"section": table} | row for table in TITLES for row in data[table]),
        *({"section": "memory", "name": name} | memory[name] for name in ("peak", "resident")),
        *({"section": f"memory_{name}"} | row for name in ("categories", "modules") for row in memory[name]),
    ]
    return {"columns": _CSV_COLUMNS, "rows": [dict.fromkeys(_CSV_COLUMNS) | row for row in rows]}
