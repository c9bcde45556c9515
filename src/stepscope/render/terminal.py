"""Lays out tables and notices within the terminal's width. Everything given is shown as plain text."""

import io
import shutil
import textwrap
from collections.abc import Sequence
from typing import NamedTuple, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from stepscope.render.units import printable, shortened
from stepscope.store.database import Row

_NARROWEST_TEXT = 8


class Column(NamedTuple):
    title: str
    cells: Sequence[str]
    is_text: bool = False
    style: str = ""


def console_on(stream: TextIO) -> Console:
    width = min(max(shutil.get_terminal_size().columns, 60), 120) if stream.isatty() else 80
    return Console(file=stream, width=width, markup=False, highlight=False, emoji=False)


def plain_console() -> Console:
    return Console(file=io.StringIO(), width=80, markup=False, highlight=False, emoji=False, force_jupyter=False)


def print_table(console: Console, columns: Sequence[Column]) -> None:
    """Figures are never cut. Text gives way, the widest column first."""
    cells = [[printable(cell) for cell in (column.title, *column.cells)] for column in columns]
    widths = [max(map(cell_len, column)) for column in cells]
    texts = [position for position, column in enumerate(columns) if column.is_text]
    for position in texts:
        widths[position] = min(widths[position], console.width)
    while texts and sum(widths) + 2 * (len(widths) - 1) > console.width:
        widest = max(texts, key=widths.__getitem__)
        if widths[widest] <= _NARROWEST_TEXT:
            break
        widths[widest] -= 1
    if sum(widths) + 2 * (len(widths) - 1) > console.width:
        _print_as_records(console, cells)
        return
    table = Table(box=None, padding=(0, 1), pad_edge=False, header_style="bold")
    for column, (title, *_), width in zip(columns, cells, widths, strict=True):
        justify = "left" if column.is_text else "right"
        table.add_column(Text(shortened(title, width)), justify=justify, style=column.style, no_wrap=True)  # type: ignore[arg-type]
    for row in list(zip(*cells, strict=True))[1:]:
        table.add_row(*(Text(shortened(cell, width)) for cell, width in zip(row, widths, strict=True)))
    lines = console.render_lines(table, pad=False)
    console.print(Text("\n").join(_without_padding(line) for line in lines))


def _without_padding(line: list[Segment]) -> Text:
    text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
    text.rstrip()
    return text


def _print_as_records(console: Console, cells: list[list[str]]) -> None:
    titles, *rows = zip(*cells, strict=True)
    width = min(max(map(cell_len, titles)), console.width // 2)
    for number, row in enumerate(rows, 1):
        console.print(f"Row {number}", style="bold")
        for title, cell in zip(titles, row, strict=True):
            console.print(f"  {shortened(title, width):{width}}  {shortened(cell, console.width - width - 4)}")


def print_line(console: Console, text: str, style: str = "", indent: str = "") -> None:
    lines = textwrap.wrap(printable(text), console.width, subsequent_indent=indent, break_on_hyphens=False)
    console.print("\n".join(lines), style=style)


def print_warnings(console: Console, warnings: Sequence[Row]) -> None:
    for warning in warnings:
        times = f" ({warning['count']:,})" if warning["count"] > 1 else ""
        print_line(console, f"Note{times}: {warning['message']}", "yellow", indent="  ")
