"""A prediction and its critical path as text."""

from stepscope.analyses.table import Data
from stepscope.contract.units import UNKNOWN, counted, duration, percent
from stepscope.output.document import BLANK, Document, Paragraph, TextColumn, TextTable


def whatif_text(data: Data) -> Document:
    if data["changes"]:
        changes = ", ".join(
            f"{each['kind']}={each['name']} " + (f"{each['speedup']:g} times as fast" if each["speedup"] else "removed")
            for each in data["changes"]
        )
        saving = data["saving_ns"]
        amount = (
            f"{duration(abs(saving))} {'less' if saving >= 0 else 'more'} ({percent(abs(saving), data['replay_ns'])})"
        )
        yield Paragraph(f"Predicted: {duration(data['predicted_ns'])}, {amount}, with {changes}", "bold", "  ")
    yield Paragraph(f"Measured:  {duration(data['step_ns'])}")
    over = f"; medians of {counted(data['steps'], 'step')}" if data["steps"] else ""
    yield Paragraph(
        f"Replayed:  {duration(data['replay_ns'])} unchanged, an error of {data['replay_error']:+.1%}{over}"
    )
    notes = []
    if data["is_corrected"] and data["recorded_step_ns"] > 1.05 * data["step_ns"]:
        notes.append(f"Recorded steps took {duration(data['recorded_step_ns'])}; the profiler's cost was taken out.")
    if not data["has_device"]:
        notes.append("No device runs beside the host, so the replay is a sum and its error proves little.")
    if notes:
        yield Paragraph(" ".join(notes), "dim")
    rows = data["rows"]
    columns = [
        TextColumn("Critical path, in a mean step", [row["name"] for row in rows], is_text=True),
        TextColumn("On", [row["on"] for row in rows], is_text=True),
        TextColumn("Phase", [row["phase"] or UNKNOWN for row in rows], is_text=True),
        TextColumn("Now", [duration(row["replay_ns"]) for row in rows]),
    ]
    if data["changes"]:
        columns.append(TextColumn("Predicted", [duration(row["predicted_ns"]) for row in rows]))
    yield BLANK
    yield TextTable(columns)
    if len(rows) < data["total_rows"]:
        yield Paragraph(f"{len(rows):,} of {data['total_rows']:,} rows; --limit shows more.", "dim")
