"""Lays out tables and notices within the terminal's width. Everything given is shown as plain text."""

import io
import shutil
import textwrap
from collections.abc import Sequence
from typing import NamedTuple, TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from stepscope.contract.units import printable
from stepscope.store.database import Row

_NARROWEST_TEXT = 8
_READABLE_TEXT = 26


class Column(NamedTuple):
    title: str
    cells: Sequence[str]
    is_text: bool = False
    style: str = ""
    is_optional: bool = False


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with status 1, which means a failed gate


class Line(NamedTuple):
    text: str
    style: str


class Transcript(Console):
    """Keeps the lines and tables that it is given, for a medium that lays them out itself."""

    def __init__(self) -> None:
        super().__init__(file=io.StringIO(), force_jupyter=False)
        self.blocks: list[Line | Sequence[Column]] = []


def console_on(stream: TextIO) -> Console:
    width = min(max(shutil.get_terminal_size().columns, 60), 120) if stream.isatty() else 80
    return _Console(file=stream, width=width, markup=False, highlight=False, emoji=False)


def plain_console() -> Console:
    return Console(
        file=io.StringIO(), width=80, color_system=None, markup=False, highlight=False, emoji=False, force_jupyter=False
    )


def print_table(console: Console, columns: Sequence[Column]) -> None:
    """Figures are never cut. Optional columns give way, the last first, and then text, the widest first."""
    if isinstance(console, Transcript):
        console.blocks.append(columns)
        return
    columns = list(columns)
    cells = [[printable(cell) for cell in (column.title, *column.cells)] for column in columns]
    widths = [max(map(cell_len, column)) for column in cells]
    for position in reversed(range(len(columns))):
        needed = sum(min(width, _READABLE_TEXT) + 2 for width in widths) - 2
        if columns[position].is_optional and needed > console.width:
            del columns[position], cells[position], widths[position]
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
    # Laid out here because rich's own tables take seconds for every thousand rows.
    text = Text()
    for number, row in enumerate(zip(*cells, strict=True)):
        line = Text()
        for column, cell, width in zip(columns, row, widths, strict=True):
            cell = shortened(cell, width)
            padding = " " * (width - cell_len(cell))
            line.append("" if column.is_text else padding)
            line.append(cell, column.style if number else "bold")
            line.append(padding + "  " if column.is_text else "  ")
        line.rstrip()
        text.append_text(line).append("\n")
    console.print(text, soft_wrap=True, end="")


def _print_as_records(console: Console, cells: list[list[str]]) -> None:
    titles, *rows = zip(*cells, strict=True)
    width = min(max(map(cell_len, titles)), console.width // 2)
    for number, row in enumerate(rows, 1):
        console.print(f"Row {number}", style="bold")
        for title, cell in zip(titles, row, strict=True):
            console.print(f"  {shortened(title, width):{width}}  {shortened(cell, console.width - width - 4)}")


def print_line(console: Console, text: str, style: str = "", indent: str = "") -> None:
    if isinstance(console, Transcript):
        console.blocks.append(Line(text, style))
        return
    lines = textwrap.wrap(printable(text), console.width, subsequent_indent=indent, break_on_hyphens=False)
    console.print("\n".join(lines), style=style)


def print_warnings(console: Console, warnings: Sequence[Row]) -> None:
    for warning in warnings:
        times = f" ({warning['count']:,})" if warning["count"] > 1 else ""
        print_line(console, f"Note{times}: {warning['message']}", "yellow", indent="  ")


def shortened(text: str, width: int) -> str:
    """Cut out the middle: both ends of a path or a kernel's name tell it from its neighbours."""
    if cell_len(text) <= width:
        return text
    head = (width - 1) // 3
    return set_cell_size(text, head) + "…" + set_cell_size(text[::-1], width - 1 - head)[::-1]
