"""Lays a document out within the terminal's width. All of it is shown as plain text, never as markup."""

import contextlib
import io
import shutil
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from stepscope.contract.units import printable
from stepscope.output.document import BLOCKS, Block, Paragraph, TextColumn

_USUAL_WIDTH, _NARROWEST, _WIDEST = 80, 60, 120
_NARROWEST_TEXT = 8
_READABLE_TEXT = 26
_ASCII_BLOCKS = str.maketrans(BLOCKS, " ..::--=#")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with status 1, which means a failed gate.


_plain_console = partial(_Console, markup=False, highlight=False, emoji=False)


def print_document(stream: TextIO, blocks: Iterable[Block]) -> None:
    width = min(max(shutil.get_terminal_size().columns, _NARROWEST), _WIDEST) if stream.isatty() else _USUAL_WIDTH
    _print_blocks(_plain_console(file=stream, width=width), blocks)


@contextlib.contextmanager
def full_screen(stream: TextIO) -> Iterator[Callable[[Iterable[Iterable[Block]], Iterable[Block]], None]]:
    """Take over the terminal, and yield a function that draws the first of some documents to fit above a footer."""
    console = _plain_console(file=stream)

    def draw(choices: Iterable[Iterable[Block]], footer: Iterable[Block]) -> None:
        width, height = console.size

        def lines_of(blocks: Iterable[Block]) -> list[Text]:
            narrow = _plain_console(file=stream, width=min(width, _WIDEST))
            with narrow.capture() as captured:
                _print_blocks(narrow, blocks)
            return [Text.from_ansi(line) for line in captured.get().splitlines()]

        last = lines_of(footer)
        for choice in choices:
            if len(lines := lines_of(choice)) <= (room := max(height - len(last), 1)):
                break
        screen.update(Text("\n", no_wrap=True, overflow="crop").join([*(lines + [Text()] * room)[:room], *last]))

    with console.screen() as screen:
        yield draw


def plain_text(blocks: Iterable[Block]) -> str:
    """The document without colours, whatever terminal or notebook the program runs in."""
    text = io.StringIO()
    _print_blocks(_plain_console(file=text, width=_USUAL_WIDTH, color_system=None, force_jupyter=False), blocks)
    return text.getvalue().rstrip()


def shortened(text: str, width: int) -> str:
    """Cut out the middle: both ends of a path or a kernel's name tell it from its neighbours."""
    if cell_len(text) <= width:
        return text
    head = (width - 1) // 3
    return set_cell_size(text, head) + "…" + set_cell_size(text[::-1], width - 1 - head)[::-1]


def _print_blocks(console: Console, blocks: Iterable[Block]) -> None:
    for block in blocks:
        if isinstance(block, Paragraph):
            _print_paragraph(console, block)
        else:
            _print_table(console, block.columns)


def _print_paragraph(console: Console, paragraph: Paragraph) -> None:
    text = printable(paragraph.text)
    if paragraph.wraps:
        text = textwrap.fill(text, console.width, subsequent_indent=paragraph.indent, break_on_hyphens=False)
    console.print(text, style=paragraph.style, soft_wrap=not paragraph.wraps)


def _print_table(console: Console, columns: Sequence[TextColumn]) -> None:
    """Figures are never cut. Optional columns give way, the last first, and then text, the widest first."""
    columns = list(columns)
    cells = [[printable(cell) for cell in (column.title, *column.cells)] for column in columns]
    if console.options.ascii_only:
        cells = [[cell.translate(_ASCII_BLOCKS) for cell in column] for column in cells]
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
