"""The three ways in which `prof` prints its rows."""

import csv
from collections.abc import Callable, Iterable
from typing import TextIO

from stepscope.compat.command import Refused
from stepscope.compat.pyprof.reading.columns import COLUMNS, NONE, UNKNOWN, Cells
from stepscope.contract.units import printable
from stepscope.output.exports.results import csv_cell

Layout = Callable[[TextIO, list[str], Iterable[Cells]], None]


def as_csv(stream: TextIO, columns: list[str], rows: Iterable[Cells]) -> None:
    writer = csv.writer(stream, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow(COLUMNS[column].header for column in columns)
    for row in rows:
        values = (row[column] for column in columns)
        writer.writerow(UNKNOWN if value is None else value if value == NONE else csv_cell(value) for value in values)


def as_words(stream: TextIO, columns: list[str], rows: Iterable[Cells]) -> None:
    print(*(COLUMNS[column].header for column in columns), file=stream)
    for row in rows:
        print(" ".join(_text(row[column]) for column in columns), file=stream)


def in_width(width: int, columns: list[str]) -> Layout:
    """Text is cut to its column, and a number never is."""
    widths = [COLUMNS[column].width for column in columns]
    if width < sum(widths):
        raise Refused(f"the columns {','.join(columns)} need -w {sum(widths)} or more")
    share = (width - sum(widths)) // max(widths.count(0), 1)
    widths = [each or share for each in widths]
    as_text = [f"{{:<{each}.{each}}} " for each in widths]
    cells = zip(columns, widths, as_text, strict=True)
    line = "".join(f"{{:>{each}}} " if COLUMNS[column].is_number else text for column, each, text in cells)

    def layout(stream: TextIO, columns: list[str], rows: Iterable[Cells]) -> None:
        print("".join(as_text).format(*(COLUMNS[column].header for column in columns)), file=stream)
        for row in rows:
            print(line.format(*(_text(row[column]) for column in columns)), file=stream)

    return layout


def _text(value: object) -> str:
    return UNKNOWN if value is None else printable(str(value))
