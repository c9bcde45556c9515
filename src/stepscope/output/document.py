"""A result in words and tables, before it is laid out for a terminal or as HTML."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from stepscope.contract.warnings import WarningRow


class Paragraph(NamedTuple):
    text: str
    style: str = ""  # Any of bold, dim, cyan, yellow, green and red.
    indent: str = ""  # It goes before each line after the first.
    wraps: bool = True  # A command to copy must stay on one line.


class TextColumn(NamedTuple):
    title: str
    cells: Sequence[str]
    is_text: bool = False  # Text is aligned left and may be shortened, which figures never are.
    style: str = ""
    is_optional: bool = False  # It is left out where the table would be too wide.


class TextTable(NamedTuple):
    columns: Sequence[TextColumn]


Block = Paragraph | TextTable
Document = Iterator[Block]

BLANK = Paragraph("")
BLOCKS = " ▁▂▃▄▅▆▇█"  # Bars and sparklines are drawn with these, from the lowest to the full one.


def restored(block: Sequence[Any]) -> Block:
    """Give a block back its types, which it loses in JSON."""
    return Paragraph(*block) if isinstance(block[0], str) else TextTable([TextColumn(*column) for column in block[0]])


def with_warnings(document: Document, warnings: Iterable[WarningRow]) -> Document:
    yield from document
    yield from warnings_text(warnings)


def warnings_text(warnings: Iterable[WarningRow]) -> Document:
    for warning in warnings:
        times = f" ({warning['count']:,})" if warning["count"] > 1 else ""
        yield Paragraph(f"Note{times}: {warning['message']}", "yellow", indent="  ")
