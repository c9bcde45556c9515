"""A result in words and tables, before it is laid out for a terminal, as Markdown or as HTML."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from stepscope.contract.warnings import BUSY_MACHINE, KERNELS_LOST, WarningRow, is_caveat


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
_MOST_CAVEATS = 3  # More would hide the verdict, and the rest still follow as notes.
BLOCKS = " ▁▂▃▄▅▆▇█"  # Bars and sparklines are drawn with these, from the lowest to the full one.


def restored(block: Sequence[Any]) -> Block:
    """Give a block back its types, which it loses in JSON."""
    return Paragraph(*block) if isinstance(block[0], str) else TextTable([TextColumn(*column) for column in block[0]])


def with_warnings(document: Document, warnings: Sequence[WarningRow]) -> Document:
    blocks = list(document)
    yield from blocks
    yield from warnings_text(warnings, blocks)


def caveats_text(warnings: Iterable[WarningRow]) -> Document:
    """The warnings that go before a verdict, because they undermine it."""
    caveats: dict[str, WarningRow] = {}  # One of each code, so that many damaged files do not push out the rest.
    for each in warnings:
        if is_caveat(each["code"]):
            caveats.setdefault(each["code"], each)
    gravest = sorted(caveats.values(), key=lambda each: each["code"] not in (KERNELS_LOST, BUSY_MACHINE))
    yield from (_paragraph("Caution", each) for each in gravest[:_MOST_CAVEATS])
    yield from [BLANK] * bool(caveats)


def warnings_text(warnings: Iterable[WarningRow], shown: Sequence[Block] = ()) -> Document:
    """The notes that follow a result, which are the warnings that it has not `shown` itself."""
    return (_paragraph("Note", each) for each in warnings if _paragraph("Caution", each) not in shown[:_MOST_CAVEATS])


def _paragraph(label: str, warning: WarningRow) -> Paragraph:
    times = f" ({warning['count']:,} times)" if warning["count"] > 1 else ""
    return Paragraph(f"{label}{times}: {warning['message']}", "yellow", indent="  ")
