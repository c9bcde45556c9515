"""A list of peaks as text."""

from rich.console import Console

from stepscope.analyses.table import Data
from stepscope.contract.units import UNKNOWN
from stepscope.output.terminal import Column, print_line, print_table
from stepscope.peaks.override import LOCAL
from stepscope.peaks.peak import PRECISIONS
from stepscope.store.database import Row


def print_peaks(console: Console, data: Data) -> None:
    rows = data["rows"]
    if rows[0]["key"] != LOCAL:
        print_table(console, [Column("Device", [row["key"] for row in rows], is_text=True), *_figures(rows)])
        print_line(console, "Dense TFLOP/s, as published. Name a device with --peak.", "dim")
        return
    for row in rows:
        print_line(console, row["name"], indent="  ")
        print_table(console, _figures([row]))
    print_line(console, f"TFLOP/s, {rows[0]['source']}.", "dim")


def _figures(rows: list[Row]) -> list[Column]:
    units = {**dict.fromkeys(PRECISIONS, 1e12), "bandwidth": 1e9}
    return [
        Column(key.replace("bandwidth", "GB/s"), [_figure(row[key] / unit) if row[key] else UNKNOWN for row in rows])
        for key, unit in units.items()
        if any(row[key] for row in rows)
    ]


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
