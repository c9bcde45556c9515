"""Writes the result of `stepscope peaks` as text."""

from stepscope.contract.units import UNKNOWN
from stepscope.output.document import Document, Paragraph, TextColumn, TextTable
from stepscope.peaks.listing import PeakRow, PeaksResult
from stepscope.peaks.override import LOCAL
from stepscope.peaks.peak import PRECISIONS


def peaks_text(result: PeaksResult) -> Document:
    rows = result["rows"]
    if rows[0]["key"] != LOCAL:
        yield TextTable([TextColumn("Device", [row["key"] for row in rows], is_text=True), *_figures(rows)])
        yield Paragraph("Dense TFLOP/s, as published. Name a device with --peak.", "dim")
        return
    for row in rows:
        yield Paragraph(row["name"], indent="  ")
        yield TextTable(_figures([row]))
    yield Paragraph(f"TFLOP/s, {rows[0]['source']}.", "dim")


def _figures(rows: list[PeakRow]) -> list[TextColumn]:
    """Make a column of each figure that any of the devices has."""
    figures = [(str(precision), [row[precision] for row in rows], 1e12) for precision in PRECISIONS]
    figures.append(("GB/s", [row["bandwidth"] for row in rows], 1e9))
    return [
        TextColumn(title, [_figure(rate / unit) if rate else UNKNOWN for rate in rates])
        for title, rates, unit in figures
        if any(rates)
    ]


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
