"""Tables and source lines as the page takes them. Figures stay raw, and each column names the unit to show them in."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from stepscope.contract.units import location
from stepscope.output.columns import ColumnSpec

LINE = ColumnSpec("place", "Line", "place", "The innermost line of your own code")
PHASE = ColumnSpec("phase", "Phase", "phase")

_INSTALLED = re.compile(r".*/(?:site-packages|dist-packages|lib/python[\d.]+)/")


class PageTable(TypedDict):
    """This is `Table` in web/src/content.ts."""

    columns: list[dict[str, object]]
    rows: list[list[object]]
    total: int
    depths: NotRequired[list[int]]


def table(rows: Sequence[Mapping[str, Any]], columns: Sequence[ColumnSpec], most: int) -> PageTable:
    """Keep the first `most` rows, and the columns in which they have anything. `file` and `line` give a `place`."""
    kept = [{"place": place(row.get("file"), row.get("line")), **row} for row in rows[:most]]
    shown = [column for column in columns if any(_is_something(row.get(column.key), column) for row in kept)]
    return {
        "columns": [
            {"key": each.key, "title": each.title, "unit": each.unit, "help": each.help, "has_bar": each.has_bar}
            for each in shown
        ],
        "rows": [[_rounded(row.get(column.key)) for column in shown] for row in kept],
        "total": len(rows),
    }


def place(file: str | None, line: int | None) -> str | None:
    """Name a source line. Every view must name it the same way, because a finding's links search by this name."""
    if not file:
        return None
    return _INSTALLED.sub("", location(file, line or 0, None)).removesuffix(":0")


def _is_something(value: object, column: ColumnSpec) -> bool:
    return bool(value) if column.unit == "ns" else value not in (None, "")


def _rounded(value: object) -> object:
    return float(f"{value:.6g}") if isinstance(value, float) else value
