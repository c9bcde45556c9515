"""A prediction and its critical path as text."""

from stepscope.contract.units import UNKNOWN, counted, duration, percent
from stepscope.diagnose.whatif.prediction import WhatifResult
from stepscope.output.document import BLANK, Document, Paragraph, TextColumn, TextTable

_NOTICEABLY_SLOWER = 1.05


def whatif_text(result: WhatifResult) -> Document:
    if result["changes"]:
        yield Paragraph(_prediction(result), "bold", "  ")
    yield Paragraph(f"Measured:  {duration(result['step_ns'])}")
    over = f"; medians of {counted(result['steps'], 'step')}" if result["steps"] else ""
    yield Paragraph(
        f"Replayed:  {duration(result['replay_ns'])} unchanged, an error of {result['replay_error']:+.1%}{over}"
    )
    notes = []
    if result["is_corrected"] and result["recorded_step_ns"] > _NOTICEABLY_SLOWER * result["step_ns"]:
        notes.append(f"Recorded steps took {duration(result['recorded_step_ns'])}; the profiler's cost was taken out.")
    if not result["has_device"]:
        notes.append("Without a GPU the replay only adds times up, so its small error proves little.")
    if notes:
        yield Paragraph(" ".join(notes), "dim")
    rows = result["rows"]
    columns = [
        TextColumn("Critical path, in a mean step", [row["name"] for row in rows], is_text=True),
        TextColumn("On", [row["on"] for row in rows], is_text=True),
        TextColumn("Phase", [row["phase"] or UNKNOWN for row in rows], is_text=True),
        TextColumn("Now", [duration(row["replay_ns"]) for row in rows]),
    ]
    if result["changes"]:
        columns.append(TextColumn("Predicted", [duration(row["predicted_ns"]) for row in rows]))
    yield BLANK
    yield TextTable(columns)
    if len(rows) < result["total_rows"]:
        yield Paragraph(f"{len(rows):,} of {result['total_rows']:,} rows; --limit shows more.", "dim")


def _prediction(result: WhatifResult) -> str:
    changes = ", ".join(
        f"{each['kind']}={each['name']} " + (f"{each['speedup']:g} times as fast" if each["speedup"] else "removed")
        for each in result["changes"]
    )
    difference, direction = abs(result["saving_ns"]), "less" if result["saving_ns"] >= 0 else "more"
    amount = f"{duration(difference)} {direction} ({percent(difference, result['replay_ns'])})"
    return f"Predicted: {duration(result['predicted_ns'])}, {amount}, {result['basis']} with {changes}"
