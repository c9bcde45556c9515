"""A prediction and its critical path as text."""

from rich.console import Console

from stepscope.analyses.table import Data
from stepscope.contract.units import UNKNOWN, counted, duration, percent
from stepscope.output.terminal import Column, print_line, print_table


def print_whatif(console: Console, data: Data) -> None:
    if data["changes"]:
        changes = ", ".join(
            f"{each['kind']}={each['name']} " + (f"{each['speedup']:g} times as fast" if each["speedup"] else "removed")
            for each in data["changes"]
        )
        saving = data["saving_ns"]
        amount = (
            f"{duration(abs(saving))} {'less' if saving >= 0 else 'more'} ({percent(abs(saving), data['replay_ns'])})"
        )
        print_line(console, f"Predicted: {duration(data['predicted_ns'])}, {amount}, with {changes}", "bold", "  ")
    print_line(console, f"Measured:  {duration(data['step_ns'])}")
    over = f"; medians of {counted(data['steps'], 'step')}" if data["steps"] else ""
    print_line(
        console, f"Replayed:  {duration(data['replay_ns'])} unchanged, an error of {data['replay_error']:+.1%}{over}"
    )
    notes = []
    if data["is_corrected"] and data["recorded_step_ns"] > 1.05 * data["step_ns"]:
        notes.append(f"Recorded steps took {duration(data['recorded_step_ns'])}; the profiler's cost was taken out.")
    if not data["has_device"]:
        notes.append("No device runs beside the host, so the replay is a sum and its error proves little.")
    if notes:
        print_line(console, " ".join(notes), "dim")
    rows = data["rows"]
    columns = [
        Column("Critical path, in a mean step", [row["name"] for row in rows], is_text=True),
        Column("On", [row["on"] for row in rows], is_text=True),
        Column("Phase", [row["phase"] or UNKNOWN for row in rows], is_text=True),
        Column("Now", [duration(row["replay_ns"]) for row in rows]),
    ]
    if data["changes"]:
        columns.append(Column("Predicted", [duration(row["predicted_ns"]) for row in rows]))
    console.print()
    print_table(console, columns)
    if len(rows) < data["total_rows"]:
        print_line(console, f"{len(rows):,} of {data['total_rows']:,} rows; --limit shows more.", "dim")
