"""A list of peaks as text."""

from stepscope.analyses.table import Data
from stepscope.contract.units import UNKNOWN
from stepscope.output.document import Document, Paragraph, TextColumn, TextTable
from stepscope.peaks.override import LOCAL
from stepscope.peaks.peak import PRECISIONS
from stepscope.store.database import Row


def peaks_text(data: Data) -> Document:
    rows = data["rows"]
    if rows[0]["key"] != LOCAL:
        yield TextTable([TextColumn("Device", [row["key"] for row in rows], is_text=True), *_figures(rows)])
        yield Paragraph("Dense TFLOP/s, as published. Name a device with --peak.", "dim")
        return
    for row in rows:
        yield Paragraph(row["name"], indent="  ")
        yield TextTable(_figures([row]))
    yield Paragraph(f"TFLOP/s, {rows[0]['source']}.", "dim")


def _figures(rows: list[Row]) -> list[TextColumn]:
    units = {**dict.fromkeys(PRECISIONS, 1e12), "bandwidth": 1e9}
    return [
        TextColumn(
            key.replace("bandwidth", "GB/s"), [_figure(row[key] / unit) if row[key] else UNKNOWN for row in rows]
        )
        for key, unit in units.items()
        if any(row[key] for row in rows)
    ]


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
